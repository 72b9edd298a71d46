"""Scoring recordings with trained runs."""

from .predictor import Predictor, load_model
from .results import Event, Predictions
from .saving.prediction_folder import Summary

__all__ = ["Event", "Predictions", "Predictor", "Summary", "load_model"]
