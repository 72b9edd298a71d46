"""Extracting features into a store, and reading it."""

from .feature_store import FeatureStore

__all__ = ["FeatureStore"]
