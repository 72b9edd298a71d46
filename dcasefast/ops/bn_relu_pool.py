"""pool(relu(batch_norm(y) + residual)) in one pass, keeping only y for the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from .backend import has_kernels, interference, is_plain_tensor, launcher
from .batch_norm import (
    RUNNING_ARGUMENTS,
    Normalisation,
    batch_norm_problem,
    batch_normalisation,
    channels_last,
    is_unhooked,
    mean_gradient,
    new_channel_pair,
    new_map,
    normalise_plain,
    pool_plain,
    running_buffers,
    running_normalisation,
    takes_dtype,
    tensor_of,
    uses_batch_statistics,
)
from .operator import operator, plain_gradients


def bn_relu_pool_plain(
    y: Tensor,
    bn: nn.BatchNorm2d,
    pool: str = "none",
    relu: bool = True,
    residual: Tensor | None = None,
    conv_bias: Tensor | None = None,
) -> Tensor:
    """What `bn_relu_pool` computes, in stock layers."""
    weight = tensor_of(bn, "weight") if type(bn) is nn.BatchNorm2d else None
    if is_plain_tensor(weight) and weight is not None and weight.is_cpu and not weight.is_contiguous():
        y = y.contiguous()  # for a channels-last map, torch's backward pass ignores the weight's stride
    out = bn(y if conv_bias is None else y + conv_bias.to(y.dtype)[:, None, None])
    if residual is not None:
        out = out + residual
    return pool_plain(torch.relu(out) if relu else out, pool)


def bn_relu_pool(
    y: Tensor,
    bn: nn.BatchNorm2d,
    pool: str = "none",
    relu: bool = True,
    residual: Tensor | None = None,
    conv_bias: Tensor | None = None,
) -> Tensor:
    """pool(relu(bn(y + conv_bias) + residual)), channels last. Updates `bn`'s statistics as it would."""
    run = fused_bn_relu_pool if is_fusable(y, bn, pool) else bn_relu_pool_plain
    return run(y, bn, pool, relu, residual, conv_bias)


def is_fusable(y: Tensor, bn: nn.BatchNorm2d, pool: str) -> bool:
    return (
        is_plain_tensor(y)
        and y.layout == torch.strided
        and y.dim() == 4
        and is_unhooked(bn, nn.BatchNorm2d)
        and has_kernels(y.device)
        and takes_dtype(y.dtype, y.device)
        and not interference()
        and not batch_norm_problem(bn, y.shape, y.dtype, y.device, pool)
    )


def measure(y: Tensor, bn: nn.BatchNorm2d, conv_bias: Tensor | None) -> tuple[Normalisation, bool]:
    """How `bn` normalises y + conv_bias, and whether by y's own statistics. Updates the running ones."""
    if not uses_batch_statistics(bn):
        return running_normalisation(bn, conv_bias), False
    running = running_buffers(bn, conv_bias)
    mean, variance = statistics(y.detach(), *running)
    return batch_normalisation(bn, conv_bias, mean, variance, y.numel() // y.shape[1], running), True


def fused_bn_relu_pool(
    y: Tensor, bn: nn.BatchNorm2d, pool: str, relu: bool, residual: Tensor | None, conv_bias: Tensor | None
) -> Tensor:
    """`bn_relu_pool` for a map and a batch norm that the kernels are known to take."""
    if residual is not None and not is_alike(residual, y):
        return bn_relu_pool_plain(y, bn, pool, relu, residual, conv_bias)
    y = channels_last(y)
    norm, batch_statistics = measure(y, bn, conv_bias)
    if residual is None:
        return normalise(y, *norm, batch_statistics, relu, pool, None)
    return pool_plain(normalise(y, *norm, batch_statistics, relu, "none", residual), pool)


def is_alike(residual: Any, y: Any) -> bool:
    """Whether a kernel can add `residual` to a map of y's shape, dtype and device."""
    if not is_plain_tensor(residual) or residual.layout != torch.strided:
        return False
    return bool(residual.shape == y.shape and residual.dtype == y.dtype and residual.device == y.device)


def _bn_statistics(
    y: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    batches_tracked: Tensor | None,
    momentum: float,
) -> tuple[Tensor, Tensor]:
    kernels, queue = launcher(y)
    mean, variance = new_channel_pair(y, y.shape[1])
    results = (mean, variance, running_mean, running_variance, batches_tracked, momentum)
    kernels.bn_statistics(queue, channels_last(y), results)
    return mean, variance


def _bn_relu_pool(
    y: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    batch_statistics: bool,
    relu: bool,
    pool: str,
    residual: Tensor | None,
) -> Tensor:
    kernels, queue = launcher(y)
    out = new_map(y, y.shape[1], pool)
    added = None if residual is None else channels_last(residual)
    norm = (mean, variance, weight, bias, eps)
    kernels.bn_relu_pool_forward(queue, channels_last(y), norm, relu, pool, added, out)
    return out


def _new_gradients(y: Tensor, out: Tensor | None, *_: Any) -> list[Tensor]:
    """Those of y, weight, bias and, if there was one, the residual."""
    channels = y.shape[1]
    gradients = [new_map(y, channels), *new_channel_pair(y, channels)]
    return gradients if out is None else [*gradients, new_map(y, channels)]


def _bn_relu_pool_backward(
    y: Tensor,
    out: Tensor | None,
    grad_out: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    batch_statistics: bool,
    relu: bool,
    pool: str,
) -> list[Tensor]:
    kernels, queue = launcher(y)
    gradients = _new_gradients(y, out)
    grad_y, grad_weight, grad_bias = gradients[:3]
    results = (grad_y, None if out is None else gradients[3], grad_weight, grad_bias)
    unit = (channels_last(y), (mean, variance, weight, bias, eps), relu, pool, batch_statistics)
    out = None if out is None else channels_last(out)
    kernels.bn_relu_pool_backward(queue, *unit, channels_last(grad_out), out, *results)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(None if inputs[9] is None else output, *inputs[:5])
    ctx.settings = inputs[5:9]


def _gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    out, y, *values = ctx.saved_tensors
    grad_y, grad_weight, grad_bias, *rest = normalise_backward(y, out, grad_out, *values, *ctx.settings)
    grad_mean = mean_gradient(
        ctx.needs_input_grad[1], Normalisation._make([*values, ctx.settings[0]]), grad_bias
    )
    return grad_y, grad_mean, None, grad_weight, grad_bias, None, None, None, None, rest[0] if rest else None


def _plain_gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    out, *inputs = ctx.saved_tensors
    eps, batch_statistics, relu, pool = ctx.settings
    if out is not None and relu:
        # The residual was not kept, but the output shows where the ReLU let the sum through.
        grad_out, relu = grad_out * (out > 0), False

    def reference(y: Tensor, *values: Tensor) -> Tensor:
        return normalise_plain(y, Normalisation._make([*values, eps]), batch_statistics, relu, pool)

    grad_residual = None if out is None else grad_out
    return *plain_gradients(reference, inputs, grad_out), None, None, None, None, grad_residual


statistics = operator(
    _bn_statistics, lambda y, *_: new_channel_pair(y, y.shape[1]), mutates=RUNNING_ARGUMENTS
)
# With `batch_statistics`, the gradient of y includes the path through its mean and variance.
normalise = operator(
    _bn_relu_pool,
    lambda y, *rest: new_map(y, y.shape[1], rest[7]),
    save=_save,
    backward=_gradients,
    plain_backward=_plain_gradients,
)
normalise_backward = operator(_bn_relu_pool_backward, _new_gradients)
