"""All that a training chain decides from its layers and shapes, worked out once."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..activations import NONE, RELU
from ..backend import kernels_for
from ..batch_norm import running_buffers, tensor_of
from ..bn_relu_pool import is_alike
from . import conv_tensor_core as tensor_core
from .chain_passes import Geometry, Product, TimedConvolution, TorchConvolution, channels_last_strides
from .convolution import Stage, convolution_dtype, convolved_shape, zero_padding
from .remembering import remembered
from .route import Kernel, Maps, Route, choose_route, input_problem

# A chain's maps are numbered: its input, a residual from outside it, then each unit's output.
INPUT, RESIDUAL, FIRST_OUTPUT = range(3)
_MOMENT_STEP = 128  # each mean and variance is aligned like an allocation of its own


class Link(NamedTuple):
    """A unit's place in its chain: pool(relu(bn(conv(source)) + residual)), with maps by number."""

    source: int
    residual: int | None
    relu: bool
    pool: str


class Call(NamedTuple):
    """Each unit's output is read by a later one, but the last, which is the result."""

    x: Tensor
    residual: Any
    convs: Sequence[nn.Conv2d]
    norms: Sequence[nn.BatchNorm2d]
    links: tuple[Link, ...]


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Step(NamedTuple):
    """One unit, as csrc/bindings/training_chain.cpp reads it. Its maps are x, y = conv(x) and out."""

    link: Link
    kernel: Kernel
    geometry: Geometry
    convolution: TorchConvolution | TimedConvolution | None
    choices: tensor_core.TrainingKeys
    eps: float
    momentum: float
    is_remade: bool  # whether the backward pass makes x again
    x: Layout
    y: Layout
    out: Layout
    filters: Layout
    rounded_filters: Layout  # as torch's convolution gets them
    vector: Layout  # the batch norm's weight or bias
    # Where the mean and variance start among the chain's, and likewise the gradients of the weight and bias.
    places: tuple[int, int, int, int]


class Plan(NamedTuple):
    routes: Sequence[Route]
    steps: Sequence[Step]
    native: Any
    norm_sizes: Sequence[int]  # of every weight, then of every bias
    choices: Sequence[str]  # the passes that cuDNN may be faster at


_plans: dict[Hashable, Plan | int] = {}


def find_plan(call: Call) -> tuple[Plan | int, list[Tensor]]:
    """The plan, and the layers' tensors. Where no chain takes every unit: how many of the first it takes."""

    def decide() -> Plan | int:
        routes, maps = _leading_routes(call)
        return _make_plan(call, routes, maps) if len(routes) == len(call.links) else len(routes)

    plan, tensors = remembered(_plans, decide, (call.x, call.residual), call.convs, call.norms, call.links)
    return plan or 0, tensors


def _leading_routes(call: Call) -> tuple[list[Route], list[Any]]:
    """Those of the leading units that learn in the usual way on our kernels, and the maps by number."""
    x, routes = call.x, list[Route]()
    if input_problem(x):
        return [], []
    maps: list[Any] = [Maps(tuple(x.shape), convolution_dtype(x), x.device), call.residual]
    for conv, bn, link in zip(call.convs, call.norms, call.links, strict=True):
        stage = Stage(conv, bn, link.pool, RELU if link.relu else NONE)
        route, out = choose_route(maps[link.source], stage, link.residual is not None)
        if not route.fuses_norm or not _learns(conv, bn):
            break
        # A first layer takes x in another form than other units do.
        if routes and route.kernel is Kernel.FIRST_LAYER:
            break
        if routes and routes[0].kernel is Kernel.FIRST_LAYER and INPUT in (link.source, link.residual):
            break
        if link.residual is not None and (link.pool != "none" or not _adds(call, maps, link.residual, out)):
            break
        routes.append(route)
        maps.append(out)
    return routes, maps


def _learns(conv: nn.Conv2d, bn: nn.BatchNorm2d) -> bool:
    if running_buffers(bn, tensor_of(conv, "bias")).mean is None:
        return False
    parameters = tensor_of(conv, "weight"), tensor_of(bn, "weight"), tensor_of(bn, "bias")
    return all(
        type(one) is nn.Parameter and one.requires_grad and one.dtype == torch.float32 for one in parameters
    )


def _adds(call: Call, maps: Sequence[Any], residual: int, out: Maps | None) -> bool:
    """Whether a kernel can add the map with this number to `out`."""
    if residual >= FIRST_OUTPUT:
        return bool(maps[residual] == out)
    return is_alike(call.x if residual == INPUT else call.residual, out)


def _make_plan(call: Call, routes: Sequence[Route], maps: Sequence[Maps]) -> Plan:
    dtype, steps = maps[INPUT].dtype, list[Step]()
    widths = [out.shape[1] for out in maps[FIRST_OUTPUT:]]
    moment_places = [
        0,
        *itertools.accumulate(-(-width // _MOMENT_STEP) * _MOMENT_STEP for width in 2 * widths),
    ]
    gradient_places = [0, *itertools.accumulate(2 * widths)]
    # A first layer's output is the largest map unless it is pooled, and the cheapest to make again.
    remakes = routes[0].kernel is Kernel.FIRST_LAYER and call.links[0].pool == "none"
    for index, (conv, bn, link) in enumerate(zip(call.convs, call.norms, call.links, strict=True)):
        kernel, x, filters = routes[index].kernel, tuple(maps[link.source].shape), tuple(conv.weight.shape)
        padding: Any = zero_padding(conv, filters)
        geometry = conv.stride, padding, conv.dilation, conv.groups
        y, second = convolved_shape(x, filters, conv.stride, padding, conv.dilation), len(widths) + index
        steps.append(
            Step(
                link,
                kernel,
                geometry,
                _convolution(kernel, geometry, x, y),
                tensor_core.training_keys(dtype, x, y),
                bn.eps,
                float(bn.momentum or 0),
                is_remade=remakes and link.source == FIRST_OUTPUT,
                x=_contiguous(x) if kernel is Kernel.FIRST_LAYER else _channels_last(x, dtype),
                y=_channels_last(y, dtype),
                out=_channels_last(tuple(maps[FIRST_OUTPUT + index].shape), dtype),
                filters=_contiguous(filters),
                rounded_filters=_channels_last(filters, dtype),
                vector=_contiguous(filters[:1]),
                places=(
                    moment_places[index],
                    moment_places[second],
                    gradient_places[index],
                    gradient_places[second],
                ),
            )
        )
    taps, kernels = steps[0].filters.strides[0], kernels_for(call.x.device)
    assert kernels is not None
    moments, gradients = _contiguous((moment_places[-1],)), _contiguous((gradient_places[-1],))
    native = kernels.Chain(steps, moments, _contiguous((1 + taps, taps), torch.float64), gradients)
    choices = [key for step in steps if step.kernel is Kernel.TENSOR_CORES for key in step.choices]
    return Plan(routes, steps, native, 2 * widths, choices)


# Steps that are alike share these objects, so that a pass finds them in the processor's cache.
@functools.lru_cache(256)
def _convolution(
    kernel: Kernel, geometry: Geometry, x: tuple[int, ...], y: tuple[int, ...]
) -> TorchConvolution | TimedConvolution | None:
    if kernel is Kernel.FIRST_LAYER:
        return None
    if kernel is Kernel.TENSOR_CORES:
        return TimedConvolution()
    return Product(geometry, x, y) if kernel is Kernel.PRODUCT else TorchConvolution(geometry)


@functools.lru_cache(256)
def _channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    return Layout(shape, channels_last_strides(shape), dtype)


@functools.lru_cache(256)
def _contiguous(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Layout:
    return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)
