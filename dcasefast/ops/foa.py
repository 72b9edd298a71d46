"""Log-mels and intensity vectors of first-order Ambisonics, for tensors."""

import torch
from torch import Tensor

from ..features import LogMelSettings, Plan
from ..features.foa import FOA_CHANNELS, FOA_MAPS, check_foa_settings, count_recordings
from .logmel import as_waveform, empty_float32, needs_only_values, plan_launcher
from .logmel_plain import spectrogram_plain, table_like

_EPSILON = 1e-8  # as in csrc/common/foa.h


def foa_features(waveform: Tensor, settings: LogMelSettings) -> Tensor:
    """What features.foa_features is for an array. A call that needs a gradient runs the reference."""
    waveform, plan = as_waveform(waveform), settings.plan
    check_foa_settings(settings)
    recordings, samples = count_recordings(waveform.shape), waveform.shape[-1]
    if not needs_only_values(waveform):
        return foa_features_plain(waveform, settings).float()
    out = empty_float32(waveform, (recordings, FOA_MAPS, plan.frame_count(samples), plan.width))
    kernels, queue, handle = plan_launcher(waveform, plan)
    channels = waveform.reshape(recordings * FOA_CHANNELS, samples)
    kernels.foa_features(queue, handle, channels, -plan.padding[0], out)
    return out.view(waveform.shape[:-2] + out.shape[1:])


def foa_features_plain(waveform: Tensor, settings: LogMelSettings) -> Tensor:
    """`foa_features` in plain PyTorch. float64 stays float64."""
    plan = settings.plan
    transform = Plan(plan.window, plan.hop_length, plan.padding, plan.pad_mode, power=None)
    bins = spectrogram_plain(waveform, transform).unflatten(-1, (transform.width // 2, 2))
    filters = table_like(plan, "filters", bins)
    return torch.cat(
        [spectrogram_plain(waveform, plan), (intensity_plain(bins) @ filters.T).to(bins.dtype)], -3
    )


def intensity_plain(bins: Tensor) -> Tensor:
    """(..., 4, frames, bins, 2) real and imaginary parts to (..., 3, frames, bins)."""
    w, y, z, x = bins.split(1, -4)
    return (w * torch.cat([x, y, z], -4)).sum(-1) / (
        _EPSILON + bins.square().sum(-1).sum(-3, keepdim=True) / 2
    )
