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
from ..batch_norm import Running, channels_last, is_fusable, is_unhooked, new_map, running_buffers
from ..bn_relu_pool import normalise, normalise_backward, statistics
from ..operator import refuse_second_derivative
from . import conv_tensor_core as tensor_core
from . import first_layer
from .convolution import convolution_dtype, convolved_shape, is_size_keeping
from .winograd import Unit

_FIRST_LAYER, _TENSOR_CORES, _PRODUCT, _STOCK = range(4)
_SAVED_PER_UNIT = 7


class _Step(NamedTuple):
    route: int
    geometry: tuple[Any, ...]  # stride, padding, dilation, groups
    eps: float
    relu: bool
    pool: str
    is_remade: bool  # whether the backward pass makes this unit's input again


def try_training_chain(
    x: Tensor, units: Sequence[Unit], relu: bool = True, residual: Tensor | None = None
) -> Tensor | None:
    """The units' output, or None unless all of them learn in the usual way and our CUDA kernels take them.

    `relu` and `residual` are the last unit's.
    """
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and runs_cuda_source(x.device)):
        return None
    if type(x) is not Tensor or x.dim() != 4 or not x.is_floating_point() or not units:
        return None
    dtype, device, shape = convolution_dtype(x), x.device, tuple(x.shape)
    if convolution_dtype(units[0][0].weight) != dtype:
        return None
    steps: list[_Step] = []
    buffers, parameters = list[Running](), list[Tensor]()
    for conv, bn, pool in units:
        if not is_unhooked(conv, nn.Conv2d) or not (result := _result_shape(conv, shape)):
            return None
        if not is_fusable(bn, result, dtype, x, pool) or not bn.affine:
            return None
        running, own = running_buffers(bn, conv.bias), (conv.weight, bn.weight, bn.bias)
        if running.mean is None or not all(_learns(parameter, device) for parameter in own):
            return None
        is_last = len(steps) == len(units) - 1
        may_be_first = not steps and (not is_last or (relu and residual is None))
        route = _route(conv, shape, dtype, device, may_be_first)
        is_remade = bool(steps) and steps[-1].route == _FIRST_LAYER and steps[-1].pool == "none"
        geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        steps.append(_Step(route, geometry, bn.eps, relu or not is_last, pool, is_remade))
        buffers.append(running)
        parameters += own
        shape = result if pool == "none" else (*result[:2], result[2] // 2, result[3] // 2)
    if residual is not None and not (
        pool == "none" and (residual.shape, residual.dtype, residual.device) == (shape, dtype, device)
    ):
        return None
    adds_input = residual is x and steps[0].route != _FIRST_LAYER
    x = x.float().contiguous() if steps[0].route == _FIRST_LAYER else channels_last(x.to(dtype))
    return _Chain.apply(steps, buffers, dtype, adds_input, x, None if adds_input else residual, *parameters)


def _learns(parameter: Tensor, device: torch.device) -> bool:
    return (
        type(parameter) is nn.Parameter
        and parameter.requires_grad
        and parameter.dtype == torch.float32
        and parameter.device == device
    )


def _result_shape(conv: nn.Conv2d, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    filters = conv.weight.shape
    if isinstance(conv.padding, str) or conv.padding_mode != "zeros" or shape[1] != filters[1] * conv.groups:
        return None
    result = convolved_shape(shape, filters, conv.stride, conv.padding, conv.dilation)
    return result if min(result[2:]) > 0 else None


def _route(
    conv: nn.Conv2d, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, may_be_first: bool
) -> int:
    if conv.kernel_size == conv.stride == (1, 1) and conv.padding == (0, 0) and conv.groups == 1:
        # By default cuDNN may use TF32 and a matrix product may not, which is several times slower.
        uses_tf32 = dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        return _STOCK if uses_tf32 else _PRODUCT
    if not is_size_keeping(conv, shape[1], device):
        return _STOCK
    if may_be_first and shape[1] <= first_layer.MAX_IN_CHANNELS:
        return _FIRST_LAYER
    return _TENSOR_CORES if tensor_core.suits_tensor_cores(conv, shape[3], dtype, device) else _STOCK


def _rows(tensor: Tensor) -> Tensor:
    """A channels-last map's pixels, or 1x1 filters, as a matrix."""
    columns = tensor.shape[1]
    return tensor.as_strided((tensor.numel() // columns, columns), (columns, 1))


def _convolve(step: _Step, x: Tensor, filters: Tensor, running: Running) -> tuple[Tensor, ...]:
    """The filters as used, the result (for the first layer, its patches' moments), its mean and variance."""
    if step.route == _FIRST_LAYER:
        return filters, *first_layer.statistics(x, filters, *running)
    if step.route == _TENSOR_CORES:
        return filters, *tensor_core.convolve_with_statistics(x, filters, *running)
    filters = filters.to(x.dtype, memory_format=torch.channels_last)
    if step.route == _PRODUCT:
        y = new_map(x, len(filters))
        torch.mm(_rows(x), _rows(filters).t(), out=_rows(y))
    else:
        y = channels_last(F.conv2d(x, filters, None, *step.geometry))
    return filters, y, *statistics(y, *running)


def _filter_gradient(step: _Step, x: Tensor, filters: Tensor, grad_y: Tensor) -> Tensor:
    if step.route == _TENSOR_CORES:
        return tensor_core.filter_gradient(x, grad_y)
    return x.new_empty(filters.shape, dtype=torch.float32).copy_(_stock_gradient(step, x, filters, grad_y, 1))


def _input_gradient(
    step: _Step, x: Tensor | None, filters: Tensor, grad_y: Tensor, onto: Tensor | None
) -> Tensor:
    """Adds it to `onto`, if that is given. Only torch's convolution needs `x`."""
    if step.route == _PRODUCT:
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
            if step.route == _FIRST_LAYER:
                x = first_layer.convolve(x, filters, y, *moments, *affine, step.eps, step.pool, dtype)
            else:
                added = residual if index == len(steps) - 1 else None
                x = normalise(y, *moments, *affine, step.eps, True, step.relu, step.pool, added)
        ctx.save_for_backward(*saved, None if residual is None else x)
        ctx.settings = steps, dtype, adds_input
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("training_chain")
        steps, dtype, adds_input = ctx.settings
        *saved, out = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # so that each unit's maps are freed when it is done
        of_parameters: list[Tensor] = []
        grad_residual = None
        for step in reversed(steps):
            x, filters, y, *norm = saved[-_SAVED_PER_UNIT:]
            del saved[-_SAVED_PER_UNIT:]
            wants_x = bool(saved) or ctx.needs_input_grad[4]
            if step.route == _FIRST_LAYER:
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
            x = x if step.route == _STOCK else None
            onto = grad_residual if adds_input and not saved else None
            gradient = _input_gradient(step, x, filters, gradient, onto) if wants_x else None
        return None, None, None, None, gradient, None if adds_input else grad_residual, *of_parameters
