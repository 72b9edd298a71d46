"""Decoding with libsndfile."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import soundfile

from .base import Decoder, FileView, Reading, Undecodable, skipping
from .ffmpeg import ContainerDecoder

# libsndfile hands these over several times faster as integers than as floats.
_INTEGER_TYPES = {
    "PCM_16": "int16",
    "PCM_S8": "int16",
    "PCM_U8": "int16",
    "PCM_24": "int32",
    "PCM_32": "int32",
}
_UNKNOWN_LENGTH = 1 << 62


class _SequentialFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        # soundfile seeks after each read of a seekable file. That restarts the MP3 decoder, which changes
        # the samples.
        return False


def _undecodable(error: soundfile.LibsndfileError) -> Undecodable:
    cause = error.error_string.removeprefix("Error : ").rstrip(".") or "the file is damaged"
    # libsndfile says this of any file that its MP3 decoder cannot start on.
    if cause.startswith("File does not exist"):
        cause = "no valid MP3 frames"
    return Undecodable(f"cannot be decoded ({cause})")


class SndfileDecoder(Decoder):
    """If libsndfile gives up before the end, FFmpeg goes on from there.

    `expected` is how many samples there must be at least, if that is known better than libsndfile knows it.
    No more than `limit` are read. `raw_format` describes samples that have no header.
    """

    def __init__(
        self, view: FileView, expected: int | None = None, limit: int = _UNKNOWN_LENGTH, **raw_format: Any
    ) -> None:
        self._view, self._limit = view, limit
        source: Any = view.part()
        if view.path is not None:
            # As bytes, a name that is not valid in the file system's encoding opens too.
            source = os.fspath(view.path) if os.name == "nt" else os.fsencode(view.path)
        try:
            self._sound = _SequentialFile(source, **raw_format)
        except soundfile.LibsndfileError as error:
            raise _undecodable(error) from error
        stated = self._sound.frames if self._sound.frames < _UNKNOWN_LENGTH else 0
        self._expected = stated if expected is None else expected
        self._is_at_start = True
        super().__init__(self._sound.samplerate, self._sound.channels, self._expected or stated)

    def close(self) -> None:
        self._sound.close()

    def blocks(self, start: int, reading: Reading) -> Iterator[np.ndarray]:
        if start and not soundfile.SoundFile.seekable(self._sound):  # GSM and some kinds of ADPCM
            yield from skipping(self.blocks(0, reading), start)
            return
        sound, position, failure = self._sound, start, None
        left = max(0, min(sound.frames, self._limit) - start)
        stored_type = _INTEGER_TYPES.get(sound.subtype, reading.float_type)
        buffer = np.empty((min(reading.block_size, left), self.channels), stored_type)
        try:
            if left and (start or not self._is_at_start):
                sound.seek(start)
            self._is_at_start = False
            while left and len(block := sound.read(out=buffer[:left])):
                left -= len(block)
                position += len(block)
                yield block
        except soundfile.LibsndfileError as error:
            failure = _undecodable(error)
        if failure or position < self._expected:
            yield from self._rest(position, reading, failure)

    def _rest(self, position: int, reading: Reading, failure: Undecodable | None) -> Iterator[np.ndarray]:
        try:
            decoder = ContainerDecoder(self._view, self._expected / self.rate)
        except Undecodable:
            if failure and not (position and position < self._expected):
                raise failure from None
            reading.losses.missing += (self._expected - position) / self.rate
            return
        yield from decoder.blocks_as(self, position, reading)


def open_either(view: FileView, expected: int | None = None) -> Decoder:
    """With libsndfile, or else with FFmpeg."""
    try:
        return SndfileDecoder(view, expected)
    except Undecodable as error:
        with contextlib.suppress(Undecodable):
            return ContainerDecoder(view)
        raise error
