"""pool(relu(batch_norm(conv(x)))) for 1 to 4 input channels, without ever storing conv(x)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backend import launcher
from ..batch_norm import (
    RUNNING_ARGUMENTS,
    Normalisation,
    batch_normalisation,
    channels_last,
    mean_gradient,
    new_channel_pair,
    new_map,
    normalise_plain,
    running_buffers,
    running_normalisation,
    uses_batch_statistics,
)
from ..bn_relu_pool import bn_relu_pool_plain
from ..operator import operator, plain_gradients
from .convolution import convolution_dtype

MAX_IN_CHANNELS = 4


def first_layer_plain(x: Tensor, conv: nn.Conv2d, bn: nn.BatchNorm2d, pool: str = "none") -> Tensor:
    """What `first_layer` computes, in stock layers."""
    return bn_relu_pool_plain(conv(x), bn, pool)


def first_layer(x: Tensor, conv: nn.Conv2d, bn: nn.BatchNorm2d, pool: str = "none") -> Tensor:
    """pool(relu(bn(conv(x)))), channels last. It computes in float32 whatever dtype it writes."""
    dtype = convolution_dtype(x)
    x, filters, conv_bias = x.float().contiguous(), conv.weight.float().contiguous(), conv.bias
    if not uses_batch_statistics(bn):
        return convolve(x, filters, None, *running_normalisation(bn, conv_bias), pool, dtype)
    running = running_buffers(bn, conv_bias)
    moments, mean, variance = statistics(x.detach(), filters.detach(), *running)
    norm = batch_normalisation(bn, conv_bias, mean, variance, x.numel() // x.shape[1], running)
    return convolve(x, filters, moments, *norm, pool, dtype)


def new_moments(filters: Tensor) -> Tensor:
    """Room for the patches' mean and covariance."""
    _, in_channels, height, width = filters.shape
    taps = in_channels * height * width
    return filters.new_empty((1 + taps, taps), dtype=torch.float64)


def _new_statistics(x: Tensor, filters: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return new_moments(filters), *new_channel_pair(x, filters.shape[0])


def _first_layer_statistics(
    x: Tensor,
    filters: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    batches_tracked: Tensor | None,
    momentum: float,
) -> tuple[Tensor, Tensor, Tensor]:
    kernels, queue = launcher(x)
    moments, mean, variance = _new_statistics(x, filters)
    results = (mean, variance, running_mean, running_variance, batches_tracked, momentum)
    kernels.first_layer_statistics(queue, x.contiguous(), filters.contiguous(), moments, results)
    return moments, mean, variance


def _first_layer(
    x: Tensor,
    filters: Tensor,
    moments: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    pool: str,
    dtype: torch.dtype,
) -> Tensor:
    kernels, queue = launcher(x)
    out = new_map(x, filters.shape[0], pool, dtype)
    norm = (mean, variance, weight, bias, eps)
    kernels.first_layer_forward(queue, x.contiguous(), filters.contiguous(), moments, norm, pool, out)
    return out


def _new_gradients(x: Tensor, filters: Tensor, wants_x: bool, *_: Any) -> list[Tensor]:
    """Those of the filters, weight, bias and, if wanted, x."""
    gradients = [filters.new_empty(filters.shape), *new_channel_pair(x, filters.shape[0])]
    return [*gradients, x.new_empty(x.shape)] if wants_x else gradients


def _first_layer_backward(
    x: Tensor,
    filters: Tensor,
    wants_x: bool,
    grad_out: Tensor,
    moments: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    pool: str,
) -> list[Tensor]:
    kernels, queue = launcher(x)
    gradients = _new_gradients(x, filters, wants_x)
    unit = (x.contiguous(), filters.contiguous(), moments, (mean, variance, weight, bias, eps), pool)
    grad_x = gradients[3] if wants_x else None
    kernels.first_layer_backward(queue, *unit, channels_last(grad_out), *gradients[:3], grad_x)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.eps, ctx.pool = inputs[7:9]


def _gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    x, filters, moments, *values = ctx.saved_tensors
    norm, wants_x = Normalisation._make([*values, ctx.eps]), ctx.needs_input_grad[0]
    gradients = convolve_backward(x, filters, wants_x, grad_out, moments, *norm, ctx.pool)
    grad_filters, grad_weight, grad_bias = gradients[:3]
    grad_x, grad_mean = (
        gradients[3] if wants_x else None,
        mean_gradient(ctx.needs_input_grad[3], norm, grad_bias),
    )
    return grad_x, grad_filters, None, grad_mean, None, grad_weight, grad_bias, None, None, None


def _plain_gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    x, filters, moments, *values = ctx.saved_tensors

    def reference(x: Tensor, filters: Tensor, *values: Tensor) -> Tensor:
        y, norm = F.conv2d(x, filters, padding="same"), Normalisation._make([*values, ctx.eps])
        return normalise_plain(y, norm, moments is not None, True, ctx.pool).to(grad_out.dtype)

    grad_x, grad_filters, *of_norm = plain_gradients(reference, [x, filters, *values], grad_out)
    return grad_x, grad_filters, None, *of_norm, None, None, None


statistics = operator(_first_layer_statistics, _new_statistics, mutates=RUNNING_ARGUMENTS)
# With the patches' `moments`, the gradients include the path through the batch's mean and variance.
convolve = operator(
    _first_layer,
    lambda x, filters, *rest: new_map(x, filters.shape[0], rest[6], rest[7]),
    save=_save,
    backward=_gradients,
    plain_backward=_plain_gradients,
)
convolve_backward = operator(_first_layer_backward, _new_gradients)
