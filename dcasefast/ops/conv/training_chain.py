"""Units that train on a GPU, as one autograd node.

It launches the kernels that the units' own operators do. Python is slower than those kernels, so a node for
each operator would leave the GPU idle. One node also adds a residual block's two gradients within a product,
and makes the first layer's output again rather than keep it: that is the largest activation and the cheapest.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backend import runs_cuda_source
from ..batch_norm import (
    Normalisation,
    Running,
    channels_last,
    new_map,
    normalise_plain,
    running_buffers,
    tensor_of,
)
from ..bn_relu_pool import is_alike, normalise, normalise_backward, statistics
from ..operator import needs_plain_backward, plain_gradients
from . import conv_tensor_core as tensor_core
from . import first_layer
from .convolution import Unit, convolution_dtype, zero_padding
from .route import Kernel, Maps, Route

_SAVED_PER_UNIT = 7


class _Step(NamedTuple):
    kernel: Kernel
    geometry: tuple[Any, ...]  # stride, padding, dilation, groups
    eps: float
    relu: bool
    pool: str
    is_remade: bool  # whether the backward pass makes this unit's input again


def training_chain_length(
    x: Tensor, units: Sequence[Unit], plan: Sequence[tuple[Route, Maps | None]], residual: Any
) -> int:
    """How many of the leading units learn in the usual way on our CUDA kernels. `residual` is the last's."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return 0
    if not plan[0][0].fuses_norm or not runs_cuda_source(x.device):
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


def _learns(parameter: Tensor | None) -> bool:
    return type(parameter) is nn.Parameter and parameter.requires_grad and parameter.dtype == torch.float32


def training_chain(
    x: Tensor, units: Sequence[Unit], routes: Sequence[Route], relu: bool, residual: Tensor | None
) -> Tensor:
    """The output of units that `training_chain_length` has counted. `relu` and `residual` are the last's."""
    steps: list[_Step] = []
    buffers, parameters = list[Running](), list[Tensor]()
    for (conv, bn, pool), route in zip(units, routes, strict=False):
        filters = tensor_of(conv, "weight")
        is_remade = bool(steps) and steps[-1].kernel is Kernel.FIRST_LAYER and steps[-1].pool == "none"
        geometry = conv.stride, zero_padding(conv, filters.shape), conv.dilation, conv.groups
        steps.append(
            _Step(route.kernel, geometry, bn.eps, relu or len(steps) < len(units) - 1, pool, is_remade)
        )
        buffers.append(
            Running(
                tensor_of(bn, "running_mean"),
                tensor_of(bn, "running_var"),
                tensor_of(bn, "num_batches_tracked"),
                bn.momentum or 0.0,
            )
        )
        parameters += filters, tensor_of(bn, "weight"), tensor_of(bn, "bias")
    dtype, has_first_layer = convolution_dtype(x), steps[0].kernel is Kernel.FIRST_LAYER
    adds_input = residual is x and not has_first_layer
    x = x.float().contiguous() if has_first_layer else channels_last(x.to(dtype))
    return _Chain.apply(steps, buffers, dtype, adds_input, x, None if adds_input else residual, *parameters)


