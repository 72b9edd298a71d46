"""torchlibrosa 0.1's Spectrogram and LogmelFilterBank, with its signatures, weights and results."""

import math
import sys
import weakref
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from . import kernel
from .librosa import filters
from .librosa.transform import padded_window
from .peers import Unsupported, hand_on
from .snapshot import Snapshot, identity

__all__ = ["LogmelFilterBank", "Spectrogram", "stft"]
__getattr__ = hand_on(__name__)

# The original has its classes in torchlibrosa.stft as well as at the top.
stft = sys.modules.setdefault(f"{__name__}.stft", sys.modules[__name__])


def _fourier_weights(window: np.ndarray) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of the windowed DFT, as (bins, 1, n_fft) convolution weights."""
    n_fft = len(window)
    turns = np.outer(*(np.arange(count, dtype=np.int32) for count in (n_fft // 2 + 1, n_fft))) % n_fft
    roots = np.exp(-2j * np.pi * np.arange(n_fft) / n_fft)
    real, imaginary = (
        part.astype(np.float32)[turns] * window.astype(np.float32) for part in (roots.real, roots.imag)
    )
    return torch.tensor(real[:, None]), torch.tensor(imaginary[:, None])


class _FourierCheck:
    """Remembers whether two convolutions are a windowed Fourier transform."""

    n_fft: int
    conv_real: nn.Conv1d
    conv_imag: nn.Conv1d
    is_fourier = True
    _checked: Any = None
    _snapshot = Snapshot()

    def check_weights(self, *_: Any) -> None:
        """Sets `is_fourier`: a checkpoint may hold filters that were learnt, which no FFT computes."""
        real, imaginary = self.conv_real.weight, self.conv_imag.weight
        state = identity(real), identity(imaginary)
        if real.is_meta or (state == self._checked and self._snapshot.is_current()):
            return
        with torch._C._DisableFuncTorch():
            held = [part.detach().float().cpu() for part in (real, imaginary)]
            expected = _fourier_weights(held[0][0, 0].numpy())
            tolerance = 1e-5 * float(held[0].abs().max())
            self.is_fourier = all(
                torch.allclose(*pair, 0, tolerance) for pair in zip(held, expected, strict=True)
            )
            # Comparing all n_fft squared weights would take longer than the transform. An edit of any whole
            # filter or any whole tap shows in two of each, as a sine or a cosine may be zero in one.
            middle = slice(self.n_fft // 2, self.n_fft // 2 + 2)
            parts = [part.detach()[:, 0] for part in (real, imaginary)]
            self._snapshot = Snapshot(view for part in parts for view in (part[:2], part[:, middle]))
        self._checked = state


class _STFT(_FourierCheck, nn.Module):
    """Holds the original's convolutions, so that checkpoints load in both directions."""

    @torch.inference_mode(False)
    def __init__(
        self,
        n_fft: int,
        hop_length: int | None,
        win_length: int | None,
        window: Any,
        center: bool,
        pad_mode: str,
    ) -> None:
        super().__init__()
        self.n_fft, self.window, self.center, self.pad_mode = n_fft, window, center, pad_mode
        self.win_length = n_fft if win_length is None else win_length
        self.hop_length = self.win_length // 4 if hop_length is None else hop_length
        if pad_mode not in ("constant", "reflect"):
            raise InputError(f"pad_mode must be 'constant' or 'reflect', got {pad_mode!r}")
        if self.hop_length < 1:
            raise InputError(f"hop_length must be at least 1, got {self.hop_length}")
        weights = _fourier_weights(padded_window(window, self.win_length, n_fft))
        # Made as the original makes them, so that a seed gives the layers after these the same weights.
        self.conv_real, self.conv_imag = (
            nn.Conv1d(1, n_fft // 2 + 1, n_fft, self.hop_length, bias=False) for _ in range(2)
        )
        self.conv_real.weight, self.conv_imag.weight = (
            nn.Parameter(part, requires_grad=False) for part in weights
        )
        self.register_load_state_dict_post_hook(_STFT.check_weights)

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        margin = self.n_fft // 2 if self.center else 0
        padded = F.pad(input[:, None], (margin, margin), self.pad_mode)
        return self.conv_real(padded).mT[:, None], self.conv_imag(padded).mT[:, None]


class Spectrogram(nn.Module):
    """A spectrogram with librosa's framing: (batch, samples) to (batch, 1, frames, 1 + n_fft // 2).

    Args:
        power: The exponent of the magnitudes.
        freeze_parameters: Has no effect, as in the original. Call `requires_grad_()` to train the filters.

    Example:
        ```python
        powers = torchlibrosa.Spectrogram(n_fft=1024, hop_length=320)(waveforms)
        ```
    """

    def __init__(
        self,
        n_fft: int = 2048,
        hop_length: int | None = None,
        win_length: int | None = None,
        window: Any = "hann",
        center: bool = True,
        pad_mode: str = "reflect",
        power: float = 2.0,
        freeze_parameters: bool = True,
    ) -> None:
        super().__init__()
        if not power > 0:
            raise InputError(f"power must be positive, got {power}")
        self.power = power
        self.stft = _STFT(n_fft, hop_length, win_length, window, center, pad_mode)

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 2:
            raise InputError(f"the input must be (batch, samples), got {tuple(input.shape)}")
        fused = _fused(self, self.stft, input)
        if fused is not None:
            return fused
        real, imaginary = self.stft(input)
        return (real.square() + imaginary.square()) ** (self.power / 2)


def _fused(spectrogram: Any, check: _FourierCheck, input: Tensor) -> Tensor | None:
    """The result of our Spectrogram or the original from the kernel, or None if it cannot stand in."""
    fourier = spectrogram.stft
    real, imaginary = fourier.conv_real.weight, fourier.conv_imag.weight
    margin = fourier.n_fft // 2 if fourier.center else 0
    options = kernel.Options(
        fourier.n_fft, fourier.hop_length, margin, fourier.pad_mode, float(spectrogram.power), "none", "none"
    )
    if not kernel.can_run(input, options, real, imaginary):
        return None
    if not torch.compiler.is_compiling():
        check.check_weights()
    # The first filter is the window times cos(0).
    return kernel.run(input.unsqueeze(1), real, None, options) if check.is_fourier else None


# Kept apart from the original's modules, whose pickles must open without dcasefast.
_checks: "weakref.WeakKeyDictionary[nn.Module, _FourierCheck]" = weakref.WeakKeyDictionary()


def spectrogram_forward(self: Any, input: Tensor) -> Tensor:
    """What `patch` gives to the original Spectrogram."""
    kernel.require_plain_call(input)
    if torch.compiler.is_compiling() or input.dim() != 2 or not self.power > 0:
        raise Unsupported("the module is being compiled, or its input or power is out of range")
    fourier = self.stft
    check = _checks.setdefault(fourier, _FourierCheck())
    check.n_fft, check.conv_real, check.conv_imag = fourier.n_fft, fourier.conv_real, fourier.conv_imag
    fused = _fused(self, check, input)
    if fused is None:
        raise Unsupported("the kernel does not take this dtype, size or device, or learnt filters")
    return fused


class LogmelFilterBank(nn.Module):
    """librosa's mel filters and `power_to_db`, with their arguments: (..., 1 + n_fft // 2) to (..., n_mels).

    Args:
        is_log: Whether to convert to decibels.
        freeze_parameters: False lets the filters be trained.

    Example:
        ```python
        levels = torchlibrosa.LogmelFilterBank(sr=32000, n_fft=1024)(powers)
        ```
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        sr: float = 22050,
        n_fft: int = 2048,
        n_mels: int = 64,
        fmin: float = 0.0,
        fmax: float | None = None,
        is_log: bool = True,
        ref: float = 1.0,
        amin: float = 1e-10,
        top_db: float | None = 80.0,
        freeze_parameters: bool = True,
    ) -> None:
        super().__init__()
        if top_db is not None and top_db < 0:
            raise InputError(f"top_db must be at least 0, got {top_db}")
        self.is_log, self.ref, self.amin, self.top_db = is_log, ref, amin, top_db
        weights = filters.mel(
            sr=sr, n_fft=n_fft, n_mels=n_mels, fmin=fmin, fmax=sr // 2 if fmax is None else fmax
        )
        self.melW = nn.Parameter(torch.tensor(weights.T.copy()), requires_grad=not freeze_parameters)

    def forward(self, input: Tensor) -> Tensor:
        mels = kernel.product(input, self.melW)
        return self.power_to_db(mels) if self.is_log else mels

    def power_to_db(self, input: Tensor) -> Tensor:
        """The whole batch shares one peak for `top_db`, as in the original."""
        decibels = input.clamp(min=self.amin).log10_().mul_(10)
        if self.ref != 1 or self.amin > 1:
            decibels -= 10 * math.log10(max(self.amin, self.ref))
        return (
            decibels if self.top_db is None else decibels.clamp_min_(decibels.detach().amax() - self.top_db)
        )
