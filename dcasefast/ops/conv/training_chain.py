"""Units that train on a GPU, as one autograd node whose passes are each one native call.

It launches the kernels that the units' own operators do. Python is slower than those kernels, so a node for
each operator would leave the GPU idle. One node also adds a residual block's two gradients within a product,
and makes the first layer's output again rather than keep it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import interference, is_traced, launcher, runs_cuda_source
from ..batch_norm import channels_last, pool_plain
from ..operator import needs_plain_backward, plain_gradients
from .chain_plan import FIRST_OUTPUT, INPUT, RESIDUAL, Call, Link, Plan, find_plan
from .convolution import Unit
from .kernel_choice import not_ours
from .route import Kernel, taken


def may_be_training_chain(x: Any) -> bool:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    return isinstance(x, Tensor) and runs_cuda_source(x.device) and not interference()


def training_chain(x: Tensor, units: Sequence[Unit], relu: bool, residual: Any) -> tuple[Tensor, int]:
    """The output of as many of the leading units as one chain takes, and their number, which may be 0.

    `relu` and `residual` are the last unit's.
    """
    if not units or not may_be_training_chain(x):
        return x, 0
    convs, norms, pools = zip(*units, strict=True)
    added = None
    if residual is x:
        added, residual = INPUT, None
    elif residual is not None:
        added = RESIDUAL
    call = Call(x, residual, convs, norms, _in_a_row(pools, bool(relu), added))
    plan, tensors = find_plan(call)
    if isinstance(plan, int):
        return training_chain(x, units[:plan], True, None)
    return run_plan(plan, call, tensors), len(units)


@functools.lru_cache(256)
def _in_a_row(pools: tuple[str, ...], relu: bool, residual: int | None) -> tuple[Link, ...]:
    sources = [INPUT, *range(FIRST_OUTPUT, FIRST_OUTPUT + len(pools) - 1)]
    links = [Link(source, None, True, pool) for source, pool in zip(sources, pools, strict=True)]
    return *links[:-1], links[-1]._replace(residual=residual, relu=relu)


def run_plan(plan: Plan, call: Call, tensors: list[Tensor]) -> Tensor:
    """The output for what `find_plan` has found."""
    for conv, route in zip(call.convs, plan.routes, strict=True):
        taken[conv] = route
    x, first = call.x, plan.steps[0]
    if x.dtype != first.x.dtype:
        x = x.to(first.x.dtype)
    x = x.contiguous() if first.kernel is Kernel.FIRST_LAYER else channels_last(x)
    return _Chain.apply(plan, tensors, x, call.residual, *tensors[: 3 * len(plan.steps)])


def _plain_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Those of x, the residual and the parameters."""
    steps, (x, *_, out, _) = ctx.plan.steps, ctx.saved_tensors
    links = [step.link for step in steps]
    adds_residual = links[-1].residual == RESIDUAL
    if adds_residual:
        # The residual was not kept, but the output shows where the ReLU let the sum through.
        gradient = gradient * (out > 0) if links[-1].relu else gradient
        links[-1] = links[-1]._replace(residual=None, relu=False)

    def reference(x: Tensor, *parameters: Tensor) -> Tensor:
        maps: list[Any] = [x, None]
        for index, (step, link) in enumerate(zip(steps, links, strict=True)):
            (filters, weight, bias), source = parameters[index :: len(steps)], maps[link.source]
            y = F.conv2d(source, filters.to(source.dtype), None, *step.geometry)
            y = F.batch_norm(y, None, None, weight, bias, training=True, eps=step.eps)
            if link.residual is not None:
                y = y + maps[link.residual]
            maps.append(pool_plain(y.relu() if link.relu else y, link.pool).to(step.out.dtype))
        return maps[-1]

    grad_x, *of_parameters = plain_gradients(reference, [x, *ctx.parameters], gradient)
    return grad_x, gradient if adds_residual else None, *of_parameters


class _Chain(torch.autograd.Function):
    """The parameters are every unit's filters, then their batch norms' weights, then the biases."""

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, tensors: list[Tensor], x: Tensor, residual: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        kernels, queue = launcher(x)
        out, saved = kernels.chain_forward(
            queue, plan.native, x, residual, tensors, not_ours(x, plan.choices)
        )
        ctx.save_for_backward(*saved)
        ctx.plan, ctx.parameters = plan, parameters
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        if needs_plain_backward(gradient) or is_traced(gradient):
            return None, None, *_plain_gradients(ctx, gradient)
        plan, saved, wants_x = ctx.plan, list(ctx.saved_tensors), ctx.needs_input_grad[2]
        ctx.maybe_clear_saved_tensors()  # so that each unit's maps are freed when it is done
        kernels, queue = launcher(gradient)
        grad_x, grad_residual, of_filters, of_norms = kernels.chain_backward(
            queue, plan.native, saved, saved.clear, gradient, wants_x, not_ours(gradient, plan.choices)
        )
        # Unlike views, these have version counters of their own.
        return (
            None,
            None,
            grad_x,
            grad_residual,
            *of_filters,
            *of_norms.unsafe_split_with_sizes(plan.norm_sizes),
        )
