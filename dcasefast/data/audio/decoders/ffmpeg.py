"""Decoding with FFmpeg, through PyAV: what libsndfile cannot read, or reads only in part."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..conversion import conformed
from .base import LONGEST_GAP, Decoder, FileView, Losses, Reading, Undecodable, silence, skipping

if TYPE_CHECKING:
    import av

# These hold their own sound. Playlists, concat lists and the like name other files, and are not here.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,dv,eac3,flac,flv,loas,matroska,mov,mp3,mpc,mpc8,mpeg,"
    "mpegts,mxf,nistsphere,ogg,rm,shn,tak,tta,voc,w64,wav,wv"
)
# FFmpeg gets an open file, and no protocol with which to open another.
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# For other formats, FFmpeg estimates the duration from the bit rate.
_STATE_THEIR_LENGTH = {"ape", "asf", "dsf", "flv", "matroska", "mov", "mxf", "tak", "tta", "wv"}
# Timestamps and stated durations stray by up to this many seconds in a sound file.
_SLACK = 0.15
_GAP_SLACKS = {"flac": 0.0, "ogg": 0.03}
# These have no timestamps: FFmpeg counts their packets, and takes any amount of damage for one.
_UNTIMED = {"ac3", "amr", "dts", "eac3"}
_SEEK_EXACTLY = {"flac", "matroska", "mov", "ogg", "wv"}
_INDEX_BYTES, _INDEX_SHARE = 1 << 15, 0.2
_FEWEST_SAMPLES = 4096
_SEEK_BEYOND = 20.0  # seconds
_PRE_ROLL = 2.0  # seconds in which a codec settles after a seek
_MOST_FAILED_READS = 1000
_PARSED_BYTES = 1 << 14


class _Piece(NamedTuple):
    samples: np.ndarray  # (samples, channels)
    rate: int


def _piece(frame: "av.AudioFrame") -> _Piece:
    samples = frame.to_ndarray()
    samples = samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
    if samples.dtype == np.uint8:
        samples = (samples.astype(np.int16) - 128) << 8
    return _Piece(samples, frame.sample_rate)


def _gathered(pieces: Iterable[_Piece], size: int) -> Iterator[np.ndarray]:
    """A codec's frames are too short to be worth converting one by one."""
    for _, of_one_type in itertools.groupby(pieces, lambda piece: piece.samples.dtype):
        waiting, count = [], 0
        for piece in of_one_type:
            waiting.append(piece.samples)
            count += len(piece.samples)
            if count >= size:
                yield np.ascontiguousarray(np.concatenate(waiting))
                waiting, count = [], 0
        if count:
            yield np.ascontiguousarray(np.concatenate(waiting))


def _decode(codec: Any, packet: "av.Packet | None") -> "list[av.AudioFrame] | None":
    """None if the packet is damaged."""
    import av

    try:
        return codec.decode(packet)
    except av.FFmpegError:
        return None


class _FfmpegDecoder(Decoder):
    """Takes its format from the first frame: a header's may differ, as with HE-AAC."""

    def __init__(self, first: "av.AudioFrame | None", seconds: float) -> None:
        if first is None:
            raise Undecodable("cannot be decoded (none of its sound is intact)")
        super().__init__(first.sample_rate, first.layout.nb_channels, round(seconds * first.sample_rate))

    def _blocks(self, pieces: Iterable[_Piece], size: int) -> Iterator[np.ndarray]:
        for (rate, channels), alike in itertools.groupby(
            pieces, lambda one: (one.rate, one.samples.shape[1])
        ):
            if (rate, channels) == (self.rate, self.channels):
                yield from _gathered(alike, size)
            else:
                yield from conformed(_gathered(alike, size), rate, self.rate, self.channels)

    def _silence(self, seconds: float, losses: Losses) -> Iterator[_Piece]:
        losses.silenced += seconds
        for block in silence(round(seconds * self.rate), self.channels, self.rate):
            yield _Piece(block, self.rate)


