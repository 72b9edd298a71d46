"""Units that train on a GPU, as one autograd node.

It launches the kernels that the units' own operators do. Python is slower than those kernels, so a node for
each operator would leave the GPU idle. One node also adds a residual block's two gradients within a product,
and makes the first layer's output again rather than keep it: that is the largest activation and the cheapest.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backend import interference, is_traced, runs_cuda_source
from ..batch_norm import channels_last, pool_plain, running_buffers, tensor_of
from ..bn_relu_pool import is_alike
from ..operator import needs_plain_backward, plain_gradients
from . import first_layer
from .chain_passes import Pass, torch_gradients
from .chain_plan import Call, Plan, describe_call, known_plan, make_plan
from .convolution import Unit
from .route import Kernel, Maps, Route, taken

_SAVED_PER_UNIT = 5  # x, the filters as used, y, the weight and the bias. A first layer has more.


def training_chain_length(
    x: Tensor, units: Sequence[Unit], plan: Sequence[tuple[Route, Maps | None]], residual: Any
) -> int:
    """How many of the leading units learn in the usual way on our CUDA kernels. `residual` is the last's."""
    if not plan[0][0].fuses_norm or not may_be_training_chain(x):
        return 0
    for index, ((conv, bn, pool), (route, out)) in enumerate(zip(units, plan, strict=False)):
        if not route.fuses_norm or (index > 0 and route.kernel is Kernel.FIRST_LAYER):
            return index
        if running_buffers(bn, tensor_of(conv, "bias")).mean is None:
            return index
        if not (
            _learns(tensor_of(conv, "weight"))
            and _learns(tensor_of(bn, "weight"))
            and _learns(tensor_of(bn, "bias"))
        ):
            return index
        if (
            index == len(units) - 1
            and residual is not None
            and not (pool == "none" and is_alike(residual, out))
        ):
            return index
    return len(plan)


def may_be_training_chain(x: Any) -> bool:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    return isinstance(x, Tensor) and runs_cuda_source(x.device)


def _learns(parameter: Tensor | None) -> bool:
    return type(parameter) is nn.Parameter and parameter.requires_grad and parameter.dtype == torch.float32


def training_chain(
    x: Tensor, units: Sequence[Unit], routes: Sequence[Route], relu: bool, residual: Tensor | None
) -> Tensor:
    """The output of units that `training_chain_length` has counted. `relu` and `residual` are the last's."""
    call = describe_call(x, units, relu, residual)
    return _run(known_plan(call) or make_plan(call, x, units, routes, relu, residual), call, x, residual)


def repeat_training_chain(x: Tensor, units: Sequence[Unit], relu: bool, residual: Any) -> Tensor | None:
    """The units' output, if `training_chain` has had a call just like this. It chooses no routes."""
    if interference():
        return None
    try:
        call = describe_call(x, units, relu, residual)
        plan = known_plan(call)
    except (AttributeError, RuntimeError, TypeError):  # no chain takes such layers or tensors
        return None
    if plan is None:
        return None
    for unit, route in zip(units, plan.routes, strict=True):
        taken[unit[0]] = route
    return _run(plan, call, x, residual)


def _run(plan: Plan, call: Call, x: Tensor, residual: Tensor | None) -> Tensor:
    if plan.steps[0].kernel is Kernel.FIRST_LAYER:
        x = x.float().contiguous()
    else:
        x = channels_last(x if x.dtype == plan.dtype else x.to(plan.dtype))
    return _Chain.apply(plan, call.buffers, x, None if plan.adds_input else residual, *call.parameters)


def _plain_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Those of x, the residual and the parameters."""
    plan, steps = ctx.plan, ctx.plan.steps
    x, *_, out = ctx.saved_tensors
    if out is not None and steps[-1].relu:
        # The residual was not kept, but the output shows where the ReLU let the sum through.
        gradient, steps = gradient * (out > 0), [*steps[:-1], steps[-1]._replace(relu=False)]

    def reference(x: Tensor, *parameters: Tensor) -> Tensor:
        given = x
        for index, step in enumerate(steps):
            filters, weight, bias = parameters[3 * index : 3 * index + 3]
            y = F.conv2d(x, filters.to(x.dtype), None, *step.geometry)
            y = F.batch_norm(y, None, None, weight, bias, training=True, eps=step.eps)
            x = pool_plain(y.relu() if step.relu else y, step.pool).to(plan.dtype)
        return x + given if plan.adds_input else x

    grad_x, *of_parameters = plain_gradients(reference, [x, *ctx.parameters], gradient)
    return grad_x, None if out is None or plan.adds_input else gradient, *of_parameters


class _Chain(torch.autograd.Function):
    """Python allocates between the launches, so that each map is freed as soon as it has been used."""

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, buffers: list[Tensor], x: Tensor, residual: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        moments = parameters[0].new_empty(plan.moment_count)
        work, last = Pass(moments, plan.forward_workspace), plan.steps[-1]
        residual, saved = x if plan.adds_input else residual, list[Tensor | None]()
        for index, step in enumerate(plan.steps):
            own, running = parameters[3 * index : 3 * index + 3], buffers[3 * index : 3 * index + 3]
            if step.kernel is Kernel.FIRST_LAYER:
                saved += x, own[0], *first_layer.statistics(x, own[0], *running, step.momentum), *own[1:]
                x = first_layer.convolve(*saved, step.eps, step.pool, plan.dtype)
            else:
                saved.append(None if step.is_remade else x)
                filters, y, x = work.forward(step, x, own, running, residual if step is last else None)
                saved += filters, y, *own[1:]
        ctx.save_for_backward(*saved, moments, None if residual is None else x)
        ctx.plan, ctx.parameters, plan.forward_workspace = plan, parameters, max(work.wanted_bytes)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        if needs_plain_backward(gradient) or is_traced(gradient):
            return None, None, *_plain_gradients(ctx, gradient)
        plan, first = ctx.plan, ctx.plan.steps[0]
        *saved, moments, out = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # so that each unit's maps are freed when it is done
        work = Pass(moments, plan.backward_workspace)
        of_parameters: list[Tensor] = []
        grad_residual = None
        for step in reversed(plan.steps):
            wants_x = step is not first or ctx.needs_input_grad[2]
            if step.kernel is Kernel.FIRST_LAYER:
                found = first_layer.convolve_backward(
                    *saved[:2], wants_x, gradient, *saved[2:], step.eps, step.pool
                )
                of_parameters[:0], gradient = found[:3], found[3] if wants_x else None
                break
            x, filters, y, weight, bias = saved[-_SAVED_PER_UNIT:]
            del saved[-_SAVED_PER_UNIT:]
            gradient, grad_added, grad_weight, grad_bias = work.norm_gradients(
                step, y, weight, bias, out, gradient
            )
            if out is not None:
                grad_residual = grad_added
            y = out = None
            if step.is_remade:
                x = first_layer.convolve(*saved, first.eps, first.pool, plan.dtype)
            onto = grad_residual if plan.adds_input and step is first else None
            if step.kernel is Kernel.TENSOR_CORES:
                grad_filters, x = work.filter_gradient(step, x, gradient), None
                gradient = work.input_gradient(step, filters, gradient, onto) if wants_x else None
            else:
                gradient, grad_filters = torch_gradients(step, x, filters, gradient, wants_x, onto)
            of_parameters[:0] = grad_filters, grad_weight, grad_bias
        plan.backward_workspace = max(work.wanted_bytes)
        return None, None, gradient, None if plan.adds_input else grad_residual, *of_parameters
