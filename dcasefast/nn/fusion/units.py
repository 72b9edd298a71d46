"""What a rewritten graph calls. A unit is (conv, bn, pool), with the layers as positions in `modules`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...ops.conv.convolution import convolution_dtype
from ...ops.conv.units import run_units


def run_chain(
    modules: Sequence[Any],
    x: Tensor,
    units: Sequence[tuple[int, int, str]],
    relu: bool = True,
    residual: Any = None,
    in_place: bool = False,
) -> Tensor:
    """Units in a row. `relu` and `residual` are the last one's.

    `in_place` says that the residual was added with +=, which keeps the dtype of the convolution.
    """
    if in_place and isinstance(residual, Tensor) and residual.dtype != (dtype := convolution_dtype(x)):
        residual = residual.to(dtype)
    return run_units(x, [(modules[conv], modules[bn], pool) for conv, bn, pool in units], relu, residual)
