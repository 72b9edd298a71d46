"""librosa.decompose."""

from typing import Any

import numpy as np

from ... import _native
from ...errors import InputError
from ..peers import Unsupported, drop_in, hand_on
from ._arrays import check_count, require_floats

__all__ = ["hpss"]
__getattr__ = hand_on(__name__)


def _medians(values: np.ndarray, width: int) -> np.ndarray:
    """The running median along the second-last axis."""
    check_count("kernel_size", width)
    if width > values.shape[-2]:
        raise Unsupported("kernel_size exceeds the spectrogram")
    rows = np.ascontiguousarray(values).reshape(-1, *values.shape[-2:])
    out = np.empty_like(rows)
    _native.cpu_kernels().running_median(rows, width, out)
    return out.reshape(values.shape)


def _soft_mask(own: np.ndarray, other: np.ndarray, power: float, in_silence: float) -> np.ndarray:
    """own ** power / (own ** power + other ** power)."""
    if power == np.inf:
        return own > other
    with np.errstate(all="ignore"):
        mask = 1 / (1 + (other / own) ** power)
    mask[np.maximum(own, other) < np.finfo(own.dtype).tiny] = in_silence
    return mask


def _pair(value: Any) -> tuple[Any, Any]:
    return (value[0], value[1]) if isinstance(value, tuple | list) else (value, value)


@drop_in("librosa.decompose:hpss")
def hpss(
    S: np.ndarray, *, kernel_size: Any = 31, power: float = 2.0, mask: bool = False, margin: Any = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Splits a spectrogram into its harmonic and its percussive part, with median filters.

    Args:
        S: Magnitudes or a complex spectrum, (..., bins, frames).
        kernel_size: The filters' width, or a pair: along time and along frequency.
        power: The exponent of the soft masks. Infinity gives hard ones.
        mask: Whether to return the masks instead of the parts.
        margin: By what factor a part must exceed the other, or a pair of factors. At least 1.

    Returns:
        The harmonic and the percussive part, in the shape of `S`.

    Example:
        ```python
        harmonic, percussive = librosa.decompose.hpss(librosa.stft(y))
        ```
    """
    magnitudes = np.abs(S) if np.iscomplexobj(S) else S
    require_floats(magnitudes, "S", 2)
    (over_time, over_bins), margins = _pair(kernel_size), _pair(margin)
    if not (min(margins) >= 1 and power > 0):
        raise InputError(f"margin must be at least 1 and power positive, got {margin} and {power}")
    if not (magnitudes.min() >= 0 and magnitudes.max() < np.inf):
        raise Unsupported("S is negative or not finite somewhere")
    # Frame by frame in memory, as a spectrum from `stft` is.
    harmonic = _medians(magnitudes.swapaxes(-1, -2), over_time)
    percussive = np.ascontiguousarray(_medians(magnitudes, over_bins).swapaxes(-1, -2))
    in_silence = 0.5 if margins == (1, 1) else 0.0
    first = _soft_mask(harmonic, percussive * float(margins[0]), float(power), in_silence).swapaxes(-1, -2)
    second = _soft_mask(percussive, harmonic * float(margins[1]), float(power), in_silence).swapaxes(-1, -2)
    return (first, second) if mask else (S * first, S * second)
