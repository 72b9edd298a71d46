"""librosa 0.11's loading, spectrogram and MFCC functions, with its signatures, defaults and results."""

from ...errors import InputError as ParameterError
from . import feature, filters
from .audio import load
from .spectrum import amplitude_to_db, power_to_db, stft

__all__ = ["ParameterError", "amplitude_to_db", "feature", "filters", "load", "power_to_db", "stft"]
