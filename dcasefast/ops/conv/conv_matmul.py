"""1x1 and strided convolutions on the CPU, as matrix products over the pixels where they lie."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import host_memory
from ..backend import has_kernels, is_traced, launcher, runs_cuda_source
from ..batch_norm import channels_last
from ..operator import operator, plain_gradients
from .convolution import convolution_dtype, convolved_shape, zero_padding

_FEWEST_ROWS = 128


def conv_matmul(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """conv(x) without its bias, channels last. The reference is `conv` itself."""
    filters = conv.weight
    padding = zero_padding(conv, filters.shape)
    assert padding is not None
    return convolve(channels_last(x), channels_last(filters), *conv.stride, *padding)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F.linear, on our products for many rows on a CPU: torch's BLAS may run at half their rate."""
    is_ours = (
        x.is_cpu
        and x.dtype == weight.dtype == bias.dtype == convolution_dtype(x) == torch.float32
        and x.numel() >= _FEWEST_ROWS * x.shape[-1] > 0
        and not is_traced(x)
        and has_kernels(x.device)
        and not runs_cuda_source(x.device)
    )
    if not is_ours:
        return F.linear(x, weight, bias)
    pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    y = convolve(channels_last(pixels), weight[:, :, None, None], 1, 1, 0, 0)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1) + bias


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
