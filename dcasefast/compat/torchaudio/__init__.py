"""torchaudio 2.11's spectrogram transforms, with its signatures, defaults, buffers and results."""

from ..peers import hand_on
from . import compliance, transforms

__all__ = ["compliance", "transforms"]
__getattr__ = hand_on(__name__)