class FrameDecoder(_FfmpegDecoder):
    """Bare MP3 or AAC frames of `frame_seconds` each, without their first `delay` samples."""

    def __init__(self, view: FileView, codec: str, frames: int, frame_seconds: float, delay: int = 0) -> None:
        self._view, self._codec, self._delay = view, codec, delay
        self._frames, self._frame_seconds = frames, frame_seconds
        first = next((decoded[0] for decoded in self._decoded() if decoded), None)
        super().__init__(first, frames * frame_seconds)

    def _decoded(self) -> "Iterator[list[av.AudioFrame] | None]":
        import av

        codec = av.CodecContext.create(self._codec, "r")
        for position in range(0, self._view.size + _PARSED_BYTES, _PARSED_BYTES):
            for packet in codec.parse(self._view.at(position, _PARSED_BYTES) or None):
                yield _decode(codec, packet)

    def _pieces(self, losses: Losses) -> Iterator[_Piece]:
        count = 0
        for frames in self._decoded():
            count += 1
            if frames is None:
                yield from self._silence(self._frame_seconds, losses)
            else:
                yield from map(_piece, frames)
        losses.missing += max(0, self._frames - count) * self._frame_seconds

    def blocks(self, start: int, reading: Reading) -> Iterator[np.ndarray]:
        return skipping(self._blocks(self._pieces(reading.losses), reading.block_size), start + self._delay)


