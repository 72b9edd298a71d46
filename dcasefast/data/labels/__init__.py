"""Reading labels into the clip table, with a module for each format."""

from .reading import read_labels

__all__ = ["read_labels"]
