"""The resampling function that takes arrays and tensors alike."""

from typing import Any

from ._logmel import is_tensor
from .features import resample as arrays


def resample(x: Any, orig_sr: float, target_sr: float) -> Any:
    """Resamples audio, and gives the samples and the length of soxr's high quality, which librosa uses.

    Args:
        x: A NumPy array or a tensor of shape (..., samples). It holds floats, or int16, which is divided
            by 32768.
        orig_sr: The sample rate of `x`, in Hz.
        target_sr: The sample rate of the result, in Hz.

    Returns:
        An array or a tensor on the same device, with `samples * target_sr / orig_sr` samples, rounded. Floats
        keep their dtype, though the arithmetic is float32, and int16 becomes float32. A tensor has a
        gradient. If the rates are equal, the result may be `x` itself.

    Example:
        >>> import numpy as np
        >>> resample(np.zeros((2, 44100), np.float32), 44100, 16000).shape
        (2, 16000)
    """
    if is_tensor(x):
        from .ops.resample import resample as resample_tensor

        return resample_tensor(x, orig_sr, target_sr)
    return arrays.resample(x, orig_sr, target_sr)
