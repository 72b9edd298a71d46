"""MP3 and Ogg files of which libsndfile would read only the start, without a word."""

import io
import os
import re
from typing import Any, BinaryIO, NamedTuple

JOINED = "holds several recordings joined end to end, of which only the first was read"
_MP3_FRAME = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff][\x00-\xef]")
_FRAME_HEADER_BYTES = 4
_SEARCHED_BYTES = 1 << 16  # also the largest Ogg page
# Above the ratio of an MP3's highest bit rate to its lowest.
_OVERSTATEMENT = 64


class Mp3Layout(NamedTuple):
    start: int  # of the first frame
    states_length: bool
    is_joined: bool


def find_mp3_layout(file: BinaryIO) -> Mp3Layout:
    file.seek(0)
    tag = file.read(10)
    start = 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1])) if tag[:3] == b"ID3" else 0
    file.seek(start)
    head = file.read(_SEARCHED_BYTES)
    first = frame.start() if (frame := _MP3_FRAME.search(head)) else 0
    start, head = start + first, head[first : first + 64]
    # An encoder's summary in the first frame: flags, then the numbers of frames and of bytes.
    summary = re.search(rb"(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", head, re.DOTALL)
    if not summary or not summary[1][0] & 1 or not any(summary[2]):
        return Mp3Layout(start, False, False)
    file.seek(start + int.from_bytes(summary[3]))
    goes_on = summary[1][0] & 2 and re.match(rb"(TAG.{125})?(ID3|\xff[\xe2-\xff])", file.read(140), re.DOTALL)
    return Mp3Layout(start, True, bool(goes_on))


class OverstatedFile(io.RawIOBase):
    """An MP3 file from its first frame on, claiming to be far longer than it is.

    Without a summary, libsndfile estimates the length from the first frame's bit rate and stops there.
    """

    def __init__(self, file: Any, start: int) -> None:
        self._file, self._start = file, start
        self._size = file.seek(0, os.SEEK_END) - start
        self._claimed = _OVERSTATEMENT * self._size
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._claimed}[whence]
        )
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = len(buffer)
        self._file.seek(self._start + self._position)
        count = self._file.readinto(buffer)
        # The decoder fails unless it gets the place of a tag at the end, and all of a frame that is cut off.
        is_frame = wanted > _FRAME_HEADER_BYTES and self._position <= self._size
        if is_frame or self._position + wanted == self._claimed:
            buffer[count:wanted] = bytes(wanted - count)
            count = wanted
        self._position += count
        return count


def is_chained_ogg(file: BinaryIO) -> bool:
    """Whether the last page belongs to another stream than the first."""
    file.seek(14)
    serial = file.read(4)
    file.seek(max(0, file.seek(0, os.SEEK_END) - _SEARCHED_BYTES))
    serials = re.findall(rb"OggS\0.{9}(.{4})", file.read(), re.DOTALL)
    return bool(serials) and serials[-1] != serial
