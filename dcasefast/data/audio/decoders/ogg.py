"""Finds the streams that are chained in an Ogg file, and whether their pages are intact."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from .base import FileView, Losses, Part
from .ffmpeg import ContainerDecoder
from .sndfile import open_either

_HEADER = struct.Struct("<5sBqIIIB")
_CAPTURE = b"OggS\0"
_FIRST, _LAST = 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Page(NamedTuple):
    start: int
    end: int
    flags: int
    serial: int
    number: int


def _page_at(view: FileView, start: int) -> _Page | None:
    head = view.at(start, _HEADER.size + 255)
    if len(head) < _HEADER.size or not head.startswith(_CAPTURE):
        return None
    _, flags, _, serial, number, _, segments = _HEADER.unpack_from(head)
    size = _HEADER.size + segments + sum(head[_HEADER.size : _HEADER.size + segments])
    page = bytearray(view.at(start, size).translate(_REVERSED_BITS))
    # Ogg's checksum is zlib's with the bits in the other order, and without its inversions.
    stated, page[22:26] = int.from_bytes(page[22:26], "big"), bytes(4)
    if zlib.crc32(page, 0xFFFFFFFF) ^ 0xFFFFFFFF != stated:
        return None
    return _Page(start, start + size, flags, serial, number)


def _starts_link(page: _Page, before: list[_Page]) -> bool:
    """A link opens with the first page of each of its streams, unless those are lost."""
    if page.flags & _FIRST:
        return not before[-1].flags & _FIRST
    return bool(before[-1].flags & _LAST) and all(page.serial != other.serial for other in before)


def _links(view: FileView) -> Iterator[list[_Page]]:
    """The intact pages of each link of the chain."""
    pages: list[_Page] = []
    position = 0
    while position < view.size:
        if (page := _page_at(view, position)) is None:
            position = view.find(_CAPTURE, position + 1)
            continue
        if pages and _starts_link(page, pages):
            yield pages
            pages = []
        pages.append(page)
        position = page.end
    if pages:
        yield pages


def find_parts(view: FileView) -> list[Part]:
    parts = []
    for pages in _links(view):
        first, last = pages[0], pages[-1]
        is_simple = all(
            (page.serial, page.number) == (first.serial, first.number + index)
            for index, page in enumerate(pages)
        )
        # libsndfile reads one stream only, and closes up a hole, which moves all that follows it.
        opener = open_either if is_simple else ContainerDecoder
        parts.append(Part(view.part(first.start, last.end), opener, Losses(lacks_end=not last.flags & _LAST)))
    return parts
