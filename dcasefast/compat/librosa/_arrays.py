"""What the librosa drop-in asks of its arguments, and how it lays arrays out for the kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import InputError
from ..peers import Release, Unsupported, installed_release

_KERNEL_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


def is_at_least(release: Release) -> bool:
    """Whether the librosa that we follow is this new: the installed one, or else 0.11."""
    return (installed_release("librosa") or (0, 11)) >= release


def suits_kernels(values: Any) -> bool:
    is_plain = type(values) in (np.ndarray, np.memmap)
    return is_plain and values.dtype in _KERNEL_DTYPES and values.size > 0 and values.flags.aligned


def require_floats(values: Any, name: str, least_axes: int = 1) -> None:
    if not suits_kernels(values) or values.ndim < least_axes:
        raise Unsupported(f"{name} is not a filled float32 or float64 array of {least_axes} or more axes")


def require_defaults(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise Unsupported(f"{name} is given")


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a positive integer, got {value!r}")


def along_time(values: np.ndarray, axis: int) -> tuple[np.ndarray, Callable[[np.ndarray, int], np.ndarray]]:
    """`values` as contiguous (outer, frames, inner), and a function that undoes that for a number of frames.

    A spectrogram often lies transposed in memory, and then it is not copied.
    """
    axis = range(values.ndim)[axis]
    is_swapped = values.ndim > 1 and values.strides[-1] > values.strides[-2]
    if is_swapped:
        last = values.ndim - 1
        values, axis = values.swapaxes(-1, -2), {last: last - 1, last - 1: last}.get(axis, axis)
    before, after = values.shape[:axis], values.shape[axis + 1 :]

    def restore(result: np.ndarray, frames: int) -> np.ndarray:
        result = result.reshape(*before, frames, *after)
        return result.swapaxes(-1, -2) if is_swapped else result

    return np.ascontiguousarray(values).reshape(math.prod(before), -1, math.prod(after)), restore
