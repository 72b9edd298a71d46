"""Trunks, heads, the registry and the run folder."""

from .cnn import CNN, Outputs
from .directions import DirectionCNN, DirectionOutputs
from .registry import create_model, list_models

__all__ = ["CNN", "DirectionCNN", "DirectionOutputs", "Outputs", "create_model", "list_models"]
