"""The log-mel kernel's tables and options, prepared once and then run on any number of waveforms."""

import functools
import hashlib
import math
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _native
from ..errors import InputError

MAX_FFT_SIZE = 16384
PAD_MODES = ("constant", "reflect", "edge", "wrap", "symmetric")  # in the order of the kernels' PadMode
_KERNEL_DTYPES = frozenset(map(np.dtype, (np.float32, np.float64, np.int16)))
_SMALLEST_FLOAT = float(np.finfo(np.float32).tiny)
_WIDEST_VECTOR = 16
HOST_QUEUE = (0, 0, functools.partial(np.empty, dtype=np.uint8))
_LIVE_PLANS: "weakref.WeakValueDictionary[str, Plan]" = weakref.WeakValueDictionary()


class Log(NamedTuple):
    """scale * log10(clip(x + offset, floor, ceiling)) + bias."""

    scale: float = 10.0
    floor: float = 1e-10
    offset: float = 0.0
    ceiling: float = math.inf
    bias: float = 0.0


class Preparation(NamedTuple):
    """What Kaldi does to a frame before the window: take its mean off, pre-emphasise, add zeros up to n_fft.

    Pre-emphasis subtracts this share of the sample before. The frame's first sample stands in for its own.
    """

    frame_length: int
    remove_dc: bool = False
    preemphasis: float = 0.0


class NativePlan(NamedTuple):
    handle: object
    tables: object  # the memory that the handle points into


