"""1x1 and strided convolutions on the CPU, as matrix products over the pixels where they lie."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .. import host_memory
from ..backend import launcher
from ..batch_norm import channels_last
from ..operator import operator, plain_gradients
from .convolution import convolved_shape, zero_padding


def conv_matmul(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """conv(x) without its bias, channels last. The reference is `conv` itself."""
    filters = conv.weight
    padding = zero_padding(conv, filters.shape)
    assert padding is not None
    return convolve(channels_last(x), channels_last(filters), *conv.stride, *padding)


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


def _plain_gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    def reference(x: Tensor, filters: Tensor) -> Tensor:
        return F.conv2d(x, filters, None, *ctx.settings)

    return *plain_gradients(reference, ctx.saved_tensors, grad_y), None, None, None, None


convolve = operator(
    _conv_matmul, _new_output, save=_save, backward=_gradients, plain_backward=_plain_gradients
)
convolve_backward = operator(_conv_matmul_backward, _new_gradients)
