"""Tells whether the tensors that a plan was made from have changed since."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor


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
        arrays = (part.numpy() for part in self._tensors if part.is_cpu and part.dtype == torch.float32)
        views = (array.T if array.flags.f_contiguous else array for array in arrays)
        self._copies = [(view, bytearray(view.tobytes())) for view in views]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copied or pickled module has other tensors."""
        return Snapshot, ()

    def is_current(self) -> bool:
        """Only for tensors whose `identity` is unchanged: otherwise their memory may be gone."""
        # A bytearray compares by memcmp.
        return all(copy == np.ascontiguousarray(view).data for view, copy in self._copies)
