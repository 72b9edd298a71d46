"""torchaudio.transforms. Attributes, submodules and state dicts are the originals'.

Each forward has a stock PyTorch form, which TorchScript and export see and which covers what the kernel
does not.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from ...ops.logmel import needs_only_values
from .. import kernel
from ..dct import dct_matrix
from ..peers import hand_on
from ._plain import limit_range, mel_filters, with_negative_frequencies
from ._resampling import Resample

__all__ = ["MFCC", "AmplitudeToDB", "ComputeDeltas", "MelScale", "MelSpectrogram", "Resample", "Spectrogram"]
__getattr__ = hand_on(__name__)

_PEER_MODULE = "torchaudio.transforms._transforms"
_NORMALIZATIONS = {False: "none", True: "window", "window": "window", "frame_length": "frame_length"}


class Spectrogram(nn.Module):
    """A spectrogram: (..., time) to (..., freq, frames).

    Args:
        n_fft: The length of a frame.
        win_length: The length of the window, which `window_fn` makes with `wkwargs`; by default `n_fft`.
        hop_length: Samples between frames; by default half the window.
        pad: Zeros to add at each end.
        power: The exponent of the magnitudes. None keeps the complex bins.
        normalized: "window" or True divides by the window's norm, "frame_length" by the root of `n_fft`.
        center: Whether frames are centred, with the ends filled by `pad_mode`.
        onesided: Whether to leave out the negative frequencies.

    Example:
        ```python
        powers = torchaudio.transforms.Spectrogram(n_fft=512)(waveform)
        ```
    """

    __constants__ = ["n_fft", "win_length", "hop_length", "pad", "power"]  # noqa: RUF012
    window: Tensor

    @torch.inference_mode(False)
    def __init__(
        self,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        pad: int = 0,
        window_fn: Callable[..., Tensor] = torch.hann_window,
        power: float | None = 2.0,
        normalized: bool | str = False,
        wkwargs: dict[str, Any] | None = None,
        center: bool = True,
        pad_mode: str = "reflect",
        onesided: bool = True,
        return_complex: bool | None = None,
    ) -> None:
        super().__init__()
        self.n_fft = n_fft
        self.win_length = n_fft if win_length is None else win_length
        self.hop_length = self.win_length // 2 if hop_length is None else hop_length
        self.pad, self.power, self.normalized = pad, power, normalized
        self.center, self.pad_mode, self.onesided = center, pad_mode, onesided
        if not 1 <= self.win_length <= n_fft:
            raise InputError(f"win_length must be from 1 to n_fft, got {self.win_length} and {n_fft}")
        for name, lowest in (("hop_length", 1), ("pad", 0)):
            if getattr(self, name) < lowest:
                raise InputError(f"{name} must be at least {lowest}, got {getattr(self, name)}")
        if power is not None and not power > 0:
            raise InputError(f"power must be positive or None, got {power}")
        if normalized not in _NORMALIZATIONS:
            raise InputError(f"normalized must be a bool, 'window' or 'frame_length', got {normalized!r}")
        if center and pad_mode not in kernel.PAD_MODES:
            raise InputError(f"pad_mode must be one of {', '.join(kernel.PAD_MODES)}, got {pad_mode!r}")
        if return_complex is not None:
            warnings.warn("return_complex is deprecated: power=None gives complex values", stacklevel=3)
        self.register_buffer("window", window_fn(self.win_length, **(wkwargs or {})))

    def forward(self, waveform: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            fused = self._fused(waveform, None, "none")
            if fused is not None:
                return fused.mT if self.onesided else with_negative_frequencies(fused.mT, self.n_fft)
        padded = F.pad(waveform, [self.pad, self.pad])
        spectrum = torch.stft(
            padded.reshape(-1, padded.shape[-1]),
            self.n_fft,
            self.hop_length,
            self.win_length,
            self.window,
            self.center,
            self.pad_mode,
            str(self.normalized) == "frame_length",
            self.onesided,
            True,
        )
        spectrum = spectrum.reshape(waveform.shape[:-1] + spectrum.shape[-2:])
        if str(self.normalized) in ["True", "1", "window"]:
            spectrum = spectrum / self.window.square().sum().sqrt()
        power = self.power
        return spectrum if power is None else spectrum.abs().pow(power)

    @torch.jit.unused
    def _fused(self, waveform: Tensor, filters: Tensor | None, log: str) -> Tensor | None:
        """(..., frames, bins) from the kernel, or None if it cannot stand in."""
        window = _table(self, "window")
        padding = (self.n_fft // 2, self.pad_mode) if self.center else (0, "constant")
        options = kernel.Options(
            self.n_fft,
            self.hop_length,
            *padding,
            float(self.power or 0),
            _NORMALIZATIONS[self.normalized],
            log,
        )
        if self.pad:
            waveform = F.pad(waveform, (self.pad, self.pad))
        tables = (window,) if filters is None else (window, filters)
        if window.shape != (self.win_length,) or not kernel.can_run(waveform, options, *tables):
            return None
        return kernel.run(waveform, window, filters, options)


class MelScale(nn.Module):
    """Mel filters: (..., freq, frames) to (..., n_mels, frames).

    Args:
        n_mels: The number of filters, from `f_min` to `f_max` Hz.
        sample_rate: The rate of the samples.
        n_stft: The number of bins.
        norm: "slaney" for equal areas, or None for peaks of 1.
        mel_scale: "htk" or "slaney".

    Example:
        ```python
        mels = torchaudio.transforms.MelScale(n_mels=64, n_stft=257)(powers)
        ```
    """

    fb: Tensor

    @torch.inference_mode(False)
    def __init__(
        self,
        n_mels: int = 128,
        sample_rate: int = 16000,
        f_min: float = 0.0,
        f_max: float | None = None,
        n_stft: int = 201,
        norm: str | None = None,
        mel_scale: str = "htk",
    ) -> None:
        super().__init__()
        self.n_mels, self.sample_rate, self.n_stft = n_mels, sample_rate, n_stft
        self.f_min, self.f_max = f_min, float(sample_rate // 2) if f_max is None else f_max
        self.norm, self.mel_scale = norm, mel_scale
        self.register_buffer(
            "fb", mel_filters(n_stft, f_min, self.f_max, n_mels, sample_rate, norm, mel_scale)
        )

    def forward(self, specgram: Tensor) -> Tensor:
        return (specgram.mT @ self.fb).mT


class MelSpectrogram(nn.Module):
    """`Spectrogram` and `MelScale` in one kernel, with their arguments: (..., time) to (..., n_mels, frames).

    Args:
        sample_rate: The rate of the samples.

    Example:
        ```python
        mels = torchaudio.transforms.MelSpectrogram(16000, n_mels=64)(waveform)
        ```
    """

    def __init__(
        self,
        sample_rate: int = 16000,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        f_min: float = 0.0,
        f_max: float | None = None,
        pad: int = 0,
        n_mels: int = 128,
        window_fn: Callable[..., Tensor] = torch.hann_window,
        power: float = 2.0,
        normalized: bool = False,
        wkwargs: dict[str, Any] | None = None,
        center: bool = True,
        pad_mode: str = "reflect",
        onesided: bool | None = None,
        norm: str | None = None,
        mel_scale: str = "htk",
    ) -> None:
        super().__init__()
        if onesided is not None:
            warnings.warn("onesided is deprecated: mel filters cover one side only", stacklevel=2)
        if power is None:
            raise InputError("power must be positive, got None")
        self.spectrogram = Spectrogram(
            n_fft, win_length, hop_length, pad, window_fn, power, normalized, wkwargs, center, pad_mode
        )
        self.mel_scale = MelScale(n_mels, sample_rate, f_min, f_max, n_fft // 2 + 1, norm, mel_scale)
        self.sample_rate, self.n_fft, self.n_mels, self.f_min, self.f_max = (
            sample_rate,
            n_fft,
            n_mels,
            f_min,
            f_max,
        )
        self.win_length, self.hop_length = self.spectrogram.win_length, self.spectrogram.hop_length
        self.pad, self.power, self.normalized = pad, power, normalized

    def forward(self, waveform: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            fused = self._fused(waveform, "none")
            if fused is not None:
                return fused.mT
        return self.mel_scale(self.spectrogram(waveform))

    @torch.jit.unused
    def _fused(self, waveform: Tensor, log: str) -> Tensor | None:
        # Looking a submodule up as an attribute takes a microsecond, which shows on short clips.
        spectrogram: Any = self._modules["spectrogram"]
        mel_scale: Any = self._modules["mel_scale"]
        if not (_is_untouched(spectrogram, Spectrogram) and _is_untouched(mel_scale, MelScale)):
            return None
        filters = _table(mel_scale, "fb")
        fits = spectrogram.power and spectrogram.onesided and filters.shape[0] == spectrogram.n_fft // 2 + 1
        return Spectrogram._fused(spectrogram, waveform, filters, log) if fits else None


def _table(module: nn.Module, name: str) -> Tensor:
    """getattr, without the half microsecond that it takes to find a buffer."""
    found = module._buffers.get(name)
    return getattr(module, name) if found is None else found


def _is_untouched(module: nn.Module, kind: type) -> bool:
    """A submodule that was replaced or hooked has to be called. Under `patch`, it is torchaudio's own."""
    found = type(module)
    is_stock = found is kind or (found.__module__ == _PEER_MODULE and found.__name__ == kind.__name__)
    return is_stock and not (module._forward_hooks or module._forward_pre_hooks)


