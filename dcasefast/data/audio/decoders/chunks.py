"""Where the samples of a WAV, RF64, W64, AIFF, CAF or AU file really lie, whatever its header says.

A recorder writes the sizes last, so one that loses power leaves them at 0 or at their last update.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .base import FileView

_NAME = re.compile(rb"[A-Za-z0-9_][ -~]{3}")
_KNOWN_NAME = re.compile(
    rb"LIST|list|JUNK|junk|id3 |ID3 |cue |smpl|inst|bext|iXML|axml|_PMX|guan|wamd|PEAK|PAD |FLLR|acid|cart"
    rb"|COMM|MARK|INST|COMT|NAME|AUTH|ANNO|APPL|info|free|pakt"
)
_TAG_OR_TEXT = re.compile(rb"TAG|ID3[\2-\4]|APETAGEX|LYRICSBEGIN|<\?xml")
_START = re.compile(
    rb"(RIFF|RIFX|RF64|BW64)....WAVE|FORM....AIF[FC]|riff\x2e\x91\xcf\x11|caff\x00\x01|\.snd\0|dns\.", re.S
)
# A program that writes to a pipe leaves a size a little under 2 or 4 GiB.
_PLACEHOLDER_MARGIN = 1 << 24
_FEW_BYTES = 4096
_STRAY_BYTES = 16
_TAIL_BYTES = 1 << 16
_MAX_CHUNKS = 1000


class Syntax(NamedTuple):
    """How a format writes a chunk: a name, a size, the content, and padding."""

    order: Literal["little", "big"]
    first_chunk: int
    sound_name: bytes = b"data"
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    size_counts_header: bool = False

    @property
    def header_bytes(self) -> int:
        return self.name_bytes + self.size_bytes


_RIFF = Syntax("little", 12)
_AU = Syntax("big", 0, name_bytes=0, alignment=1)
_SYNTAXES = {
    b"RIFF": _RIFF,
    b"RF64": _RIFF,
    b"BW64": _RIFF,
    b"RIFX": Syntax("big", 12),
    b"riff": Syntax("little", 40, name_bytes=16, size_bytes=8, alignment=8, size_counts_header=True),
    b"FORM": Syntax("big", 12, b"SSND"),
    b"caff": Syntax("big", 8, size_bytes=8, alignment=1),
    b".snd": _AU,
    b"dns.": _AU._replace(order="little"),
}


class Chunk(NamedTuple):
    name: bytes
    start: int  # of its content
    size: int


class Layout(NamedTuple):
    syntax: Syntax
    wave_format: bytes  # the content of a WAV, RF64 or W64 file's format chunk
    size_field: range  # the bytes in which the header gives the size of the sound
    start: int
    declared: int
    size: int
    end: int  # of this file, where another may be joined on

    @property
    def missing_bytes(self) -> int:
        return 0 if _is_placeholder(self.declared) else max(0, self.declared - self.size)


def is_chunked(head: bytes) -> bool:
    return bool(_START.match(head))


def _is_placeholder(size: int) -> bool:
    return size > 0 and (-size % (1 << 31) <= _PLACEHOLDER_MARGIN or size >= 1 << 62)


def _chunk_at(view: FileView, syntax: Syntax, position: int) -> Chunk | None:
    header = view.at(position, syntax.header_bytes)
    if len(header) < syntax.header_bytes:
        return None
    size = int.from_bytes(header[syntax.name_bytes :], syntax.order)
    if syntax.size_counts_header:
        size = max(0, size - syntax.header_bytes)
    return Chunk(header[:4], position + syntax.header_bytes, size)


def _chunks(view: FileView, syntax: Syntax, position: int) -> Iterator[Chunk]:
    for _ in range(_MAX_CHUNKS):
        if (chunk := _chunk_at(view, syntax, position)) is None:
            return
        yield chunk
        position = chunk.start + chunk.size + -chunk.size % syntax.alignment


def find_layout(view: FileView) -> Layout | None:
    """None if the header is too broken to say."""
    syntax = _SYNTAXES[view.at(0, 4)]
    if not syntax.name_bytes:
        start, declared = (int.from_bytes(view.at(at, 4), syntax.order) for at in (4, 8))
        return Layout(syntax, b"", range(8, 12), start, declared, *_extent(view, syntax, start, declared, 1))
    wave_format, long_field, frame_bytes = b"", None, 1
    for chunk in _chunks(view, syntax, syntax.first_chunk):
        if chunk.name == b"fmt ":
            wave_format = view.at(chunk.start, min(chunk.size, 40))
            frame_bytes = int.from_bytes(wave_format[12:14], syntax.order) or 1
        elif chunk.name == b"ds64":
            long_field = range(chunk.start + 8, chunk.start + 16)
        elif chunk.name == syntax.sound_name:
            field, declared = range(chunk.start - syntax.size_bytes, chunk.start), chunk.size
            if long_field:
                field, declared = long_field, int.from_bytes(view.at(long_field.start, 8), "little")
            extent = _extent(view, syntax, chunk.start, declared, frame_bytes)
            return Layout(syntax, wave_format, field, chunk.start, declared, *extent)
    return None


def _extent(view: FileView, syntax: Syntax, start: int, declared: int, frame_bytes: int) -> tuple[int, int]:
    """The true size of the sound, and the end of the file that holds it."""
    present = max(0, view.size - start)
    if declared == present:
        return present, view.size
    # The size of more than 4 GiB of samples wraps around.
    for size in range(declared, present + 1, 1 << 32):
        for padding in sorted({-size % syntax.alignment, 0}, reverse=True):  # some writers omit it
            if (end := _end_of_chunks(view, syntax, start + size + padding)) is not None:
                return size, end
    if declared < present and declared > _STRAY_BYTES and not _is_placeholder(declared):
        beyond = present - declared
        is_stray = beyond <= _STRAY_BYTES or (beyond <= _FEW_BYTES and beyond % frame_bytes)
        if is_stray or view.is_blank(start + declared, view.size):
            return declared, view.size
    return _before_last_chunks(view, syntax, start) - start, view.size


def _end_of_chunks(view: FileView, syntax: Syntax, position: int) -> int | None:
    """Where the chunks and tags that begin here end. None if these bytes are something else: sound."""
    is_known = False
    for _ in range(_MAX_CHUNKS):
        head = view.at(position, 16)
        if not head or _TAG_OR_TEXT.match(head):
            return view.size
        if is_chunked(head):
            return position
        chunk = _chunk_at(view, syntax, position) if syntax.name_bytes else None
        if chunk is None or not _NAME.fullmatch(chunk.name):
            break
        is_known = is_known or bool(_KNOWN_NAME.fullmatch(chunk.name))
        if chunk.start + chunk.size > view.size:
            break
        position = chunk.start + chunk.size + -chunk.size % syntax.alignment
        if view.size - position <= _STRAY_BYTES:
            return view.size
    return view.size if is_known else None


def _before_last_chunks(view: FileView, syntax: Syntax, start: int) -> int:
    """The end of the sound, if its size was never written but chunks were added after it."""
    first = max(start, view.size - _TAIL_BYTES)
    if syntax.name_bytes:
        for name in _KNOWN_NAME.finditer(view.at(first, _TAIL_BYTES)):
            ends = (chunk.start + chunk.size for chunk in _chunks(view, syntax, first + name.start()))
            if any(0 <= view.size - end < syntax.alignment for end in ends):
                return first + name.start()
    return view.size


def with_true_size(view: FileView, layout: Layout) -> FileView:
    """The file, with a header that a decoding library can believe."""
    view, syntax = view.part(0, layout.end), layout.syntax
    if layout.size == layout.declared:
        return view
    size = layout.size + (syntax.header_bytes if syntax.size_counts_header else 0)
    size = min(size, 256 ** len(layout.size_field) - 1)
    return view.patched(layout.size_field.start, size.to_bytes(len(layout.size_field), syntax.order))
