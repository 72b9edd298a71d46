"""The methods that `patch` gives to torchaudio's own modules, whose attributes are those of ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import kernel
from ..peers import Unsupported
from ._plain import with_negative_frequencies
from .compliance import kaldi
from .transforms import MFCC, MelSpectrogram, Spectrogram


def _check_framing(spectrogram: Any) -> None:
    """torchaudio's constructors take values that ours refuse."""
    if spectrogram.pad < 0 or spectrogram.power == 0 or not isinstance(spectrogram.normalized, bool | str):
        raise Unsupported("pad, power or normalized is out of range")


def _computed(values: Tensor | None, waveform: Tensor) -> Tensor:
    if values is not None:
        return values
    if waveform.dtype != torch.float32:
        raise Unsupported(f"the samples are {waveform.dtype}")
    raise Unsupported("the kernel does not take this size or device, learnt filters or hooked submodules")


def spectrogram_forward(self: Any, waveform: Tensor) -> Tensor:
    kernel.require_plain_call(waveform)
    _check_framing(self)
    bins = _computed(Spectrogram._fused(self, waveform, None, "none"), waveform).mT
    return bins if self.onesided else with_negative_frequencies(bins, self.n_fft)


def mel_spectrogram_forward(self: Any, waveform: Tensor) -> Tensor:
    kernel.require_plain_call(waveform)
    _check_framing(self._modules["spectrogram"])
    return _computed(MelSpectrogram._fused(self, waveform, "none"), waveform).mT


def mfcc_forward(self: Any, waveform: Tensor) -> Tensor:
    kernel.require_plain_call(waveform)
    _check_framing(self.MelSpectrogram.spectrogram)
    return (_computed(MFCC._fused(self, waveform), waveform) @ self.dct_mat).mT


def _for_plain_calls(function: Any) -> Callable[..., Tensor]:
    def call(waveform: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        kernel.require_plain_call(waveform)
        return function.without_peer(waveform, *args, **kwargs)

    return call


kaldi_spectrogram = _for_plain_calls(kaldi.spectrogram)
kaldi_fbank = _for_plain_calls(kaldi.fbank)
kaldi_mfcc = _for_plain_calls(kaldi.mfcc)
