"""What our convolutions need to know about an nn.Conv2d."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..batch_norm import is_unhooked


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
    axes = zip(shape[2:], filters[2:], stride, padding, dilation, strict=True)
    sizes = ((size + 2 * margin - gap * (taps - 1) - 1) // step + 1 for size, taps, step, margin, gap in axes)
    return shape[0], filters[0], *sizes


def is_size_keeping(conv: nn.Conv2d, in_channels: int, device: torch.device) -> bool:
    """Whether `conv` is a dense 3x3 or 5x5 convolution of such an input, with stride 1 and zero padding."""
    if not is_unhooked(conv, nn.Conv2d) or conv.kernel_size not in ((3, 3), (5, 5)):
        return False
    margin, weight = conv.kernel_size[0] // 2, conv.weight
    return (
        conv.padding in ((margin, margin), "same")
        and conv.padding_mode == "zeros"
        and conv.stride == conv.dilation == (1, 1)
        and conv.groups == 1
        and weight.shape[1] == in_channels
        and weight.device == device
    )


def keeps_size(x: Tensor, conv: nn.Conv2d) -> bool:
    """Whether conv(x) is valid and size-keeping."""
    if x.dim() != 4 or not x.is_floating_point() or not is_size_keeping(conv, x.shape[1], x.device):
        return False
    return conv.weight.dtype == x.dtype or convolution_dtype(conv.weight) == convolution_dtype(x)
