"""Decibels and per-channel energy normalisation."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ... import _native
from ...errors import InputError
from ..peers import Unsupported, drop_in
from ._arrays import along_time, is_at_least, require_floats, suits_kernels

# What a peak or a reference is taken over. "installed" is librosa 0.11's None, or "auto" from 1.0 on.
Axes = Literal["auto", "installed"] | int | tuple[int, ...] | None
Reference = float | Callable[..., Any]
_NORMAL_FLOATS = (2e-38, 3e38)


def _without_phase(values: ArrayLike, function: str) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind != "c":
        return values
    warnings.warn(
        f"{function} was called on complex input so phase information will be discarded", stacklevel=4
    )
    return np.abs(values)


def _peak_axes(values: np.ndarray, axes: Axes) -> int | tuple[int, ...] | None:
    if not isinstance(axes, str):
        return axes
    if axes not in ("auto", "installed"):
        raise InputError(f"axes must be None, 'auto', an integer or a tuple of them, got {axes!r}")
    return (-2, -1) if values.ndim > 2 and (axes == "auto" or is_at_least((1, 0))) else None


def _reference(ref: Callable[..., Any], values: np.ndarray, axes: Axes) -> Any:
    axis = _peak_axes(values, axes)
    if axis is None and not is_at_least((1, 0)):
        return ref(values)
    if axis is None and axes is not None and values.ndim:
        axis = (-2, -1)[-values.ndim :]
    return ref(values, axis=axis, keepdims=True)


def limit_range(decibels: np.ndarray, top_db: float | None, axes: Axes) -> None:
    """Raises values, in place, to at most `top_db` below their peak."""
    axis = _peak_axes(decibels, axes)
    if top_db is None:
        return
    if top_db < 0:
        raise InputError(f"top_db must be at least 0, got {top_db}")
    peak = decibels.max() if axis is None else decibels.max(axis, keepdims=True)  # a scalar is faster
    np.maximum(decibels, peak - decibels.dtype.type(top_db), out=decibels)


def _kernel_decibels(
    values: np.ndarray, exponent: int, ref: Any, amin: float, top_db: float | None, axes: Axes
) -> np.ndarray | None:
    """The decibels of values ** exponent, or None for what only `_plain_decibels` does."""
    axis = _peak_axes(values, axes)
    if not suits_kernels(values) or values.ndim == 0 or axis not in (None, (-2, -1)):
        return None
    if ref is np.max or ref is np.amax:
        reference = -1.0
    elif isinstance(ref, int | float | np.floating):
        reference = abs(float(ref)) ** exponent
    else:
        return None
    floor, span = amin**exponent, math.inf if top_db is None else top_db
    if not (_NORMAL_FLOATS[0] < floor < _NORMAL_FLOATS[1] and reference < _NORMAL_FLOATS[1] and span >= 0):
        return None
    rows, restore = along_time(values, -1)
    out = np.empty_like(rows)
    groups = rows.reshape(-1, rows.size if axis is None else values.shape[-2] * values.shape[-1])
    if not _native.cpu_kernels().decibels(groups, exponent == 2, floor, reference, span, out):
        return None
    return restore(out, values.shape[-1])


def _plain_decibels(power: np.ndarray, reference: Any, amin: float, top_db: float | None, axes: Axes) -> Any:
    if amin <= 0:
        raise InputError(f"amin must be positive, got {amin}")
    decibels = np.asarray(np.maximum(power, amin))
    if decibels.dtype.kind != "f":
        decibels = decibels.astype(np.float64)
    np.log10(decibels, out=decibels)
    decibels *= 10
    if np.any(shift := 10 * np.log10(np.maximum(amin, reference))):
        decibels -= shift.astype(decibels.dtype)
    limit_range(decibels, top_db, axes)
    return decibels[()]


@drop_in("librosa:power_to_db")
def power_to_db(
    S: ArrayLike,
    *,
    ref: Reference = 1.0,
    amin: float = 1e-10,
    top_db: float | None = 80.0,
    axes: Axes = "installed",
) -> Any:
    """Converts powers to decibels: 10 log10(S / ref).

    Args:
        S: Powers of any shape.
        ref: The power at 0 dB, or a function of `S` that gives it, such as `np.max`.
        amin: The least power.
        top_db: How far below the peak a result may lie. None sets no limit.
        axes: What the peak and a function `ref` are taken over: None for the whole array, as in librosa
            0.11, or "auto" for each channel, as from 1.0 on. The default follows the installed librosa.

    Returns:
        Decibels, in the shape and precision of `S`.

    Example:
        ```python
        levels = librosa.power_to_db(librosa.feature.melspectrogram(y=y), ref=np.max)
        ```
    """
    power = _without_phase(S, "power_to_db")
    decibels = _kernel_decibels(power, 1, ref, amin, top_db, axes)
    if decibels is not None:
        return decibels
    reference = _reference(ref, power, axes) if callable(ref) else np.abs(ref)
    return _plain_decibels(power, reference, amin, top_db, axes)


@drop_in("librosa:amplitude_to_db")
def amplitude_to_db(
    S: ArrayLike,
    *,
    ref: Reference = 1.0,
    amin: float = 1e-05,
    top_db: float | None = 80.0,
    axes: Axes = "installed",
) -> Any:
    """Converts amplitudes to decibels: 20 log10(|S| / ref).

    Args:
        S: Amplitudes of any shape.
        ref: The amplitude at 0 dB, or a function of `|S|` that gives it.
        amin: The least amplitude.
        top_db: As in `power_to_db`.
        axes: As in `power_to_db`.

    Returns:
        Decibels, in the shape and precision of `S`.

    Example:
        ```python
        levels = librosa.amplitude_to_db(np.abs(librosa.stft(y)), ref=np.max)
        ```
    """
    amplitude = _without_phase(S, "amplitude_to_db")
    decibels = _kernel_decibels(amplitude, 2, ref, amin, top_db, axes)
    if decibels is not None:
        return decibels
    reference = _reference(ref, np.abs(amplitude), axes) if callable(ref) else ref
    power = np.square(amplitude, dtype=None if amplitude.dtype.kind == "f" else np.float64)
    return _plain_decibels(power, np.abs(reference) ** 2, amin**2, top_db, axes)


@drop_in("librosa:pcen")
def pcen(
    S: np.ndarray,
    *,
    sr: float = 22050,
    hop_length: int = 512,
    gain: float = 0.98,
    bias: float = 2,
    power: float = 0.5,
    time_constant: float = 0.4,
    eps: float = 1e-6,
    b: float | None = None,
    max_size: int = 1,
    axis: int = -1,
    max_axis: int | None = None,
    zi: np.ndarray | None = None,
    return_zf: bool = False,
    **reference: Any,
) -> Any:
    """Per-channel energy normalisation: (S / (eps + M) ** gain + bias) ** power - bias ** power.

    M is `S` smoothed along time. `max_size`, `max_axis` and a `ref` or `S_ref` to smooth instead need librosa
    itself.

    Args:
        S: A magnitude spectrogram.
        sr: The sample rate, which with `hop_length` and `time_constant` (seconds) sets the smoothing.
        b: The smoother's weight for a new frame, given directly.
        axis: The axis of time.
        zi: The smoother's state after the block before.
        return_zf: Whether to return its state after this block too.

    Returns:
        An array in the shape of `S`, or that and the state.

    Example:
        ```python
        levels = librosa.pcen(librosa.feature.melspectrogram(y=y, power=1) * 2**31)
        ```
    """
    require_floats(S, "S")
    if reference:
        raise Unsupported(f"{', '.join(reference)} is given")
    if max_size != 1 or not isinstance(max_size, int):
        raise Unsupported("max_size is not 1")
    if not (min(power, gain, bias) >= 0 and min(eps, time_constant) > 0):
        raise InputError("power, gain and bias must be at least 0, and eps and time_constant positive")
    if b is None:
        frames = time_constant * sr / hop_length
        b = (math.sqrt(1 + 4 * frames**2) - 1) / (2 * frames**2)
    if not 0 <= b <= 1:
        raise InputError(f"b must be from 0 to 1, got {b}")
    if b == 0 or eps < _NORMAL_FLOATS[0] or 0 < bias < 1e-12:
        raise Unsupported("b, eps or bias is next to zero")
    rows, restore = along_time(S, axis)
    state, out = np.full((rows.shape[0], rows.shape[2]), 1.0 - b), np.empty_like(rows)
    if zi is not None:
        if np.ndim(zi) != S.ndim:
            raise InputError(f"zi must have {S.ndim} axes, as S has")
        restore(state, 1)[...] = zi
    if not _native.cpu_kernels().pcen(rows, b, gain, bias, power, eps, state, out):
        raise Unsupported("S is negative or not finite somewhere")
    dtype = np.result_type(S, S if zi is None else np.asarray(zi)) if is_at_least((1, 1)) else np.float64
    levels = restore(out, S.shape[axis]).astype(dtype, copy=False)
    return (levels, restore(state, 1).astype(dtype, copy=False)) if return_zf else levels