class Plan:
    """A short-time Fourier transform, then optionally a power, a filter bank and a logarithm.

    `window` has n_fft values. `padding` is the number of samples added before and after a clip, filled as
    numpy.pad does. `filters` is any (outputs, 1 + n_fft // 2) matrix. `power=None` keeps the complex bins.
    A frame has n_fft samples, unless a `preparation` gives it fewer.
    """

    def __init__(
        self,
        window: ArrayLike,
        hop_length: int,
        padding: tuple[int, int] = (0, 0),
        pad_mode: str = "constant",
        filters: ArrayLike | None = None,
        power: float | None = 2.0,
        log: Log | None = None,
        preparation: Preparation | None = None,
    ) -> None:
        self.window = np.array(window, dtype=np.float32)
        self.n_fft = self.window.size
        self.hop_length = int(hop_length)
        self.padding = (int(padding[0]), int(padding[1]))
        self.pad_mode = pad_mode
        self.filters = None if filters is None else np.array(filters, dtype=np.float32, order="C")
        self.power = None if power is None else float(power)
        self.log = log and log._replace(floor=max(log.floor, _SMALLEST_FLOAT))
        self.preparation = preparation
        self.frame_length = preparation.frame_length if preparation else self.n_fft
        self.fewest_samples = self.frame_length - sum(self.padding)  # that give a frame
        self._check()
        bins = self.n_fft // 2 + 1
        # Floats per frame of output.
        self.width = len(self.filters) if self.filters is not None else bins * (2 if power is None else 1)
        self._on_host: dict[ModuleType, NativePlan] = {}
        # A digest of the contents: torch operators take strings, but no objects.
        self.key = self._digest()
        # Keeps the first of equal plans, which the key leads to, alive as long as any of them.
        self._first_equal = _LIVE_PLANS.setdefault(self.key, self)

    def _digest(self) -> str:
        digest = hashlib.sha256(
            repr((self.n_fft, self.hop_length, self.padding, self.pad_mode, self.power, self.log)).encode()
        )
        digest.update(self.window.data)
        if self.preparation:
            digest.update(repr(self.preparation).encode())
        if self.filters is not None:
            digest.update(self.filters.data)
        return digest.hexdigest()[:32]

    @staticmethod
    def with_key(key: str) -> "Plan":
        """The plan that `key` came from, which must still exist in this process."""
        return _LIVE_PLANS[key]

    def _check(self) -> None:
        if self.window.ndim != 1 or not 1 <= self.n_fft <= MAX_FFT_SIZE:
            raise InputError(f"n_fft must be between 1 and {MAX_FFT_SIZE}, got {self.n_fft}")
        if not 1 <= self.frame_length <= self.n_fft:
            raise InputError(f"a frame must have 1 to {self.n_fft} samples, got {self.frame_length}")
        if self.hop_length < 1:
            raise InputError(f"hop_length must be at least 1, got {self.hop_length}")
        if self.pad_mode not in PAD_MODES:
            raise InputError(f"pad_mode must be one of {', '.join(PAD_MODES)}, got {self.pad_mode!r}")
        if self.power is not None and not self.power > 0:
            raise InputError(f"power must be positive, got {self.power}")
        if self.filters is not None and self.filters.shape[1:] != (self.n_fft // 2 + 1,):
            raise InputError(f"filters need {self.n_fft // 2 + 1} columns, got shape {self.filters.shape}")

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.hop_length, self.padding, self.pad_mode, self.filters, self.power, self.log
        return Plan, (self.window, *options, self.preparation)

    def frame_count(self, samples: int) -> int:
        return max(0, 1 + (samples - self.fewest_samples) // self.hop_length)

    def frame_counts(self, lengths: Any) -> Any:
        """frame_count of each entry of an array or a tensor."""
        return (1 + (lengths - self.fewest_samples) // self.hop_length).clip(0)

    def on_host(self, kernels: ModuleType) -> NativePlan:
        if kernels not in self._on_host:
            # If two threads race, both use the first entry.
            self._on_host.setdefault(kernels, self.prepare(kernels, np.asarray))
        return self._on_host[kernels]

    def prepare(self, kernels: ModuleType, move: Callable[[Any], Any]) -> NativePlan:
        """This plan as `kernels` take it, with each table put where they can read it by `move`."""
        roots = np.exp(-2j * np.pi * np.arange(self.n_fft) / self.n_fft).astype(np.complex64)
        tables = move(self.window), move(roots.view(np.float32))
        banks: list[object] = [None, None]
        if self.filters is not None:
            alignment = 4 if hasattr(kernels, "device_problem") else 1
            banks = [tuple(map(move, _banded(m, alignment))) for m in (self.filters, self.filters.T)]
        log = None
        if self.log:
            scale, floor, offset, ceiling, bias = self.log
            log = scale * math.log10(2), floor, offset, ceiling, bias, scale * math.log10(floor) + bias
        framing = self.hop_length, sum(self.padding), PAD_MODES.index(self.pad_mode)
        handle = kernels.logmel_plan(*tables, *framing, self.power or 0.0, *banks, log, self.preparation)
        return NativePlan(handle, (tables, banks))

    def fill(
        self,
        out: NDArray[np.float32],
        waveform: NDArray[Any],
        start: int,
        lengths: NDArray[np.int64] | None = None,
        bins_first: bool = False,
    ) -> bool:
        """Writes the frames that begin at sample `start`. False if one of them holds NaN or infinity."""
        kernels = _native.cpu_kernels()
        if waveform.ndim > 2:
            waveform = waveform.reshape(math.prod(waveform.shape[:-1]), waveform.shape[-1])
        return kernels.logmel_forward(
            HOST_QUEUE, self.on_host(kernels).handle, waveform, lengths, start, out, bins_first
        )

    def __call__(
        self, waveform: ArrayLike, bins_first: bool = False, check_finite: bool = False
    ) -> NDArray[Any]:
        """(..., samples) to (..., frames, bins), or to (..., bins, frames)."""
        samples = as_waveform(waveform)
        frames = self.frame_count(samples.shape[-1])
        transposed = bins_first and self.power is not None
        shape = (self.width, frames) if transposed else (frames, self.width)
        out = np.empty(samples.shape[:-1] + shape, np.float32)
        if not self.fill(out, samples, -self.padding[0], None, transposed) and check_finite:
            raise InputError("the waveform is not finite everywhere")
        if self.power is not None:
            return out
        return out.view(np.complex64).swapaxes(-1, -2) if bins_first else out.view(np.complex64)


def kaldi_padding(frame_length: int, hop_length: int) -> tuple[int, int]:
    """The samples before and after a clip that put each frame in the middle of its hop: no snipped edges."""
    before = frame_length // 2 - hop_length // 2
    return before, frame_length - (hop_length + 1) // 2 - before


def as_waveform(waveform: ArrayLike) -> NDArray[Any]:
    """An array that the kernels can read, copied only if it has to be."""
    try:
        samples = np.asarray(waveform)
    except ValueError:
        raise InputError("the clips differ in length: pad them into one array and pass `lengths`") from None
    if samples.ndim == 0:
        raise InputError(f"the waveform must be an array of samples, got {type(waveform).__name__}")
    if samples.dtype in _KERNEL_DTYPES and samples.flags.aligned:
        return samples
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    if samples.dtype.kind == "i" and samples.itemsize == 2:
        return samples.astype(np.int16)
    raise InputError(f"the waveform must be floating point or int16, got {samples.dtype}")


def _banded(matrix: NDArray[np.float32], alignment: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Each row's (first, count, offset, 0) and the weights that they index, as the kernels' FilterBank."""
    matrix = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % alignment)))
    used = (matrix != 0).reshape(len(matrix), -1, alignment).any(axis=2)
    first = used.argmax(axis=1) * alignment
    count = np.where(used.any(axis=1), matrix.shape[1] - used[:, ::-1].argmax(axis=1) * alignment - first, 0)
    if alignment > 1:
        # A warp works on neighbouring bands, and does not diverge if they are equally wide.
        count = np.maximum.reduceat(count, np.arange(0, len(count), 4)).repeat(4)[: len(count)]
        first = np.minimum(first, matrix.shape[1] - count)
    columns = np.arange(matrix.shape[1])
    weights = matrix[(columns >= first[:, None]) & (columns < (first + count)[:, None])]
    bands = np.stack([first, count, count.cumsum() - count, np.zeros_like(count)], axis=1)
    return bands.astype(np.int32), np.pad(weights, (0, _WIDEST_VECTOR if alignment == 1 else 0))
