"""torchaudio's loading, resampling and spectrograms. Every other name is the installed torchaudio's."""

from ..peers import hand_on
from . import compliance, functional, transforms
from ._loading import load

__all__ = ["compliance", "functional", "load", "transforms"]
__getattr__ = hand_on(__name__)
