"""torchaudio's resampling, on the kernel."""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from ...features.resample_filter import Sinc, find_filter
from ...ops import resample as op
from ...ops.backend import is_exporting
from ..peers import Unsupported, drop_in

_KAISER_BETA = 14.769656459379492
_MOST_WEIGHTS_KEPT = 1 << 20
# Our weights and torchaudio's differ by their rounding.
_SAME_WEIGHTS = 1e-6


def _sinc(orig_freq: int, new_freq: int, width: int, rolloff: float, method: str, beta: float | None) -> Sinc:
    if not (orig_freq > 0 and new_freq > 0 and orig_freq % 1 == new_freq % 1 == 0):
        raise InputError(f"the rates must be positive whole numbers, got {orig_freq} and {new_freq}")
    if not (width > 0 and rolloff > 0):
        raise InputError(f"lowpass_filter_width and rolloff must be positive, got {width} and {rolloff}")
    if method == "sinc_interp_hann":
        return Sinc(width, rolloff)
    if method == "sinc_interp_kaiser":
        return Sinc(width, rolloff, _KAISER_BETA if beta is None else beta)
    raise InputError(f"resampling_method must be 'sinc_interp_hann' or 'sinc_interp_kaiser', got {method!r}")


def _suits_kernel(waveform: Tensor) -> bool:
    return (
        waveform.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu" if waveform.is_cpu else "cuda")
        and not (torch.jit.is_tracing() or is_exporting())
    )


@drop_in("torchaudio.functional:resample")
def resample(
    waveform: Tensor,
    orig_freq: int,
    new_freq: int,
    lowpass_filter_width: int = 6,
    rolloff: float = 0.99,
    resampling_method: str = "sinc_interp_hann",
    beta: float | None = None,
) -> Tensor:
    """Changes the sample rate with a windowed sinc. Other dtypes, autocast and export need torchaudio itself.

    Args:
        waveform: float32 samples, (..., samples).
        orig_freq: Their rate.
        new_freq: The new rate.
        lowpass_filter_width: The filter's zero crossings to each side.
        rolloff: Its cutoff, as a share of the lower Nyquist frequency.
        resampling_method: "sinc_interp_hann" or "sinc_interp_kaiser".
        beta: The shape of the Kaiser window.

    Returns:
        (..., ceil(samples * new_freq / orig_freq)).

    Example:
        ```python
        speech = torchaudio.functional.resample(waveform, 44100, 16000)
        ```
    """
    sinc = _sinc(orig_freq, new_freq, lowpass_filter_width, rolloff, resampling_method, beta)
    if orig_freq == new_freq:
        return waveform
    if not _suits_kernel(waveform) or lowpass_filter_width % 1:
        raise Unsupported("the samples are not float32, the width is a fraction, or autocast or export is on")
    return op.resample(waveform, orig_freq, new_freq, sinc)


def _convolution_weights(down: int, up: int, sinc: Sinc) -> np.ndarray:
    """The filter as torchaudio holds it: (up, 1, taps), a row for each output of a period."""
    fir = find_filter(down, up, sinc)
    if fir is None or sinc.lowpass_filter_width % 1:
        raise Unsupported(f"the ratio of {down} to {up} is too large or too fine, or the width is a fraction")
    reach = math.ceil(sinc.lowpass_filter_width * down / (min(up, down) * sinc.rolloff))
    places = fir.centre + np.arange(up)[:, None, None] * down - np.arange(-reach, reach + down) * up
    # Places past either end are clipped to the zeros there.
    return np.pad(fir.taps, 1).take(1 + places, mode="clip")


_kept_weights = functools.lru_cache(8)(_convolution_weights)


def sinc_kernel(
    orig_freq: int,
    new_freq: int,
    gcd: int,
    lowpass_filter_width: int = 6,
    rolloff: float = 0.99,
    resampling_method: str = "sinc_interp_hann",
    beta: float | None = None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, int]:
    """A Resample's weights and their reach. Programs often make a Resample for each file."""
    sinc = _sinc(orig_freq, new_freq, lowpass_filter_width, rolloff, resampling_method, beta)
    if dtype not in (None, torch.float32) or torch.compiler.is_compiling():
        raise Unsupported("the weights are not float32, or are being compiled")
    down, up = int(orig_freq) // gcd, int(new_freq) // gcd
    make = _kept_weights if down * up <= _MOST_WEIGHTS_KEPT else _convolution_weights
    weights = make(down, up, sinc._replace(in_float64=dtype is None))
    return torch.from_numpy(weights.copy()).to(device), (weights.shape[-1] - down) // 2


