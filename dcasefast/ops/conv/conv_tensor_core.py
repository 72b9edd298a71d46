"""A wide 3x3 unit in fp16 or bf16 on Hopper's tensor cores.

Each pass has its reference on torch's convolution beside it, and `kernel_choice` picks one of the two.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from ..backend import kernels_for, launcher
from ..batch_norm import (
    RUNNING_ARGUMENTS,
    Running,
    batch_normalisation,
    channels_last,
    new_channel_pair,
    new_map,
    running_buffers,
    running_normalisation,
    uses_batch_statistics,
)
from ..bn_relu_pool import fused_bn_relu_pool, normalise, statistics
from ..operator import needs_plain_backward, operator, plain_gradients
from .convolution import convolution_dtype
from .kernel_choice import faster

_CHANNEL_STEP = 64
_TILE_WIDTH = 8  # on a map half as wide, half of each product would be wasted
_WITH_STATISTICS, _INPUT_GRADIENT, _FILTER_GRADIENT = (
    "forward with statistics",
    "input gradient",
    "filter gradient",
)


def takes(filters: Sequence[int], width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the kernels take a size-keeping convolution with filters of this shape, on a map this wide."""
    return (
        dtype in (torch.float16, torch.bfloat16)
        and has_tensor_cores(device)
        and filters[2] == 3
        and filters[0] % _CHANNEL_STEP == filters[1] % _CHANNEL_STEP == 0
        and width > _TILE_WIDTH // 2
    )


