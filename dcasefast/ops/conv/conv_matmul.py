"""1x1 and strided convolutions on the CPU, as matrix products over the pixels where they lie."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import host_memory
from ..backend import launcher, runs_cuda_source
from ..batch_norm import can_use_kernels, channels_last, is_unhooked
from ..operator import operator
from .convolution import convolution_dtype, convolved_shape

_FEWEST_CHANNELS = 32
# With fewer output pixels, copying the filters into the products' layout takes most of the time.
_FEWEST_PIXELS = 128


def is_conv_matmul(x: Tensor, conv: nn.Conv2d) -> bool:
    """Whether `conv_matmul` takes this convolution, and runs it faster than torch."""
    return (
        x.is_cpu
        and x.dim() == 4
        and is_unhooked(conv, nn.Conv2d)
        and conv.weight.is_cpu
        and convolution_dtype(x) == x.dtype == conv.weight.dtype == torch.float32
        and (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(conv.padding, str)
        and conv.weight.shape[1] == x.shape[1]
        and min(conv.weight.shape[:2]) >= _FEWEST_CHANNELS
        and min(shape := convolved_shape(x.shape, conv.weight.shape, conv.stride, conv.padding)) > 0
        and shape[0] * shape[2] * shape[3] >= _FEWEST_PIXELS
        and can_use_kernels(x.device)
        and not runs_cuda_source(x.device)
    )


def conv_matmul(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """conv(x) without its bias, channels last. The twin is `conv` itself."""
    return convolve(channels_last(x), channels_last(conv.weight), *conv.stride, *conv.padding)


def _new_output(x: Tensor, filters: Tensor, down: int, across: int, top: int, left: int) -> Tensor:
    shape = convolved_shape(x.shape, filters.shape, (down, across), (top, left))
    return host_memory.empty(x, shape, x.dtype, channels_last=True)


def _conv_matmul(x: Tensor, filters: Tensor, down: int, across: int, top: int, left: int) -> Tensor:
    kernels, queue = launcher(x)
    y = _new_output(x, filters, down, across, top, left)
    kernels.conv_matmul_forward(
        queue, channels_last(x), channels_last(filters), (down, across), (top, left), y
    )
    return y


def _new_gradients(x: Tensor, filters: Tensor, _: Tensor, wanted: list[bool], *__: Any) -> list[Tensor]:
    """An unwanted one is empty."""
    return [
        host_memory.empty(x, like.shape, x.dtype, channels_last=True) if is_wanted else x.new_empty(0)
        for like, is_wanted in zip((x, filters), wanted, strict=True)
    ]


def _conv_matmul_backward(
    x: Tensor, filters: Tensor, grad_y: Tensor, wanted: list[bool], stride: list[int], padding: list[int]
) -> list[Tensor]:
    kernels, queue = launcher(x)
    gradients = _new_gradients(x, filters, grad_y, wanted)
    results = (gradient if gradient.numel() else None for gradient in gradients)
    operands = channels_last(x), channels_last(filters), stride, padding
    kernels.conv_matmul_backward(queue, *operands, channels_last(grad_y), *results)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = list(inputs[2:4]), list(inputs[4:])


def _gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:2])
    gradients = convolve_backward(*ctx.saved_tensors, grad_y, wanted, *ctx.settings)
    grad_x, grad_filters = (
        one if is_wanted else None for one, is_wanted in zip(gradients, wanted, strict=True)
    )
    return grad_x, grad_filters, None, None, None, None


convolve = operator(_conv_matmul, _new_output, save=_save, backward=_gradients)
convolve_backward = operator(_conv_matmul_backward, _new_gradients)
