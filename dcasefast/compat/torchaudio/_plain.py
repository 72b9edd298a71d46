"""The tables of the transforms, and their stock PyTorch forms."""

import math
import warnings

import torch
from torch import Tensor

from ...errors import InputError
from ...features.filters import hz_to_mel


def mel_filters(
    n_freqs: int, f_min: float, f_max: float, n_mels: int, sample_rate: int, norm: str | None, mel_scale: str
) -> Tensor:
    """(n_freqs, n_mels). Rounded step by step as torchaudio's are: narrow filters magnify any difference."""
    if norm not in (None, "slaney"):
        raise InputError(f"norm must be None or 'slaney', got {norm!r}")
    if mel_scale not in ("htk", "slaney"):
        raise InputError(f"mel_scale must be 'htk' or 'slaney', got {mel_scale!r}")
    if not f_min < f_max:
        raise InputError(f"f_min must be below f_max, got {f_min} and {f_max}")
    if n_mels < 1:
        raise InputError(f"n_mels must be at least 1, got {n_mels}")
    lowest, highest = hz_to_mel([f_min, f_max], mel_scale).tolist()
    mels = torch.linspace(lowest, highest, n_mels + 2)
    if mel_scale == "htk":
        edges = 700 * (10 ** (mels / 2595) - 1)
    else:
        edges = torch.where(mels < 15, 200 / 3 * mels, 1000 * torch.exp(math.log(6.4) / 27 * (mels - 15)))
    lower, centre, upper = edges[:-2], edges[1:-1], edges[2:]
    hz = torch.linspace(0, sample_rate // 2, n_freqs)[:, None]
    filters = torch.minimum((hz - lower) / (centre - lower), (upper - hz) / (upper - centre)).clamp(min=0)
    if not filters.is_meta and not filters.any(dim=0).all():
        warnings.warn(
            f"At least one mel filterbank has all zero values: lower n_mels ({n_mels}) or raise n_fft",
            stacklevel=3,
        )
    return filters * (2 / (upper - lower)) if norm else filters


def with_negative_frequencies(spectrum: Tensor, n_fft: int) -> Tensor:
    return torch.cat([spectrum, spectrum[..., 1 : (n_fft + 1) // 2, :].flip(-2).conj()], -2)


def limit_range(decibels: Tensor, top_db: float) -> Tensor:
    """The last three axes share one peak, so a 3-D batch does too. May write over `decibels`."""
    peak = decibels.amax() if decibels.dim() < 4 else decibels.amax([-3, -2, -1], keepdim=True)
    if decibels.requires_grad:
        return torch.maximum(decibels, peak - top_db)
    return decibels.clamp_min_(peak.sub_(top_db))
