"""librosa.core, where older programs look for the functions that librosa also has at its top."""

from ..peers import hand_on
from .audio import load, resample
from .levels import amplitude_to_db, pcen, power_to_db
from .pitch_classes import estimate_tuning
from .spectrum import istft, stft

__all__ = ["amplitude_to_db", "estimate_tuning", "istft", "load", "pcen", "power_to_db", "resample", "stft"]
__getattr__ = hand_on(__name__)