def tensor_core_unit(
    x: Tensor,
    conv: nn.Conv2d,
    bn: nn.BatchNorm2d,
    pool: str,
    relu: bool = True,
    residual: Tensor | None = None,
) -> Tensor:
    """pool(relu(bn(conv(x)) + residual))."""
    x, filters = channels_last(x.to(convolution_dtype(x))), conv.weight.float()
    if residual is None and uses_batch_statistics(bn):
        running = running_buffers(bn, conv.bias)
        y, mean, variance = convolve_with_statistics(x.detach(), filters.detach(), *running)
        norm = batch_normalisation(bn, conv.bias, mean, variance, y.numel() // y.shape[1], running)
        return normalise(_Convolved.apply(y, x, filters), *norm, True, relu, pool, None)
    if residual is None and not torch.is_grad_enabled():
        return infer(x, filters, *running_normalisation(bn, conv.bias), relu, pool)
    y = convolve(x.detach(), filters.detach(), False)
    return fused_bn_relu_pool(_Convolved.apply(y, x, filters), bn, pool, relu, residual, conv.bias)


@torch.compiler.assume_constant_result
def has_tensor_cores(device: torch.device) -> bool:
    return _has_tensor_cores(kernels_for(device), device.index or 0)


@functools.cache
def _has_tensor_cores(kernels: ModuleType | None, index: int) -> bool:
    probe = getattr(kernels, "has_tensor_core_conv", None)
    return bool(probe and probe((index, 0, None)))


class _Convolved(torch.autograd.Function):
    """Tells autograd that y is conv(x, filters): an operator that updates buffers cannot have a gradient."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(x, filters)
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (x, filters), (_, wants_x, wants_filters) = ctx.saved_tensors, ctx.needs_input_grad
        if needs_plain_backward(grad_y):
            return None, *plain_gradients(torch_convolve, (x, filters), grad_y)
        grad_x = convolve(grad_y, filters, True) if wants_x else None
        return None, grad_x, filter_gradient(x, grad_y) if wants_filters else None


class TrainingKeys(NamedTuple):
    """What `kernel_choice` calls the passes of a unit that trains. Checkpoints store these names."""

    forward: str
    input_gradient: str
    filter_gradient: str


def training_keys(dtype: torch.dtype, x: Sequence[int], y: Sequence[int]) -> TrainingKeys:
    return TrainingKeys(
        _key(_WITH_STATISTICS, dtype, x, y[1]),
        _key(_INPUT_GRADIENT, dtype, y, x[1]),
        _key(_FILTER_GRADIENT, dtype, x, y[1]),
    )


def _key(name: str, dtype: torch.dtype, shape: Sequence[int], channels: int) -> str:
    return f"{name} {dtype} {'x'.join(map(str, shape))} to {channels}"


def _aligned(x: Tensor) -> Tensor:
    x = channels_last(x)
    return x.clone() if x.data_ptr() % 16 else x


def torch_convolve(x: Tensor, filters: Tensor, mirrored: bool = False) -> Tensor:
    function: Any = F.conv_transpose2d if mirrored else F.conv2d
    with torch.autocast(x.device.type, enabled=False):
        return channels_last(function(x, filters.to(x.dtype, memory_format=torch.channels_last), padding=1))


def _new_result(x: Tensor, filters: Tensor, mirrored: bool = False) -> Tensor:
    return new_map(x, filters.shape[1 if mirrored else 0])


def _tensor_core_conv(x: Tensor, filters: Tensor, mirrored: bool) -> Tensor:
    """conv(x), or with `mirrored` the input's gradient, given the result's."""

    def ours() -> Tensor:
        kernels, queue = launcher(x)
        y = _new_result(x, filters, mirrored)
        kernels.conv_tensor_core(queue, _aligned(x), filters.contiguous(), mirrored, y, None)
        return y

    key = _key(
        _INPUT_GRADIENT if mirrored else "forward", x.dtype, x.shape, filters.shape[1 if mirrored else 0]
    )
    return faster(key, x, ours, lambda: torch_convolve(x, filters, mirrored))()


def _new_result_and_moments(x: Tensor, filters: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _new_result(x, filters), *new_channel_pair(x, filters.shape[0])


def _tensor_core_conv_statistics(
    x: Tensor,
    filters: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    batches_tracked: Tensor | None,
    momentum: float,
) -> tuple[Tensor, Tensor, Tensor]:
    chosen, _ = _choose_forward(x, filters)
    return chosen(Running(running_mean, running_variance, batches_tracked, momentum))


def prefers_cudnn(x: Tensor, filters: Tensor) -> bool:
    """For the forward pass with statistics. It times both if that is due."""
    chosen, ours = _choose_forward(x, filters)
    return chosen is not ours


def _choose_forward(x: Tensor, filters: Tensor) -> tuple[Any, Any]:
    """The chosen forward pass with statistics, and ours."""
    untracked = Running()

    def ours(running: Running = untracked) -> tuple[Tensor, Tensor, Tensor]:
        kernels, queue = launcher(x)
        y, mean, variance = _new_result_and_moments(x, filters)
        kernels.conv_tensor_core(
            queue, _aligned(x), filters.contiguous(), False, y, (mean, variance, *running)
        )
        return y, mean, variance

    def reference(running: Running = untracked) -> tuple[Tensor, Tensor, Tensor]:
        y = torch_convolve(x, filters)
        mean, variance = statistics(y, *running)
        return y, mean, variance

    return faster(_key(_WITH_STATISTICS, x.dtype, x.shape, filters.shape[0]), x, ours, reference), ours


def _tensor_core_inference(
    x: Tensor,
    filters: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    relu: bool,
    pool: str,
) -> Tensor:
    norm = (mean, variance, weight, bias, eps)

    def ours() -> Tensor:
        kernels, queue = launcher(x)
        out = new_map(x, filters.shape[0], pool)
        kernels.conv_bn_relu_pool(queue, _aligned(x), filters.contiguous(), norm, relu, pool, out)
        return out

    def reference() -> Tensor:
        return normalise(torch_convolve(x, filters), *norm, False, relu, pool, None)

    return faster(_key(f"inference, pool {pool}", x.dtype, x.shape, filters.shape[0]), x, ours, reference)()


def _new_filters(x: Tensor, grad_y: Tensor) -> Tensor:
    return x.new_empty(grad_y.shape[1], x.shape[1], 3, 3, dtype=torch.float32)


def _tensor_core_filter_gradient(x: Tensor, grad_y: Tensor) -> Tensor:
    def ours() -> Tensor:
        kernels, queue = launcher(x)
        gradient = _new_filters(x, grad_y)
        kernels.conv_filter_gradient(queue, _aligned(x), _aligned(grad_y), gradient)
        return gradient

    def reference() -> Tensor:
        gradient = _new_filters(x, grad_y)
        return gradient.copy_(conv2d_weight(x, gradient.shape, grad_y, padding=1))

    return faster(_key(_FILTER_GRADIENT, x.dtype, x.shape, grad_y.shape[1]), x, ours, reference)()


convolve = operator(_tensor_core_conv, _new_result)
convolve_with_statistics = operator(
    _tensor_core_conv_statistics, _new_result_and_moments, mutates=RUNNING_ARGUMENTS
)
infer = operator(_tensor_core_inference, lambda x, filters, *rest: new_map(x, filters.shape[0], rest[6]))
filter_gradient = operator(_tensor_core_filter_gradient, _new_filters)
