"""Reading recordings, whole or block by block."""

import contextlib
import functools
import os
import re
import stat
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, Self

import numpy as np
import soundfile
import soxr

from ..._core.files import PathLike
from ...errors import InputError
from . import compressed, wav
from .recordings import find_recordings

__all__ = ["AudioError", "AudioReader", "find_recordings", "load_audio", "resample_blocks"]

Source = PathLike | BinaryIO
MAX_SAMPLE_RATE = 10_000_000
# A block and its resampled copy stay in the L2 cache.
_BLOCK_SAMPLES = 1 << 17
# libsndfile hands these over several times faster as integers than as floats.
_INTEGER_TYPES = {
    "PCM_16": "int16",
    "PCM_S8": "int16",
    "PCM_U8": "int16",
    "PCM_24": "int32",
    "PCM_32": "int32",
}
_PLAIN_SUBTYPES = {*_INTEGER_TYPES, "FLOAT", "DOUBLE", "ULAW", "ALAW"}
_UNKNOWN_LENGTH = 1 << 62
_MAX_UPSAMPLING = 1000
# How libsndfile's log shows the declared and the true size of an AIFF, AU or W64 file.
_WRONG_SIZE = re.compile(r"(?:SSND|Data Size|riff) +: (\d+) \(should be (\d+)")
_SMALLEST_PLACEHOLDER = 0x7F000000


