"""Reading recordings, whole or block by block."""

import contextlib
import numbers
import os
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, Self

import numpy as np
from numpy.typing import DTypeLike

from ..._core.files import PathLike
from ...errors import InputError, option
from ...features.resample import MAX_UPSAMPLING, check_sample_rate
from .cancellation import CancellationMeter
from .conversion import converted, joined, librosa_length, to_floats
from .decoders import open_decoder, open_header
from .decoders.base import FileView, Losses, Reading, Undecodable

__all__ = ["AudioError", "AudioReader", "load_audio", "read_sample_rate"]

Source = PathLike | BinaryIO
# A block and its resampled copy stay in the L2 cache.
_BLOCK_SAMPLES = 1 << 17
_NO_SAMPLES = "holds no samples"


class AudioError(InputError):
    """A recording that cannot be used."""

    def __init__(self, path: Source, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


def check_channel(channel: int | None, mono: bool = True) -> None:
    if channel is None:
        return
    if isinstance(channel, bool) or not isinstance(channel, numbers.Integral) or channel < 0:
        raise InputError(f"{option('channel')} must be a channel's number, counted from 0, got {channel!r}")
    if not mono:
        raise InputError(f"{option('channel', channel)} picks one channel, but all channels are needed here")


def was_read_in_part(remark: str) -> bool:
    """Whether a stored result has a remark with which version 0.2 left out sound that is read now."""
    return remark.endswith(("of which only the first was read", "that its header gives, and were not read"))


def _check_path(path: PathLike) -> None:
    if "\0" in os.fspath(path) or not stat.S_ISREG((status := os.stat(path)).st_mode):
        raise AudioError(path, "is not a file")
    if status.st_size == 0:
        raise AudioError(path, "is empty")
    if os.fspath(path).lower().endswith(".raw"):
        raise AudioError(path, "has no header to give its sample rate and format")


def _open_file(source: Source, resources: contextlib.ExitStack) -> FileView:
    if not isinstance(source, str | os.PathLike):
        return FileView.of(source)
    _check_path(source)
    return FileView.of(resources.enter_context(open(source, "rb")), source)


@contextlib.contextmanager
def _naming_the_file(path: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AudioError(path, error.strerror or str(error)) from error
    except Undecodable as error:
        raise AudioError(path, str(error)) from error


class AudioReader:
    """A recording, read block by block in memory that does not grow with its length.

    Args:
        path: A file's name, or an open binary file.
        sample_rate: The rate of the blocks. None keeps the file's own.
        mono: Whether to average the channels.
        channel: The one channel to read instead of the average, counted from 0.
        refuse_cancelling: Whether channels that cancel in the average are an error. It is raised after
            the last block.

    Attributes:
        source_rate: The file's own sample rate.
        source_channels: How many channels the file has.

    Raises:
        AudioError: The file cannot be read. The message names it and the cause.

    Example:
        ```python
        with AudioReader("night.flac", 32000) as reader:
            peak = max(abs(block).max() for block in reader.blocks())
        print(peak, reader.remark)
        ```
    """

    def __init__(
        self,
        path: Source,
        sample_rate: float | None = None,
        mono: bool = True,
        channel: int | None = None,
        *,
        refuse_cancelling: bool = True,
    ) -> None:
        if sample_rate is not None:
            check_sample_rate(sample_rate)
        check_channel(channel, mono)
        self.path, self.mono, self.channel = path, mono, channel
        with contextlib.ExitStack() as resources, _naming_the_file(path):
            self._decoder = open_decoder(_open_file(path, resources))
            resources.callback(self._decoder.close)
            self.source_rate: int = self._decoder.rate
            self.source_channels: int = self._decoder.channels
            self.sample_rate = sample_rate or self.source_rate
            self._check_format()
            self._resources = resources.pop_all()
        self._watches_mix = refuse_cancelling and mono and channel is None and self.source_channels > 1
        self._losses = Losses()
        self.source_samples_read = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._resources.close()

    @property
    def remark(self) -> str | None:
        """After reading: how much sound was lost from a file that is damaged or cut short, or None."""
        return self._losses.remark()

    @property
    def source_length(self) -> int:
        """How many samples the file is expected to hold, or 0 if only reading it tells."""
        return self._decoder.length

    @property
    def fraction_read(self) -> float:
        length = self._decoder.length
        return min(1.0, self.source_samples_read / length) if length else 0.0

    def _check_format(self) -> None:
        if self.sample_rate > MAX_UPSAMPLING * self.source_rate:
            raise Undecodable.of_rate(self.source_rate)
        if self.channel is not None and self.channel >= self.source_channels:
            held = "one channel" if self.source_channels == 1 else f"{self.source_channels} channels"
            raise Undecodable(f"has {held}, counted from 0, so {option('channel', self.channel)} names none")

    def raw_blocks(
        self, start: int = 0, count: int | None = None, dtype: DTypeLike = np.float32
    ) -> Iterator[np.ndarray]:
        """`count` samples from `start` (all by default), checked but not converted.

        Blocks are contiguous (samples, channels) arrays of int16, int32, float32 or `dtype`, and the type
        may change from one to the next. Each may be read-only, and is valid only until the next is asked for.
        """
        # From a low rate, the resampled block is the larger one.
        size = int(_BLOCK_SAMPLES * min(1, 4 * self.source_rate / self.sample_rate)) // self.source_channels
        if count is not None:
            size = min(size, count)
        is_whole = start == 0 and count is None
        meter = CancellationMeter(self.source_rate) if self._watches_mix and is_whole else None
        self._losses = Losses()
        reading, position = Reading(max(size, 1), np.dtype(dtype), self._losses, is_whole), start
        with _naming_the_file(self.path):
            for block in self._decoder.blocks(start, reading):
                if count is not None:
                    block = block[: start + count - position]
                if self.channel is not None:
                    block = np.ascontiguousarray(block[:, self.channel, None])
                if block.dtype.kind == "f":
                    self._check_finite(block, position)
                if meter:
                    meter.add(block)
                if len(block):
                    yield block
                position += len(block)
                self.source_samples_read += len(block)
                if position - start == count:
                    return
        if meter and meter.cancels():
            raise AudioError(
                self.path,
                "its channels are in opposite phase and cancel in the mono mix; "
                f"read one of them with {option('channel', 0)}",
            )

    def _check_finite(self, block: np.ndarray, position: int) -> None:
        if not np.isfinite(block).all():
            first = position + int(np.isfinite(block).all(axis=1).argmin())
            raise AudioError(self.path, f"has a NaN or infinite sample at {first / self.source_rate:.3f} s")

    def source_blocks(
        self, start: int = 0, count: int | None = None, dtype: DTypeLike = np.float32
    ) -> Iterator[np.ndarray]:
        """`count` samples from `start` (all by default) at the file's rate, as (samples, channels) blocks."""
        return (to_floats(block, self.mono, dtype) for block in self.raw_blocks(start, count, dtype))

    def blocks(self) -> Iterator[np.ndarray]:
        """The recording as float32 blocks of shape (samples,), or (channels, samples) unless `mono`."""
        return self._shaped(converted(self.raw_blocks(), self.source_rate, self.sample_rate, self.mono))

    def read(
        self,
        start: int = 0,
        count: int | None = None,
        dtype: DTypeLike = np.float32,
        quality: str = "soxr_hq",
        watch: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """`count` of the file's samples from `start` (all by default), resampled: (channels, samples).

        Each of `raw_blocks` passes through `watch` first.
        """
        left = max(0, self.source_length - start)
        rates = self.source_rate, self.sample_rate
        expected = librosa_length(left if count is None else min(left, count), *rates)
        blocks = self.raw_blocks(start, count, dtype)
        if watch is not None:
            blocks = map(watch, blocks)
        if self.sample_rate != self.source_rate:
            blocks = converted(blocks, *rates, self.mono, dtype, quality)
        return joined(blocks, 1 if self.mono else self.source_channels, expected, dtype)

    def resampled(self, source_blocks: Iterable[np.ndarray], sample_rate: float) -> Iterator[np.ndarray]:
        """`blocks` at any rate, for callers that share one pass of `source_blocks` among several rates."""
        return self._shaped(converted(source_blocks, self.source_rate, sample_rate))

    def _shaped(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for block in blocks:
            yield block[:, 0] if self.mono else block.T
        if self.source_samples_read == 0:
            raise AudioError(self.path, _NO_SAMPLES)


def read_sample_rate(path: PathLike) -> int:
    """A recording's own sample rate, from its first bytes alone. Raises AudioError if it cannot be read."""
    with contextlib.ExitStack() as resources, _naming_the_file(path):
        decoder = open_header(_open_file(path, resources))
        decoder.close()
    return decoder.rate


def load_audio(path: PathLike, sample_rate: int, mono: bool = True, channel: int | None = None) -> np.ndarray:
    """Reads a recording, or the sound of a video, and resamples it.

    A file that is damaged or cut short gives what it holds, with a warning that says how much is lost.

    Args:
        path: The file. Its format is told from its content.
        sample_rate: The rate to resample to, in Hz.
        mono: Whether to average the channels.
        channel: The one channel to read instead of the average, counted from 0.

    Returns:
        float32 samples whose full scale is 1: (samples,), or (channels, samples) unless `mono`.

    Raises:
        AudioError: The file cannot be read, or its channels cancel in the average.

    Example:
        ```python
        waveform = dcasefast.load_audio("memo.m4a", sample_rate=32000)
        left = dcasefast.load_audio("stereo.wav", sample_rate=32000, channel=0)
        ```
    """
    with AudioReader(path, sample_rate, mono, channel) as reader:
        samples = reader.read()
    if not samples.size:
        raise AudioError(path, _NO_SAMPLES)
    if reader.remark:
        warnings.warn(f"{path}: {reader.remark}", stacklevel=2)
    return samples[0] if mono else samples
