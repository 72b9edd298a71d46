"""What a rewritten graph calls. A unit is (conv, bn, pool), with the layers as positions in `modules`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.bn_relu_pool import bn_relu_pool
from ...ops.conv.conv_matmul import conv_matmul, is_conv_matmul
from ...ops.conv.convolution import convolution_dtype
from ...ops.conv.pointwise import pointwise
from ...ops.conv.training_chain import try_training_chain
from ..conv import conv_chain, conv_unit

Unit = tuple[int, int, str]
# On a CPU, torch's convolution reorders its weights on every call. On small maps that is most of its time.
_MOST_PRODUCT_PIXELS = 1024


def run_units(modules: Sequence[Any], x: Tensor, units: Sequence[Unit]) -> Tensor:
    """Units in a row, each with its ReLU."""
    if (out := try_training_chain(x, _layers(modules, units))) is not None:
        return out
    chain = []
    for unit in units:
        conv, bn, pool = unit
        if not _is_pointwise_or_strided(modules[conv]):
            chain.append((modules[conv], modules[bn], pool))
        else:
            x, chain = run_unit(modules, conv_chain(x, chain), unit, True), []
    return conv_chain(x, chain)


def run_block(modules: Sequence[Any], x: Tensor, units: Sequence[Unit], in_place: bool) -> Tensor:
    """Units in a row, of which the last adds `x` before its ReLU."""
    if (out := try_training_chain(x, _layers(modules, units), True, x)) is not None:
        return out
    return run_unit(modules, run_units(modules, x, units[:-1]), units[-1], True, x, in_place)


def _layers(modules: Sequence[Any], units: Sequence[Unit]) -> list[Any]:
    return [(modules[conv], modules[bn], pool) for conv, bn, pool in units]


def run_unit(
    modules: Sequence[Any], x: Tensor, unit: Unit, relu: bool, residual: Any = None, in_place: bool = False
) -> Tensor:
    """`in_place` says that the residual was added with +=, which keeps the dtype of the convolution."""
    conv, bn, pool = modules[unit[0]], modules[unit[1]], unit[2]
    if residual is not None:
        residual = torch.as_tensor(residual, dtype=convolution_dtype(x) if in_place else None)
    if _is_pointwise_or_strided(conv) and is_conv_matmul(x, conv):
        return bn_relu_pool(conv_matmul(x, conv), bn, pool, relu, residual, conv.bias)
    if not _is_small_product(x, conv):
        return conv_unit(x, conv, bn, pool, relu, residual)
    pixels = x if conv.stride == (1, 1) else x[:, :, :: conv.stride[0], :: conv.stride[1]]
    return bn_relu_pool(pointwise(pixels, conv.weight), bn, pool, relu, residual, conv.bias)


def _is_pointwise_or_strided(conv: nn.Conv2d) -> bool:
    return conv.kernel_size == (1, 1) or conv.stride != (1, 1)


def _is_small_product(x: Tensor, conv: nn.Conv2d) -> bool:
    if not (conv.kernel_size == (1, 1) and conv.padding == (0, 0) and conv.groups == 1):
        return False
    pixels = x.numel() // conv.in_channels // (conv.stride[0] * conv.stride[1])
    return x.is_cpu and x.dim() == 4 and pixels <= _MOST_PRODUCT_PIXELS
