"""librosa's loading, spectrogram and feature functions. Every other name is the installed librosa's."""

from typing import Any

from ...errors import InputError
from ..peers import hand_on, is_installed
from . import decompose, feature, filters
from .core import amplitude_to_db, estimate_tuning, istft, load, pcen, power_to_db, resample, stft

__all__ = [
    "ParameterError",
    "amplitude_to_db",
    "decompose",
    "estimate_tuning",
    "feature",
    "filters",
    "istft",
    "load",
    "pcen",
    "power_to_db",
    "resample",
    "stft",
]
_find = hand_on(__name__)


def __getattr__(name: str) -> Any:
    if name == "ParameterError" and not is_installed("librosa"):
        return InputError
    return _find(name)
