"""Integer and float samples in a WAV, RF64 or W64 file, which need no decoding library."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....features.pcm import unpack_24_bit
from .base import MAX_CHANNELS, SCAN_BYTES, Decoder, FileView, Reading
from .chunks import Layout

INTEGER, FLOAT, A_LAW, MU_LAW, MP3 = 1, 3, 6, 7, 0x55
_EXTENSIBLE = 0xFFFE


class WaveFormat(NamedTuple):
    tag: int  # of an extensible format, its subformat's
    channels: int
    rate: int
    bytes_per_second: int
    frame_bytes: int
    bits: int
    valid_bits: int
    order: str

    @classmethod
    def of(cls, layout: Layout) -> "WaveFormat":
        order = "<" if layout.syntax.order == "little" else ">"
        tag, channels, rate, bytes_per_second, frame_bytes, bits, valid_bits, subformat = struct.unpack(
            order + "HHIIHH2xH4xI", layout.wave_format[:28].ljust(28, b"\0")
        )
        if tag == _EXTENSIBLE:
            return cls(subformat, channels, rate, bytes_per_second, frame_bytes, bits, valid_bits, order)
        return cls(tag, channels, rate, bytes_per_second, frame_bytes, bits, bits, order)

    @property
    def width(self) -> int:
        """The bytes of one sample, or 0 if the fields disagree."""
        if not 0 < self.channels <= MAX_CHANNELS or self.frame_bytes % self.channels:
            return 0
        width = self.frame_bytes // self.channels
        return width if width == (self.bits + 7) // 8 or (width, self.bits) == (4, 24) else 0

    @property
    def is_plain(self) -> bool:
        return (self.tag == INTEGER and 2 <= self.width <= 8) or (self.tag == FLOAT and self.width in (4, 8))


class WavDecoder(Decoder):
    """`view` holds the bare samples, in a format that `is_plain`."""

    def __init__(self, view: FileView, wave: WaveFormat, missing_bytes: int) -> None:
        super().__init__(wave.rate, wave.channels, view.size // wave.frame_bytes)
        self._view, self._wave = view, wave
        self._missing = missing_bytes / wave.frame_bytes / wave.rate
        self._is_low = (wave.tag, wave.width, wave.valid_bits) == (INTEGER, 4, 24) and self._fills_low_bits()

    def _fills_low_bits(self) -> bool:
        """Whether 24-bit samples fill the low end of their four bytes, as ALSA writes them."""
        for position in range(0, self._view.size, SCAN_BYTES):
            content = self._view.at(position, SCAN_BYTES)
            words = np.frombuffer(content, self._wave.order + "u4", len(content) // 4)
            if words.any():
                return bool((words & 0xFF).any() and np.isin(words >> 24, (0, 0xFF)).all())
        return False

    def blocks(self, start: int, reading: Reading) -> Iterator[np.ndarray]:
        frame_bytes, left = self._wave.frame_bytes, max(0, self.length - start)
        # The margins let 3-byte samples be read as 4 bytes, and keep the others aligned.
        buffer = np.empty(min(reading.block_size, left) * frame_bytes + 32, np.uint8)
        content = buffer[16:-16].data
        self._view.seek(start * frame_bytes)
        while left and (count := self._view.readinto(content[: left * frame_bytes]) // frame_bytes):
            left -= count
            yield self._samples(buffer, count * self.channels, reading).reshape(count, self.channels)
        reading.losses.missing += self._missing + left / self.rate

    def _samples(self, buffer: np.ndarray, count: int, reading: Reading) -> np.ndarray:
        width, order = self._wave.width, self._wave.order
        if self._wave.tag == FLOAT:
            samples = np.ndarray(count, f"{order}f{width}", buffer, 16)
            with np.errstate(over="ignore"):
                return samples.astype(np.float32 if width == 4 else reading.float_type, copy=False)
        if width == 2:
            return np.ndarray(count, order + "i2", buffer, 16).astype(np.int16, copy=False)
        if width == 3 and order == "<":
            return unpack_24_bit(buffer[16 : 16 + 3 * count])
        # The top four bytes of each sample.
        offset = 16 + (width - 4 if order == "<" else 0)
        samples = np.ndarray(count, order + "i4", buffer, offset, (width,)).astype(np.int32, copy=width != 4)
        if width == 3:
            samples &= -256
        elif self._is_low:
            samples <<= 8
        return samples
