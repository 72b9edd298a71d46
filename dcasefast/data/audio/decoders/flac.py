"""Finds the FLAC streams in a file, and reads each to its real end."""

from .base import Decoder, FileView, Part
from .sndfile import open_either

_MAGIC = b"fLaC"
_FIRST_BLOCKS = (b"\0\0\0\x22", b"\x80\0\0\x22")
_LENGTH_FIELD = 21  # 4 bits of this byte, and the next four bytes


def find_parts(view: FileView) -> list[Part]:
    starts, position = [0], 0
    while (position := view.find(_MAGIC, position + 1)) < view.size:
        if view.at(position + 4, 4) in _FIRST_BLOCKS:
            starts.append(position)
    stops = [*starts[1:], view.size]
    return [Part(view.part(start, stop), open_flac) for start, stop in zip(starts, stops, strict=True)]


def open_flac(view: FileView) -> Decoder:
    field = int.from_bytes(view.at(_LENGTH_FIELD, 5))
    stated = field & (1 << 36) - 1
    if view.at(view.size - 128, 3) == b"TAG":
        view = view.part(0, view.size - 128)
    # libsndfile stops at the stated length, so it is told that the length is unknown.
    return open_either(view.patched(_LENGTH_FIELD, (field - stated).to_bytes(5)), stated)
