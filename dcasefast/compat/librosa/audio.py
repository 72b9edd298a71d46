"""librosa.load."""

import math
import os
import warnings
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...errors import InputError
from ..peers import drop_in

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
    """A recording's samples and their rate. `path` may also be an open binary file."""
    from ...data.audio import AudioReader
    from ...data.audio.conversion import converted

    if res_type not in _SOXR_TYPES + _SCIPY_TYPES:
        raise InputError(f"res_type must be one of {', '.join(_SOXR_TYPES + _SCIPY_TYPES)}, got {res_type!r}")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise InputError(f"dtype must be float32 or float64, got {np.dtype(dtype)}")
    if not 0 <= (offset or 0) < math.inf:
        raise InputError(f"offset must be a time of at least 0 s, got {offset}")
    if duration is not None and not 0 <= duration < math.inf:
        raise InputError(f"duration must be None or a time of at least 0 s, got {duration}")
    if isinstance(path, str | os.PathLike):
        os.stat(path)  # librosa's callers catch FileNotFoundError
    elif not hasattr(path, "readinto"):
        raise InputError(f"path must be a file name or an open binary file, got {type(path).__name__}")

    with AudioReader(path, sr, mono, refuse_cancelling=False) as reader:
        old_rate, new_rate = reader.source_rate, reader.sample_rate
        count = None if duration is None else int(duration * old_rate)
        raw_blocks = reader.raw_blocks(int((offset or 0) * old_rate), count, dtype)
        rate = new_rate if res_type in _SOXR_TYPES else old_rate
        blocks = converted(raw_blocks, old_rate, rate, mono, dtype, res_type)
        samples = np.concatenate([np.empty((0, 1 if mono else reader.source_channels), dtype), *blocks])
    if reader.remark:
        warnings.warn(f"{path}: {reader.remark}", stacklevel=2)
    if res_type in _SCIPY_TYPES and old_rate != new_rate and len(samples):
        samples = _resample_with_scipy(samples, old_rate, new_rate, res_type).astype(dtype, copy=False)
    return (samples[:, 0] if samples.shape[1] == 1 else samples.T), new_rate


def _resample_with_scipy(samples: np.ndarray, old_rate: int, new_rate: float, res_type: str) -> np.ndarray:
    import scipy.signal

    length = math.ceil(len(samples) * (new_rate / old_rate))
    if res_type != "polyphase":
        return scipy.signal.resample(samples, length)
    if new_rate != int(new_rate):
        raise InputError(f"res_type 'polyphase' needs a whole number for sr, got {new_rate}")
    resampled = scipy.signal.resample_poly(samples, int(new_rate), old_rate)[:length]
    return np.pad(resampled, ((0, length - len(resampled)), (0, 0)))
