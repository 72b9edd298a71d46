"""Runs units on the kernels that their routes name, several at once where a kernel can."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..batch_norm import channels_last, pool_plain, tensor_of
from ..bn_relu_pool import bn_relu_pool, fused_bn_relu_pool
from .conv_matmul import conv_matmul
from .conv_tensor_core import tensor_core_unit
from .convolution import Unit
from .first_layer import first_layer
from .pointwise import pointwise, pointwise_plain
from .route import Kernel, Route, plan_routes
from .training_chain import training_chain, training_chain_length
from .winograd import learns, winograd_chain, winograd_chain_length


def run_units(x: Tensor, units: Sequence[Unit], relu: bool = True, residual: Any = None) -> Tensor:
    """pool(relu(bn(conv(x)))) for each unit in turn. `relu` and `residual` are the last unit's."""
    plan: list[Any] = []
    while units:
        plan = plan or plan_routes(x, units, relu and residual is None)
        routes = [route for route, _ in plan]
        if _only_we_keep_the_input(x, units[0], routes[0]):
            x = x.clone()
        if count := training_chain_length(x, units, plan, residual):
            ending = (relu, residual) if count == len(units) else (True, None)
            x = training_chain(x, units[:count], routes, *ending)
        elif count := _winograd_length(x, units, routes, residual):
            x = winograd_chain(x, units[:count], relu or count < len(units))
        else:
            count = 1
            ending = (relu, residual) if len(units) == 1 else (True, None)
            x = _run_unit(x, units[0], routes[0], *ending)
        units, plan = units[count:], plan[count:]
    return x


def _only_we_keep_the_input(x: Tensor, unit: Unit, route: Route) -> bool:
    """Stock layers do not keep a frozen convolution's input for backward, so callers may overwrite it."""
    if route.kernel not in (Kernel.FIRST_LAYER, Kernel.WINOGRAD) or not torch.is_grad_enabled():
        return False
    return not x.requires_grad and not unit[0].weight.requires_grad and learns(unit[0], unit[1])


def _winograd_length(x: Tensor, units: Sequence[Unit], routes: Sequence[Route], residual: Any) -> int:
    """A chain adds no residual. A first layer may lead it, unless the input's gradient is wanted."""
    count, most = 0, min(len(routes), len(units) if residual is None else len(units) - 1)
    has_first_layer = routes[0].kernel is Kernel.FIRST_LAYER and not x.requires_grad
    while count < most and (routes[count].kernel is Kernel.WINOGRAD or (count == 0 and has_first_layer)):
        count += 1
    if count > 1:
        count = winograd_chain_length(x, units[:count])
    return 0 if count == 1 and has_first_layer else count


def _run_unit(x: Tensor, unit: Unit, route: Route, relu: bool, residual: Any) -> Tensor:
    conv, bn, pool = unit
    if route.kernel is Kernel.STOCK:
        return bn_relu_pool(conv(x), bn, pool, relu, residual)
    if route.kernel is Kernel.FIRST_LAYER:
        return first_layer(x, conv, bn, pool)
    if route.kernel is Kernel.TENSOR_CORES:
        return tensor_core_unit(x, conv, bn, pool, relu, residual)
    if route.kernel is Kernel.WINOGRAD:
        out = winograd_chain(x, [(conv, bn, "none")], relu=False) + residual
        return pool_plain(out.relu_() if relu else out, pool)
    finish = fused_bn_relu_pool if route.fuses_norm else bn_relu_pool
    return finish(_convolve(x, conv, route.kernel), bn, pool, relu, residual, tensor_of(conv, "bias"))


def _convolve(x: Tensor, conv: nn.Conv2d, kernel: Kernel) -> Tensor:
    """conv(x) without its bias."""
    if kernel is Kernel.MATMUL:
        return conv_matmul(x, conv)
    weight = tensor_of(conv, "weight")
    if kernel is Kernel.TORCH:
        # Torch copies filters to the map's layout on every call, which for a small map is the larger copy.
        keeps_filters = (
            x.is_cpu and x.numel() < weight.numel() and weight.shape[2:] != (1, 1) and weight.is_contiguous()
        )
        return conv._conv_forward(x.contiguous() if keeps_filters else channels_last(x), weight, None)
    pixels = x if conv.stride == (1, 1) else x[:, :, :: conv.stride[0], :: conv.stride[1]]
    return pointwise(pixels, weight) if kernel is Kernel.POINTWISE else pointwise_plain(pixels, weight)
