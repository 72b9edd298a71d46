"""The log-mel operators in plain PyTorch: their specification, and their fallback. float64 stays float64."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

from ..features import Plan
from .backend import is_traced

# Never freed: a captured graph may read them at any time.
_GPU_TABLES: dict[tuple[str, str, torch.device, torch.dtype], Tensor] = {}


def table_like(plan: Plan, name: str, like: Tensor) -> Tensor:
    """A plan's "window" or "filters". A GPU gets each once: an upload waits for it, which no graph can."""
    if not like.is_cuda or is_traced(like):
        return torch.as_tensor(getattr(plan, name), dtype=like.dtype, device=like.device)
    if (key := (plan.key, name, like.device, like.dtype)) not in _GPU_TABLES:
        with torch.inference_mode(False):  # or no later call could have a gradient
            _GPU_TABLES.setdefault(key, torch.from_numpy(getattr(plan, name)).to(like.device, like.dtype))
    return _GPU_TABLES[key]


def spectrogram_plain(waveform: Tensor, plan: Plan, lengths: Tensor | None = None) -> Tensor:
    """(..., samples) to (..., frames, plan.width). `lengths` has one entry for each clip."""
    dtype, device = torch.float64 if waveform.dtype == torch.float64 else torch.float32, waveform.device
    *batch, samples = waveform.shape
    frames = plan.frame_count(samples)
    clips = waveform.unsqueeze(0).flatten(0, -2).to(dtype) / (32768 if waveform.dtype == torch.int16 else 1)
    if frames == 0 or len(clips) == 0:
        return clips[:, :0].reshape(*batch, frames, plan.width)
    own = torch.full((len(clips), 1), samples, device=device) if lengths is None else lengths.reshape(-1, 1)
    own = own.clamp(0, samples)
    framed = frames_plain(clips, plan, own)
    is_own = torch.arange(frames, device=device) < plan.frame_counts(own)
    with contextlib.nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False):
        window = table_like(plan, "window", framed)
        spectrum = torch.fft.rfft(prepare_plain(torch.where(is_own[..., None], framed, 0), plan) * window)
        values = (
            torch.view_as_real(spectrum).flatten(2) if plan.power is None else spectrum.abs() ** plan.power
        )
        if plan.filters is not None:
            values = values @ table_like(plan, "filters", values).T
    return log_plain(values, plan).reshape(*batch, frames, plan.width)


def frames_plain(clips: Tensor, plan: Plan, lengths: Tensor) -> Tensor:
    """(clips, samples) that give a frame, with their (clips, 1) lengths, to (clips, frames, frame_length)."""
    span = (plan.frame_count(clips.shape[1]) - 1) * plan.hop_length + plan.frame_length
    positions = torch.arange(span, device=clips.device) - plan.padding[0]
    padded = F.pad(clips, (1, 0)).gather(1, 1 + padded_index(positions, lengths, plan.pad_mode))
    return padded.unfold(1, plan.frame_length, plan.hop_length)


def prepare_plain(frames: Tensor, plan: Plan) -> Tensor:
    """(..., frame_length) to (..., n_fft), by the plan's preparation if it has one."""
    if not (steps := plan.preparation):
        return frames
    if steps.remove_dc:
        frames = frames - frames.mean(-1, keepdim=True)
    if steps.preemphasis:
        frames = frames - steps.preemphasis * torch.cat([frames[..., :1], frames[..., :-1]], -1)
    return F.pad(frames, (0, plan.n_fft - plan.frame_length))


def log_plain(values: Tensor, plan: Plan) -> Tensor:
    if not (log := plan.log):
        return values
    return log.scale * (values + log.offset).clamp(log.floor, log.ceiling).log10() + log.bias


def padded_index(positions: Tensor, lengths: Tensor, pad_mode: str) -> Tensor:
    """The sample that each position of each clip reads, or -1 for a zero."""
    if pad_mode == "constant":
        return torch.where((positions >= 0) & (positions < lengths), positions, -1)
    if pad_mode == "edge":
        return positions.clamp(min=0).minimum(lengths - 1)
    period = {"wrap": lengths, "reflect": 2 * lengths - 2, "symmetric": 2 * lengths}[pad_mode].clamp(min=1)
    folded = positions % period
    index = torch.where(folded < lengths, folded, period - folded - int(pad_mode == "symmetric"))
    return torch.where(lengths > 0, index, -1)


def limit_range_plain(levels: Tensor, value_range: float) -> Tensor:
    """Raises (..., frames, mels) to at most `value_range` below each clip's peak."""
    if levels.numel() == 0:
        return levels
    peak = levels.masked_fill(levels.isnan(), -torch.inf).amax((-2, -1), keepdim=True)
    return levels.maximum(peak - value_range)


def delta_plain(levels: Tensor, reach: int, frame_counts: Tensor | None = None) -> Tensor:
    """The least-squares slope over time of (..., frames, mels), each clip's end frames repeated."""
    frames = levels.shape[-2]
    index = torch.arange(frames, device=levels.device)[:, None]
    last = index[-1:]
    if frame_counts is not None:
        last = frame_counts.clamp(max=frames).reshape(*levels.shape[:-2], 1, 1) - 1

    def shifted(n: int) -> Tensor:
        return levels.gather(-2, (index + n).minimum(last).clamp(min=0).expand_as(levels))

    slope = sum(n * (shifted(n) - shifted(-n)) for n in range(1, reach + 1))
    return torch.where(index <= last, slope * (3 / (reach * (reach + 1) * (2 * reach + 1))), 0)
