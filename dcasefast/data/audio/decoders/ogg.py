"""Finds the streams that are chained in an Ogg file, and whether their pages are intact."""

import contextlib
import functools
import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .base import Decoder, FileView, Losses, Part, Reading, Undecodable, foreign_bytes
from .ffmpeg import ContainerDecoder
from .sndfile import SndfileDecoder

_HEADER = struct.Struct("<5sBqIIIB")
_CAPTURE = b"OggS\0"
_FIRST, _LAST = 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Page(NamedTuple):
    start: int
    end: int
    flags: int
    time: int  # 0 on the pages of the headers
    serial: int
    number: int


def _is_intact(view: FileView, page: _Page) -> bool:
    # Ogg's checksum is zlib's with the bits in the other order, and without its inversions.
    content = bytearray(view.at(page.start, page.end - page.start).translate(_REVERSED_BITS))
    stated, content[22:26] = int.from_bytes(content[22:26], "big"), bytes(4)
    return zlib.crc32(content, 0xFFFFFFFF) ^ 0xFFFFFFFF == stated


def _pages(view: FileView) -> Iterator[_Page]:
    """A page's checksum is left for later if the next page starts where it should."""
    page, position = None, 0
    while True:
        head = view.at(position, _HEADER.size + 255)
        is_page = len(head) >= _HEADER.size and head.startswith(_CAPTURE)
        if page and (is_page or _is_intact(view, page)):
            yield page
        elif page:
            position = page.start
        page = None
        if is_page:
            _, flags, time, serial, number, _, segments = _HEADER.unpack_from(head)
            end = position + _HEADER.size + segments + sum(head[_HEADER.size : _HEADER.size + segments])
            page, position = _Page(position, end, flags, time, serial, number), end
        elif (position := view.find(_CAPTURE, position + 1)) == view.size:
            return


def _starts_link(page: _Page, before: list[_Page]) -> bool:
    """A link opens with the first page of each of its streams, unless those are lost."""
    if page.flags & _FIRST:
        return not before[-1].flags & _FIRST
    return bool(before[-1].flags & _LAST) and all(page.serial != other.serial for other in before)


def _links(view: FileView) -> Iterator[list[_Page]]:
    pages: list[_Page] = []
    for page in _pages(view):
        if pages and _starts_link(page, pages):
            yield pages
            pages = []
        pages.append(page)
    if pages:
        yield pages


def _has_no_hole(pages: list[_Page]) -> bool:
    """A broadcast that was joined late goes from its headers straight to a later page. That is no loss."""
    return all(
        page.number == before.number + 1 or (before.time == 0 and page.start == before.end)
        for before, page in itertools.pairwise(pages)
    )


class _LinkDecoder(Decoder):
    """libsndfile reads one stream only, and closes up a hole, which moves all that follows it."""

    def __init__(self, view: FileView, file: FileView, pages: list[_Page]) -> None:
        self._view, self._file, self._pages = view, file, pages
        self._direct: Decoder | None = None
        if all(page.serial == pages[0].serial for page in pages):
            with contextlib.suppress(Undecodable):
                self._direct = SndfileDecoder(view)
        decoder = self._direct or self._careful(self._intact_pages())
        super().__init__(decoder.rate, decoder.channels, decoder.length)

    def close(self) -> None:
        if self._direct:
            self._direct.close()

    def _intact_pages(self) -> list[_Page]:
        return [page for page in self._pages if _is_intact(self._file, page)]

    def _careful(self, intact: list[_Page]) -> ContainerDecoder:
        headers = list(itertools.takewhile(lambda page: page.time == 0, intact))
        lacks_start = any(
            page.start > before.end for before, page in itertools.pairwise(intact[: len(headers) + 1])
        )
        return ContainerDecoder(self._view, origin=0.0 if lacks_start else None, content_end=0)

    def blocks(self, start: int, reading: Reading) -> Iterator[np.ndarray]:
        # libsndfile finds an excerpt by the pages' own times, so damage elsewhere does not move it.
        intact = self._intact_pages() if reading.is_whole else self._pages
        if self._direct and len(intact) == len(self._pages) and _has_no_hole(intact):
            yield from self._direct.blocks(start, reading)
            return
        before = reading.losses.total_seconds
        yield from self._careful(intact).blocks_as(self, start, reading)
        if reading.losses.total_seconds == before:
            reading.losses.unreadable_bytes += self._view.size - sum(page.end - page.start for page in intact)


def find_parts(view: FileView) -> list[Part]:
    parts, reached = [], 0
    for pages in _links(view):
        first, last = pages[0], pages[-1]
        lost = Losses(lacks_end=not last.flags & _LAST)
        if not first.flags & _FIRST:
            lost.unreadable_bytes = first.start - reached
        opener = functools.partial(_LinkDecoder, file=view, pages=pages)
        parts.append(Part(view.part(first.start, last.end), opener, lost))
        reached = last.end
    if parts:
        parts[-1].lost.unreadable_bytes += foreign_bytes(view, reached, view.size)
    return parts
