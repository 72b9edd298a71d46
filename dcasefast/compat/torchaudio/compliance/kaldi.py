"""torchaudio.compliance.kaldi's features, with its signatures, defaults and results."""

import torch
from torch import Tensor

from ....errors import InputError
from ....features import Log
from ....ops import logmel
from ....ops.backend import is_traced
from ....ops.frame_energy import frame_energy
from ....ops.logmel_plain import frames_plain
from ... import kernel
from ...peers import Unsupported, drop_in, hand_on
from ._tables import EPSILON, NATURAL_LOG, Framing, MelBands, cepstral_matrix, plan_for

__all__ = ["fbank", "mfcc", "spectrogram"]
__getattr__ = hand_on(__name__)


class _Frames:
    """One channel's frames. They are only cut out to be dithered: each gets noise of its own."""

    def __init__(self, samples: Tensor, framing: Framing, dither: float) -> None:
        self._samples, self._framing, self._is_framed = samples, framing, dither != 0
        if not self._is_framed:
            return
        plan = plan_for(framing)
        if framing.snip_edges:
            frames = samples.unfold(0, plan.frame_length, plan.hop_length)
        else:
            frames = frames_plain(
                samples[None], plan, torch.full((1, 1), len(samples), device=samples.device)
            )[0]
        # Drawn as torchaudio draws it, so a seed gives the same features.
        noise = torch.randn(frames.shape, dtype=frames.dtype, device=frames.device)
        self._samples = noise.mul_(dither).add_(frames).flatten()

    def levels(self, bands: MelBands | None, power: float = 2.0, log: Log | None = NATURAL_LOG) -> Tensor:
        return logmel.spectrogram(self._samples, plan_for(self._framing, bands, power, log, self._is_framed))

    def log_energy(self, is_raw: bool, floor: float) -> Tensor:
        framing = self._framing
        if is_raw:
            framing = framing._replace(preemphasis_coefficient=0.0, window_type="rectangular")
        energy = frame_energy(self._samples, plan_for(framing, is_framed=self._is_framed))
        return energy.clamp(min=max(floor, EPSILON)).log()


def _channel_of(waveform: Tensor, channel: int, framing: Framing, energy_floor: float) -> Tensor:
    if is_traced(waveform):
        raise Unsupported("the call is being traced or compiled, or the samples are no plain tensor")
    if waveform.dtype != torch.float32:
        raise Unsupported(f"the samples are {waveform.dtype}")
    if waveform.dim() != 2 or max(channel, 0) >= waveform.shape[0]:
        raise InputError(
            f"the waveform must be (channels, samples) with a channel {max(channel, 0)}, "
            f"got shape {tuple(waveform.shape)}"
        )
    if waveform.shape[1] < (length := plan_for(framing).frame_length):
        raise InputError(f"the waveform has {waveform.shape[1]} samples, but a frame takes {length}")
    if energy_floor < 0:
        raise InputError(f"energy_floor must be at least 0, got {energy_floor}")
    return waveform[max(channel, 0)]


def _finished(features: Tensor, subtract_mean: bool) -> Tensor:
    return features - features.mean(0) if subtract_mean else features


@drop_in("torchaudio.compliance.kaldi:spectrogram")
def spectrogram(
    waveform: Tensor,
    blackman_coeff: float = 0.42,
    channel: int = -1,
    dither: float = 0.0,
    energy_floor: float = 1.0,
    frame_length: float = 25.0,
    frame_shift: float = 10.0,
    min_duration: float = 0.0,
    preemphasis_coefficient: float = 0.97,
    raw_energy: bool = True,
    remove_dc_offset: bool = True,
    round_to_power_of_two: bool = True,
    sample_frequency: float = 16000.0,
    snip_edges: bool = True,
    subtract_mean: bool = False,
    window_type: str = "povey",
) -> Tensor:
    """Kaldi's log power spectrogram.

    Args:
        waveform: float32 (channels, samples), on any device. The other arguments are those of
            `torchaudio.compliance.kaldi.spectrogram`.

    Returns:
        (frames, bins). The frame's log energy takes the place of the first bin.

    Example:
        >>> spectrogram(torch.zeros(1, 16000)).shape
        torch.Size([98, 257])
    """
    framing = Framing(
        sample_frequency,
        frame_length,
        frame_shift,
        round_to_power_of_two,
        snip_edges,
        remove_dc_offset,
        preemphasis_coefficient,
        window_type,
        blackman_coeff,
    )
    samples = _channel_of(waveform, channel, framing, energy_floor)
    if samples.shape[0] < min_duration * sample_frequency:
        return torch.empty(0)
    frames = _Frames(samples, framing, dither)
    features = frames.levels(None)
    features[:, 0] = frames.log_energy(raw_energy, energy_floor)
    return _finished(features, subtract_mean)


