"""Scoring recordings with trained runs."""

from .output_folder import Summary
from .predictions import Event, Predictions
from .predictor import Predictor, load_model

__all__ = ["Event", "Predictions", "Predictor", "Summary", "load_model"]
