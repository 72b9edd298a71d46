"""Runs units on the kernels that their routes name, several at once where a kernel can."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..activations import NONE, RELU, activate_plain
from ..batch_norm import channels_last, pool_plain, tensor_of
from ..bn_activation import bn_activation
from ..bn_relu_pool import bn_relu_pool, fused_bn_relu_pool
from .conv_matmul import conv_matmul
from .conv_tensor_core import tensor_core_unit
from .convolution import Stage, Unit
from .first_layer import first_layer
from .pointwise import pointwise, pointwise_plain
from .route import Kernel, Route, plan_routes
from .stage_chain import excite_plain, stage_chain, stage_chain_length
from .training_chain import may_be_training_chain, training_chain
from .winograd import learns, winograd_chain, winograd_chain_length


def run_units(x: Tensor, units: Sequence[Unit], relu: bool = True, residual: Any = None) -> Tensor:
    """pool(relu(bn(conv(x)))) for each unit in turn. `relu` and `residual` are the last unit's."""
    x, count = training_chain(x, units, relu, residual)
    stages = [Stage(conv, bn, pool, RELU) for conv, bn, pool in units[count:]]
    if stages and not relu:
        stages[-1] = Stage(*units[-1], NONE)
    return run_stages(x, stages, residual)


def run_stages(x: Tensor, stages: Sequence[Stage], residual: Any = None) -> Tensor:
    """Each stage in turn. The last adds `residual` after its batch norm."""
    routes: Sequence[Route] = ()
    while stages:
        x, count = _train_some(x, stages, residual)
        if not count:
            routes = routes or plan_routes(x, stages, residual is not None)
            x, count = _run_planned(x, stages, routes, residual)
        stages, routes = stages[count:], routes[count:]
    return x


def _train_some(x: Tensor, stages: Sequence[Stage], residual: Any) -> tuple[Tensor, int]:
    """The output of as many of the leading stages as a GPU's training chain takes, and their number."""
    if not may_be_training_chain(x) or not (units := _leading_units(stages)):
        return x, 0
    return training_chain(x, units, *_ending(stages, len(units), residual))


def _run_planned(
    x: Tensor, stages: Sequence[Stage], routes: Sequence[Route], residual: Any
) -> tuple[Tensor, int]:
    """The output of one or more of the leading stages, and their number."""
    if _only_we_keep_the_input(x, stages[0], routes[0]):
        x = x.clone()
    if count := stage_chain_length(routes):
        return stage_chain(x, stages[:count], routes, residual if count == len(stages) else None), count
    if units := _leading_units(stages):
        return _run_some(x, units, routes[: len(units)], *_ending(stages, len(units), residual))
    return _run_other_stage(x, stages[0], routes[0]), 1


def _ending(stages: Sequence[Stage], count: int, residual: Any) -> tuple[bool, Any]:
    """Whether the first `count` stages end in a ReLU, and what they add before it."""
    return stages[count - 1].activation == RELU, residual if count == len(stages) else None


def _leading_units(stages: Sequence[Stage]) -> list[Unit]:
    """The stages that end in a ReLU, and then at most one that has no activation."""
    units: list[Unit] = []
    for conv, bn, pool, activation, excite in stages:
        if bn is None or excite is not None or activation not in (RELU, NONE):
            break
        units.append((conv, bn, pool))
        if activation == NONE:
            break
    return units


def _run_some(
    x: Tensor, units: Sequence[Unit], routes: Sequence[Route], relu: bool, residual: Any
) -> tuple[Tensor, int]:
    """The output of as many of the leading units as one kernel chain takes, and their number."""
    if count := _winograd_length(x, units, routes, residual):
        return winograd_chain(x, units[:count], relu or count < len(units)), count
    ending = (relu, residual) if len(units) == 1 else (True, None)
    return _run_unit(x, units[0], routes[0], *ending), 1


def _run_other_stage(x: Tensor, stage: Stage, route: Route) -> Tensor:
    """One without a batch norm, with an activation other than ReLU, or with a gate."""
    conv, bn, pool, activation, excite = stage
    if bn is None:
        if route.kernel is Kernel.STOCK:
            return conv(x)
        y, bias = _convolve(x, conv, route.kernel), tensor_of(conv, "bias")
        return y if bias is None else y + bias[:, None, None]
    if activation in (RELU, NONE):
        x = _run_unit(x, (conv, bn, pool), route, activation == RELU, None)
    elif route.kernel is Kernel.STOCK:
        x = bn_activation(conv(x), bn, activation)
    elif route.kernel in (Kernel.WINOGRAD, Kernel.TENSOR_CORES):
        y, count = training_chain(x, [(conv, bn, pool)], False, None)
        x = activate_plain(y if count else _run_unit(x, (conv, bn, pool), route, False, None), activation)
    else:
        x = bn_activation(_convolve(x, conv, route.kernel), bn, activation, tensor_of(conv, "bias"))
    return x if excite is None else excite_plain(x, excite)


def _only_we_keep_the_input(x: Tensor, stage: Stage, route: Route) -> bool:
    """Stock layers do not keep a frozen convolution's input for backward, so callers may overwrite it."""
    if route.kernel not in (Kernel.FIRST_LAYER, Kernel.WINOGRAD) or not torch.is_grad_enabled():
        return False
    assert stage.bn is not None
    return not x.requires_grad and not stage.conv.weight.requires_grad and learns(stage.conv, stage.bn)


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
        if residual is None:
            return winograd_chain(x, [unit], relu)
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
