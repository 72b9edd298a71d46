"""The energy of each prepared and windowed frame, which Kaldi keeps beside its features."""

import torch
from torch import Tensor

from ..features import Plan
from .backend import runs_cuda_source
from .logmel import empty_float32, needs_only_values, plan_launcher
from .logmel_plain import frames_plain, prepare_plain, table_like


def frame_energy(samples: Tensor, plan: Plan) -> Tensor:
    """A float32 clip of at least one frame to (frames,) sums of squares. The plan must have a preparation."""
    if not samples.is_cpu or runs_cuda_source(samples.device) or not needs_only_values(samples):
        return frame_energy_plain(samples, plan)
    out = empty_float32(samples, (plan.frame_count(samples.shape[0]),))
    kernels, queue, handle = plan_launcher(samples, plan)
    kernels.frame_energy(queue, handle, samples, -plan.padding[0], out)
    return out


def frame_energy_plain(samples: Tensor, plan: Plan) -> Tensor:
    """`frame_energy` in plain PyTorch. float64 stays float64."""
    frames = frames_plain(samples[None], plan, torch.full((1, 1), len(samples), device=samples.device))[0]
    return (prepare_plain(frames, plan) * table_like(plan, "window", frames)).square().sum(-1)
