"""Log-mel spectrograms of NumPy arrays. Importing this does not import torch."""

from .arrays import logmel
from .filters import make_window, mel_filters
from .foa import FoaStream, foa_features
from .plan import Log, Plan
from .presets import PRESETS, make_settings
from .settings import LogMelSettings
from .streaming import LogMelStream

__all__ = [
    "PRESETS",
    "FoaStream",
    "Log",
    "LogMelSettings",
    "LogMelStream",
    "Plan",
    "foa_features",
    "logmel",
    "make_settings",
    "make_window",
    "mel_filters",
]
