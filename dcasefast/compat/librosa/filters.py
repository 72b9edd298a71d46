"""librosa.filters.mel."""

import numbers
import warnings

import numpy as np
from numpy.typing import DTypeLike

from ...errors import InputError
from ...features import mel_filters
from ..peers import drop_in, hand_on

__getattr__ = hand_on(__name__)


@drop_in("librosa.filters:mel")
def mel(
    *,
    sr: float,
    n_fft: int,
    n_mels: int = 128,
    fmin: float = 0.0,
    fmax: float | None = None,
    htk: bool = False,
    norm: str | float | None = "slaney",
    dtype: DTypeLike = np.float32,
) -> np.ndarray:
    """Triangular filters, evenly spaced in mels.

    Args:
        sr: The sample rate.
        n_fft: The size of the FFT.
        n_mels: The number of filters, from `fmin` to `fmax` Hz. `fmax` defaults to `sr / 2`.
        htk: Whether to use HTK's mel scale instead of Slaney's.
        norm: "slaney" for equal areas, a number for that p-norm of 1, or None for peaks of 1.
        dtype: The result's type.

    Returns:
        (n_mels, 1 + n_fft // 2).

    Example:
        ```python
        weights = librosa.filters.mel(sr=22050, n_fft=2048, n_mels=64)
        ```
    """
    fmax = sr / 2 if fmax is None else fmax
    for name, value in (("sr", sr), ("n_fft", n_fft), ("n_mels", int(n_mels))):
        if not value > 0:
            raise InputError(f"{name} must be positive, got {value}")
    if not fmin < fmax:
        raise InputError(f"fmin must be below fmax, got {fmin} and {fmax}")
    area_norm = "slaney" if norm == "slaney" else None
    weights = mel_filters(sr, n_fft, int(n_mels), fmin, fmax, "htk" if htk else "slaney", area_norm)
    if isinstance(norm, numbers.Real) and (norm >= 0 or norm == -np.inf):
        lengths = np.linalg.norm(weights, float(norm), axis=1, keepdims=True)
        weights /= np.where(lengths > 0, lengths, 1)
    elif norm not in ("slaney", None):
        raise InputError(f"norm must be 'slaney', None or a number of at least 0, got {norm!r}")
    # librosa lets the first filter be empty when it starts at 0 Hz.
    if not weights[int(fmin == 0) :].any(axis=1).all():
        warnings.warn(
            "Empty filters detected in mel frequency basis: raise n_fft or lower n_mels, "
            "and keep fmax at or below sr / 2",
            stacklevel=2,
        )
    return weights.astype(dtype)