class AudioError(InputError):
    """A recording that cannot be used."""

    def __init__(self, path: Source, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class _SequentialFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        # soundfile seeks after each read of a seekable file. That restarts the MP3 decoder, which changes
        # the samples, and fails at the end of a FLAC file of unknown length.
        return False


def check_sample_rate(sample_rate: float) -> None:
    if not 1 <= sample_rate <= MAX_SAMPLE_RATE:
        raise InputError(f"the sample rate must be between 1 and {MAX_SAMPLE_RATE} Hz, got {sample_rate}")


def _check_path(path: PathLike) -> None:
    if "\0" in os.fspath(path) or not stat.S_ISREG((status := os.stat(path)).st_mode):
        raise AudioError(path, "is not a file")
    if status.st_size == 0:
        raise AudioError(path, "is empty")
    if os.fspath(path).lower().endswith(".raw"):
        raise AudioError(path, "has no header to give its sample rate and format")


def _remark_on(file: BinaryIO, sound: soundfile.SoundFile) -> str | None:
    if sound.format == "OGG":
        if compressed.is_chained_ogg(file):
            return compressed.JOINED
        return "cut short" if "lacks an end-of-stream" in sound.extra_info else None
    sizes = _WRONG_SIZE.search(sound.extra_info)
    return "cut short" if sizes and int(sizes[2]) < int(sizes[1]) < _SMALLEST_PLACEHOLDER else None


class AudioReader:
    """A recording, opened by name or from a binary file. `sample_rate=None` keeps the file's own rate.

    After reading, `remark` says what is wrong with a file that could be read all the same, or is None.
    """

    def __init__(self, path: Source, sample_rate: float | None = None, mono: bool = True) -> None:
        if sample_rate is not None:
            check_sample_rate(sample_rate)
        self.path, self.mono = path, mono
        self.remark: str | None = None
        self._wanted_rate = sample_rate or 0
        self._length_is_stated = True
        self._shift = 0
        self._packed: wav.BareSamples | None = None
        with contextlib.ExitStack() as resources, self._naming_the_cause():
            self._sound = self._open(resources)
            self._resources = resources.pop_all()
        self.source_rate: int = self._sound.samplerate
        self.source_channels: int = self._sound.channels
        self.sample_rate = sample_rate or self.source_rate
        self.source_samples_read = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._resources.close()

    @property
    def fraction_read(self) -> float:
        return float(self.source_samples_read / max(1, self._sound.frames))

    @contextlib.contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise AudioError(self.path, error.strerror or str(error)) from error
        except soundfile.LibsndfileError as error:
            cause = error.error_string.removeprefix("Error : ").rstrip(".") or "the file is damaged"
            # libsndfile says this of any file that its MP3 decoder cannot start on.
            cause = "no valid MP3 frames" if cause.startswith("File does not exist") else cause
            raise AudioError(self.path, f"cannot be decoded ({cause})") from error

    def _open(self, resources: contextlib.ExitStack) -> soundfile.SoundFile:
        source: Any = self.path
        if isinstance(source, str | os.PathLike):
            _check_path(source)
            file = resources.enter_context(open(source, "rb"))  # noqa: SIM115
            # As bytes, a name that is not valid in the file system's encoding opens too.
            source = os.fspath(source) if os.name == "nt" else os.fsencode(source)
        else:
            file = source
        sound = resources.enter_context(_SequentialFile(source))
        if not self._wanted_rate / _MAX_UPSAMPLING <= sound.samplerate <= MAX_SAMPLE_RATE:
            raise AudioError(
                self.path, f"claims a sample rate of {sound.samplerate} Hz, which is out of range"
            )
        position = file.tell()
        if sound.format == "MP3":
            replacement = self._check_mp3(file)
        elif layout := wav.find_layout(file):
            replacement = self._check_wav(file, layout, sound)
        else:
            replacement, self.remark = None, _remark_on(file, sound)
        if replacement is not None:
            return resources.enter_context(replacement)
        file.seek(position)
        return sound

    def _check_mp3(self, file: BinaryIO) -> soundfile.SoundFile | None:
        layout = compressed.find_mp3_layout(file)
        self.remark = compressed.JOINED if layout.is_joined else None
        self._length_is_stated = layout.states_length
        if layout.states_length:
            return None
        return _SequentialFile(compressed.OverstatedFile(file, layout.start))

    def _check_wav(
        self, file: BinaryIO, layout: wav.WavLayout, sound: soundfile.SoundFile
    ) -> soundfile.SoundFile | None:
        self.remark = layout.remark
        if sound.subtype == "PCM_24" and not (layout.padded_24_bit or layout.big_endian):
            self._packed = wav.BareSamples(file, layout)
        if not layout.misleading or sound.subtype not in _PLAIN_SUBTYPES:
            return None
        self._shift = 8 if layout.padded_24_bit and wav.holds_low_24_bits(file, layout) else 0
        return _SequentialFile(
            wav.BareSamples(file, layout),
            format="RAW",
            subtype="PCM_32" if layout.padded_24_bit else sound.subtype,
            endian="BIG" if layout.big_endian else "LITTLE",
            samplerate=sound.samplerate,
            channels=sound.channels,
        )

    def source_blocks(
        self, start: int = 0, count: int | None = None, dtype: Any = np.float32
    ) -> Iterator[np.ndarray]:
        """`count` samples from `start` (all by default) at the file's rate, as (samples, channels) blocks."""
        sound = self._sound
        stored_type = _INTEGER_TYPES.get(sound.subtype, dtype)
        # From a low rate, the resampled block is the larger one.
        size = int(_BLOCK_SAMPLES * min(1, 4 * self.source_rate / self.sample_rate)) // sound.channels
        left = max(0, sound.frames - start) if count is None else min(count, max(0, sound.frames - start))
        buffer = np.empty((min(max(size, 1), left), sound.channels), stored_type)
        with self._naming_the_cause():
            if self._packed:
                self._packed.seek(3 * sound.channels * start)
            elif start and left:
                sound.seek(start)
            while left and len(block := self._read(buffer[:left])):
                left -= len(block)
                yield self._to_floats(block, dtype)
                self.source_samples_read += len(block)
        if left and self._length_is_stated and sound.frames < _UNKNOWN_LENGTH:
            self.remark = f"cut short or damaged: {left} of {sound.frames} samples are missing"

    def _read(self, out: np.ndarray) -> np.ndarray:
        return wav.read_packed_24_bit(self._packed, out) if self._packed else self._sound.read(out=out)

    def _to_floats(self, block: np.ndarray, dtype: Any) -> np.ndarray:
        scale = 1.0
        if block.dtype.kind == "i":
            scale = 2.0 ** (1 - 8 * block.itemsize)
            block = block << self._shift if self._shift else block
        elif not np.isfinite(block).all():
            first = self.source_samples_read + int(np.isfinite(block).all(axis=1).argmin())
            raise AudioError(self.path, f"has a NaN or infinite sample at {first / self.source_rate:.3f} s")
        samples = block.astype(dtype)
        if self.mono and (channels := block.shape[1]) > 1:
            # Column by column: NumPy's mean over a short last axis is ten times slower.
            samples = functools.reduce(np.add, samples.T)[:, None]
            scale /= channels
        if scale != 1:
            samples *= scale
        return samples

    def blocks(self) -> Iterator[np.ndarray]:
        """The recording as float32 blocks of shape (samples,), or (channels, samples) unless `mono`."""
        return self.resampled(self.source_blocks(), self.sample_rate)

    def resampled(self, source_blocks: Iterable[np.ndarray], sample_rate: float) -> Iterator[np.ndarray]:
        """`blocks` at any rate, for callers that share one pass of `source_blocks` among several rates."""
        for block in resample_blocks(source_blocks, self.source_rate, sample_rate):
            yield block[:, 0] if self.mono else block.T
        if self.source_samples_read == 0:
            raise AudioError(self.path, "holds no samples")


def resample_blocks(
    blocks: Iterable[np.ndarray], old_rate: float, new_rate: float, quality: str = "soxr_hq"
) -> Iterator[np.ndarray]:
    """Resamples (samples, channels) blocks as one signal of librosa's length, ceil(samples * new / old)."""
    if old_rate == new_rate:
        yield from blocks
        return
    stream, taken, given = None, 0, 0
    for block in blocks:
        stream = stream or soxr.ResampleStream(old_rate, new_rate, block.shape[1], block.dtype, quality)
        resampled = stream.resample_chunk(block)
        taken, given = taken + len(block), given + len(resampled)
        if len(resampled):
            yield resampled
    if stream:
        rest = stream.resample_chunk(block[:0], last=True)
        tail = np.zeros((int(np.ceil(taken * (new_rate / old_rate))) - given, block.shape[1]), block.dtype)
        tail[: len(rest)] = rest[: len(tail)]
        yield tail


def load_audio(path: PathLike, sample_rate: int, mono: bool = True) -> np.ndarray:
    """A recording as float32 samples at `sample_rate`: (samples,), or (channels, samples) unless `mono`.

    Full scale is 1. A file that is cut short gives what it holds, with a warning.
    """
    with AudioReader(path, sample_rate, mono) as reader:
        samples = np.ascontiguousarray(np.concatenate(list(reader.blocks()), axis=-1))
    if reader.remark:
        warnings.warn(f"{path}: {reader.remark}", stacklevel=2)
    return samples
