"""What our convolutions need to know about an nn.Conv2d."""

import torch
from torch import Tensor, nn

from .batch_norm import is_unhooked


def convolution_dtype(x: Tensor) -> torch.dtype:
    """The dtype of torch's convolution of `x`, autocast considered."""
    kind = x.device.type
    is_cast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


def keeps_size(x: Tensor, conv: nn.Conv2d) -> bool:
    """Whether conv(x) is a valid, dense 3x3 or 5x5 convolution with stride 1 and size-keeping zero padding."""
    if not is_unhooked(conv, nn.Conv2d) or conv.kernel_size not in ((3, 3), (5, 5)) or x.dim() != 4:
        return False
    margin, weight = conv.kernel_size[0] // 2, conv.weight
    return (
        conv.padding in ((margin, margin), "same")
        and conv.padding_mode == "zeros"
        and conv.stride == conv.dilation == (1, 1)
        and conv.groups == 1
        and weight.shape[1] == x.shape[1]
        and weight.device == x.device
        and x.is_floating_point()
        and (weight.dtype == x.dtype or convolution_dtype(weight) == convolution_dtype(x))
    )
