"""Scoring recordings with trained runs. Only the predictor imports torch."""

from typing import TYPE_CHECKING, Any

from .frame_scores import FrameScores, load_scores
from .precision import ClassPrecision
from .results import Event, Predictions, Summary

if TYPE_CHECKING:
    from .predictor import Predictor, load_model

__all__ = [
    "ClassPrecision",
    "Event",
    "FrameScores",
    "Predictions",
    "Predictor",
    "Summary",
    "load_model",
    "load_scores",
]


def __getattr__(name: str) -> Any:
    if name not in ("Predictor", "load_model"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import predictor

    return getattr(predictor, name)
