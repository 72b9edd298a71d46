"""librosa.stft and the conversions to decibels."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...errors import InputError
from ..peers import drop_in, installed_release
from .transform import transform_for

# What a peak or a reference is taken over. librosa 0.11 always does as None does; 1.0 defaults to "auto".
Axes = Literal["auto", "installed"] | int | tuple[int, ...] | None


@drop_in("librosa:stft")
def stft(
    y: np.ndarray,
    *,
    n_fft: int = 2048,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    dtype: DTypeLike | None = None,
    pad_mode: Any = "constant",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The complex (..., 1 + n_fft // 2, frames) spectrum. A complex128 one is computed in double."""
    if out is not None:
        dtype = out.dtype
    elif dtype is None:
        dtype = np.complex128 if getattr(y, "dtype", None) == np.dtype(np.float64) else np.complex64
    if (dtype := np.dtype(dtype)).kind != "c":
        raise InputError(f"{'dtype' if out is None else 'out'} must be complex, got {dtype}")
    transform = transform_for(window, n_fft, win_length, hop_length, center, pad_mode, None, False)
    spectrum = transform(y, exact=dtype != np.complex64)
    if out is None:
        return spectrum.astype(dtype, copy=False)
    if out.shape[:-1] != spectrum.shape[:-1] or out.shape[-1] < spectrum.shape[-1]:
        raise InputError(f"out has shape {out.shape}, but the spectrum needs {spectrum.shape}")
    out[..., : spectrum.shape[-1]] = spectrum
    return out if out.shape == spectrum.shape else out[..., : spectrum.shape[-1]]


def _without_phase(values: ArrayLike, function: str) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind != "c":
        return values
    warnings.warn(
        f"{function} was called on complex input so phase information will be discarded", stacklevel=3
    )
    return np.abs(values)


def _peak_axes(values: np.ndarray, axes: Axes) -> int | tuple[int, ...] | None:
    if not isinstance(axes, str):
        return axes
    if axes == "installed":
        return (-2, -1) if values.ndim > 2 and (installed_release("librosa") or (0, 11)) >= (1, 0) else None
    if axes != "auto":
        raise InputError(f"axes must be None, 'auto', an integer or a tuple of them, got {axes!r}")
    return (-2, -1) if values.ndim > 2 else None


def _reference(ref: Callable[..., Any], values: np.ndarray, axes: Axes) -> Any:
    axis = _peak_axes(values, axes)
    return ref(values) if axis is None else ref(values, axis=axis, keepdims=True)


def limit_range(decibels: np.ndarray, top_db: float | None, axes: Axes) -> None:
    """Raises values, in place, to at most `top_db` below their peak."""
    axis = _peak_axes(decibels, axes)
    if top_db is None:
        return
    if top_db < 0:
        raise InputError(f"top_db must be at least 0, got {top_db}")
    peak = decibels.max() if axis is None else decibels.max(axis, keepdims=True)  # a scalar is faster
    np.maximum(decibels, peak - decibels.dtype.type(top_db), out=decibels)


@drop_in("librosa:power_to_db")
def power_to_db(
    S: ArrayLike,
    *,
    ref: float | Callable[..., Any] = 1.0,
    amin: float = 1e-10,
    top_db: float | None = 80.0,
    axes: Axes = "installed",
) -> Any:
    """10 log10(S / ref), at most `top_db` below the whole array's peak; with axes="auto", each channel's."""
    if amin <= 0:
        raise InputError(f"amin must be positive, got {amin}")
    power = _without_phase(S, "power_to_db")
    reference = _reference(ref, power, axes) if callable(ref) else np.abs(ref)
    decibels = np.asarray(np.maximum(power, amin))
    if decibels.dtype.kind != "f":
        decibels = decibels.astype(np.float64)
    np.log10(decibels, out=decibels)
    decibels *= 10
    if np.any(shift := 10 * np.log10(np.maximum(amin, reference))):
        decibels -= shift.astype(decibels.dtype)
    limit_range(decibels, top_db, axes)
    return decibels[()]


@drop_in("librosa:amplitude_to_db")
def amplitude_to_db(
    S: ArrayLike,
    *,
    ref: float | Callable[..., Any] = 1.0,
    amin: float = 1e-05,
    top_db: float | None = 80.0,
    axes: Axes = "installed",
) -> Any:
    """20 log10(|S| / ref), limited as in `power_to_db`."""
    amplitude = _without_phase(S, "amplitude_to_db")
    reference = _reference(ref, np.abs(amplitude), axes) if callable(ref) else ref
    power = np.square(amplitude, dtype=None if amplitude.dtype.kind == "f" else np.float64)
    return power_to_db(power, ref=np.abs(reference) ** 2, amin=amin**2, top_db=top_db, axes=axes)
