"""From samples as files hold them to the float32 rows that the other kernels read."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native


def _kernels() -> ModuleType:
    kernels = _native.cpu_kernels()
    # Tests may put the CUDA kernels in the CPU's place, and those read no files.
    return kernels if hasattr(kernels, "pcm_to_floats") else _native.load("cpu_baseline")


def fill_floats(out: NDArray[np.float32], samples: NDArray[Any]) -> None:
    """Writes (channels, samples) at a full scale of 1, or their mean if `out` has only one row.

    `samples` holds int16, int32, float32 or float64, with any strides.
    """
    _kernels().pcm_to_floats(samples, out)


def float_rows(samples: NDArray[Any], mono: bool = False) -> NDArray[np.float32]:
    """What `fill_floats` writes, as a new array."""
    out = np.empty((1 if mono else len(samples), samples.shape[1]), np.float32)
    fill_floats(out, samples)
    return out


def unpack_24_bit(packed: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Little-endian samples of three bytes, each in the top of an int32."""
    out = np.empty(len(packed) // 3, np.int32)
    _kernels().unpack_24_bit(packed, out)
    return out
