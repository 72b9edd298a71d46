"""Scoring recordings with trained runs."""

from .predictions import Event, Predictions
from .predictor import Predictor, load_model

__all__ = ["Event", "Predictions", "Predictor", "load_model"]
