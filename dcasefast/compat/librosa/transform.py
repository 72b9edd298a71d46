"""librosa's framing arguments as a plan for the kernel, made once for each set of arguments."""

import functools
import warnings
from typing import Any

import numpy as np

from ...errors import InputError
from ...features import Log, Plan, make_window
from ...features.arrays import check_layout
from ...features.plan import MAX_FFT_SIZE
from ..peers import Refused
from . import filters

_KERNEL_PAD_MODES = ("constant", "reflect", "edge", "symmetric")
_NUMPY_PAD_MODES = ("linear_ramp", "empty")


def padded_window(window: Any, win_length: int, n_fft: int) -> np.ndarray:
    """A window in any of librosa's forms, centred in `n_fft` values."""
    for name, value in (("n_fft", n_fft), ("win_length", win_length)):
        if not isinstance(value, int | np.integer) or value < 1:
            raise InputError(f"{name} must be a positive integer, got {value!r}")
    if win_length > n_fft:
        raise InputError(f"win_length must be at most n_fft, got {win_length} and {n_fft}")
    if callable(window):
        taps = np.asarray(window(win_length))
    elif isinstance(window, str | tuple) or np.isscalar(window):
        taps = make_window(window, win_length)  # type: ignore[arg-type]
    else:
        taps = np.asarray(window)
    if taps.shape != (win_length,) or taps.dtype.kind not in "fiu":
        raise InputError(f"window must be a name, a tuple, a function or {win_length} real numbers")
    return np.pad(taps.astype(np.float64), ((n_fft - win_length) // 2, (n_fft - win_length + 1) // 2))


class Transform:
    """An STFT; with a `power`, a mel spectrogram from `mel_options`; with `decibels`, that in dB."""

    def __init__(
        self,
        window: str | bytes,
        n_fft: int,
        win_length: int | None,
        hop_length: int | None,
        center: bool,
        pad_mode: Any,
        power: float | None,
        decibels: bool,
        /,
        **mel_options: Any,
    ) -> None:
        win_length = n_fft if win_length is None else win_length
        self.window = (
            padded_window(window, win_length, n_fft) if isinstance(window, str) else np.frombuffer(window)
        )
        self.hop_length = win_length // 4 if hop_length is None else hop_length
        if not isinstance(self.hop_length, int | np.integer) or self.hop_length < 1:
            raise InputError(f"hop_length must be a positive integer, got {self.hop_length!r}")
        if center and not callable(pad_mode) and pad_mode not in _KERNEL_PAD_MODES + _NUMPY_PAD_MODES:
            modes = ", ".join(_KERNEL_PAD_MODES + _NUMPY_PAD_MODES)
            raise InputError(f"pad_mode must be a function or one of {modes}, got {pad_mode!r}")
        self.n_fft, self.pad_mode, self.power, self.decibels = n_fft, pad_mode, power, decibels
        self.margin = n_fft // 2 if center else 0
        self.filters = None if power is None else filters.mel(n_fft=n_fft, **mel_options)
        self.is_double = self.filters is not None and self.filters.dtype == np.float64
        self.kernel_pads = pad_mode in _KERNEL_PAD_MODES
        self.plan = None
        if n_fft <= MAX_FFT_SIZE:
            margin, mode = (self.margin, pad_mode) if self.kernel_pads else (0, "constant")
            log = Log() if decibels else None
            self.plan = Plan(self.window, self.hop_length, (margin, margin), mode, self.filters, power, log)

    def __call__(self, y: Any, exact: bool = False) -> np.ndarray:
        """(..., bins, frames) in single precision; in double, without the kernel, if `exact`."""
        if not isinstance(y, np.ndarray) or y.dtype.kind != "f" or y.ndim == 0:
            found = f"{y.dtype} of shape {y.shape}" if isinstance(y, np.ndarray) else type(y).__name__
            raise InputError(f"y must be a NumPy array of floating-point samples, got {found}")
        if y.shape[-1] < self.n_fft:
            try:
                check_layout(y.shape)
            except InputError as error:
                raise Refused(str(error)) from None
            self._check_short(y.shape[-1])
        if exact or self.plan is None:
            return self._with_numpy(y)
        return self.plan(y if self.kernel_pads else self._padded(y), True, True)

    def _check_short(self, samples: int) -> None:
        problem = f"n_fft={self.n_fft} is too large for input signal of length={samples}"
        if samples + 2 * self.margin < self.n_fft or (samples == 0 and self.pad_mode != "constant"):
            raise InputError(problem)
        warnings.warn(problem, stacklevel=4)

    def _padded(self, y: np.ndarray) -> np.ndarray:
        if not self.margin:
            return y
        # 'empty' leaves the values open; zeros keep them finite.
        mode: Any = "constant" if self.pad_mode == "empty" else self.pad_mode
        return np.pad(y, [(0, 0)] * (y.ndim - 1) + [(self.margin, self.margin)], mode)

    def _with_numpy(self, y: np.ndarray) -> np.ndarray:
        if not np.isfinite(y).all():
            raise InputError("the waveform is not finite everywhere")
        frames = np.lib.stride_tricks.sliding_window_view(self._padded(y), self.n_fft, -1)
        frames = frames[..., :: self.hop_length, :]
        result = np.empty((*frames.shape[:-1], self.n_fft // 2 + 1), np.complex128)
        step = max(1, (1 << 15) // self.n_fft)
        for start in range(0, frames.shape[-2], step):
            block = np.s_[..., start : start + step, :]
            result[block] = np.fft.rfft(frames[block] * self.window)
        if self.filters is None:
            return result.swapaxes(-1, -2)
        mels = self.filters @ np.abs(result.swapaxes(-1, -2)) ** self.power
        return 10 * np.log10(np.maximum(mels, Log().floor)) if self.decibels else mels


_cached = functools.lru_cache(maxsize=64, typed=True)(Transform)


def transform_for(
    window: Any, n_fft: int, win_length: int | None, *options: Any, **mel_options: Any
) -> Transform:
    """The Transform with these arguments. A window's values are its key, unless it has a name."""
    if not isinstance(window, str):
        window = padded_window(window, n_fft if win_length is None else win_length, n_fft).tobytes()
    try:
        return _cached(window, n_fft, win_length, *options, **mel_options)
    except TypeError:  # an argument that cannot be hashed
        return Transform(window, n_fft, win_length, *options, **mel_options)
