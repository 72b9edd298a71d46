"""FLAC, decoded by dr_flac through miniaudio, which takes about half of libsndfile's time.

dr_flac skips a damaged frame without a word. So it gets the file in pieces whose lengths are known from the
numbers of their frames, and a piece that comes out at another length is decoded again frame by frame.
"""

import itertools
import re
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from .base import LONGEST_GAP, Decoder, FileView, Part, Reading, Undecodable, silence, skipping
from .ffmpeg import ContainerDecoder

_MAGIC = b"fLaC"
_FIRST_BLOCKS = (b"\0\0\0\x22", b"\x80\0\0\x22")
_MOST_BITS = 24  # that dr_flac decodes
_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_SHARED_BITS = 0xFFFF0F0F
_FRAME_HEADER_BYTES = 16
_SEARCHED_BYTES = 1 << 14
_LONGEST_FRAME = 1 << 16  # samples
_LARGEST_PIECE = 1 << 21  # samples of all channels
_LARGEST_PIECE_BYTES = 1 << 24
# Frames whose numbers rise at these shares of a file, up to its stated length, belong to one stream.
_PROBES = (0.0, 0.13, 0.31, 0.47, 0.71, 0.89)
_SMALLEST_PROBED = 1 << 19


class _Frame(NamedTuple):
    position: int  # in the file
    sample: int


def _crc8(content: bytes) -> int:
    crc = 0
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = (crc << 1) ^ (0x107 if crc & 0x80 else 0)
    return crc


