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
_SILENT_RUN = 512  # samples


class _Silence(Exception):
    """Stops a reading that has to start again with soxr."""


def _holds_silence(rows: np.ndarray) -> bool:
    """Whether (..., samples) holds a run of zeros. Any of twice `_SILENT_RUN` is found.

    There a resampler gives nothing but its own rounding noise, which features such as the spectral centroid
    and chroma scale up to their full range. Only soxr itself then gives librosa's numbers.
    """
    count = rows.shape[-1] // _SILENT_RUN
    runs = rows[..., : count * _SILENT_RUN].reshape(*rows.shape[:-1], count, _SILENT_RUN)
    candidates = runs[..., 0] == 0
    return bool(candidates.any()) and not runs[candidates].any(axis=-1).all()


def _stop_at_silence(block: np.ndarray) -> np.ndarray:
    if _holds_silence(block.T):
        raise _Silence
    return block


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

    def read(quality: str) -> tuple[np.ndarray, Any]:
        with opened(path, sr if res_type in _SOXR_TYPES else None, mono, only_plain) as reader:
            rate = reader.source_rate
            start, count = int((offset or 0) * rate), None if duration is None else int(duration * rate)
            watch = _stop_at_silence if quality == "soxr_hq" and reader.sample_rate != rate else None
            samples = reader.read(start, count, dtype, quality, watch).T
            if only_plain and not len(samples):
                raise Unsupported("there are no samples to read")
        return samples, reader

    try:
        samples, reader = read(res_type)
    except _Silence:
        samples, reader = read("HQ")  # soxr's own name for it
    old_rate, new_rate = reader.source_rate, reader.source_rate if sr is None else sr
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
    rows = y.swapaxes(axis, -1)
    if _holds_silence(rows):
        import soxr

        check_rates(orig_sr, target_sr)
        samples = np.apply_along_axis(soxr.resample, -1, rows, orig_sr, target_sr, "HQ")
    else:
        samples = resample_array(rows, orig_sr, target_sr)
    missing = math.ceil(y.shape[axis] * ratio) - samples.shape[-1]
    if fix and missing > 0:
        samples = np.pad(samples, [(0, 0)] * (y.ndim - 1) + [(0, missing)], **kwargs)
    if scale:
        samples /= math.sqrt(ratio)
    return samples.swapaxes(axis, -1)