def _rows(tensor: Tensor) -> Tensor:
    """A channels-last map's pixels, or 1x1 filters, as a matrix."""
    columns = tensor.shape[1]
    return tensor.as_strided((tensor.numel() // columns, columns), (columns, 1))


def _convolve(step: _Step, x: Tensor, filters: Tensor, running: Running) -> tuple[Tensor, ...]:
    """The filters as used, the result (for the first layer, its patches' moments), its mean and variance."""
    if step.kernel is Kernel.FIRST_LAYER:
        return filters, *first_layer.statistics(x, filters, *running)
    if step.kernel is Kernel.TENSOR_CORES:
        return filters, *tensor_core.convolve_with_statistics(x, filters, *running)
    filters = filters.to(x.dtype, memory_format=torch.channels_last)
    if step.kernel is Kernel.PRODUCT:
        y = new_map(x, len(filters))
        torch.mm(_rows(x), _rows(filters).t(), out=_rows(y))
    else:
        y = channels_last(F.conv2d(x, filters, None, *step.geometry))
    return filters, y, *statistics(y, *running)


def _filter_gradient(step: _Step, x: Tensor, filters: Tensor, grad_y: Tensor) -> Tensor:
    if step.kernel is Kernel.TENSOR_CORES:
        return tensor_core.filter_gradient(x, grad_y)
    return x.new_empty(filters.shape, dtype=torch.float32).copy_(_stock_gradient(step, x, filters, grad_y, 1))


def _input_gradient(
    step: _Step, x: Tensor | None, filters: Tensor, grad_y: Tensor, onto: Tensor | None
) -> Tensor:
    """Adds it to `onto`, if that is given. Only torch's convolution needs `x`."""
    if step.kernel is Kernel.PRODUCT:
        gradient = new_map(grad_y, filters.shape[1]) if onto is None else onto
        _rows(gradient).addmm_(_rows(grad_y), _rows(filters), beta=int(onto is not None))
        return gradient
    if x is None:
        gradient = tensor_core.convolve(grad_y, filters, True)
    else:
        gradient = _stock_gradient(step, x, filters, grad_y, 0)
    return gradient if onto is None else onto.add_(gradient)


def _stock_gradient(step: _Step, x: Tensor, filters: Tensor, grad_y: Tensor, which: int) -> Tensor:
    *spacing, groups = step.geometry
    return torch.ops.aten.convolution_backward.default(
        grad_y, x, filters, None, *spacing, False, (0, 0), groups, (which == 0, which == 1, False)
    )[which]


def _plain_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Those of x, the residual and the parameters."""
    steps, dtype, adds_input = ctx.settings
    *saved, out = ctx.saved_tensors
    if out is not None and steps[-1].relu:
        # The residual was not kept, but the output shows where the ReLU let the sum through.
        gradient, steps = gradient * (out > 0), [*steps[:-1], steps[-1]._replace(relu=False)]

    def reference(x: Tensor, *parameters: Tensor) -> Tensor:
        given = x
        for index, step in enumerate(steps):
            filters, weight, bias = parameters[3 * index : 3 * index + 3]
            mean, variance = saved[_SAVED_PER_UNIT * index + 3 : _SAVED_PER_UNIT * index + 5]
            y = F.conv2d(x, filters.to(x.dtype), None, *step.geometry)
            norm = Normalisation(mean, variance, weight, bias, step.eps)
            x = normalise_plain(y, norm, True, step.relu, step.pool).to(dtype)
        return x + given if adds_input else x

    grad_x, *of_parameters = plain_gradients(reference, [saved[0], *ctx.parameters], gradient)
    return grad_x, None if out is None or adds_input else gradient, *of_parameters


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        steps: list[_Step],
        buffers: list[Running],
        dtype: torch.dtype,
        adds_input: bool,
        x: Tensor,
        residual: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        residual, saved = x if adds_input else residual, list[Tensor | None]()
        for index, step in enumerate(steps):
            filters, *affine = parameters[3 * index : 3 * index + 3]
            filters, y, *moments = _convolve(step, x, filters, buffers[index])
            saved += None if step.is_remade else x, filters, y, *moments, *affine
            if step.kernel is Kernel.FIRST_LAYER:
                x = first_layer.convolve(x, filters, y, *moments, *affine, step.eps, step.pool, dtype)
            else:
                added = residual if index == len(steps) - 1 else None
                x = normalise(y, *moments, *affine, step.eps, True, step.relu, step.pool, added)
        ctx.save_for_backward(*saved, None if residual is None else x)
        ctx.settings, ctx.parameters = (steps, dtype, adds_input), parameters
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        if needs_plain_backward(gradient):
            return None, None, None, None, *_plain_gradients(ctx, gradient)
        steps, dtype, adds_input = ctx.settings
        *saved, out = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # so that each unit's maps are freed when it is done
        of_parameters: list[Tensor] = []
        grad_residual = None
        for step in reversed(steps):
            x, filters, y, *norm = saved[-_SAVED_PER_UNIT:]
            del saved[-_SAVED_PER_UNIT:]
            wants_x = bool(saved) or ctx.needs_input_grad[4]
            if step.kernel is Kernel.FIRST_LAYER:
                found = first_layer.convolve_backward(
                    x, filters, wants_x, gradient, y, *norm, step.eps, step.pool
                )
                of_parameters[:0], gradient = found[:3], found[3] if wants_x else None
                break
            gradient, *found = normalise_backward(
                y, out, gradient, *norm, step.eps, True, step.relu, step.pool
            )
            if out is not None:
                grad_residual = found.pop()
            y = out = None
            if step.is_remade:
                x = first_layer.convolve(*saved, steps[0].eps, steps[0].pool, dtype)
            of_parameters[:0] = _filter_gradient(step, x, filters, gradient), *found
            x = x if step.kernel is Kernel.TORCH else None
            onto = grad_residual if adds_input and not saved else None
            gradient = _input_gradient(step, x, filters, gradient, onto) if wants_x else None
        return None, None, None, None, gradient, None if adds_input else grad_residual, *of_parameters