def _fused(module: Any, waveform: Tensor) -> Tensor | None:
    """The result of our Resample or torchaudio's, or None if the kernel cannot stand in for its weights."""
    weights, down, up = module.kernel, int(module.orig_freq) // module.gcd, int(module.new_freq) // module.gcd
    # On a GPU, looking at the weights would make every call wait for the device.
    is_plain = weights.is_cpu and weights.dtype == torch.float32 and not weights.requires_grad
    if torch.compiler.is_compiling() or not (is_plain and waveform.is_cpu and _suits_kernel(waveform)):
        return None
    options = module.lowpass_filter_width, module.rolloff, module.resampling_method, module.beta
    if down * up > _MOST_WEIGHTS_KEPT:
        return None
    with torch._C._DisableFuncTorch():
        held = weights.numpy()
    for in_float64 in (True, False):
        sinc = _sinc(down, up, *options)._replace(in_float64=in_float64)
        expected = _kept_weights(down, up, sinc)
        if held.shape != expected.shape:
            return None
        if np.array_equal(held, expected) or np.abs(held - expected).max() < _SAME_WEIGHTS:
            return op.resample(waveform, down, up, sinc)
    return None


def resample_forward(self: Any, waveform: Tensor) -> Tensor:
    """What `patch` gives to torchaudio's Resample."""
    if self.orig_freq == self.new_freq:
        return waveform
    fused = _fused(self, waveform)
    if fused is None:
        raise Unsupported("the module is compiled or edited, or does not run in float32 on a CPU")
    return fused


class Resample(nn.Module):
    """Changes the sample rate of (..., samples). The arguments are those of `functional.resample`.

    Args:
        dtype: The precision of the weights. By default they are computed in float64 and kept in float32.

    Example:
        ```python
        speech = torchaudio.transforms.Resample(44100, 16000)(waveform)
        ```
    """

    kernel: Tensor

    def __init__(
        self,
        orig_freq: int = 16000,
        new_freq: int = 16000,
        resampling_method: str = "sinc_interp_hann",
        lowpass_filter_width: int = 6,
        rolloff: float = 0.99,
        beta: float | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.orig_freq, self.new_freq, self.gcd = orig_freq, new_freq, math.gcd(int(orig_freq), int(new_freq))
        self.resampling_method, self.lowpass_filter_width = resampling_method, lowpass_filter_width
        self.rolloff, self.beta = rolloff, beta
        if orig_freq != new_freq:
            options = lowpass_filter_width, rolloff, resampling_method, beta
            weights, self.width = _weights_or_peers(orig_freq, new_freq, self.gcd, *options, dtype=dtype)
            self.register_buffer("kernel", weights)

    def forward(self, waveform: Tensor) -> Tensor:
        if self.orig_freq == self.new_freq:
            return waveform
        if not torch.jit.is_scripting():
            fused = self._fused(waveform)
            if fused is not None:
                return fused
        if not waveform.is_floating_point():
            raise TypeError("the waveform must be floating point")
        down, up, samples = (
            int(self.orig_freq) // self.gcd,
            int(self.new_freq) // self.gcd,
            waveform.shape[-1],
        )
        padded = F.pad(waveform.reshape(-1, 1, samples), [self.width, self.width + down])
        periods = F.conv1d(padded, self.kernel, stride=down).mT
        # torchaudio rounds the length to float32 first.
        length = torch.as_tensor(up * samples / down).ceil().long()
        resampled = periods.flatten(1)[:, :length]
        return resampled.reshape(waveform.shape[:-1] + resampled.shape[-1:])

    @torch.jit.unused
    def _fused(self, waveform: Tensor) -> Tensor | None:
        try:
            return _fused(self, waveform)
        except InputError:  # weights that only torchaudio makes
            return None


_weights_or_peers = drop_in("torchaudio.functional.functional:_get_sinc_resample_kernel")(sinc_kernel)
