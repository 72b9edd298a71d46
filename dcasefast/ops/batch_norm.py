"""What the operators with a batch norm in them share: nn.BatchNorm2d's rules, and the maps they take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from . import host_memory
from .backend import has_kernels, is_plain_tensor, is_transformed, runs_cuda_source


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
# The attributes that `is_altered` reads, for native code that reads many layers at once.
ALTERATIONS = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("forward", "_conv_forward"),
)


def is_unhooked(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does what `kind` does and no more, so that a kernel can stand in for it."""
    return type(module) is kind and not is_altered(module) and not _has_any_global_hook()


def is_altered(module: nn.Module) -> bool:
    """Whether this instance has a hook or a method of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or "_conv_forward" in module.__dict__
    )


def tensor_of(module: nn.Module, name: str) -> Any:
    """getattr(module, name). nn.Module finds its tensors only after a failed look-up, which is slow."""
    if name not in module.__dict__:
        if name in module._parameters:
            return module._parameters[name]
        if name in module._buffers:
            return module._buffers[name]
    return getattr(module, name)


def can_use_kernels(device: torch.device) -> bool:
    return has_kernels(device) and (torch.compiler.is_compiling() or not is_transformed())


def takes_dtype(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.float32 or (dtype in (torch.float16, torch.bfloat16) and runs_cuda_source(device))


def batch_norm_problem(
    bn: nn.BatchNorm2d, shape: Sequence[int], dtype: torch.dtype, device: torch.device, pool: str
) -> str | None:
    """Why the kernels do not take an unhooked `bn` on a map like this. Stock layers then run, or raise."""
    batch, channels, height, width = shape
    if batch * height * width < 2 or channels < 1 or (pool != "none" and (height < 2 or width < 2)):
        return "its map is too small"
    mean, variance = tensor_of(bn, "running_mean"), tensor_of(bn, "running_var")
    for values in (tensor_of(bn, "weight"), tensor_of(bn, "bias"), mean, variance):
        if values is not None and not (
            is_plain_tensor(values)
            and values.shape == (channels,)
            and values.dtype in (torch.float32, dtype)
            and values.device == device
            and values.is_contiguous()
        ):
            return "its batch norm's tensors are not dense vectors that fit the map"
    if not (isinstance(bn.eps, float) and bn.eps > 0 and isinstance(bn.momentum, (float, int, type(None)))):
        return "its batch norm's eps or momentum is unusual"
    if not _has_usual_statistics(bn, mean, variance):
        return "its batch norm's running statistics are incomplete or unusual"
    return None


def _has_usual_statistics(bn: nn.BatchNorm2d, mean: Tensor | None, variance: Tensor | None) -> bool:
    counts = bn.training and bn.track_running_stats
    if mean is None or variance is None:
        return mean is None and variance is None and not counts
    if mean.requires_grad or variance.requires_grad or mean.dtype != variance.dtype:
        return False
    if not counts:
        return True
    counter: Any = tensor_of(bn, "num_batches_tracked")
    if not is_plain_tensor(counter):
        return False
    return bool(counter.dtype == torch.int64 and counter.dim() == 0 and counter.device == mean.device)


def uses_batch_statistics(bn: nn.BatchNorm2d) -> bool:
    return bn.training or tensor_of(bn, "running_mean") is None


def running_buffers(bn: nn.BatchNorm2d, conv_bias: Tensor | None) -> Running:
    """The buffers, in the usual case where the statistics kernel can update them itself."""
    mean = tensor_of(bn, "running_mean")
    if mean is None or mean.dtype != torch.float32 or bn.momentum is None or conv_bias is not None:
        return Running()
    return (
        Running(mean, tensor_of(bn, "running_var"), tensor_of(bn, "num_batches_tracked"), bn.momentum)
        if _tracks(bn)
        else Running()
    )


def batch_normalisation(
    bn: nn.BatchNorm2d, conv_bias: Tensor | None, mean: Tensor, variance: Tensor, count: int, updated: Running
) -> Normalisation:
    """Normalises by the moments of `count` values to which the convolution's bias has not been added.

    Updates the running statistics, unless the kernel has: `updated` is what it was given.
    """
    if updated.mean is None:
        track(bn, conv_bias, mean, variance, count)
    return Normalisation(mean, variance, *affine(bn, conv_bias, mean, mean.shape[0]), bn.eps)


def running_normalisation(bn: nn.BatchNorm2d, conv_bias: Tensor | None) -> Normalisation:
    """Normalises, by the running statistics, values to which the convolution's bias has not been added."""
    mean, variance = tensor_of(bn, "running_mean"), tensor_of(bn, "running_var")
    assert mean is not None and variance is not None
    if torch.is_grad_enabled():
        # A call in training mode may update them before this call's backward pass.
        mean, variance = mean.clone(), variance.clone()
    mean = mean.float() if conv_bias is None else mean.float() - conv_bias
    return Normalisation(mean, variance.float(), *affine(bn, None, mean, mean.shape[0]), bn.eps)


def mean_gradient(wanted: bool, norm: Normalisation, grad_bias: Tensor) -> Tensor | None:
    """The gradient of a running mean, through which a convolution's bias gets its own."""
    return -grad_bias * norm.weight * torch.rsqrt(norm.variance + norm.eps) if wanted else None


def _tracks(bn: nn.BatchNorm2d) -> bool:
    return bn.training and bn.track_running_stats and tensor_of(bn, "running_mean") is not None


def track(bn: Any, conv_bias: Tensor | None, mean: Tensor, variance: Tensor, count: int) -> None:
    """Updates the running statistics, if `bn` keeps them now."""
    if not _tracks(bn):
        return
    with torch.no_grad():
        counter = tensor_of(bn, "num_batches_tracked").add_(1)
        momentum = 1 / counter if bn.momentum is None else bn.momentum
        batch = (mean if conv_bias is None else mean + conv_bias, variance * (count / (count - 1)))
        buffers = tensor_of(bn, "running_mean"), tensor_of(bn, "running_var")
        if not torch.compiler.is_compiling():
            # As in torch, the update is hidden from autograd, which may have saved them in another call.
            buffers = buffers[0].data, buffers[1].data
        for running, value in zip(buffers, batch, strict=True):
            if running.dtype == value.dtype:
                running.lerp_(value, momentum)
            else:
                running.copy_(torch.lerp(running.float(), value.float(), momentum))


def affine(
    bn: nn.BatchNorm2d, cancelled_bias: Tensor | None, like: Tensor, channels: int
) -> tuple[Tensor, Tensor]:
    """The weight and bias. A convolution's bias that the batch's mean cancels gets a gradient of zero."""
    weight, bias = tensor_of(bn, "weight"), tensor_of(bn, "bias")
    weight32 = like.new_ones(channels) if weight is None else weight.float()
    bias32 = like.new_zeros(channels) if bias is None else bias.float()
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


def normalise_plain(y: Tensor, norm: Normalisation, batch_statistics: bool, relu: bool, pool: str) -> Tensor:
    """pool(relu(batch_norm(y))) in torch's operators. With `batch_statistics`, y's own moments are used."""
    if batch_statistics:
        out = F.batch_norm(y, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)
    else:
        scale = norm.weight * torch.rsqrt(norm.variance + norm.eps)
        out = ((y - norm.mean[:, None, None]) * scale[:, None, None] + norm.bias[:, None, None]).to(y.dtype)
    return pool_plain(out.relu() if relu else out, pool)
