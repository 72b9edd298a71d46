"""torchaudio 2.11's spectrogram transforms, with its signatures, defaults, buffers and results."""

from . import transforms

__all__ = ["transforms"]
