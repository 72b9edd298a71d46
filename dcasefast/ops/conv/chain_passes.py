"""The convolutions that a training chain's native passes call back for, on dense channels-last maps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import conv_tensor_core as tensor_core

Geometry = tuple[Any, ...]  # stride, padding, dilation, groups
_convolution_backward = torch.ops.aten.convolution_backward.default


def channels_last_strides(shape: Sequence[int]) -> tuple[int, ...]:
    _, channels, height, width = shape
    return height * width * channels, 1, width * channels, channels


class TorchConvolution:
    """The filters have x's dtype, and so has their gradient."""

    def __init__(self, geometry: Geometry) -> None:
        *spacing, groups = geometry
        self._settings: tuple[Any, ...] = None, *spacing, False, (0, 0), groups

    def forward(self, x: Tensor, filters: Tensor) -> Tensor:
        return torch.convolution(x, filters, *self._settings)

    def backward(
        self, x: Tensor, filters: Tensor, grad_y: Tensor, wants_x: bool, onto: Tensor | None
    ) -> tuple[Tensor | None, Tensor]:
        """The gradients of x and of the filters. The first is added to `onto`, if that is given."""
        wanted = wants_x, True, False
        grad_x, grad_filters, _ = _convolution_backward(grad_y, x, filters, *self._settings, wanted)
        if wants_x and onto is not None:
            grad_x = onto.add_(grad_x)
        return grad_x, grad_filters


class Product(TorchConvolution):
    """A 1x1 convolution as products of matrices with a row for each pixel."""

    def __init__(self, geometry: Geometry, x: Sequence[int], y: Sequence[int]) -> None:
        super().__init__(geometry)
        pixels, inputs, outputs = x[0] * x[2] * x[3], x[1], y[1]
        # Each is a shape and its strides.
        self._x, self._y = (x, channels_last_strides(x)), (y, channels_last_strides(y))
        self._x_rows, self._y_rows = ((pixels, inputs), (inputs, 1)), ((pixels, outputs), (outputs, 1))
        self._filter_rows = (outputs, inputs), (inputs, 1)
        self._filter_columns = (inputs, outputs), (1, inputs)

    def forward(self, x: Tensor, filters: Tensor) -> Tensor:
        y = torch.mm(x.as_strided(*self._x_rows), filters.as_strided(*self._filter_columns))
        return y.as_strided(*self._y)

    def backward(
        self, x: Tensor, filters: Tensor, grad_y: Tensor, wants_x: bool, onto: Tensor | None
    ) -> tuple[Tensor | None, Tensor]:
        _, grad_filters = super().backward(x, filters, grad_y, False, None)
        if not wants_x:
            return None, grad_filters
        grad_x = grad_y.new_empty_strided(*self._x) if onto is None else onto
        factors = grad_y.as_strided(*self._y_rows), filters.as_strided(*self._filter_rows)
        grad_x.as_strided(*self._x_rows).addmm_(*factors, beta=int(onto is not None))
        return grad_x, grad_filters


class TimedConvolution:
    """The passes of a step on the tensor cores that are cuDNN's, or have yet to be timed against it."""

    def forward(self, x: Tensor, filters: Tensor) -> Tensor | None:
        """None where our kernel is the faster."""
        return tensor_core.torch_convolve(x, filters) if tensor_core.prefers_cudnn(x, filters) else None

    def filter_gradient(self, x: Tensor, grad_y: Tensor) -> Tensor:
        return tensor_core.filter_gradient(x, grad_y)

    def input_gradient(self, filters: Tensor, grad_y: Tensor) -> Tensor:
        return tensor_core.convolve(grad_y, filters, True)
