"""torchaudio.compliance."""

from ...peers import hand_on
from . import kaldi

__all__ = ["kaldi"]
__getattr__ = hand_on(__name__)
