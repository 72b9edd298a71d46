"""librosa.feature: mel spectrograms, MFCCs and deltas, with the other features that dcasefast has."""

import functools
import math
from typing import Any

import numpy as np

from ... import _native
from ...errors import InputError
from ..dct import dct_matrix
from ..peers import drop_in, hand_on
from . import filters
from ._arrays import along_time, check_count, suits_kernels
from .descriptors import (
    rms,
    spectral_bandwidth,
    spectral_centroid,
    spectral_contrast,
    spectral_flatness,
    spectral_rolloff,
    zero_crossing_rate,
)
from .levels import Axes, Reference, limit_range, power_to_db
from .pitch_classes import chroma_stft
from .spectrum import spectrogram
from .transform import transform_for

__all__ = [
    "chroma_stft",
    "delta",
    "melspectrogram",
    "mfcc",
    "rms",
    "spectral_bandwidth",
    "spectral_centroid",
    "spectral_contrast",
    "spectral_flatness",
    "spectral_rolloff",
    "zero_crossing_rate",
]
__getattr__ = hand_on(__name__)

_DELTA_PADDING: dict[str, Any] = {"nearest": "edge", "mirror": "reflect"}
_WIDEST_DELTA = 255


@drop_in("librosa.feature:melspectrogram")
def melspectrogram(
    *,
    y: np.ndarray | None = None,
    sr: float = 22050,
    S: np.ndarray | None = None,
    n_fft: int = 2048,
    hop_length: int = 512,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    pad_mode: Any = "constant",
    power: float = 2.0,
    **kwargs: Any,
) -> np.ndarray:
    """A spectrogram in mel bands. Frames are those of `stft`.

    Args:
        y: Samples, (..., samples).
        sr: Their rate.
        S: A spectrogram to use instead of `y`.
        power: The exponent of the magnitudes.
        **kwargs: The options of `filters.mel`, such as `n_mels` and `fmax`.

    Returns:
        (..., n_mels, frames).

    Example:
        ```python
        mels = librosa.feature.melspectrogram(y=y, sr=22050, n_mels=64)
        ```
    """
    if S is not None:
        S, n_fft = spectrogram(S=S, n_fft=n_fft)
        return filters.mel(sr=sr, n_fft=n_fft, **kwargs) @ S
    mels, dtype = _mels(
        y, False, n_fft, hop_length, win_length, window, center, pad_mode, power, sr=sr, **kwargs
    )
    return mels.astype(dtype, copy=False)


def _mels(
    y: Any,
    decibels: bool,
    /,
    n_fft: int = 2048,
    hop_length: int = 512,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    pad_mode: Any = "constant",
    power: float = 2.0,
    **mel_options: Any,
) -> tuple[np.ndarray, type]:
    """The kernel's result, and the type that librosa's would have."""
    if power is None:
        raise InputError("power must be a positive number, got None")
    transform = transform_for(
        window, n_fft, win_length, hop_length, center, pad_mode, power, decibels, **mel_options
    )
    return transform(y), np.float64 if transform.is_double or y.itemsize == 8 else np.float32


@functools.lru_cache(maxsize=64)
def _liftered_dct(
    n_mfcc: int, bands: int, dct_type: int, norm: str | None, lifter: float, dtype: Any
) -> np.ndarray:
    if not lifter >= 0:
        raise InputError(f"lifter must be at least 0, got {lifter}")
    check_count("n_mfcc", n_mfcc)
    matrix = dct_matrix(n_mfcc, bands, dct_type, norm)
    if lifter:
        matrix *= 1 + lifter / 2 * np.sin(np.pi * np.arange(1, len(matrix) + 1) / lifter)[:, None]
    return matrix.astype(dtype)


