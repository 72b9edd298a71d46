"""What the operators with a batch norm in them share: nn.BatchNorm2d's rules, and the maps they take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import host_memory
from .backend import has_kernels, is_transformed, runs_cuda_source


class Normalisation(NamedTuple):
    """Per-channel float32 values: (y - mean) / sqrt(variance + eps) * weight + bias."""

    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor
    eps: float


class Running(NamedTuple):
    """The buffers that a statistics kernel updates. By default, none."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    batches_tracked: Tensor | None = None
    momentum: float = 0.0


RUNNING_ARGUMENTS = ("running_mean", "running_variance", "batches_tracked")


def is_unhooked(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does what `kind` does and no more, so that a kernel can stand in for it."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def can_use_kernels(device: torch.device) -> bool:
    return has_kernels(device) and (torch.compiler.is_compiling() or not is_transformed())


def is_fusable(bn: nn.BatchNorm2d, shape: Sequence[int], dtype: torch.dtype, on: Tensor, pool: str) -> bool:
    """Whether the kernels take a map like this on `on`'s device. The twins do the rest, errors included."""
    if len(shape) != 4 or not is_unhooked(bn, nn.BatchNorm2d) or not can_use_kernels(on.device):
        return False
    if dtype != torch.float32 and not (
        dtype in (torch.float16, torch.bfloat16) and runs_cuda_source(on.device)
    ):
        return False
    batch, channels, height, width = shape
    state = bn.weight if bn.affine else bn.running_mean
    return (
        channels == bn.num_features
        and batch * height * width > 1
        and (pool == "none" or (height > 1 and width > 1))
        and (state is None or state.device == on.device)
    )


def uses_batch_statistics(bn: nn.BatchNorm2d) -> bool:
    return bn.training or bn.running_mean is None


def running_buffers(bn: nn.BatchNorm2d, conv_bias: Tensor | None) -> Running:
    """The buffers, in the usual case where the statistics kernel can update them itself."""
    mean = bn.running_mean
    if mean is None or mean.dtype != torch.float32 or bn.momentum is None or conv_bias is not None:
        return Running()
    return Running(mean, bn.running_var, bn.num_batches_tracked, bn.momentum) if _tracks(bn) else Running()


def batch_normalisation(
    bn: nn.BatchNorm2d, conv_bias: Tensor | None, mean: Tensor, variance: Tensor, count: int, updated: Running
) -> Normalisation:
    """Normalises by the moments of `count` values to which the convolution's bias has not been added.

    Updates the running statistics, unless the kernel has: `updated` is what it was given.
    """
    if updated.mean is None:
        track(bn, conv_bias, mean, variance, count)
    return Normalisation(mean, variance, *affine(bn, conv_bias, mean), bn.eps)


def running_normalisation(bn: nn.BatchNorm2d, conv_bias: Tensor | None) -> Normalisation:
    """Normalises, by the running statistics, values to which the convolution's bias has not been added."""
    mean, variance = bn.running_mean, bn.running_var
    assert mean is not None and variance is not None
    mean = mean.float() if conv_bias is None else mean.float() - conv_bias
    return Normalisation(mean, variance.float(), *affine(bn, None, mean), bn.eps)


def mean_gradient(wanted: bool, norm: Normalisation, grad_bias: Tensor) -> Tensor | None:
    """The gradient of a running mean, through which a convolution's bias gets its own."""
    return -grad_bias * norm.weight * torch.rsqrt(norm.variance + norm.eps) if wanted else None


def _tracks(bn: nn.BatchNorm2d) -> bool:
    return bn.training and bn.track_running_stats and bn.running_mean is not None


def track(bn: Any, conv_bias: Tensor | None, mean: Tensor, variance: Tensor, count: int) -> None:
    """Updates the running statistics, if `bn` keeps them now."""
    if not _tracks(bn):
        return
    with torch.no_grad():
        bn.num_batches_tracked.add_(1)
        momentum = 1 / bn.num_batches_tracked if bn.momentum is None else bn.momentum
        batch = (mean if conv_bias is None else mean + conv_bias, variance * (count / (count - 1)))
        for running, value in zip((bn.running_mean, bn.running_var), batch, strict=True):
            if running.dtype == value.dtype:
                running.lerp_(value, momentum)
            else:
                running.copy_(torch.lerp(running.float(), value.float(), momentum))


def affine(bn: nn.BatchNorm2d, cancelled_bias: Tensor | None, like: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias. A convolution's bias that the batch's mean cancels gets a gradient of zero."""
    weight, bias = bn.weight, bn.bias
    weight32 = like.new_ones(bn.num_features) if weight is None else weight.float()
    bias32 = like.new_zeros(bn.num_features) if bias is None else bias.float()
    return weight32, bias32 if cancelled_bias is None else bias32 + 0 * cancelled_bias


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def new_map(like: Tensor, channels: int, pool: str = "none", dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised channels-last map with `like`'s batch and its height and width after pooling."""
    batch, _, height, width = like.shape
    shape = (batch, channels, height, width) if pool == "none" else (batch, channels, height // 2, width // 2)
    return host_memory.empty(like, shape, dtype or like.dtype, channels_last=True)


def new_channel_pair(like: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(channels, dtype=torch.float32), like.new_empty(channels, dtype=torch.float32)


def pool_plain(x: Tensor, pool: str) -> Tensor:
    return x if pool == "none" else F.avg_pool2d(x, 2) if pool == "avg" else F.max_pool2d(x, 2)
