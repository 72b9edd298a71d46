"""Convolution, batch norm, ReLU and pooling as one unit, over the parameters of stock layers."""

from collections.abc import Iterable

from torch import Tensor, nn

from ..errors import InputError
from ..ops.batch_norm import can_use_kernels, channels_last, is_unhooked, pool_plain
from ..ops.bn_relu_pool import bn_relu_pool
from ..ops.conv.conv_tensor_core import is_tensor_core_unit, tensor_core_unit
from ..ops.conv.first_layer import first_layer, is_first_layer
from ..ops.conv.training_chain import try_training_chain
from ..ops.conv.winograd import Unit, chain_length, winograd_chain


def conv_unit(
    x: Tensor,
    conv: nn.Conv2d,
    bn: nn.BatchNorm2d,
    pool: str = "none",
    relu: bool = True,
    residual: Tensor | None = None,
) -> Tensor:
    """pool(relu(bn(conv(x)) + residual)) for any such layers. `pool` is "none", or 2x2 "avg" or "max"."""
    _check_pool(pool)
    if (out := try_training_chain(x, [(conv, bn, pool)], relu, residual)) is not None:
        return out
    if relu and residual is None and is_first_layer(x, conv, bn, pool):
        return first_layer(x, conv, bn, pool)
    if is_tensor_core_unit(x, conv, bn, pool):
        return tensor_core_unit(x, conv, bn, pool, relu, residual)
    if chain_length(x, [(conv, bn, pool)]):
        if residual is None:
            return winograd_chain(x, [(conv, bn, pool)], relu)
        out = winograd_chain(x, [(conv, bn, "none")], relu=False) + residual
        return pool_plain(out.relu_() if relu else out, pool)
    if not is_unhooked(conv, nn.Conv2d) or x.dim() != 4 or not can_use_kernels(x.device):
        return bn_relu_pool(conv(x), bn, pool, relu, residual)
    weight = conv.weight
    # Torch copies filters to the map's layout on every call, which for a small map is the larger copy.
    keeps_filters = (
        x.is_cpu and x.numel() < weight.numel() and conv.kernel_size != (1, 1) and weight.is_contiguous()
    )
    y = conv._conv_forward(x.contiguous() if keeps_filters else channels_last(x), weight, None)
    return bn_relu_pool(y, bn, pool, relu, residual, conv.bias)


def conv_chain(x: Tensor, units: Iterable[Unit]) -> Tensor:
    """Runs (conv, bn, pool) units one after another, each with its ReLU."""
    remaining = list(units)
    for _, _, pool in remaining:
        _check_pool(pool)
    if (out := try_training_chain(x, remaining)) is not None:
        return out
    while remaining:
        if length := chain_length(x, remaining):
            x, remaining = winograd_chain(x, remaining[:length]), remaining[length:]
        else:
            x = conv_unit(x, *remaining.pop(0))
    return x


class ConvBNReLUPool(nn.Module):
    """A size-keeping convolution, batch norm, ReLU and 2x2 pooling. Its state is `conv.*` and `bn.*`."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, pool: str = "avg", bias: bool = False
    ) -> None:
        super().__init__()
        _check_pool(pool)
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise InputError(f"kernel_size must be odd and positive, got {kernel_size}")
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=bias)
        self.bn = nn.BatchNorm2d(out_channels)
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:
        return conv_unit(x, self.conv, self.bn, self.pool)

    def extra_repr(self) -> str:
        return f"pool={self.pool!r}"


def _check_pool(pool: str) -> None:
    if pool not in ("none", "avg", "max"):
        raise InputError(f"pool must be 'none', 'avg' or 'max', got {pool!r}")
