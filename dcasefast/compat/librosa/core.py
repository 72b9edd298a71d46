"""librosa.core, where older programs look for the functions that librosa also has at its top."""

from ..peers import hand_on
from .audio import load
from .spectrum import amplitude_to_db, power_to_db, stft

__all__ = ["amplitude_to_db", "load", "power_to_db", "stft"]
__getattr__ = hand_on(__name__)