@drop_in("librosa.feature:mfcc")
def mfcc(
    *,
    y: np.ndarray | None = None,
    sr: float = 22050,
    S: np.ndarray | None = None,
    n_mfcc: int = 20,
    dct_type: int = 2,
    norm: str | None = "ortho",
    lifter: float = 0,
    mel_norm: str | float | None = "slaney",
    ref: Reference = 1.0,
    top_db: float | None = 80.0,
    axes: Axes = "installed",
    **kwargs: Any,
) -> np.ndarray:
    """Mel-frequency cepstral coefficients.

    Args:
        y: Samples, (..., samples).
        sr: Their rate.
        S: A mel spectrogram in decibels to use instead of `y`.
        n_mfcc: How many coefficients to keep.
        dct_type: The type of the cosine transform, and `norm` its scaling, as in `scipy.fft.dct`.
        lifter: If positive, the period of a sine that weights the coefficients.
        mel_norm: The `norm` of `filters.mel`.
        ref: As in `power_to_db`, like `top_db` and `axes`.
        **kwargs: The options of `melspectrogram`.

    Returns:
        (..., n_mfcc, frames).

    Example:
        ```python
        coefficients = librosa.feature.mfcc(y=y, sr=22050, n_mfcc=13)
        ```
    """
    if S is not None:
        S = np.asarray(S)
        dtype = np.result_type(S.dtype if S.dtype.kind in "fc" else np.float64, np.float32).type
    elif isinstance(ref, int | float):
        S, dtype = _mels(y, True, sr=sr, norm=mel_norm, **kwargs)
        limit_range(S, top_db, axes)
        S = S.astype(dtype, copy=False)
        if ref != 1:
            S -= power_to_db(np.abs(ref, dtype=float), top_db=None)
    else:
        mels, dtype = _mels(y, False, sr=sr, norm=mel_norm, **kwargs)
        S = np.asarray(power_to_db(mels.astype(dtype, copy=False), ref=ref, top_db=top_db, axes=axes))
    precision = np.float32 if S.dtype == np.float32 else np.float64
    coefficients = _liftered_dct(n_mfcc, S.shape[-2], dct_type, norm, lifter, precision) @ S
    return coefficients.astype(dtype, copy=False)


@functools.lru_cache(maxsize=64)
def _derivative_weights(width: int, order: int, degree: int, mode: str, dtype: Any) -> np.ndarray:
    """Row i gives the derivative at frame i of `width` frames, from a polynomial fitted by least squares."""
    reach = width // 2
    powers = np.vander(np.arange(-reach, reach + 1) / reach, degree + 1, increasing=True)
    factors = [math.perm(exponent, order) / reach**order for exponent in range(order, degree + 1)]
    fitted = (powers[:, : len(factors)] * factors) @ np.linalg.pinv(powers)[order:]
    if mode != "interp":
        padded = np.pad(np.eye(width), ((reach, reach), (0, 0)), _DELTA_PADDING[mode])
        fitted = np.stack([fitted[reach] @ padded[row : row + width] for row in range(width)])
    return fitted.astype(dtype)


@drop_in("librosa.feature:delta")
def delta(
    data: np.ndarray, *, width: int = 9, order: int = 1, axis: int = -1, mode: str = "interp", **kwargs: Any
) -> np.ndarray:
    """The Savitzky-Golay estimate of a derivative.

    Args:
        data: Features of any shape.
        width: The odd number of frames that each estimate is fitted to.
        order: Which derivative.
        axis: The axis of time.
        mode: How the ends are treated, as in `scipy.signal.savgol_filter`.
        **kwargs: That function's other options.

    Returns:
        An array in the shape of `data`.

    Example:
        ```python
        slopes = librosa.feature.delta(librosa.feature.mfcc(y=y))
        ```
    """
    data = np.atleast_1d(data)
    if width < 3 or width % 2 != 1:
        raise InputError(f"width must be an odd integer of at least 3, got {width}")
    if mode == "interp" and width > data.shape[axis]:
        raise InputError(f"width={width} cannot exceed the {data.shape[axis]} frames when mode is 'interp'")
    check_count("order", order)
    if kwargs.pop("deriv", order) != order:
        raise InputError("deriv is set by order; pass that instead")
    degree = kwargs.setdefault("polyorder", order)
    fits = order <= degree < width <= min(data.shape[axis], _WIDEST_DELTA) and len(kwargs) == 1
    if fits and suits_kernels(data) and (mode == "interp" or mode in _DELTA_PADDING):
        rows, restore = along_time(data, axis)
        out = np.empty_like(rows)
        _native.cpu_kernels().delta(rows, _derivative_weights(width, order, degree, mode, data.dtype), out)
        return restore(out, data.shape[axis])
    import scipy.signal

    return scipy.signal.savgol_filter(data, width, deriv=order, axis=axis, mode=mode, **kwargs)
