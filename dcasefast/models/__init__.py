"""Trunks, heads, the registry and the run folder."""

from . import builtin  # noqa: F401 (it registers the models)
from .base import Model, Outputs
from .cnn import CNN
from .crnn import CRNN
from .directions import DirectionCNN, DirectionOutputs
from .registry import create_model, list_models, register_model

__all__ = [
    "CNN",
    "CRNN",
    "DirectionCNN",
    "DirectionOutputs",
    "Model",
    "Outputs",
    "create_model",
    "list_models",
    "register_model",
]
