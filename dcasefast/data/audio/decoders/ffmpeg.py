"""Decoding with FFmpeg, through PyAV: what libsndfile cannot read, or reads only in part."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..conversion import conformed
from .base import Decoder, FileView, Losses, Reading, Undecodable, silence, skipping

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
_EXACT_SLACK = 0.0
_OGG_SLACK = 0.03
# A longer jump in the timestamps is a clock that was set, and not lost sound.
_LONGEST_GAP = 600.0
_SEEK_BEYOND = 20.0
_PRE_ROLL = 2.0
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
    """The main sound track of any file. `seconds` is its true length, if the caller knows that."""

    def __init__(self, view: FileView, seconds: float = 0.0) -> None:
        self._view = view
        with self._open() as container:
            stream: Any = container.streams.best("audio")
            self.format: str = container.format.name.partition(",")[0]
            self._is_exact = seconds > 0
            self._seconds = seconds or self._stated_seconds(container, stream)
            decoded = (
                _decode(stream.codec_context, packet) for packet in _packets(container, Losses(), stream)
            )
            first = next((frames[0] for frames in decoded if frames), None)
            super().__init__(first, self._seconds or (container.duration or 0) / 1e6)
            assert first is not None
            # Where FFmpeg cannot start on a FLAC file's first frame, that frame is lost too.
            self._origin = 0.0 if self.format == "flac" and seconds else first.time or 0.0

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

    def _stated_seconds(self, container: Any, stream: Any) -> float:
        if self.format in _STATE_THEIR_LENGTH and self.format != "asf" and stream.duration:
            return float(stream.duration * stream.time_base)
        return 0.0

    def blocks(self, start: int, reading: Reading) -> Iterator[np.ndarray]:
        with self._open() as container:
            stream: Any = container.streams.best("audio")
            first = self._seek(container, stream, start)
            pieces = self._pieces(container, stream, first, reading.losses)
            yield from skipping(self._blocks(pieces, max(reading.block_size, 4096)), start - first)

    def _seek(self, container: Any, stream: Any, start: int) -> int:
        """Goes to a place shortly before sample `start`, if that is far off, and returns its sample."""
        return 0

    def _pieces(self, container: Any, stream: Any, first: int, losses: Losses) -> Iterator[_Piece]:
        """The frames, with silence where the timestamps say that some were lost."""
        usual_slack = {"flac": _EXACT_SLACK, "ogg": _OGG_SLACK}.get(self.format, _SLACK)
        due = self._origin + first / self.rate  # the timestamp that the next frame should have
        reached, failed_bytes = 0.0, 0
        for packet in _packets(container, losses):
            if packet.pts is not None:
                reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index:
                continue
            frames = _decode(stream.codec_context, packet)
            if frames is None:
                failed_bytes += packet.size
            for frame in frames or ():
                time = due if frame.time is None else frame.time
                slack = _EXACT_SLACK if failed_bytes else usual_slack
                if slack + 0.5 / self.rate < time - due <= _LONGEST_GAP:
                    yield from self._silence(time - due, losses)
                else:
                    losses.unreadable_bytes += failed_bytes
                due, failed_bytes = time + frame.samples / frame.sample_rate, 0
                yield _piece(frame)
        short = 0.0
        if self._seconds:
            short = self._seconds - (due - self._origin)
        elif self.format in _STATE_THEIR_LENGTH and container.duration:
            # This duration is that of the longest track, which may be the picture.
            short = container.duration / 1e6 - reached
        if short > (0.5 / self.rate if self._is_exact else _SLACK):
            losses.missing += short
        elif not self._is_exact:
            losses.unreadable_bytes += failed_bytes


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
