"""Convolution, batch norm, ReLU and pooling as one unit, over the parameters of stock layers."""

from collections.abc import Iterable

from torch import Tensor, nn

from ..errors import InputError
from ..ops.conv.convolution import Unit
from ..ops.conv.units import run_units


def conv_unit(
    x: Tensor,
    conv: nn.Conv2d,
    bn: nn.BatchNorm2d,
    pool: str = "none",
    relu: bool = True,
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `pool(relu(bn(conv(x)) + residual))` on the fastest kernels that take these layers.

    Results, gradients and running statistics are those of the stock layers, up to rounding. Layers with
    hooks, and any others that no kernel takes, are called as they are.

    Args:
        x: Maps of shape (batch, channels, height, width), with any strides.
        conv: Any convolution.
        bn: Its batch norm.
        pool: "none", or 2x2 "avg" or "max", which drop an odd last row or column.
        relu: Whether to apply the ReLU.
        residual: What to add before the ReLU.

    Returns:
        The pooled maps. The kernels write them channels last.

    Example:
        >>> conv, bn = torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.BatchNorm2d(8)
        >>> x = torch.randn(2, 8, 20, 16)
        >>> conv_unit(x, conv, bn, "avg", residual=x).shape
        torch.Size([2, 8, 10, 8])
    """
    _check_pool(pool)
    return run_units(x, [(conv, bn, pool)], relu, residual)


def conv_chain(x: Tensor, units: Iterable[Unit]) -> Tensor:
    """Runs units one after another, each with its ReLU, in less time and memory than one at a time.

    Args:
        x: Maps of shape (batch, channels, height, width), with any strides.
        units: A `(conv, bn, pool)` for each unit, as `conv_unit` takes them.

    Returns:
        The last unit's output.

    Example:
        >>> layers = ConvBNReLUPool(1, 16, pool="none"), ConvBNReLUPool(16, 16)
        >>> conv_chain(torch.randn(2, 1, 20, 16), [(one.conv, one.bn, one.pool) for one in layers]).shape
        torch.Size([2, 16, 10, 8])
    """
    listed = list(units)
    for _, _, pool in listed:
        _check_pool(pool)
    return run_units(x, listed)


class ConvBNReLUPool(nn.Module):
    """A size-keeping convolution, batch norm, ReLU and 2x2 pooling. Its state is `conv.*` and `bn.*`.

    It takes maps of shape (batch, in_channels, height, width), and returns what `conv_unit` does.

    Args:
        in_channels: The input's channels.
        out_channels: The output's channels.
        kernel_size: The filters' height and width, an odd number.
        pool: "none", "avg" or "max".
        bias: Whether the convolution has a bias.

    Example:
        >>> ConvBNReLUPool(1, 64)(torch.randn(2, 1, 100, 64)).shape
        torch.Size([2, 64, 50, 32])
    """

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
