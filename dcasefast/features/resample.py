"""Resampling of NumPy arrays, whole or as they arrive."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import InputError
from .arrays import check_layout
from .pcm import fill_floats, float_rows
from .plan import as_waveform
from .resample_filter import Filter, Floats, Sinc, find_filter, suits_fft

MAX_SAMPLE_RATE = 10_000_000
MAX_UPSAMPLING = 1000


def check_sample_rate(sample_rate: float) -> None:
    if not 1 <= sample_rate <= MAX_SAMPLE_RATE:
        raise InputError(f"the sample rate must be between 1 and {MAX_SAMPLE_RATE} Hz, got {sample_rate}")


def check_rates(orig_sr: float, target_sr: float) -> None:
    check_sample_rate(orig_sr)
    check_sample_rate(target_sr)
    if target_sr > MAX_UPSAMPLING * orig_sr:
        raise InputError(
            f"cannot resample from {orig_sr} to {target_sr} Hz, more than {MAX_UPSAMPLING} times the rate"
        )


def resampled_length(samples: int, orig_sr: float, target_sr: float, sinc: Sinc | None = None) -> int:
    """How many samples soxr gives, or with `sinc` torchaudio."""
    if sinc is None or orig_sr == target_sr:
        return int(samples / (orig_sr / target_sr) + 0.5)
    common = math.gcd(int(orig_sr), int(target_sr))
    up, down = int(target_sr) // common, int(orig_sr) // common
    # It rounds to float32 first, and cannot give more than the periods that it has computed.
    return min(math.ceil(np.float32(up * samples / down)), (samples // down + 1) * up)


def resample(waveform: ArrayLike, orig_sr: float, target_sr: float) -> NDArray[Any]:
    """`dcasefast.resample` for arrays."""
    samples = as_waveform(waveform)
    check_layout(samples.shape)
    out = resample_array(samples, orig_sr, target_sr)
    return out.astype(np.float16) if getattr(waveform, "dtype", None) == np.float16 else out


def resample_array(
    samples: NDArray[Any], orig_sr: float, target_sr: float, sinc: Sinc | None = None
) -> NDArray[Any]:
    """The same for an array that `as_waveform` gave, of any shape. With `sinc`, torchaudio's samples."""
    check_rates(orig_sr, target_sr)
    dtype = np.float64 if samples.dtype == np.float64 else np.float32
    if orig_sr == target_sr:
        return _as_rows(samples).reshape(samples.shape) if samples.dtype == np.int16 else samples
    rows = _as_rows(samples)
    out = np.empty((len(rows), resampled_length(rows.shape[1], orig_sr, target_sr, sinc)), np.float32)
    if found := find_filter(orig_sr, target_sr, sinc) if sinc else fast_filter(orig_sr, target_sr):
        found.fill(out, rows)
    elif sinc:
        raise InputError(f"the ratio of {orig_sr} to {target_sr} Hz needs too large a filter")
    elif out.size:
        import soxr

        for target, row in zip(out, rows, strict=True):
            target[:] = soxr.resample(row, orig_sr, target_sr, "HQ")
    return out.reshape(*samples.shape[:-1], out.shape[1]).astype(dtype, copy=False)


def fast_filter(orig_sr: float, target_sr: float) -> Filter | None:
    """soxr's filter, or None where soxr itself is as fast on a CPU."""
    return find_filter(orig_sr, target_sr) if suits_fft(orig_sr, target_sr) else None


def _as_rows(samples: NDArray[Any]) -> Floats:
    rows = samples.reshape(math.prod(samples.shape[:-1]), samples.shape[-1])
    return rows if rows.dtype == np.float32 and rows.strides[1] == rows.itemsize else float_rows(rows)


class ResampleStream:
    """Applies a `fast_filter` to chunks. Their results, joined, are the whole signal's, bit for bit.

    With `mono` the channels are averaged first.
    """

    def __init__(self, fir: Filter, mono: bool = False) -> None:
        assert fir.blocks is not None
        self._filter, self._blocks, self._mono = fir, fir.blocks, mono
        self._window = np.empty((0, 0), np.float32)
        self._held = 0  # samples in the window
        self._start = 0  # the one of them at which the next output lies

    def push(self, chunk: NDArray[Any]) -> Floats:
        """Takes what `fill_floats` does, and gives the (channels, samples) that are now final."""
        blocks, held = self._blocks, self._held + chunk.shape[1]
        # The kernel takes blocks in pairs, and a pair is final once its second block is whole.
        step, needed = 2 * blocks.input_hop, blocks.input_hop + blocks.inputs - blocks.lead
        if held > self._window.shape[1] or not len(self._window):
            window = np.empty(
                (1 if self._mono else len(chunk), chunk.shape[1] + blocks.lead + needed), np.float32
            )
            if self._held:
                window[:, : self._held] = self._window[:, : self._held]
            self._window = window
        fill_floats(self._window[:, self._held : held], chunk)
        self._held = held
        pairs = max(0, (held - self._start - needed) // step + 1)
        out = self._outputs(pairs * 2 * blocks.output_hop)
        if pairs:
            kept = self._window[:, self._start + pairs * step - blocks.lead : held]
            self._held, self._start = kept.shape[1], blocks.lead
            self._window[:, : self._held] = kept
        return out

    def finish(self, count: int) -> Floats:
        """The next `count` samples, with zeros after the last chunk."""
        return self._outputs(count)

    def _outputs(self, count: int) -> Floats:
        out = np.empty((len(self._window), count), np.float32)
        if count:
            self._filter.fill(out, self._window[:, : self._held], self._start)
        return out