class _Stream:
    """What a FLAC stream's first block says, and where its frames are."""

    def __init__(self, view: FileView) -> None:
        self.view, info = view, view.at(8, 34)
        fields = int.from_bytes(info[10:18])
        self.block_size = int.from_bytes(info[2:4])
        self.rate, self.channels, self.bits = fields >> 44, (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1
        self.stated = fields & (1 << 36) - 1
        # With an unknown length, so that a decoder does not stop at it.
        self.header = _MAGIC + _FIRST_BLOCKS[1] + info[:10] + (fields - self.stated).to_bytes(8) + info[18:]
        position, is_last = 4, False
        while not is_last and len(block := view.at(position, 4)) == 4:
            position, is_last = position + 4 + int.from_bytes(block[1:]), block[0] >= 0x80
        # Every frame repeats the first one's sync word, and its codes for the rate and the depth.
        self._model = 0
        found = self.frame_from(position)
        self._model = int.from_bytes(view.at(found.position, 4)) & _SHARED_BITS if found else 0
        self.first = found if found and found.position == position else _Frame(position, 0)

    def _first_sample(self, head: bytes) -> int | None:
        """Of the frame with this header, if it is one."""
        if len(head) < 6 or (self._model and int.from_bytes(head[:4]) & _SHARED_BITS != self._model):
            return None
        # The number is coded as UTF-8 codes a character.
        ones = 8 - (head[4] ^ 0xFF).bit_length()
        number, end = head[4] & 0x7F >> ones, 4 + max(ones, 1)
        for byte in head[5:end]:
            number = number << 6 | byte & 0x3F
        end += {6: 1, 7: 2}.get(head[2] >> 4, 0) + {12: 1, 13: 2, 14: 2}.get(head[2] & 0x0F, 0)
        if end >= len(head) or _crc8(head[:end]) != head[end]:
            return None
        return number if head[1] & 1 else number * self.block_size

    def frame_from(self, position: int) -> _Frame | None:
        """The first frame at or after `position`."""
        for start in range(position, self.view.size, _SEARCHED_BYTES):
            content = self.view.at(start, _SEARCHED_BYTES + _FRAME_HEADER_BYTES)
            for sync in _SYNC.finditer(content, 0, _SEARCHED_BYTES + 1):
                found = sync.start()
                if (sample := self._first_sample(content[found : found + _FRAME_HEADER_BYTES])) is not None:
                    return _Frame(start + found, sample)
        return None

    def is_alone(self) -> bool:
        """Whether a quick look shows that no other stream is joined to this one."""
        positions = [round(share * self.view.size) for share in _PROBES]
        frames = [self.frame_from(max(position, self.first.position)) for position in positions]
        frames.append(self.frame_from(self.view.size - 2 * _SEARCHED_BYTES))
        samples = [frame.sample for frame in frames if frame]
        if len(samples) < len(frames) or samples != sorted(samples):
            return False
        return 0 < self.stated - samples[-1] < self.stated // 8


class FlacDecoder(Decoder):
    def __init__(self, stream: _Stream) -> None:
        super().__init__(stream.rate, stream.channels, stream.stated)
        self._stream = stream

    def blocks(self, start: int, reading: Reading) -> Iterator[np.ndarray]:
        sample = self._stream.first.sample + start
        frame = self._frame_before(sample)
        return skipping(self._pieces(frame, reading), sample - frame.sample)

    def _pieces(self, frame: _Frame, reading: Reading) -> Iterator[np.ndarray]:
        end = _Frame(self._stream.view.size, self._stream.first.sample + self.length)
        while frame.position < end.position:
            after = self._end_of_piece(frame, end, reading.block_size)
            count = after.sample - frame.sample
            is_plausible = 0 < count * self.channels <= _LARGEST_PIECE
            # With room for one sample too many, which shows that the stated length is too short.
            if is_plausible and len(piece := self._decode(frame, after, count + 1)) == count:
                yield piece
            else:
                after = yield from self._frame_by_frame(frame, after, end, reading)
            frame = after

    def _frame_by_frame(
        self, frame: _Frame, stop: _Frame, end: _Frame, reading: Reading
    ) -> Generator[np.ndarray, None, _Frame]:
        """Returns the frame that it has reached."""
        while frame.position < stop.position:
            after = self._stream.frame_from(frame.position + 1) or end
            yield (samples := self._decode(frame, after, _LONGEST_FRAME))
            gap = after.sample - frame.sample - len(samples)
            if gap > 0 and after is end:
                reading.losses.missing += gap / self.rate
            elif 0 < gap <= LONGEST_GAP * self.rate:
                reading.losses.silenced += gap / self.rate
                yield from silence(gap, self.channels, _LONGEST_FRAME)
            elif not len(samples) or gap > 0:
                reading.losses.unreadable_bytes += after.position - frame.position
            frame = after
        return frame

    def _frame_before(self, sample: int) -> _Frame:
        low, high = self._stream.first, self._stream.view.size
        while low.sample < sample and high - low.position > _SEARCHED_BYTES:
            middle = (low.position + high) // 2
            frame = self._stream.frame_from(middle)
            if frame and low.sample < frame.sample <= sample:
                low = frame
            else:
                high = middle
        return low

    def _end_of_piece(self, frame: _Frame, end: _Frame, samples: int) -> _Frame:
        size = samples * self.channels
        while True:
            after = self._stream.frame_from(frame.position + size) or end
            # Silence takes next to no bytes.
            if size == 1 or (after.sample - frame.sample) * self.channels <= _LARGEST_PIECE:
                return after
            size = max(1, size // 8)

    def _decode(self, frame: _Frame, after: _Frame, most: int) -> np.ndarray:
        from miniaudio import ffi, lib

        size = min(after.position - frame.position, _LARGEST_PIECE_BYTES)
        content = self._stream.header + self._stream.view.at(frame.position, size)
        if self._stream.bits <= 16:
            read, name = lib.ma_dr_flac_read_pcm_frames_s16, "int16"
        else:
            read, name = lib.ma_dr_flac_read_pcm_frames_s32, "int32"
        piece = np.empty((most, self.channels), name)
        if not (flac := lib.ma_dr_flac_open_memory(content, len(content), ffi.NULL)):
            return piece[:0]
        try:
            return piece[: read(flac, most, ffi.from_buffer(f"ma_dr_flac_{name}[]", piece))]
        finally:
            lib.ma_dr_flac_close(flac)


def open_flac(view: FileView) -> Decoder:
    if view.at(4, 4) not in _FIRST_BLOCKS or view.size < 42:
        raise Undecodable("cannot be decoded (its header is damaged)")
    if view.at(view.size - 128, 3) == b"TAG":
        view = view.part(0, view.size - 128)
    stream = _Stream(view)
    if stream.bits > _MOST_BITS or not stream.block_size:
        return ContainerDecoder(view, stream.stated / max(stream.rate, 1))
    return FlacDecoder(stream)


def find_parts(view: FileView) -> list[Part]:
    starts, position = [0], 0
    if view.size < _SMALLEST_PROBED or not _Stream(view).is_alone():
        while (position := view.find(_MAGIC, position + 1)) < view.size:
            if view.at(position + 4, 4) in _FIRST_BLOCKS:
                starts.append(position)
    return [Part(view.part(*span), open_flac) for span in itertools.pairwise([*starts, view.size])]