class ContainerDecoder(_FfmpegDecoder):
    """The main sound track of any file.

    The caller may know better than FFmpeg: `seconds` is the track's exact length, `origin` the time of its
    first sample even if that is lost, and `content_end` the byte that the packets should reach.
    """

    def __init__(
        self,
        view: FileView,
        seconds: float = 0.0,
        origin: float | None = None,
        content_end: int | None = None,
    ) -> None:
        self._view, self._is_exact = view, seconds > 0
        self._content_end = view.size if content_end is None else content_end
        with self._open() as container:
            stream = container.streams.best("audio")
            self.format: str = container.format.name.partition(",")[0]
            self._seconds = seconds or self._stated_seconds(stream)
            first, lost_time = _first_frame(container, stream)
            super().__init__(first, self._seconds or (container.duration or 0) / 1e6)
            times = (origin, lost_time, first and first.time, 0.0)
            self._origin: float = next(time for time in times if time is not None)

    def _open(self) -> Any:
        import av

        try:
            container = av.open(self._view.part(), "r", container_options=_OPTIONS)
        except av.FFmpegError as error:
            raise Undecodable(f"cannot be decoded ({self._why_not()})") from error
        stream: Any = container.streams.best("audio") if container.streams.audio else None
        if stream is None or stream.codec_context is None:
            container.close()
            raise Undecodable("has no sound track" if stream is None else "cannot be decoded (unknown codec)")
        # Recordings are decoded side by side already.
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        return container

    def _why_not(self) -> str:
        if self._view.at(4, 4) == b"ftyp":
            return "its index is missing or damaged, as when a recording or a copy was interrupted"
        return "not a known kind of recording, or its header is damaged"

    def _stated_seconds(self, stream: Any) -> float:
        if self.format == "avi":
            return float(stream.frames * stream.time_base)
        if self.format in _STATE_THEIR_LENGTH and self.format != "asf" and stream.duration:
            return float(stream.duration * stream.time_base)
        return 0.0

    def blocks_as(self, other: Decoder, start: int, reading: Reading) -> Iterator[np.ndarray]:
        """Goes on for a decoder that had to give up at sample `start`."""
        blocks = self.blocks(start * self.rate // other.rate, reading)
        if (self.rate, self.channels) == (other.rate, other.channels):
            return blocks
        # FFmpeg gives Opus at 48 kHz, and libsndfile at the rate that it was recorded at.
        return conformed(blocks, self.rate, other.rate, other.channels)

    def blocks(self, start: int, reading: Reading) -> Iterator[np.ndarray]:
        first, seek_time = self._entry(start)
        with self._open() as container:
            stream = container.streams.best("audio")
            if seek_time is not None:
                container.seek(seek_time, stream=stream)
            pieces = self._pieces(container, stream, first, reading.losses)
            yield from skipping(self._blocks(pieces, max(reading.block_size, _FEWEST_SAMPLES)), start - first)

    def _entry(self, start: int) -> tuple[int, int | None]:
        """A sample shortly before `start` at which decoding can begin, and the seek that leads there."""
        import av

        if start < _SEEK_BEYOND * self.rate or self.format not in _SEEK_EXACTLY:
            return 0, None
        with self._open() as container, contextlib.suppress(av.FFmpegError):
            stream = container.streams.best("audio")
            seek_time = int((self._origin + start / self.rate - _PRE_ROLL) / stream.time_base)
            container.seek(seek_time, stream=stream)
            frame, lost_time = _first_frame(container, stream)
            if frame and frame.time is not None and lost_time is None:
                first = round((frame.time - self._origin) * self.rate)
                if 0 <= first <= start:
                    return first, seek_time
        return 0, None

    def _pieces(self, container: Any, stream: Any, first: int, losses: Losses) -> Iterator[_Piece]:
        """The frames, with silence where the timestamps say that some were lost."""
        usual_slack = _GAP_SLACKS.get(self.format, _SLACK)
        due = self._origin + first / self.rate  # the timestamp that the next frame should have
        # A timestamp after the end of the file is damaged itself.
        latest = self._origin + container.duration / 1e6 if container.duration else math.inf
        reach, failed_bytes = _Reach(), 0
        for packet in _packets(container, losses):
            reach.add(packet)
            if packet.stream.index != stream.index:
                continue
            frames = _decode(stream.codec_context, packet)
            if frames is None:
                failed_bytes += packet.size
            for frame in frames or ():
                time = due if frame.time is None else frame.time
                gap = time - due
                if failed_bytes and self.format in _UNTIMED and stream.bit_rate:
                    gap = 8 * failed_bytes / stream.bit_rate
                is_gap = (0 if failed_bytes else usual_slack) + 0.5 / self.rate < gap <= LONGEST_GAP
                if is_gap and time <= latest:
                    yield from self._silence(gap, losses)
                else:
                    losses.unreadable_bytes += failed_bytes
                due, failed_bytes = time + frame.samples / frame.sample_rate, 0
                yield _piece(frame)
        short = 0.0
        if self._seconds:
            short = self._seconds - (due - self._origin)
        elif self.format in _STATE_THEIR_LENGTH and container.duration:
            # This duration is that of the longest track, which may be the picture.
            short = container.duration / 1e6 - reach.seconds
        if short > (0.5 / self.rate if self._is_exact else _SLACK):
            losses.missing += short
        elif not self._is_exact:
            losses.unreadable_bytes += failed_bytes + reach.unread(self._content_end)


class _Reach:
    """How far the packets of all tracks have come."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._position = self._unplaced_bytes = 0

    def add(self, packet: Any) -> None:
        if packet.pts is not None:
            self.seconds = max(self.seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.pos is None:
            self._unplaced_bytes += packet.size
        else:
            self._position = max(self._position, packet.pos + packet.size)

    def unread(self, size: int) -> int:
        """The bytes after the last packet, if they are too many for an index and tags."""
        rest = size - self._position - self._unplaced_bytes
        return rest if rest > max(_INDEX_BYTES, _INDEX_SHARE * size) else 0


def _first_frame(container: Any, stream: Any) -> "tuple[av.AudioFrame | None, float | None]":
    """The next frame that decodes, and the time of the first damaged packet before it."""
    lost_time = None
    for packet in _packets(container, Losses(), stream):
        frames = _decode(stream.codec_context, packet)
        if frames:
            return frames[0], lost_time
        if frames is None and lost_time is None and packet.pts is not None:
            lost_time = max(0.0, float(packet.pts * packet.time_base))
    return None, lost_time


def _packets(container: Any, losses: Losses, *streams: Any) -> Iterator[Any]:
    """Reads on past damage. The last packets are empty, and drain the codecs."""
    import av

    failures = 0
    while failures < _MOST_FAILED_READS:
        try:
            for packet in container.demux(*streams):
                failures = 0
                yield packet
            return
        except av.FFmpegError:
            failures += 1
            losses.lacks_end = True