@drop_in("torchaudio.compliance.kaldi:fbank")
def fbank(
    waveform: Tensor,
    blackman_coeff: float = 0.42,
    channel: int = -1,
    dither: float = 0.0,
    energy_floor: float = 1.0,
    frame_length: float = 25.0,
    frame_shift: float = 10.0,
    high_freq: float = 0.0,
    htk_compat: bool = False,
    low_freq: float = 20.0,
    min_duration: float = 0.0,
    num_mel_bins: int = 23,
    preemphasis_coefficient: float = 0.97,
    raw_energy: bool = True,
    remove_dc_offset: bool = True,
    round_to_power_of_two: bool = True,
    sample_frequency: float = 16000.0,
    snip_edges: bool = True,
    subtract_mean: bool = False,
    use_energy: bool = False,
    use_log_fbank: bool = True,
    use_power: bool = True,
    vtln_high: float = -500.0,
    vtln_low: float = 100.0,
    vtln_warp: float = 1.0,
    window_type: str = "povey",
) -> Tensor:
    """Kaldi's log-mel filter bank. For a batch, use `dcasefast.logmel` with `preset="kaldi"`.

    Args:
        waveform: float32 (channels, samples), on any device. The other arguments are those of
            `torchaudio.compliance.kaldi.fbank`.

    Returns:
        (frames, num_mel_bins), with one more column if `use_energy`.

    Example:
        >>> fbank(torch.zeros(1, 16000), num_mel_bins=80).shape
        torch.Size([98, 80])
    """
    framing = Framing(
        sample_frequency,
        frame_length,
        frame_shift,
        round_to_power_of_two,
        snip_edges,
        remove_dc_offset,
        preemphasis_coefficient,
        window_type,
        blackman_coeff,
    )
    bands = MelBands(num_mel_bins, low_freq, high_freq, vtln_low, vtln_high, vtln_warp)
    samples = _channel_of(waveform, channel, framing, energy_floor)
    if samples.shape[0] < min_duration * sample_frequency:
        return samples.new_empty(0)
    frames = _Frames(samples, framing, dither)
    features = frames.levels(bands, 2.0 if use_power else 1.0, NATURAL_LOG if use_log_fbank else None)
    if use_energy:
        energy = frames.log_energy(raw_energy, energy_floor)[:, None]
        features = torch.cat([features, energy] if htk_compat else [energy, features], 1)
    return _finished(features, subtract_mean)


@drop_in("torchaudio.compliance.kaldi:mfcc")
def mfcc(
    waveform: Tensor,
    blackman_coeff: float = 0.42,
    cepstral_lifter: float = 22.0,
    channel: int = -1,
    dither: float = 0.0,
    energy_floor: float = 1.0,
    frame_length: float = 25.0,
    frame_shift: float = 10.0,
    high_freq: float = 0.0,
    htk_compat: bool = False,
    low_freq: float = 20.0,
    num_ceps: int = 13,
    min_duration: float = 0.0,
    num_mel_bins: int = 23,
    preemphasis_coefficient: float = 0.97,
    raw_energy: bool = True,
    remove_dc_offset: bool = True,
    round_to_power_of_two: bool = True,
    sample_frequency: float = 16000.0,
    snip_edges: bool = True,
    subtract_mean: bool = False,
    use_energy: bool = False,
    vtln_high: float = -500.0,
    vtln_low: float = 100.0,
    vtln_warp: float = 1.0,
    window_type: str = "povey",
) -> Tensor:
    """Kaldi's mel-frequency cepstral coefficients.

    Args:
        waveform: float32 (channels, samples), on any device. The other arguments are those of
            `torchaudio.compliance.kaldi.mfcc`.

    Returns:
        (frames, num_ceps).

    Example:
        >>> mfcc(torch.zeros(1, 16000)).shape
        torch.Size([98, 13])
    """
    framing = Framing(
        sample_frequency,
        frame_length,
        frame_shift,
        round_to_power_of_two,
        snip_edges,
        remove_dc_offset,
        preemphasis_coefficient,
        window_type,
        blackman_coeff,
    )
    bands = MelBands(num_mel_bins, low_freq, high_freq, vtln_low, vtln_high, vtln_warp)
    matrix = cepstral_matrix(num_ceps, num_mel_bins, cepstral_lifter, htk_compat)
    samples = _channel_of(waveform, channel, framing, energy_floor)
    if samples.shape[0] < min_duration * sample_frequency:
        raise InputError(f"the waveform is shorter than min_duration, {min_duration} s")
    frames = _Frames(samples, framing, dither)
    features = kernel.product(frames.levels(bands), matrix.to(samples.device))
    if use_energy:
        features[:, -1 if htk_compat else 0] = frames.log_energy(raw_energy, energy_floor)
    return _finished(features, subtract_mean)
