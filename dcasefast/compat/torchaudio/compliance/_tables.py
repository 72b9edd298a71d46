"""Kaldi's options, and the kernel's plans and the matrices that follow from them."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....errors import InputError
from ....features import Log, Plan, make_window
from ....features.plan import MAX_FFT_SIZE, Preparation, kaldi_padding
from ...dct import dct_matrix
from ...peers import Unsupported

EPSILON = 2.0**-23
NATURAL_LOG = Log(math.log(10), EPSILON)
_WINDOWS = {"hamming": "hamming", "hanning": "hann", "povey": "povey", "rectangular": "boxcar"}
_KEPT = 64


class Framing(NamedTuple):
    """The options that turn samples into windowed frames, under torchaudio's names."""

    sample_frequency: float = 16000.0
    frame_length: float = 25.0
    frame_shift: float = 10.0
    round_to_power_of_two: bool = True
    snip_edges: bool = True
    remove_dc_offset: bool = True
    preemphasis_coefficient: float = 0.97
    window_type: str = "povey"
    blackman_coeff: float = 0.42


class MelBands(NamedTuple):
    num_mel_bins: int = 23
    low_freq: float = 20.0
    high_freq: float = 0.0  # from Nyquist, unless it is positive
    vtln_low: float = 100.0
    vtln_high: float = -500.0  # from Nyquist, if it is negative
    vtln_warp: float = 1.0


@functools.lru_cache(_KEPT)
def plan_for(
    framing: Framing,
    bands: MelBands | None = None,
    power: float = 2.0,
    log: Log | None = NATURAL_LOG,
    is_framed: bool = False,
) -> Plan:
    """With `is_framed`, the plan reads frames that were cut out and laid end to end."""
    rate = framing.sample_frequency
    length, hop = int(rate * framing.frame_length * 0.001), int(rate * framing.frame_shift * 0.001)
    if not rate > 0 or length < 2 or hop < 1:
        raise InputError(f"at {rate} Hz, frame_length is {length} samples and frame_shift {hop}: too few")
    if not 0 <= framing.preemphasis_coefficient <= 1:
        raise InputError(
            f"preemphasis_coefficient must be from 0 to 1, got {framing.preemphasis_coefficient}"
        )
    n_fft = 1 << (length - 1).bit_length() if framing.round_to_power_of_two else length
    if n_fft % 2:
        raise InputError(f"frame_length is {length} samples, but without round_to_power_of_two must be even")
    if n_fft > MAX_FFT_SIZE:
        raise Unsupported(f"a frame has more than {MAX_FFT_SIZE} samples")
    padding = (0, 0) if framing.snip_edges or is_framed else kaldi_padding(length, hop)
    if padding[0] < 0:
        raise Unsupported("frame_shift exceeds frame_length, without snip_edges")
    window = np.pad(_window(framing, length), (0, n_fft - length))
    filters = None if bands is None else _filters(bands, n_fft, rate)
    preparation = Preparation(length, bool(framing.remove_dc_offset), float(framing.preemphasis_coefficient))
    return Plan(window, length if is_framed else hop, padding, "symmetric", filters, power, log, preparation)


def _window(framing: Framing, length: int) -> np.ndarray:
    if framing.window_type == "blackman":
        phase, first = np.linspace(0, 2 * np.pi, length), framing.blackman_coeff
        return first - 0.5 * np.cos(phase) + (0.5 - first) * np.cos(2 * phase)
    if framing.window_type not in _WINDOWS:
        raise InputError(f"window_type must be blackman, {', '.join(_WINDOWS)}, got {framing.window_type!r}")
    return make_window(_WINDOWS[framing.window_type], length, periodic=False)


def _filters(bands: MelBands, n_fft: int, rate: float) -> np.ndarray:
    """Rounded to float32 step by step, as torchaudio's are: narrow filters magnify any difference."""
    count, low, nyquist = bands.num_mel_bins, bands.low_freq, rate / 2
    high = bands.high_freq if bands.high_freq > 0 else bands.high_freq + nyquist
    if count < 4:
        raise InputError(f"num_mel_bins must be at least 4, got {count}")
    if not 0 <= low < high <= nyquist:
        raise InputError(
            f"low_freq and high_freq give {low} to {high} Hz, which must rise within 0 to {nyquist}"
        )
    lowest, highest = (1127 * math.log(1 + hz / 700) for hz in (low, high))
    edges = lowest + _counting(count + 2)[:, None] * ((highest - lowest) / (count + 1))
    if bands.vtln_warp != 1:
        edges = _mels(_warped(700 * ((edges / 1127).exp() - 1), bands, high, nyquist))
    lower, centre, upper = edges[:-2], edges[1:-1], edges[2:]
    bins = _mels(rate / n_fft * _counting(n_fft // 2))
    slopes = torch.where(bins <= centre, (bins - lower) / (centre - lower), (upper - bins) / (upper - centre))
    filters = torch.where((bins > lower) & (bins < upper), slopes, 0)
    return np.pad(filters.numpy(), ((0, 0), (0, 1)))  # no filter takes the bin at Nyquist


def _counting(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float32, device="cpu")


def _mels(hz: Tensor) -> Tensor:
    return 1127 * (1 + hz / 700).log()


def _warped(hz: Tensor, bands: MelBands, high: float, nyquist: float) -> Tensor:
    """Vocal tract length normalisation: a scaling between two knees, and lines to the band's ends."""
    low, warp = bands.low_freq, bands.vtln_warp
    upper_limit = bands.vtln_high if bands.vtln_high >= 0 else bands.vtln_high + nyquist
    if not (warp > 0 and low < bands.vtln_low < upper_limit < high):
        raise InputError("vtln_low and vtln_high must rise within the band, and vtln_warp must be positive")
    low_knee, high_knee, scale = bands.vtln_low * max(1, warp), upper_limit * min(1, warp), 1 / warp
    if low_knee >= high_knee:
        raise Unsupported("vtln_warp makes the knees cross")
    below = low + (scale * low_knee - low) / (low_knee - low) * (hz - low)
    above = high + (high - scale * high_knee) / (high - high_knee) * (hz - high)
    warped = torch.where(hz < low_knee, below, torch.where(hz < high_knee, scale * hz, above))
    return torch.where((hz < low) | (hz > high), hz, warped)


@functools.lru_cache(_KEPT)
@torch.inference_mode(False)
def cepstral_matrix(num_ceps: int, num_mel_bins: int, lifter: float, htk_compat: bool) -> Tensor:
    """(num_mel_bins, num_ceps): the DCT and the lifter. HTK scales the first column, and puts it last."""
    if not 1 <= num_ceps <= num_mel_bins:
        raise InputError(f"num_ceps must be from 1 to num_mel_bins, got {num_ceps} and {num_mel_bins}")
    matrix = dct_matrix(num_ceps, num_mel_bins).T
    if lifter != 0:
        matrix = matrix * (1 + lifter / 2 * np.sin(np.pi * np.arange(num_ceps) / lifter))
    if htk_compat:
        matrix = np.column_stack([matrix[:, 1:], matrix[:, 0] * math.sqrt(2)])
    return torch.from_numpy(np.ascontiguousarray(matrix, np.float32))
