"""librosa's framing arguments as a plan for the kernel, made once for each set of arguments."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import _native
from ...errors import InputError
from ...features import Log, Plan, make_window
from ...features.arrays import check_layout
from ...features.plan import MAX_FFT_SIZE, as_waveform
from ..peers import Refused
from . import filters
from ._arrays import check_count

_KERNEL_PAD_MODES = ("constant", "reflect", "edge", "symmetric")
_NUMPY_PAD_MODES = ("linear_ramp", "empty")
# Blocks of spectra of these sizes stay in the cache.
_BLOCK_BINS = 1 << 17
_EXACT_BLOCK_SAMPLES = 1 << 15


def padded_window(window: Any, win_length: int, n_fft: int) -> np.ndarray:
    """A window in any of librosa's forms, centred in `n_fft` values."""
    check_count("n_fft", n_fft)
    check_count("win_length", win_length)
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
    """An STFT; with a `power`, its magnitudes; with `mel_options`, in mel bands; with `decibels`, in dB."""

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
        check_count("hop_length", self.hop_length)
        if center and not callable(pad_mode) and pad_mode not in _KERNEL_PAD_MODES + _NUMPY_PAD_MODES:
            modes = ", ".join(_KERNEL_PAD_MODES + _NUMPY_PAD_MODES)
            raise InputError(f"pad_mode must be a function or one of {modes}, got {pad_mode!r}")
        self.n_fft, self.pad_mode, self.power, self.decibels = n_fft, pad_mode, power, decibels
        self.margin = n_fft // 2 if center else 0
        self.filters = filters.mel(n_fft=n_fft, **mel_options) if mel_options else None
        self.is_double = self.filters is not None and self.filters.dtype == np.float64
        self.kernel_pads = pad_mode in _KERNEL_PAD_MODES
        self.plan = None
        if n_fft <= MAX_FFT_SIZE:
            margin, mode = (self.margin, pad_mode) if self.kernel_pads else (0, "constant")
            log = Log() if decibels else None
            self.plan = Plan(self.window, self.hop_length, (margin, margin), mode, self.filters, power, log)

    def __call__(self, y: Any, exact: bool = False) -> np.ndarray:
        """(..., bins, frames) in single precision; in double, without the kernel, if `exact`."""
        self._check(y)
        if exact or self.plan is None:
            return self._with_numpy(y)
        samples = y if self.kernel_pads else self._padded(y)
        # Whole spectra lie frame by frame in memory, as librosa's do.
        if self.filters is None:
            return self.plan(samples, False, True).swapaxes(-1, -2)
        return self.plan(samples, True, True)

    def blocks(self, y: Any) -> Iterator[np.ndarray]:
        """The magnitudes a few frames at a time. Each block is valid until the next is asked for."""
        if self.plan is None or not self.kernel_pads:
            yield self(y)
            return
        self._check(y)
        samples, plan = as_waveform(y), self.plan
        frames, clips = plan.frame_count(y.shape[-1]), max(1, math.prod(y.shape[:-1]))
        step = 16 * math.ceil(_BLOCK_BINS * _native.get_num_threads() / (16 * clips * plan.width))
        memory = np.empty((*y.shape[:-1], min(step, frames), plan.width), np.float32)
        for first in range(0, frames, step):
            block = memory[..., : frames - first, :]
            if not plan.fill(block, samples, first * self.hop_length - self.margin):
                raise InputError("the waveform is not finite everywhere")
            yield block.swapaxes(-1, -2)

    def exact_blocks(self, y: np.ndarray, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """The magnitudes of the frames that a (..., frames) mask marks, in double, as (bins, frames)."""
        frames, places = self._frames(y), np.nonzero(chosen)
        step = max(1, _EXACT_BLOCK_SAMPLES // self.n_fft)
        for first in range(0, len(places[0]), step):
            block = frames[tuple(place[first : first + step] for place in places)]
            yield np.abs(np.fft.rfft(block * self.window)).T

    def _check(self, y: Any) -> None:
        if not isinstance(y, np.ndarray) or y.dtype.kind != "f" or y.ndim == 0:
            found = f"{y.dtype} of shape {y.shape}" if isinstance(y, np.ndarray) else type(y).__name__
            raise InputError(f"y must be a NumPy array of floating-point samples, got {found}")
        if y.shape[-1] < self.n_fft:
            try:
                check_layout(y.shape)
            except InputError as error:
                raise Refused(str(error)) from None
            self._check_short(y.shape[-1])

    def _check_short(self, samples: int) -> None:
        problem = f"n_fft={self.n_fft} is too large for input signal of length={samples}"
        if samples + 2 * self.margin < self.n_fft or (samples == 0 and self.pad_mode != "constant"):
            raise InputError(problem)
        warnings.warn(problem, stacklevel=6)

    def _padded(self, y: np.ndarray) -> np.ndarray:
        if not self.margin:
            return y
        # 'empty' leaves the values open; zeros keep them finite.
        mode: Any = "constant" if self.pad_mode == "empty" else self.pad_mode
        return np.pad(y, [(0, 0)] * (y.ndim - 1) + [(self.margin, self.margin)], mode)

    def _frames(self, y: np.ndarray) -> np.ndarray:
        frames = np.lib.stride_tricks.sliding_window_view(self._padded(y), self.n_fft, -1)
        return frames[..., :: self.hop_length, :]

    def _with_numpy(self, y: np.ndarray) -> np.ndarray:
        if not np.isfinite(y).all():
            raise InputError("the waveform is not finite everywhere")
        frames = self._frames(y)
        result = np.empty((*frames.shape[:-1], self.n_fft // 2 + 1), np.complex128)
        step = max(1, _EXACT_BLOCK_SAMPLES // self.n_fft)
        for start in range(0, frames.shape[-2], step):
            block = np.s_[..., start : start + step, :]
            result[block] = np.fft.rfft(frames[block] * self.window)
        if self.power is None:
            return result.swapaxes(-1, -2)
        powers = np.abs(result.swapaxes(-1, -2)) ** self.power
        mels = powers if self.filters is None else self.filters @ powers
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
