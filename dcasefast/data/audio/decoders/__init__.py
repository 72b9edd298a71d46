"""Picks the decoder for a file, by its content. A decoder gives raw blocks, and counts what is lost."""

import contextlib
import functools
import re
from typing import Any

from . import chunks, flac, mp4, mpeg, ogg, wav
from .base import SCAN_BYTES, Decoder, FileView, Losses, Part, Undecodable, skip_id3
from .ffmpeg import ContainerDecoder
from .joined import JoinedDecoder
from .sndfile import SndfileDecoder, open_either

_ONE_BYTE_SAMPLES = {wav.INTEGER: "PCM_U8", wav.A_LAW: "ALAW", wav.MU_LAW: "ULAW"}
_SPHERE_LENGTH = re.compile(rb"NIST_1A\n.*?sample_count -i (\d{1,15})", re.S)


def open_decoder(view: FileView) -> Decoder:
    """A decoder of everything that the file holds."""
    view = view.part(skip_id3(view))
    head = view.at(0, 16)
    if chunks.is_chunked(head):
        parts = _chunked_parts(view)
    elif head.startswith(b"OggS"):
        parts = ogg.find_parts(view)
    elif head.startswith(b"fLaC"):
        parts = flac.find_parts(view)
    elif mp4.is_mp4(head):
        parts = mp4.find_parts(view)
    elif mpeg.starts_run(view):
        parts = mpeg.find_parts(view)
    else:
        return _open_other(view)
    return _join(parts) if parts else open_either(view)


def open_header(view: FileView) -> Decoder:
    """A decoder that knows the format at the start of the file, without a search through all of it."""
    view = view.part(skip_id3(view))
    if view.at(0, 4) == b"fLaC":
        return flac.open_flac(view)
    if view.at(0, 4) == b"OggS":
        return open_either(view)
    return open_decoder(view.part(0, SCAN_BYTES // 16) if mpeg.starts_run(view) else view)


def _join(parts: list[Part]) -> Decoder:
    if len(parts) == 1 and parts[0].lost == Losses():
        return parts[0].open(parts[0].view)
    return JoinedDecoder(parts)


def _open_other(view: FileView) -> Decoder:
    stated = _SPHERE_LENGTH.match(view.at(0, 1024))
    # Given the file's name, libsndfile would take any bytes for what the suffix says.
    view.path = None
    with contextlib.suppress(Undecodable):
        return SndfileDecoder(view, int(stated[1]) if stated else None)
    decoder = ContainerDecoder(view)
    if decoder.format in ("mp3", "aac") and (parts := mpeg.find_parts(view)):
        return _join(parts)
    return decoder


def _chunked_parts(view: FileView) -> list[Part]:
    parts: list[Part] = []
    while view.size:
        if (layout := chunks.find_layout(view)) is None:
            return [*parts, Part(view, open_either)]
        parts += _parts_of_one_file(view, layout)
        view = view.part(layout.end)
    return parts


def _parts_of_one_file(view: FileView, layout: chunks.Layout) -> list[Part]:
    wave = wav.WaveFormat.of(layout)
    samples = view.part(layout.start, layout.start + layout.size)
    if wave.is_plain:
        return [
            Part(samples, functools.partial(wav.WavDecoder, wave=wave, missing_bytes=layout.missing_bytes))
        ]
    if wave.tag == wav.MP3 and (parts := mpeg.find_parts(samples)):
        parts[-1].lost.missing += layout.missing_bytes / max(wave.bytes_per_second, 1)
        return parts
    part = Part(chunks.with_true_size(view, layout), open_either)
    if layout.size >= 1 << 32 and wave.width == 1 and wave.tag in _ONE_BYTE_SAMPLES:
        # No header can state this size.
        raw: dict[str, Any] = {
            "subtype": _ONE_BYTE_SAMPLES[wave.tag],
            "samplerate": wave.rate,
            "channels": wave.channels,
        }
        part = Part(samples, functools.partial(SndfileDecoder, format="RAW", **raw))
    if layout.missing_bytes:
        with contextlib.closing(part.open(part.view)) as decoder:
            part.lost.missing = decoder.length / decoder.rate * layout.missing_bytes / max(layout.size, 1)
    return [part]
