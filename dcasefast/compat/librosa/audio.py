"""librosa.load and librosa.resample."""

import functools
import math
import os
import warnings
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...errors import InputError
from ...features.resample import check_rates, resample_array
from ..peers import Unsupported, drop_in
from ..recordings import opened
from ._arrays import require_floats

_SOXR_TYPES = ("soxr_hq", "soxr_vhq", "soxr_mq", "soxr_lq", "soxr_qq")
_SCIPY_TYPES = ("fft", "scipy", "polyphase")


@drop_in("librosa:load")
def load(
    path: Any,
    *,
    sr: float | None = 22050,
    mono: bool = True,
    offset: float = 0.0,
    duration: float | None = None,
    dtype: DTypeLike = np.float32,
    res_type: str = "soxr_hq",
) -> tuple[np.ndarray, float]:
    """Reads a recording and resamples it.

    Args:
        path: A file's name, or an open binary file.
        sr: The rate to resample to. None keeps the file's own.
        mono: Whether to average the channels.
        offset: Where to start, in seconds.
        duration: How many seconds to read at most.
        dtype: float32 or float64.
        res_type: A `soxr_*` quality, "fft", "scipy" or "polyphase". Others need librosa itself.

    Returns:
        The samples, (samples,) or (channels, samples), and their rate.

    Example:
        ```python
        y, sr = librosa.load("call.wav", sr=16000)
        ```
    """
    return _load(
        False, path, sr=sr, mono=mono, offset=offset, duration=duration, dtype=dtype, res_type=res_type
    )


def _load(
    only_plain: bool,
    /,
    path: Any,
    *,
    sr: float | None = 22050,
    mono: bool = True,
    offset: float = 0.0,
    duration: float | None = None,
    dtype: DTypeLike = np.float32,
    res_type: str = "soxr_hq",
) -> tuple[np.ndarray, float]:
    if res_type not in _SOXR_TYPES + _SCIPY_TYPES:
        raise Unsupported(f"res_type is {res_type!r}")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise Unsupported(f"dtype is {np.dtype(dtype)}")
    if not 0 <= (offset or 0) < math.inf:
        raise InputError(f"offset must be a time of at least 0 s, got {offset}")
    if duration is not None and not 0 <= duration < math.inf:
        raise InputError(f"duration must be None or a time of at least 0 s, got {duration}")
    if isinstance(path, str | os.PathLike):
        os.stat(path)  # librosa's callers catch FileNotFoundError

    with opened(path, sr if res_type in _SOXR_TYPES else None, mono, only_plain) as reader:
        old_rate, new_rate = reader.source_rate, reader.source_rate if sr is None else sr
        count = None if duration is None else int(duration * old_rate)
        samples = reader.read(int((offset or 0) * old_rate), count, dtype, res_type).T
        if only_plain and not len(samples):
            raise Unsupported("there are no samples to read")
    if reader.remark:
        warnings.warn(f"{path}: {reader.remark}", stacklevel=4)
    if res_type in _SCIPY_TYPES and old_rate != new_rate and len(samples):
        samples = _resample_with_scipy(samples, old_rate, new_rate, res_type).astype(dtype, copy=False)
    return (samples[:, 0] if samples.shape[1] == 1 else samples.T), new_rate


# What `patch` gives to librosa. A file that goes to the original is still resampled by the kernel.
load_plain = functools.partial(_load, True)


def _resample_with_scipy(samples: np.ndarray, old_rate: int, new_rate: float, res_type: str) -> np.ndarray:
    import scipy.signal

    check_rates(old_rate, new_rate)
    length = math.ceil(len(samples) * (new_rate / old_rate))
    if res_type != "polyphase":
        return scipy.signal.resample(samples, length)
    if new_rate != int(new_rate):
        raise InputError(f"res_type 'polyphase' needs a whole number for sr, got {new_rate}")
    resampled = scipy.signal.resample_poly(samples, int(new_rate), old_rate)[:length]
    return np.pad(resampled, ((0, length - len(resampled)), (0, 0)))


@drop_in("librosa:resample")
def resample(
    y: np.ndarray,
    *,
    orig_sr: float,
    target_sr: float,
    res_type: str = "soxr_hq",
    fix: bool = True,
    scale: bool = False,
    axis: int = -1,
    **kwargs: Any,
) -> np.ndarray:
    """Changes the sample rate.

    Args:
        y: Samples.
        orig_sr: Their rate.
        target_sr: The new rate.
        res_type: Any but "soxr_hq" needs librosa itself.
        fix: Whether to pad the result to ceil(samples * target_sr / orig_sr).
        scale: Whether to keep the sum of the squares instead of the level.
        axis: The axis of time.
        **kwargs: How `numpy.pad` pads for `fix`.

    Returns:
        The samples at the new rate, in the dtype of `y`.

    Example:
        ```python
        speech = librosa.resample(y, orig_sr=44100, target_sr=16000)
        ```
    """
    require_floats(y, "y")
    if res_type != "soxr_hq":
        raise Unsupported(f"res_type is {res_type!r}")
    if not np.isfinite(y).all():
        raise InputError("the waveform is not finite everywhere")
    if orig_sr == target_sr:
        return y
    ratio = float(target_sr) / orig_sr
    samples = resample_array(y.swapaxes(axis, -1), orig_sr, target_sr)
    missing = math.ceil(y.shape[axis] * ratio) - samples.shape[-1]
    if fix and missing > 0:
        samples = np.pad(samples, [(0, 0)] * (y.ndim - 1) + [(0, missing)], **kwargs)
    if scale:
        samples /= math.sqrt(ratio)
    return samples.swapaxes(axis, -1)
