"""A chain of units through Winograd convolutions on the CPU. Its reference is the chain of stock layers.

Training stores each convolution's output and nothing else: the next convolution applies batch norm, ReLU
and pooling as it reads. Inference applies them as it writes. A first layer is never stored at all.
"""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import host_memory
from ..backend import Queue, kernels_for
from ..batch_norm import (
    Normalisation,
    affine,
    channels_last,
    mean_gradient,
    new_channel_pair,
    new_map,
    normalise_plain,
    running_normalisation,
    tensor_of,
    track,
    uses_batch_statistics,
)
from ..operator import operator, plain_gradients
from .convolution import Unit
from .first_layer import MAX_IN_CHANNELS, new_moments


def winograd_chain_length(x: Tensor, units: Sequence[Unit]) -> int:
    """How many of the leading units can share a chain: those that learn, and normalise, in the same way."""
    is_differentiated, chain_mode = x.requires_grad, None
    for index, (conv, bn, _) in enumerate(units):
        is_differentiated = is_differentiated or learns(conv, bn)
        mode = (uses_batch_statistics(bn), tensor_of(conv, "weight").requires_grad, is_differentiated)
        if index == 0:
            chain_mode = mode
        if mode != chain_mode:
            return index
    return len(units)


def winograd_chain(x: Tensor, units: Sequence[Unit], relu: bool = True) -> Tensor:
    """pool(relu(bn(conv(x)))) for each unit in turn, channels last. `relu` is for the last unit only."""
    batch_statistics = uses_batch_statistics(units[0][1])
    filters = [tensor_of(conv, "weight") for conv, _, _ in units]
    norms: list[Tensor] = []
    for (conv, bn, _), weight in zip(units, filters, strict=True):
        if batch_statistics:
            norms += affine(bn, tensor_of(conv, "bias"), x, weight.shape[0])
        else:
            norms += running_normalisation(bn, tensor_of(conv, "bias"))[:4]
    settings = ([bn.eps for _, bn, _ in units], " ".join([pool for _, _, pool in units]), relu)
    x = x.contiguous() if x.shape[1] <= MAX_IN_CHANNELS else channels_last(x)
    if not batch_statistics and not (torch.is_grad_enabled() and (x.requires_grad or learns(*units[0][:2]))):
        return infer(x, filters, norms, *settings)
    out, *kept = convolve(x, filters, norms, *settings)
    if batch_statistics:
        count, height, width = x.shape[0], x.shape[2], x.shape[3]
        for index, (conv, bn, pool) in enumerate(units):
            mean, variance = kept[len(units) + 2 * index : len(units) + 2 * index + 2]
            track(bn, tensor_of(conv, "bias"), mean, variance, count * height * width)
            if pool != "none":
                height, width = height // 2, width // 2
        if out.requires_grad and not torch.compiler.is_compiling():
            # Checkpointing stops its second pass at the last tensor saved for backward. Stock layers have
            # updated their statistics again by then, so one more is saved after our update.
            x.new_empty(0, requires_grad=True).exp()
    return out


def learns(conv: nn.Conv2d, bn: nn.BatchNorm2d) -> bool:
    return any(
        value is not None and value.requires_grad
        for value in (
            tensor_of(conv, "weight"),
            tensor_of(conv, "bias"),
            tensor_of(bn, "weight"),
            tensor_of(bn, "bias"),
        )
    )


# The operators take each unit's filters, and in one list its norm: (weight, bias) to use the batch's
# statistics, or else (mean, variance, weight, bias). `pools` has a word for each unit. Training keeps each
# unit's y (for a first layer, its patches' moments), then any means and variances.


class _Stage(NamedTuple):
    filters: Tensor
    norm: Normalisation
    relu: bool
    pool: str


def _stages(
    filters: list[Tensor],
    norms: list[Tensor],
    eps: list[float],
    pools: str,
    relu: bool,
    statistics: Sequence[Tensor] = (),
) -> Iterator[_Stage]:
    for index, (weight, pool) in enumerate(zip(filters, pools.split(), strict=True)):
        pair = slice(2 * index, 2 * index + 2)
        values = [*statistics[pair], *norms[pair]] if statistics else norms[4 * index : 4 * index + 4]
        dense = (
            weight if _is_channels_last(weight) and weight.shape[1] > MAX_IN_CHANNELS else weight.contiguous()
        )
        yield _Stage(
            dense, Normalisation._make([*values, eps[index]]), relu or index < len(filters) - 1, pool
        )


def _is_channels_last(filters: Tensor) -> bool:
    return not filters.is_contiguous() and filters.is_contiguous(memory_format=torch.channels_last)


