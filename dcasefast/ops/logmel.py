"""Spectrograms and log-mel features of tensors. The plain references are in logmel_plain.py."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .. import _native
from ..errors import InputError
from ..features import LogMelSettings, Plan, make_settings
from ..features.arrays import check_layout, checked_lengths, lengths_shape, warn_of_spoilt_clips
from ..features.plan import HOST_QUEUE, NativePlan
from .backend import has_kernels, is_exporting, is_traced, is_transformed, kernels_for, launcher
from .compiling import assume_constant_result, guard_scalar
from .logmel_plain import delta_plain, limit_range_plain, spectrogram_plain
from .operator import operator

_KERNEL_DTYPES = (torch.float32, torch.int16, torch.float64)
# Never freed: captured graphs and other streams may read the tables at any time, and they are small.
_GPU_PLANS: dict[tuple[str, int], NativePlan] = {}


def spectrogram(waveform: Tensor, plan: Plan, bins_first: bool = False) -> Tensor:
    """What `plan(waveform, bins_first)` is for an array, with a gradient."""
    waveform = as_waveform(waveform)
    if plan.power is not None:
        return _run(waveform, None, plan, bins_first)
    bins = torch.view_as_complex(_run(waveform, None, plan, False).unflatten(-1, (plan.width // 2, 2)))
    return bins.transpose(-1, -2) if bins_first else bins


def logmel(waveform: Tensor, settings: LogMelSettings, lengths: Any = None) -> Tensor:
    """What features.logmel is for an array, with a gradient."""
    waveform = as_waveform(waveform)
    check_layout(waveform.shape)
    plan = settings.plan
    lengths = None if lengths is None else _flat_lengths(lengths, waveform)
    counts = plan.frame_counts(lengths) if settings.deltas and lengths is not None else None
    if not needs_only_values(waveform):
        levels = _run(waveform, lengths, plan, False)
        if settings.top_db is not None:
            levels = limit_range_plain(levels, settings.value_range)
        if not settings.deltas:
            return levels
        first = delta_plain(levels, settings.delta_reach, counts)
        return torch.stack([levels, first, delta_plain(first, settings.delta_reach, counts)], dim=-3)

    *batch, samples = waveform.shape
    shape = (plan.frame_count(samples), plan.width)
    out = empty_float32(waveform, (*batch, 3, *shape) if settings.deltas else (*batch, *shape))
    levels = out.select(-3, 0) if settings.deltas else out
    if not fill(plan, levels, waveform, -plan.padding[0], lengths):
        warn_of_spoilt_clips(levels.isfinite().flatten(-2).all(-1).numpy())
    if settings.deltas or settings.top_db is not None:
        finish(out.view(math.prod(batch), settings.channels, *shape), settings, counts)
    return out


def logmel_with_options(
    waveform: Tensor, sample_rate: int, preset: str | None, lengths: Any, options: Mapping[str, Any]
) -> Tensor:
    if not torch.compiler.is_compiling():
        return logmel(waveform, make_settings(sample_rate, preset, **options), lengths)
    constants = {name: guard_scalar(v) if isinstance(v, int | float) else v for name, v in options.items()}
    return logmel(waveform, _traced_settings(guard_scalar(sample_rate), preset, **constants), lengths)


@assume_constant_result
def _traced_settings(sample_rate: int, preset: str | None, **options: Any) -> LogMelSettings:
    return make_settings(sample_rate, preset, **options)


def as_waveform(waveform: Tensor) -> Tensor:
    if waveform.dim() == 0:
        raise InputError("the waveform must have an axis of samples, got a single number")
    if waveform.dtype in _KERNEL_DTYPES:
        return waveform
    if not waveform.is_floating_point():
        raise InputError(f"the waveform must be floating point or int16, got {waveform.dtype}")
    return waveform.float()


def _flat_lengths(lengths: Any, waveform: Tensor) -> Tensor:
    is_recorded = torch.compiler.is_compiling() or is_transformed()
    if not is_recorded and (not isinstance(lengths, Tensor) or lengths.is_cpu):
        return torch.from_numpy(checked_lengths(lengths, waveform.shape)).to(waveform.device)
    # Reading these would stall the device or break the graph, so the kernels clamp them instead.
    lengths = torch.as_tensor(lengths, device=waveform.device)
    if lengths.is_floating_point():
        raise InputError("lengths must be whole numbers of samples")
    shape = lengths_shape(lengths.shape, waveform.shape)
    return lengths.long().reshape(shape).expand(waveform.shape[:-1]).flatten().contiguous()


def needs_only_values(waveform: Tensor) -> bool:
    """Whether nothing records this call, so that it can go straight to the kernel."""
    return not (
        is_traced(waveform)
        or (waveform.requires_grad and torch.is_grad_enabled())
        or not (waveform.is_cpu or kernels_for(waveform.device))
    )


def _run(waveform: Tensor, lengths: Tensor | None, plan: Plan, bins_first: bool) -> Tensor:
    if needs_only_values(waveform):
        out = _empty_features(waveform, plan, bins_first)
        fill(plan, out, waveform, -plan.padding[0], lengths, bins_first)
        return out
    if _prepare(plan.key, waveform.device) and (torch.compiler.is_compiling() or not is_transformed()):
        return _logmel_operator(waveform, lengths, plan.key, bins_first)
    out = spectrogram_plain(waveform if waveform.dtype == torch.int16 else waveform.float(), plan, lengths)
    return out.transpose(-1, -2) if bins_first else out


@assume_constant_result
def _prepare(key: str, device: torch.device) -> bool:
    """Whether to use the operator. Under torch.compile, copies the tables before a graph can own them."""
    if is_exporting():  # the key means nothing in another process
        return False
    if device.type == "cuda" and has_kernels(device) and not is_in_torch_dispatch_mode():
        _on_gpu(key, device.index)
    return has_kernels(device)


def _on_gpu(key: str, index: int) -> NativePlan:
    if (key, index) not in _GPU_PLANS:
        plan, kernels = Plan.with_key(key), _native.load("cuda")
        # If two threads race, both use the first entry.
        _GPU_PLANS.setdefault((key, index), plan.prepare(kernels, lambda t: torch.from_numpy(t).cuda(index)))
    return _GPU_PLANS[key, index]


def plan_launcher(waveform: Tensor, plan: Plan) -> tuple[ModuleType, Any, object]:
    if waveform.is_cpu:
        kernels = _native.cpu_kernels()
        return kernels, HOST_QUEUE, plan.on_host(kernels).handle
    kernels, queue = launcher(waveform)
    return kernels, queue, _on_gpu(plan.key, queue[0]).handle


def _as_clips(tensor: Tensor, trailing: int) -> Tensor:
    return (
        tensor if tensor.dim() <= trailing + 1 or tensor.is_contiguous() else tensor.flatten(0, -trailing - 1)
    )


def empty_float32(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _empty_features(waveform: Tensor, plan: Plan, bins_first: bool) -> Tensor:
    shape = [*waveform.shape]
    frames = plan.frame_count(shape.pop())
    shape += (plan.width, frames) if bins_first else (frames, plan.width)
    # Separate sizes and no dtype are parsed in half the time, which shows on short clips.
    return (
        waveform.new_empty(*shape)
        if waveform.dtype is torch.float32
        else empty_float32(waveform, tuple(shape))
    )


def fill(
    plan: Plan,
    out: Tensor,
    waveform: Tensor,
    start: int,
    lengths: Tensor | None = None,
    bins_first: bool = False,
) -> bool:
    kernels, queue, handle = plan_launcher(waveform, plan)
    return kernels.logmel_forward(queue, handle, _as_clips(waveform, 1), lengths, start, out, bins_first)


def finish(maps: Tensor, settings: LogMelSettings, frame_counts: Tensor | None = None) -> None:
    kernels, queue = launcher(maps)
    kernels.logmel_finish(queue, maps, frame_counts, settings.value_range, settings.delta_reach)


def _logmel(waveform: Tensor, lengths: Tensor | None, plan: str, bins_first: bool) -> Tensor:
    tables = Plan.with_key(plan)
    out = _empty_features(waveform, tables, bins_first)
    fill(tables, out, waveform, -tables.padding[0], lengths, bins_first)
    return out


def _logmel_backward(
    grad: Tensor, waveform: Tensor, lengths: Tensor | None, plan: str, bins_first: bool
) -> Tensor:
    if grad.numel() == 0 or waveform.numel() == 0:
        return waveform.new_zeros(waveform.shape, dtype=torch.float32)
    tables = Plan.with_key(plan)
    kernels, queue, handle = plan_launcher(waveform, tables)
    out = empty_float32(waveform, waveform.shape)
    clips, grad = _as_clips(waveform, 1), _as_clips(grad, 2)
    kernels.logmel_backward(queue, handle, clips, lengths, -tables.padding[0], grad, bins_first, out)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    waveform, lengths, key, ctx.bins_first = inputs
    ctx.save_for_backward(waveform, lengths)
    ctx.plan = Plan.with_key(key)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    waveform, lengths = ctx.saved_tensors
    result = _backward_operator(grad, waveform, lengths, ctx.plan.key, ctx.bins_first)
    return result.to(waveform.dtype), None, None, None


_backward_operator = operator(
    _logmel_backward, lambda grad, waveform, *_: empty_float32(waveform, waveform.shape)
)
_logmel_operator = operator(
    _logmel,
    lambda waveform, _, key, bins_first: _empty_features(waveform, Plan.with_key(key), bins_first),
    save=_save,
    backward=_backward,
)
