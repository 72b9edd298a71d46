"""Trunks, heads, the registry and the run folder."""

from .cnn import CNN, Outputs
from .registry import create_model, list_models

__all__ = ["CNN", "Outputs", "create_model", "list_models"]
