"""All that a training chain decides from its layers and shapes, worked out once.

A plan is looked up by every value that the decisions read, and holds no tensor, address or stream. So a
change cannot make one stale: the changed call finds another plan, or none.
"""

import dataclasses
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend import kernels_for
from ..batch_norm import is_altered, tensor_of
from . import conv_tensor_core as tensor_core
from .convolution import Unit, convolution_dtype, convolved_shape, zero_padding
from .route import Kernel, Route

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides
_MOST_PLANS = 2048  # ResNet50 has 13 for each shape of input
_MOMENT_STEP = 128  # each mean and variance is aligned like an allocation of its own

_describe_tensor = operator.attrgetter("__class__", "shape", "dtype", "device", "layout", "requires_grad")
_describe_conv = operator.attrgetter("__class__", "stride", "padding", "dilation", "groups", "padding_mode")
_describe_norm = operator.attrgetter("__class__", "eps", "momentum", "training", "track_running_stats")


class Step(NamedTuple):
    """One unit. Its maps are x, y = conv(x) and out."""

    kernel: Kernel
    geometry: tuple[Any, ...]  # stride, padding, dilation, groups
    eps: float
    momentum: float
    relu: bool
    pool: str
    is_remade: bool  # whether the backward pass makes x again
    x: Layout
    y: Layout
    out: Layout
    filters: Layout
    sizes: tuple[Any, ...]  # Sizes in csrc/bindings/training_chain.cpp
    choices: tensor_core.TrainingKeys


@dataclasses.dataclass
class Plan:
    routes: Sequence[Route]
    steps: Sequence[Step]
    dtype: torch.dtype
    adds_input: bool  # whether the residual is the chain's own input
    moment_count: int
    # The bytes of scratch memory that the kernels have asked for.
    forward_workspace: int = 0
    backward_workspace: int = 0


class Call(NamedTuple):
    """What a plan is looked up by, and the layers' tensors: three of each kind for each unit."""

    key: Hashable
    parameters: list[Tensor]
    buffers: list[Tensor]


_plans: dict[Hashable, Plan] = {}


def describe_call(x: Tensor, units: Sequence[Unit], relu: bool, residual: Any) -> Call:
    """The key holds all that `choose_route` and `training_chain_length` read of the arguments."""
    dtype, parameters, buffers = convolution_dtype(x), list[Tensor](), list[Tensor]()
    key: list[Any] = [kernels_for(x.device), dtype, relu, _describe_tensor(x), residual is x]
    key.append(None if residual is None else _describe_tensor(residual))
    if dtype == torch.float32:
        key.append(torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    for conv, bn, pool in units:
        key += _describe_conv(conv), is_altered(conv), tensor_of(conv, "bias") is None
        key += _describe_norm(bn), is_altered(bn), pool
        parameters += tensor_of(conv, "weight"), tensor_of(bn, "weight"), tensor_of(bn, "bias")
        buffers += tensor_of(bn, "running_mean"), tensor_of(bn, "running_var")
        buffers.append(tensor_of(bn, "num_batches_tracked"))
    tensors = parameters + buffers
    key += map(_describe_tensor, tensors)
    key += map(Tensor.is_contiguous, tensors)
    return Call(tuple(key), parameters, buffers)


def known_plan(call: Call) -> Plan | None:
    return _plans.get(call.key)


def make_plan(
    call: Call, x: Tensor, units: Sequence[Unit], routes: Sequence[Route], relu: bool, residual: Tensor | None
) -> Plan:
    """Plans units that `training_chain_length` has counted, and keeps the plan for calls like this."""
    dtype, shape, steps = convolution_dtype(x), tuple(x.shape), list[Step]()
    all_filters = [tuple(filters.shape) for filters in call.parameters[::3]]
    rooms = [-(-filters[0] // _MOMENT_STEP) * _MOMENT_STEP for filters in all_filters]
    for index, ((conv, bn, pool), filters) in enumerate(zip(units, all_filters, strict=True)):
        padding: Any = zero_padding(conv, filters)
        y = convolved_shape(shape, filters, conv.stride, padding, conv.dilation)
        out = y if pool == "none" else (y[0], y[1], y[2] // 2, y[3] // 2)
        ending = bn.eps, float(bn.momentum or 0), bool(relu or index < len(units) - 1), pool
        mean_at = 2 * sum(rooms[:index])
        places = mean_at, mean_at + rooms[index], 2 * sum(rooms)
        steps.append(
            Step(
                routes[index].kernel,
                (conv.stride, padding, conv.dilation, conv.groups),
                *ending,
                is_remade=index == 1 and steps[0].kernel is Kernel.FIRST_LAYER and steps[0].pool == "none",
                x=_channels_last(shape),
                y=_channels_last(y),
                out=_channels_last(out),
                filters=_contiguous(filters),
                sizes=(str(dtype).removeprefix("torch."), *y, shape[1], *ending, *places),
                choices=tensor_core.training_keys(dtype, shape, y),
            )
        )
        shape = out
    adds_input = residual is x and steps[0].kernel is not Kernel.FIRST_LAYER
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    plan = _plans[call.key] = Plan(routes[: len(units)], steps, dtype, adds_input, 2 * sum(rooms))
    return plan


def _channels_last(shape: tuple[int, ...]) -> Layout:
    _, channels, height, width = shape
    return shape, (height * width * channels, 1, width * channels, channels)


def _contiguous(shape: tuple[int, ...]) -> Layout:
    _, channels, height, width = shape
    return shape, (channels * height * width, height * width, width, 1)