class AmplitudeToDB(nn.Module):
    """Converts a spectrogram to decibels.

    Args:
        stype: "power", or any other word for magnitudes.
        top_db: How far below the peak of the last three axes a result may lie.

    Example:
        ```python
        levels = torchaudio.transforms.AmplitudeToDB(top_db=80)(mels)
        ```
    """

    def __init__(self, stype: str = "power", top_db: float | None = None) -> None:
        super().__init__()
        if top_db is not None and top_db < 0:
            raise InputError(f"top_db must be at least 0, got {top_db}")
        self.stype, self.top_db = stype, None if top_db is None else float(top_db)
        self.multiplier = 10.0 if stype == "power" else 20.0
        self.amin, self.ref_value, self.db_multiplier = 1e-10, 1.0, 0.0

    def forward(self, x: Tensor) -> Tensor:
        decibels = x.clamp(min=self.amin).log10().mul_(self.multiplier)
        if self.db_multiplier != 0:
            decibels = decibels - self.multiplier * self.db_multiplier
        top_db = self.top_db
        return decibels if top_db is None else limit_range(decibels, top_db)


class MFCC(nn.Module):
    """Mel-frequency cepstral coefficients: (..., time) to (..., n_mfcc, frames).

    Args:
        sample_rate: The rate of the samples.
        n_mfcc: How many coefficients to keep.
        norm: The scaling of the cosine transform, "ortho" or None.
        log_mels: Whether to take the natural logarithm instead of decibels.
        melkwargs: The arguments of `MelSpectrogram`.

    Example:
        ```python
        coefficients = torchaudio.transforms.MFCC(16000, 13, melkwargs={"n_mels": 64})(waveform)
        ```
    """

    dct_mat: Tensor

    @torch.inference_mode(False)
    def __init__(
        self,
        sample_rate: int = 16000,
        n_mfcc: int = 40,
        dct_type: int = 2,
        norm: str | None = "ortho",
        log_mels: bool = False,
        melkwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if dct_type != 2:
            raise InputError(f"dct_type must be 2, got {dct_type}")
        if norm not in (None, "ortho"):
            raise InputError(f"norm must be 'ortho' or None, got {norm!r}")
        self.sample_rate, self.n_mfcc, self.dct_type, self.norm = sample_rate, n_mfcc, dct_type, norm
        self.top_db, self.log_mels = 80.0, log_mels
        self.amplitude_to_DB = AmplitudeToDB("power", self.top_db)
        self.MelSpectrogram = MelSpectrogram(sample_rate, **(melkwargs or {}))
        if not 1 <= n_mfcc <= (n_mels := self.MelSpectrogram.n_mels):
            raise InputError(f"n_mfcc must be from 1 to n_mels, got {n_mfcc} and {n_mels}")
        matrix = dct_matrix(n_mfcc, n_mels, 2, norm).T.copy()
        self.register_buffer("dct_mat", torch.tensor(matrix, dtype=torch.get_default_dtype()))

    def forward(self, waveform: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            fused = self._fused(waveform)
            if fused is not None:
                return kernel.product(fused, _table(self, "dct_mat")).mT
        mels = self.MelSpectrogram(waveform)
        levels = torch.log(mels + 1e-6) if self.log_mels else self.amplitude_to_DB(mels)
        return (levels.mT @ self.dct_mat).mT

    @torch.jit.unused
    def _fused(self, waveform: Tensor) -> Tensor | None:
        mel: Any = self._modules["MelSpectrogram"]
        to_db: Any = self._modules["amplitude_to_DB"]
        if not (_is_untouched(mel, MelSpectrogram) and _is_untouched(to_db, AmplitudeToDB)):
            return None
        if self.log_mels:
            return MelSpectrogram._fused(mel, waveform, "ln")
        if (to_db.multiplier, to_db.amin, to_db.db_multiplier) != (10, 1e-10, 0):
            return None
        levels = MelSpectrogram._fused(mel, waveform, "db")
        if levels is None or to_db.top_db is None:
            return levels
        if levels.is_cpu and levels.dim() < 4 and needs_only_values(levels):
            return levels.clamp_min_(levels.max().item() - to_db.top_db)  # one operator fewer
        return limit_range(levels, to_db.top_db)


class ComputeDeltas(nn.Module):
    """The least-squares slope along the last axis.

    Args:
        win_length: The frames that each slope is fitted to.
        mode: How `torch.nn.functional.pad` fills the ends.

    Example:
        ```python
        slopes = torchaudio.transforms.ComputeDeltas()(coefficients)
        ```
    """

    def __init__(self, win_length: int = 5, mode: str = "replicate") -> None:
        super().__init__()
        if win_length < 3:
            raise InputError(f"win_length must be at least 3, got {win_length}")
        if mode not in kernel.PAD_MODES:
            raise InputError(f"mode must be one of {', '.join(kernel.PAD_MODES)}, got {mode!r}")
        self.win_length, self.mode = win_length, mode

    def forward(self, specgram: Tensor) -> Tensor:
        reach, frames = (self.win_length - 1) // 2, specgram.shape[-1]
        padded = F.pad(specgram.reshape(1, -1, frames), [reach, reach], self.mode)
        weight = 3 / (reach * (reach + 1) * (2 * reach + 1))
        slope = torch.zeros_like(padded[..., :frames])
        for step in range(1, reach + 1):
            rise = padded.narrow(-1, reach + step, frames) - padded.narrow(-1, reach - step, frames)
            slope.add_(rise, alpha=step * weight)
        return slope.reshape(specgram.shape)
