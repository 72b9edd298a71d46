"""Finds the runs of frames in an MP3 or bare AAC file, which has no header for the whole of it.

Between two runs lies a tag, a change of format, the start of another file, or damage.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .base import SCAN_BYTES, FileView, Losses, Part, foreign_bytes, holds_tag, skip_id3
from .ffmpeg import FrameDecoder
from .sndfile import SndfileDecoder, open_either

_FRAME_OR_TAG = re.compile(rb"\xff(?=[\xe2-\xe7\xf0-\xff])|ID3(?=[\2-\4]\0.[\0-\x7f]{4})", re.S)
_SUMMARY = re.compile(rb"\0{7}(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", re.S)
# kbit/s over 8, by whether the frame is MPEG-1 and by its layer
_BIT_RATES = {
    (True, 1): (4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56),
    (True, 2): (4, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48),
    (True, 3): (4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40),
    (False, 1): (4, 6, 7, 8, 10, 12, 14, 16, 18, 20, 22, 24, 28, 32),
    (False, 2): (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 20),
    (False, 3): (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 20),
}
_AAC_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
_HEADER_BYTES = 7
# Above the ratio of an MP3's highest bit rate to its lowest.
_OVERSTATEMENT = 64
_SUMMARY_BYTES = 56
# So many frames of one format in a row do not occur by chance.
_FRAMES_TO_TRUST = 4
# What an encoder and a decoder put before the first sample, and the most that a summary can have trimmed.
_DELAY, _MOST_TRIMMED = 1105, 2 * 4096


class _Format(NamedTuple):
    codec: str
    rate: int
    channels: int
    samples: int  # of a frame


@dataclasses.dataclass
class _Run:
    format: _Format
    start: int
    end: int
    frames: int = 0
    last_frame: int = 0  # where it starts
    is_cut: bool = False  # within its last frame
    has_summary: bool = False  # a first frame without sound, which is not counted
    stated_frames: int = 0
    stated_bytes: int = 0

    @property
    def frame_seconds(self) -> float:
        return self.format.samples / self.format.rate


@functools.lru_cache(4096)
def _mp3_frame(header: bytes) -> tuple[_Format, int] | None:
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    bit_rate, rate_index, padding = header[2] >> 4, header[2] >> 2 & 3, header[2] >> 1 & 1
    if version == 1 or layer == 4 or bit_rate in (0, 15) or rate_index == 3:
        return None
    rate = (44100, 48000, 32000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    samples = {1: 384, 2: 1152, 3: 1152 if version == 3 else 576}[layer]
    slot = 4 if layer == 1 else 1
    size = (1000 * _BIT_RATES[version == 3, layer][bit_rate - 1] * samples // rate // slot + padding) * slot
    return _Format(f"mp{layer}float", rate, 1 if header[3] >> 6 == 3 else 2, samples), size


def _frame(header: bytes) -> tuple[_Format, int] | None:
    """The format and the size of the frame that starts with these bytes, if one does."""
    if len(header) < _HEADER_BYTES or header[0] != 0xFF or header[1] < 0xE0:
        return None
    if header[1] & 0xF6 != 0xF0:
        return _mp3_frame(header[:4])
    fields = int.from_bytes(header[:_HEADER_BYTES])
    rate_index, channels, size = fields >> 34 & 15, fields >> 30 & 7, fields >> 13 & 0x1FFF
    if rate_index >= len(_AAC_RATES) or size < _HEADER_BYTES:
        return None
    return _Format("aac", _AAC_RATES[rate_index], channels, 1024), size


def starts_run(view: FileView, position: int = 0) -> bool:
    formats: list[_Format] = []
    while len(formats) < _FRAMES_TO_TRUST and (frame := _frame(view.at(position, _HEADER_BYTES))):
        formats.append(frame[0])
        position += frame[1]
    ends_well = position == view.size or view.at(position, 3) in (b"TAG", b"ID3")
    return len(set(formats)) == 1 and (len(formats) == _FRAMES_TO_TRUST or ends_well)


def _next_run(view: FileView, position: int) -> int:
    while position < view.size:
        found = _FRAME_OR_TAG.search(view.at(position, 4096 + 10))
        if found is None:
            position += 4096
        elif found[0] == b"ID3":
            position = max(skip_id3(view, position + found.start()), position + found.end())
        elif starts_run(view, position + found.start()):
            return position + found.start()
        else:
            position += found.end()
    return view.size


def _read_run(view: FileView, start: int) -> _Run:
    head = view.at(start, _SUMMARY_BYTES)
    first = _frame(head)
    assert first is not None
    run = _Run(first[0], start, start, last_frame=start)
    if summary := _SUMMARY.search(head):
        flags = summary[1][0]
        run.has_summary, run.end = True, start + first[1]
        run.stated_frames = int.from_bytes(summary[2]) if flags & 1 else 0
        run.stated_bytes = int.from_bytes(summary[3]) if flags & 3 == 3 else 0
    sizes: dict[bytes, int] = {}  # an MP3 file has few different headers
    while len(content := view.at(run.end, SCAN_BYTES)) >= _HEADER_BYTES:
        position, last = (
            0,
            max(len(content) - _SUMMARY_BYTES, 0 if len(content) == SCAN_BYTES else len(content)),
        )
        while position <= last:
            if (size := sizes.get(content[position : position + 4])) is None:
                frame = _frame(content[position : position + _HEADER_BYTES])
                if frame is None or frame[0] != run.format:
                    break
                size = frame[1]
                if run.format.codec != "aac":
                    sizes[content[position : position + 4]] = size
            # Only a frame with no sound in it can be the summary of another file.
            if content[position + 6 : position + 13] == b"\0\0\0\0\0\0\0" and _SUMMARY.search(
                content, position, position + _SUMMARY_BYTES
            ):
                break
            run.frames += 1
            run.last_frame = run.end + position
            position += size
        run.end += position
        if position <= last:
            break
    return run


def _runs(view: FileView) -> Iterator[_Run]:
    start = _next_run(view, 0)
    while start < view.size:
        run = _read_run(view, start)
        is_followed = run.end >= view.size or starts_run(view, run.end)
        # The last frame may be cut off, and the next run begin within its stated size.
        start = run.end if is_followed else _next_run(view, run.last_frame + 1)
        run.is_cut, run.end = run.end > min(start, view.size), min(run.end, start, view.size)
        yield run


def find_parts(view: FileView) -> list[Part]:
    runs = list(_runs(view))
    stops = [*(run.start for run in runs[1:]), view.size]
    parts: list[Part] = []
    first = 0
    for index, run in enumerate(runs):
        is_last = index + 1 == len(runs)
        if is_last or runs[index + 1].has_summary or holds_tag(view, run.end, stops[index]):
            parts += _parts_of_one_file(view, runs[first : index + 1], stops[index])
            first = index + 1
    return parts


def _parts_of_one_file(view: FileView, runs: list[_Run], stop: int) -> list[Part]:
    """`stop` is where the next file starts."""
    first, last = runs[0], runs[-1]
    found = sum(run.frames for run in runs)
    frame_bytes = sum(run.end - run.start for run in runs) / (found + first.has_summary)
    holes = [(after.start - run.end) / frame_bytes for run, after in itertools.pairwise(runs)]
    missing = 0.0
    # Some encoders count the summary's own frame.
    if first.stated_frames and first.stated_frames + 1 >= found:
        if first.stated_frames > found + 1 or holes:
            missing = max(0, first.stated_frames - found)
        if holes and (not last.is_cut or sum(holes) > missing):
            # The summary tells exactly how much is lost, and the holes' sizes only where.
            holes = [(hole + 1) * missing / (sum(holes) + len(holes)) for hole in holes]
        missing -= sum(map(round, holes))
    elif not (holds_tag(view, last.end, stop) or view.is_blank(last.end, stop)):
        missing = (stop - last.end) // frame_bytes
    losses = [
        Losses(silenced=round(hole) * run.frame_seconds) for hole, run in zip(holes, runs, strict=False)
    ]
    losses.append(Losses(missing=max(missing, 0) * last.frame_seconds))
    if not missing:
        losses[-1].unreadable_bytes = foreign_bytes(view, last.end, stop)
    return [
        _part(view, run, lost, run is first) for run, lost in zip(runs, losses, strict=True) if run.frames
    ]


class _Overstated(FileView):
    """Followed by zeros, up to a size at which even the highest bit rate would last long enough."""

    def __init__(self, view: FileView) -> None:
        super().__init__(view, 0, _OVERSTATEMENT * view.size)

    def part(self, start: int = 0, stop: int | None = None) -> FileView:
        return _Overstated(self._file)

    def readinto(self, buffer: Any) -> int:
        content = self._file.at(self._position, len(buffer)).ljust(len(buffer), b"\0")
        count = max(0, min(len(content), self.size - self._position))
        buffer[:count] = content[:count]
        self._position += count
        return count


class _Unstated(SndfileDecoder):
    """Without a summary, libsndfile estimates the length from the first frame's bit rate and stops there."""

    def __init__(self, view: FileView, length: int) -> None:
        super().__init__(_Overstated(view), length, limit=length)


def _part(view: FileView, run: _Run, lost: Losses, is_first: bool) -> Part:
    content = view.part(run.start, run.end)
    if run.frames <= run.stated_frames:
        if run.stated_bytes > content.size and (summary_at := _SUMMARY.search(content.at(0, _SUMMARY_BYTES))):
            # The MP3 decoder would print a warning of its own.
            content = content.patched(summary_at.start(3), content.size.to_bytes(4))
        least = max(0, run.frames * run.format.samples - _MOST_TRIMMED)
        return Part(content, functools.partial(open_either, expected=least), lost)
    if run.format.codec != "aac" and is_first and not run.stated_frames:
        return Part(content, functools.partial(_Unstated, length=run.frames * run.format.samples), lost)
    # libsndfile would stop at the stated length, and complain of a run that starts after damage.
    if run.has_summary:
        summary = _frame(content.at(0, _HEADER_BYTES))
        assert summary is not None
        content = content.part(summary[1])
    opener = functools.partial(
        FrameDecoder,
        codec=run.format.codec,
        frames=run.frames,
        frame_seconds=run.frame_seconds,
        delay=_DELAY if run.stated_frames else 0,
    )
    return Part(content, opener, lost)
