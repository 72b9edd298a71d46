"""Runs the log-mel kernel on a window and filters that a module holds as tensors.

Users load checkpoints into the peers' modules and assign their own filters, so the plan is looked up from
the tensors on every call, also inside a compiled graph.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..features import Log, Plan
from ..features.plan import MAX_FFT_SIZE
from ..ops.backend import has_kernels, is_exporting
from ..ops.logmel import spectrogram
from ..ops.operator import operator
from .librosa.transform import padded_window
from .peers import Unsupported
from .snapshot import Snapshot, identity

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_LOGS = {"none": None, "db": Log(), "ln": Log(math.log(10), floor=0, offset=1e-6)}
_PLANS_KEPT = 64
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Options(NamedTuple):
    n_fft: int
    hop_length: int
    margin: int  # samples of padding at each end
    pad_mode: str  # torch's name
    power: float  # 0 keeps the complex bins
    normalized: str  # "none", "window" or "frame_length"
    log: str  # "none", "db" or "ln"


def can_run(waveform: Tensor, options: Options, *tables: Tensor) -> bool:
    """False for what only stock PyTorch can do: other precisions, learnt tables, export, and its errors."""
    for table in tables:
        if table.dtype != torch.float32 or table.requires_grad or type(table) not in _PLAIN_TYPES:
            return False
    samples = waveform.shape[-1]
    return (
        waveform.dtype == torch.float32
        and options.n_fft <= MAX_FFT_SIZE
        and (samples > options.margin or (samples > 0 and options.pad_mode in ("constant", "replicate")))
        and samples + 2 * options.margin >= options.n_fft
        and (waveform.is_cpu or has_kernels(waveform.device))
        and not (torch.jit.is_tracing() or is_exporting())
    )


def require_plain_call(waveform: Tensor) -> None:
    """Under `patch`, leaves to the peer the calls where a program could tell the kernel from it."""
    if waveform.requires_grad and torch.is_grad_enabled():
        raise Unsupported("the samples require a gradient, and the kernel has no second derivative")
    if torch.is_autocast_enabled("cpu" if waveform.is_cpu else "cuda"):
        raise Unsupported("autocast is on, and the kernel stays in float32")


def run(waveform: Tensor, window: Tensor, filters: Tensor | None, options: Options) -> Tensor:
    """Gives (..., frames, bins). `filters` is (bins, mels); only `window`'s first row counts."""
    if not torch.compiler.is_compiling():
        return spectrogram(waveform, _plan(window, filters, options))
    values = _operator(waveform, window, filters, *options)
    return values if options.power else torch.view_as_complex(values.unflatten(-1, (-1, 2)))


def product(values: Tensor, matrix: Tensor) -> Tensor:
    """values @ matrix, without autocast: powers overflow float16."""
    device = "cpu" if values.is_cpu else values.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return values @ matrix
    with torch.autocast(device, enabled=False):
        return values.to(matrix.dtype) @ matrix


_recent: dict[tuple[Any, ...], tuple[Plan, Snapshot]] = {}


def _plan(window: Tensor, filters: Tensor | None, options: Options) -> Plan:
    key = options, identity(window), None if filters is None else identity(filters)
    if (found := _recent.get(key)) and found[1].is_current():
        return found[0]
    if len(_recent) >= _PLANS_KEPT:
        _recent.clear()
    # Under torch.func, every result would be a wrapper without memory.
    with torch._C._DisableFuncTorch():
        taps = window.detach()[(0,) * (window.dim() - 1)]
        tables = [taps] if filters is None else [taps, filters.detach()]
        plan = _plan_of_values(options, *(table.cpu().numpy().tobytes() for table in tables))
        if not any(table.is_inference() for table in tables):
            _recent[key] = plan, Snapshot(tables)
    return plan


@functools.lru_cache(_PLANS_KEPT)
def _plan_of_values(options: Options, window: bytes, filters: bytes | None = None) -> Plan:
    taps = np.frombuffer(window, np.float32).astype(np.float64)
    energy = {"none": 1, "window": float(taps @ taps), "frame_length": options.n_fft}[options.normalized]
    taps = padded_window(taps / np.sqrt(energy), len(taps), options.n_fft)
    matrix = (
        None if filters is None else np.frombuffer(filters, np.float32).reshape(options.n_fft // 2 + 1, -1).T
    )
    padding = (options.margin, options.margin), PAD_MODES[options.pad_mode]
    return Plan(taps, options.hop_length, *padding, matrix, options.power or None, _LOGS[options.log])


def _drop_in_spectrogram(
    waveform: Tensor,
    window: Tensor,
    filters: Tensor | None,
    n_fft: int,
    hop_length: int,
    margin: int,
    pad_mode: str,
    power: float,
    normalized: str,
    log: str,
) -> Tensor:
    plan = _plan(window, filters, Options(n_fft, hop_length, margin, pad_mode, power, normalized, log))
    return torch.ops.dcasefast.logmel(waveform, None, plan.key, False)


def _drop_in_spectrogram_backward(
    grad: Tensor,
    waveform: Tensor,
    window: Tensor,
    filters: Tensor | None,
    n_fft: int,
    hop_length: int,
    margin: int,
    pad_mode: str,
    power: float,
    normalized: str,
    log: str,
) -> Tensor:
    plan = _plan(window, filters, Options(n_fft, hop_length, margin, pad_mode, power, normalized, log))
    return torch.ops.dcasefast.logmel_backward(grad, waveform, None, plan.key, False)


def _empty_result(waveform: Tensor, window: Tensor, filters: Tensor | None, *values: Any) -> Tensor:
    options = Options(*values)
    frames = 1 + (waveform.shape[-1] + 2 * options.margin - options.n_fft) // options.hop_length
    bins = (options.n_fft // 2 + 1) * (1 if options.power else 2)
    return waveform.new_empty((*waveform.shape[:-1], frames, bins if filters is None else filters.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _backward_operator(grad, *ctx.saved_tensors, *ctx.options), *[None] * (2 + len(ctx.options))


_backward_operator = operator(
    _drop_in_spectrogram_backward, lambda grad, waveform, *_: waveform.new_empty(waveform.shape)
)
_operator = operator(_drop_in_spectrogram, _empty_result, save=_save, backward=_backward)
