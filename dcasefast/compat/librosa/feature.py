"""librosa.feature's mel spectrogram, MFCC and deltas."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import InputError
from ..dct import dct_matrix
from ..peers import drop_in, hand_on
from . import filters
from .spectrum import Axes, limit_range, power_to_db
from .transform import transform_for

__getattr__ = hand_on(__name__)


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
    """(..., n_mels, frames) from samples `y`, or from a spectrogram `S`. `kwargs` go to filters.mel."""
    if S is not None:
        if n_fft is None or n_fft // 2 + 1 != S.shape[-2]:
            n_fft = 2 * (S.shape[-2] - 1)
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
    if not isinstance(n_mfcc, int | np.integer) or n_mfcc < 1:
        raise InputError(f"n_mfcc must be a positive integer, got {n_mfcc!r}")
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
    ref: float | Callable[..., Any] = 1.0,
    top_db: float | None = 80.0,
    axes: Axes = "installed",
    **kwargs: Any,
) -> np.ndarray:
    """(..., n_mfcc, frames) from samples `y`, or from a log-mel spectrogram `S`."""
    if S is not None:
        S = np.asarray(S)
        dtype = np.result_type(S.dtype if S.dtype.kind in "fc" else np.float64, np.float32).type
    elif isinstance(ref, float) and ref == 1:
        S, dtype = _mels(y, True, sr=sr, norm=mel_norm, **kwargs)
        limit_range(S, top_db, axes)
    else:
        mels, dtype = _mels(y, False, sr=sr, norm=mel_norm, **kwargs)
        S = np.asarray(power_to_db(mels, ref=ref, top_db=top_db, axes=axes))
    precision = np.float32 if S.dtype == np.float32 else np.float64
    coefficients = _liftered_dct(n_mfcc, S.shape[-2], dct_type, norm, lifter, precision) @ S
    return coefficients.astype(dtype, copy=False)


@drop_in("librosa.feature:delta")
def delta(
    data: np.ndarray, *, width: int = 9, order: int = 1, axis: int = -1, mode: str = "interp", **kwargs: Any
) -> np.ndarray:
    """The Savitzky-Golay estimate of a derivative. `kwargs` go to scipy.signal.savgol_filter."""
    import scipy.signal

    data = np.atleast_1d(data)
    if width < 3 or width % 2 != 1:
        raise InputError(f"width must be an odd integer of at least 3, got {width}")
    if mode == "interp" and width > data.shape[axis]:
        raise InputError(f"width={width} cannot exceed the {data.shape[axis]} frames when mode is 'interp'")
    if not isinstance(order, int | np.integer) or order < 1:
        raise InputError(f"order must be a positive integer, got {order!r}")
    if kwargs.pop("deriv", order) != order:
        raise InputError("deriv is set by order; pass that instead")
    kwargs.setdefault("polyorder", order)
    return scipy.signal.savgol_filter(data, width, deriv=order, axis=axis, mode=mode, **kwargs)