def _map_shapes(
    x: Tensor, filters: list[Tensor], pools: str
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Each unit's shape before and after pooling."""
    batch, _, height, width = x.shape
    for weight, pool in zip(filters, pools.split(), strict=True):
        before = (batch, weight.shape[0], height, width)
        if pool != "none":
            height, width = height // 2, width // 2
        yield before, (batch, weight.shape[0], height, width)


def _new_map(x: Tensor, shape: Sequence[int], brief: bool = False) -> Tensor:
    return host_memory.empty(x, shape, torch.float32, channels_last=True, brief=brief)


def _launcher(x: Tensor) -> tuple[ModuleType, Queue]:
    kernels = kernels_for(x.device)
    assert kernels is not None
    return kernels, (0, 0, lambda size: host_memory.empty(x, [-(-size // 4)], torch.float32, brief=True))


def _first_input(x: Tensor, first: _Stage, moments: Tensor | None) -> tuple[Any, ...]:
    """What the first Winograd convolution reads, as the kernels take it: x, or a first layer over it."""
    if x.shape[1] > MAX_IN_CHANNELS:
        return (channels_last(x),)
    return x.contiguous(), first.filters, moments, first.norm, first.pool


def _inputs(x: Tensor, stages: list[_Stage], kept: list[Tensor]) -> list[tuple[Any, ...]]:
    """What each unit's convolution reads in training. A first layer has nothing here."""
    first = _first_input(x, stages[0], kept[0] if len(kept) > len(stages) else None)
    outputs = [(y, stage.norm, stage.pool) for stage, y in zip(stages, kept, strict=False)]
    return [first, *outputs] if x.shape[1] > MAX_IN_CHANNELS else [(), first, *outputs[1:]]


def _winograd_inference(
    x: Tensor, filters: list[Tensor], norms: list[Tensor], eps: list[float], pools: str, relu: bool
) -> Tensor:
    kernels, queue = _launcher(x)
    stages = list(_stages(filters, norms, eps, pools, relu))
    shapes = [shape for _, shape in _map_shapes(x, filters, pools)]
    source = _first_input(x, stages[0], None)
    for index in range(x.shape[1] <= MAX_IN_CHANNELS, len(stages)):
        out = _new_map(x, shapes[index], brief=index < len(stages) - 1)
        kernels.winograd_inference(queue, source, *stages[index], out)
        source = (out,)
    return out


def _new_output(
    x: Tensor, filters: list[Tensor], norms: list[Tensor], eps: list[float], pools: str, relu: bool
) -> Tensor:
    return _new_map(x, list(_map_shapes(x, filters, pools))[-1][1])


def _new_results(
    x: Tensor, filters: list[Tensor], norms: list[Tensor], eps: list[float], pools: str, relu: bool
) -> list[Tensor]:
    """The output, then what is kept."""
    results = [_new_output(x, filters, norms, eps, pools, relu)]
    for weight, (shape, _) in zip(filters, _map_shapes(x, filters, pools), strict=True):
        results.append(
            new_moments(weight).zero_() if weight.shape[1] <= MAX_IN_CHANNELS else _new_map(x, shape)
        )
    if len(norms) == 2 * len(filters):
        results += [value for weight in filters for value in new_channel_pair(x, weight.shape[0])]
    return results


def _winograd_chain(
    x: Tensor, filters: list[Tensor], norms: list[Tensor], eps: list[float], pools: str, relu: bool
) -> list[Tensor]:
    kernels, queue = _launcher(x)
    out, *kept = _new_results(x, filters, norms, eps, pools, relu)
    statistics = kept[len(filters) :]
    stages = list(_stages(filters, norms, eps, pools, relu, statistics))
    for stage, source, y in zip(stages, _inputs(x, stages, kept), kept, strict=False):
        measured = (stage.norm.mean, stage.norm.variance, None, None, None, 0.0) if statistics else None
        if source:
            kernels.winograd_forward(queue, source, stage.filters, y, measured)
        elif measured:
            kernels.first_layer_statistics(queue, x.contiguous(), stage.filters, y, measured)
    kernels.bn_relu_pool_forward(queue, y, stage.norm, stage.relu, stage.pool, None, out)
    return [out, *kept]


def _new_gradients(
    x: Tensor, filters: list[Tensor], wants_x: bool, wants_filters: bool, *_: Any
) -> list[Tensor]:
    """For each unit those of its filters (empty if unwanted), weight and bias; then that of x, if wanted."""
    gradients = []
    for weight in filters:
        if weight.shape[1] <= MAX_IN_CHANNELS:
            gradients.append(x.new_empty(weight.shape))
        elif wants_filters:
            gradients.append(host_memory.empty(x, weight.shape, torch.float32, _is_channels_last(weight)))
        else:
            gradients.append(x.new_empty(0))
        gradients += new_channel_pair(x, weight.shape[0])
    return [*gradients, new_map(x, x.shape[1])] if wants_x else gradients


def _winograd_chain_backward(
    x: Tensor,
    filters: list[Tensor],
    wants_x: bool,
    wants_filters: bool,
    grad_out: Tensor,
    kept: list[Tensor],
    norms: list[Tensor],
    eps: list[float],
    pools: str,
    relu: bool,
) -> list[Tensor]:
    kernels, queue = _launcher(x)
    # A hook on saved tensors may hand them back in another layout.
    kept = [channels_last(value) if value.dim() == 4 else value for value in kept]
    statistics = kept[len(filters) :]
    stages = list(_stages(filters, norms, eps, pools, relu, statistics))
    sources = _inputs(x, stages, kept)
    gradients = _new_gradients(x, filters, wants_x, wants_filters)
    triples = [gradients[3 * index : 3 * index + 3] for index in range(len(stages))]
    gradient: Tensor | None = channels_last(grad_out)
    for index in reversed(range(0 if sources[0] else 1, len(stages))):
        stage, source, y = stages[index], sources[index], kept[index]
        if index == 0:
            grad_input = gradients[-1] if wants_x else None
        else:
            shape = (y.shape[0], stage.filters.shape[1], *y.shape[2:])
            grad_input = _new_map(x, shape, brief=True) if sources[index - 1] else None
        unit = (stage.filters, y, stage.norm, stage.relu, stage.pool, bool(statistics), gradient)
        own = (triples[index][0] if wants_filters else None, *triples[index][1:])
        # Each pass also gives the gradients of the batch norm before it, which the next pass starts from.
        kernels.winograd_backward(
            queue, source, *unit, own, index < len(stages) - 1, grad_input, triples[index - 1]
        )
        gradient = grad_input
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, filters, norms, *ctx.settings = inputs
    ctx.counts = len(filters), len(filters) + len(norms)
    ctx.wants_x, ctx.wants_filters = x.requires_grad, filters[0].requires_grad
    ctx.save_for_backward(x, *filters, *norms, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Any, ...]:
    x, *saved = ctx.saved_tensors
    if grad_outputs[0] is None:
        return _no_gradients(ctx)
    units, parameters = ctx.counts
    filters, norms, kept = saved[:units], saved[units:parameters], saved[parameters:]
    found = convolve_backward(
        x, filters, ctx.wants_x, ctx.wants_filters, grad_outputs[0], kept, norms, *ctx.settings
    )
    grad_norms: list[Tensor | None] = []
    for index, eps in enumerate(ctx.settings[0]):
        grad_weight, grad_bias = found[3 * index + 1 : 3 * index + 3]
        if len(norms) == 4 * units:
            mean, variance, weight, bias = norms[4 * index : 4 * index + 4]
            grad_norms += (
                mean_gradient(
                    mean.requires_grad, Normalisation(mean, variance, weight, bias, eps), grad_bias
                ),
                None,
            )
        grad_norms += grad_weight, grad_bias
    grad_filters = found[: 3 * units : 3] if ctx.wants_filters else [None] * units
    return found[-1] if ctx.wants_x else None, grad_filters, grad_norms, None, None, None


def _no_gradients(ctx: Any) -> tuple[Any, ...]:
    units, parameters = ctx.counts
    return None, [None] * units, [None] * (parameters - units), None, None, None


def _plain_gradients(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Any, ...]:
    if grad_outputs[0] is None:
        return _no_gradients(ctx)
    (units, parameters), (eps, pools, relu) = ctx.counts, ctx.settings
    saved = ctx.saved_tensors
    statistics = saved[1 + parameters + units :]

    def reference(x: Tensor, *values: Tensor) -> Tensor:
        for stage in _stages(list(values[:units]), list(values[units:]), eps, pools, relu, statistics):
            y = F.conv2d(x, stage.filters, padding="same")
            x = normalise_plain(y, stage.norm, bool(statistics), stage.relu, stage.pool)
        return x

    grad_x, *found = plain_gradients(reference, saved[: 1 + parameters], grad_outputs[0])
    return grad_x, found[:units], found[units:], None, None, None


infer = operator(_winograd_inference, _new_output)
convolve = operator(
    _winograd_chain, _new_results, save=_save, backward=_gradients, plain_backward=_plain_gradients
)
convolve_backward = operator(_winograd_chain_backward, _new_gradients)
