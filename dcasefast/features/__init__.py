"""Log-mel spectrograms of NumPy arrays. Importing this does not import torch."""

from .arrays import logmel
from .filters import make_window, mel_filters
from .foa import FoaStream, foa_features
from .plan import Log, Plan
from .presets import FRONT_END_SETTINGS, PRESETS, front_end_from, make_settings
from .settings import LogMelSettings
from .streaming import LogMelStream

__all__ = [
    "FRONT_END_SETTINGS",
    "PRESETS",
    "FoaStream",
    "Log",
    "LogMelSettings",
    "LogMelStream",
    "Plan",
    "foa_features",
    "front_end_from",
    "logmel",
    "make_settings",
    "make_window",
    "mel_filters",
]
