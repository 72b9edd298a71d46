"""Tells whether the tensors that a plan was made from have changed since."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Changes with every edit that PyTorch records. Whoever keeps it must keep the tensor's memory too."""
    # Tensors made in inference mode do not count their changes.
    return tensor.data_ptr(), tensor.shape, object() if tensor.is_inference() else tensor._version


class Snapshot:
    """PyTorch keeps no record of an edit through `.data` or NumPy, so on the CPU the bytes are compared.

    On a GPU that would make every call wait for the device.
    """

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]
        self._arrays = [part.numpy() for part in self._tensors if part.is_cpu and part.dtype == torch.float32]
        self._checks = [_check_of(array) for array in self._arrays]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copied or pickled module has other tensors."""
        return Snapshot, ()

    def is_current(self) -> bool:
        """Only for tensors whose `identity` is unchanged: otherwise their memory may be gone."""
        for check in self._checks:  # noqa: SIM110  (a generator takes as long as checking a window)
            if not check():
                return False
        return True


def _check_of(array: np.ndarray) -> Callable[[], bool]:
    """A function that tells whether `array` still holds what it holds now."""
    if array.flags.c_contiguous or array.flags.f_contiguous:
        return _native.default_cpu_kernels().snapshot(array if array.flags.c_contiguous else array.T)
    copy = array.tobytes()
    return lambda: array.tobytes() == copy
