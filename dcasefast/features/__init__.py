"""Log-mel spectrograms of NumPy arrays. Importing this does not import torch."""

from .arrays import logmel
from .filters import make_window, mel_filters
from .plan import Log, Plan
from .presets import PRESETS, make_settings
from .settings import LogMelSettings
from .streaming import LogMelStream

__all__ = [
    "PRESETS",
    "Log",
    "LogMelSettings",
    "LogMelStream",
    "Plan",
    "logmel",
    "make_settings",
    "make_window",
    "mel_filters",
]
