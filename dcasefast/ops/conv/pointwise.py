"""A 1x1 convolution of a small map on the CPU, where torch spends most of its time reordering the filters."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .. import host_memory
from ..backend import launcher
from ..batch_norm import channels_last, new_map
from ..operator import operator, plain_gradients

CHANNEL_STEP = 64  # both channel counts are multiples of this


def pointwise_plain(x: Tensor, filters: Tensor) -> Tensor:
    return F.linear(x.permute(0, 2, 3, 1), filters.flatten(1)).permute(0, 3, 1, 2)


def pointwise(x: Tensor, filters: Tensor) -> Tensor:
    """F.conv2d(x, filters) for filters of shape (out_channels, in_channels, 1, 1), channels last."""
    return convolve(channels_last(x), filters)


def _new_output(x: Tensor, filters: Tensor) -> Tensor:
    return new_map(x, filters.shape[0])


def _pointwise(x: Tensor, filters: Tensor) -> Tensor:
    kernels, queue = launcher(x)
    y = _new_output(x, filters)
    kernels.pointwise_forward(queue, channels_last(x), filters.contiguous(), y)
    return y


def _new_gradients(x: Tensor, filters: Tensor, _: Tensor, wants_x: bool, wants_filters: bool) -> list[Tensor]:
    """An unwanted one is empty."""
    return [
        new_map(x, x.shape[1]) if wants_x else x.new_empty(0),
        host_memory.empty(x, filters.shape if wants_filters else (0,), x.dtype),
    ]


def _pointwise_backward(
    x: Tensor, filters: Tensor, grad_y: Tensor, wants_x: bool, wants_filters: bool
) -> list[Tensor]:
    kernels, queue = launcher(x)
    gradients = _new_gradients(x, filters, grad_y, wants_x, wants_filters)
    wanted = (gradient if gradient.numel() else None for gradient in gradients)
    kernels.pointwise_backward(queue, channels_last(x), filters.contiguous(), channels_last(grad_y), *wanted)
    return gradients


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    gradients = convolve_backward(*ctx.saved_tensors, grad_y, *ctx.needs_input_grad)
    return tuple(one if wanted else None for one, wanted in zip(gradients, ctx.needs_input_grad, strict=True))


def _plain_gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(plain_gradients(F.conv2d, ctx.saved_tensors, grad_y))


convolve = operator(_pointwise, _new_output, save=_save, backward=_gradients, plain_backward=_plain_gradients)
convolve_backward = operator(_pointwise_backward, _new_gradients)
