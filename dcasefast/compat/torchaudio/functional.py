"""torchaudio.functional."""

from ..peers import hand_on
from ._resampling import resample

__all__ = ["resample"]
__getattr__ = hand_on(__name__)
