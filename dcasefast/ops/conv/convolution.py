"""What our convolutions need to know about an nn.Conv2d."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..activations import Activation

# A convolution, its batch norm, and the pooling after their ReLU: "none", "avg" or "max".
Unit = tuple[nn.Conv2d, nn.BatchNorm2d, str]


class Excite(NamedTuple):
    """Squeeze and excite: x * gate(expand(activation(reduce(x's mean over each image))))."""

    reduce: nn.Conv2d
    activation: Activation
    expand: nn.Conv2d
    gate: Activation


class Stage(NamedTuple):
    """A unit with any ending: excite(pool(activation(bn(conv(x))))).

    Pooling and a residual go only with ReLU or no activation. Without `bn`, it is the convolution alone.
    """

    conv: nn.Conv2d
    bn: nn.BatchNorm2d | None
    pool: str
    activation: Activation
    excite: Excite | None = None


def convolution_dtype(x: Tensor) -> torch.dtype:
    """The dtype of torch's convolution of `x`, autocast considered."""
    kind = x.device.type
    is_cast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


def convolved_shape(
    shape: Sequence[int],
    filters: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1, 1),
) -> tuple[int, ...]:
    """The result's shape. A size is below 1 where the filters do not fit."""
    height = (shape[2] + 2 * padding[0] - dilation[0] * (filters[2] - 1) - 1) // stride[0] + 1
    width = (shape[3] + 2 * padding[1] - dilation[1] * (filters[3] - 1) - 1) // stride[1] + 1
    return shape[0], filters[0], height, width


def padding_and_shape(
    conv: nn.Conv2d, shape: Sequence[int], filters: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The zeros above and on the left, and the result's shape. None if the layer's settings are unusual."""
    stride, dilation = conv.stride, conv.dilation
    if not is_pair(stride, 1) or not is_pair(dilation, 1):
        return None
    if type(conv) is nn.Conv2d:
        padding = zero_padding(conv, filters)
        return (
            None if padding is None else (padding, convolved_shape(shape, filters, stride, padding, dilation))
        )
    # timm's Conv2dSame.
    sizes = [-(-shape[2 + axis] // stride[axis]) for axis in (0, 1)]
    reach = [
        (sizes[axis] - 1) * stride[axis] + (filters[2 + axis] - 1) * dilation[axis] + 1 for axis in (0, 1)
    ]
    return tuple(max(reach[axis] - shape[2 + axis], 0) // 2 for axis in (0, 1)), (
        shape[0],
        filters[0],
        *sizes,
    )


def zero_padding(conv: nn.Conv2d, filters: Sequence[int]) -> tuple[int, ...] | None:
    """The rows and columns of zeros on each side, or None for padding of another kind."""
    padding = conv.padding
    if conv.padding_mode != "zeros":
        return None
    if not isinstance(padding, str):
        return padding if is_pair(padding, 0) else None
    if padding == "valid":
        return 0, 0
    if padding == "same" and conv.stride == conv.dilation == (1, 1) and filters[2] % 2 == filters[3] % 2 == 1:
        return filters[2] // 2, filters[3] // 2
    return None


def is_pair(setting: object, least: int) -> bool:
    """Whether a stride, padding or dilation is still as nn.Conv2d stores it, and valid."""
    return isinstance(setting, tuple) and len(setting) == 2 and setting[0] >= least and setting[1] >= least
