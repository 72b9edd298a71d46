"""Finds the files that are joined in an MP4, M4A or MOV file, and the way past a damaged fragment."""

import functools
import re

from .base import FileView, Part
from .ffmpeg import ContainerDecoder

_NAME = re.compile(rb"[ -~]{4}")
_HEADER_BYTES = 8


def is_mp4(head: bytes) -> bool:
    return head[4:8] == b"ftyp"


def _box_at(view: FileView, position: int) -> tuple[bytes, int] | None:
    """Its name and its end."""
    head = view.at(position, 16)
    size = int.from_bytes(head[:4])
    if size == 1:
        size = int.from_bytes(head[8:])
    elif size == 0 and head[4:8] == b"mdat":
        size = view.size - position
    if size < _HEADER_BYTES or not _NAME.fullmatch(head[4:8]):
        return None
    return head[4:8], position + size


def find_parts(view: FileView) -> list[Part]:
    parts = []
    while view.size:
        view, end, fragments_end = _first_file(view)
        parts.append(Part(view.part(0, end), functools.partial(ContainerDecoder, content_end=fragments_end)))
        view = view.part(end)
    return parts


def _first_file(view: FileView) -> tuple[FileView, int, int]:
    """The view with its damage marked as free space, the end of the first file, and that of its fragments."""
    position, fragment, fragments_end = 0, None, 0
    while position < view.size:
        if (box := _box_at(view, position)) is None:
            if fragment is None or (after := view.find(b"moof", position + _HEADER_BYTES)) == view.size:
                break
            # FFmpeg would stop here. The index of a fragment without its data is of no use either.
            start, position = position if fragments_end > fragment else fragment, after - 4
            view = view.patched(start, min(position - start, 0xFFFFFFFF).to_bytes(4) + b"free")
            continue
        name, end = box
        if name == b"ftyp" and position:
            return view, position, fragments_end
        if name == b"moof":
            fragment = position
        elif name == b"mdat" and fragment is not None:
            fragments_end = min(end, view.size)
        position = end
    return view, view.size, fragments_end
