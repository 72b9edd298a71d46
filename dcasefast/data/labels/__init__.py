"""Reading labels into the clip table, with a module for each format. formats.py lists them."""

from .reading import read_labels
from .rows import LabelOptions

__all__ = ["LabelOptions", "read_labels"]
