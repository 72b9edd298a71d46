"""What all decoders share: the bytes that they read, the blocks that they give, and the sound they lose."""

import abc
import dataclasses
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from ...._core.files import PathLike
from ....features.resample import MAX_SAMPLE_RATE

MAX_CHANNELS = 1024
SCAN_BYTES = 1 << 20
# A longer jump in a recording's times, in seconds, is a clock that was set and not lost sound.
LONGEST_GAP = 600
_TAG = re.compile(rb"^TAG|ID3[\2-\4]\0|APETAGEX|LYRICSBEGIN")
_FEW_BYTES = 4096


class Undecodable(Exception):
    """Why a recording cannot be read. The reader adds the file's name."""

    @classmethod
    def of_rate(cls, rate: int) -> Self:
        return cls(f"claims a sample rate of {rate} Hz, which is out of range")


class FileView(io.RawIOBase):
    """A stretch of a file as a file of its own, with wrong fields of its headers corrected if need be."""

    def __init__(self, file: Any, start: int, size: int) -> None:
        self._file, self._start, self.size = file, start, size
        self.path: PathLike | None = None  # set if the view is all of a named file, unchanged
        self._patches: dict[int, bytes] = {}  # by their position in the file
        self._position = 0

    @classmethod
    def of(cls, file: Any, path: PathLike | None = None) -> "FileView":
        view = cls(file, 0, file.seek(0, os.SEEK_END))
        view.path = path
        return view

    def part(self, start: int = 0, stop: int | None = None) -> "FileView":
        """A view with a position of its own."""
        stop = self.size if stop is None else min(stop, self.size)
        view = FileView(self._file, self._start + start, max(0, stop - start))
        view._patches = self._patches
        if view.size == self.size:
            view.path = self.path
        return view

    def patched(self, position: int, content: bytes) -> "FileView":
        view = FileView(self._file, self._start, self.size)
        view._patches = self._patches | {self._start + position: content}
        return view

    def at(self, position: int, count: int) -> bytes:
        """Up to `count` of the file's own bytes."""
        if not 0 <= position < self.size:
            return b""
        self._file.seek(self._start + position)
        return self._file.read(min(count, self.size - position))

    def find(self, text: bytes, start: int = 0) -> int:
        """Where `text` next occurs, or the size of the view."""
        for position in range(start, self.size, SCAN_BYTES):
            if (found := self.at(position, SCAN_BYTES + len(text)).find(text)) >= 0:
                return position + found
        return self.size

    def is_blank(self, start: int, stop: int) -> bool:
        """Whether these bytes are all 0 or all 255, as in space that was reserved and never written."""
        filler = self.at(start, 1)
        if filler not in (b"", b"\0", b"\xff"):
            return False
        pieces = (self.at(at, min(SCAN_BYTES, stop - at)) for at in range(start, stop, SCAN_BYTES))
        return all(piece == filler * len(piece) for piece in pieces)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.size:
            return 0
        target = memoryview(buffer).cast("B")[: self.size - self._position]
        self._file.seek(self._start + self._position)
        count = self._file.readinto(target)
        for position, patch in self._patches.items():
            offset = position - self._start - self._position
            first, last = max(offset, 0), min(offset + len(patch), count)
            if first < last:
                target[first:last] = patch[first - offset : last - offset]
        self._position += count
        return count


def skip_id3(view: FileView, position: int = 0) -> int:
    """The position after the ID3v2 tags that begin here, if any do."""
    while (tag := view.at(position, 10))[:4] in (b"ID3\2", b"ID3\3", b"ID3\4") and len(tag) == 10:
        footer = 10 if tag[5] & 0x10 else 0
        position += 10 + footer + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(tag[:5:-1]))
    return position


def holds_tag(view: FileView, start: int, stop: int) -> bool:
    """Whether these bytes begin or end with an ID3, APE or lyrics tag."""
    head = view.at(start, min(stop - start, _FEW_BYTES))
    tail = view.at(max(start, stop - 160), min(stop - start, 160))
    return bool(_TAG.search(head) or _TAG.search(tail))


def foreign_bytes(view: FileView, start: int, stop: int) -> int:
    """The size of what follows a recording's stated end, if it could be sound of some other format."""
    if stop - start <= _FEW_BYTES or holds_tag(view, start, stop) or view.is_blank(start, stop):
        return 0
    return stop - start


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.01 else f"{1000 * seconds:.2f} ms"


@dataclasses.dataclass
class Losses:
    """The sound that a recording should hold and does not."""

    silenced: float = 0.0  # seconds within it. Silence takes their place, so that later times stay right.
    missing: float = 0.0  # seconds by which it is shorter
    unreadable_bytes: int = 0  # where nothing says how long they were
    lacks_end: bool = False  # and nothing says how long that was

    @property
    def total_seconds(self) -> float:
        return self.silenced + self.missing

    def add(self, other: "Losses") -> None:
        self.silenced += other.silenced
        self.missing += other.missing
        self.unreadable_bytes += other.unreadable_bytes
        self.lacks_end |= other.lacks_end

    def remark(self) -> str | None:
        remarks = []
        if self.silenced:
            remarks.append(f"damaged: {_seconds(self.silenced)} of sound are lost, and read as silence")
        if self.missing:
            remarks.append(f"cut short or damaged: {_seconds(self.missing)} of sound are missing")
        if self.unreadable_bytes:
            remarks.append(f"cut short or damaged: {self.unreadable_bytes} bytes cannot be decoded")
        if self.lacks_end and not remarks:
            remarks.append("cut short: its end is missing, and it does not say how long it was")
        return "; ".join(remarks) or None


class Reading(NamedTuple):
    """One pass over a recording."""

    block_size: int  # samples of each channel
    float_type: np.dtype  # for a decoder that has the choice
    losses: Losses
    is_whole: bool  # and not an excerpt


class Decoder(abc.ABC):
    """Gives a recording's samples in the type that is quickest for it."""

    def __init__(self, rate: int, channels: int, length: int) -> None:
        """`length` is the number of samples to expect, or 0 if that is unknown."""
        self.rate, self.channels, self.length = rate, channels, length
        if not 1 <= rate <= MAX_SAMPLE_RATE:
            self.close()
            raise Undecodable.of_rate(rate)

    @abc.abstractmethod
    def blocks(self, start: int, reading: Reading) -> Iterator[np.ndarray]:
        """Contiguous (samples, channels) blocks from sample `start` on. Each is valid until the next."""

    def close(self) -> None:  # noqa: B027
        """Frees what the decoding library holds."""


@dataclasses.dataclass
class Part:
    """A stretch of a file that decodes by itself, and the sound that is known to be lost after it."""

    view: FileView
    open: Callable[[FileView], Decoder]
    lost: Losses = dataclasses.field(default_factory=Losses)


def silence(samples: int, channels: int, block_size: int) -> Iterator[np.ndarray]:
    for done in range(0, samples, block_size):
        yield np.zeros((min(block_size, samples - done), channels), np.float32)


def skipping(blocks: Iterable[np.ndarray], samples: int) -> Iterator[np.ndarray]:
    """The blocks without their first `samples` samples."""
    for block in blocks:
        if samples < len(block):
            yield block[max(samples, 0) :]
        samples -= len(block)
