"""The features of one recording, in memory that does not grow with its length."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ..._core.files import PathLike
from ...features import FoaStream, LogMelSettings, LogMelStream, foa_features, logmel
from ...features.foa import FOA_CHANNELS
from ..audio import AudioError, AudioReader

# Up to this many samples take one call of the kernel; longer recordings are streamed.
_WHOLE_CLIP_SAMPLES = 1 << 20


def waveform_features(waveform: np.ndarray, settings: LogMelSettings, intensity: bool = False) -> np.ndarray:
    """(samples,) or (channels, samples) to (frames, channels, mels)."""
    return _frames_first((foa_features if intensity else logmel)(waveform, settings))


def silent_frame(settings: LogMelSettings, audio_channels: int, intensity: bool) -> np.ndarray:
    """The (channels, mels) features of zeros."""
    zeros = np.zeros((audio_channels, settings.n_fft + settings.hop_length + 64), np.float32)
    return waveform_features(zeros, settings, intensity)[0]


def _frames_first(maps: np.ndarray) -> np.ndarray:
    return maps.reshape(math.prod(maps.shape[:-2]), *maps.shape[-2:]).swapaxes(0, 1)


def feature_blocks(
    reader: AudioReader,
    settings: LogMelSettings,
    intensity: bool = False,
    samples: Iterator[np.ndarray] | None = None,
) -> Iterator[np.ndarray]:
    """Contiguous (frames, channels, mels) blocks. With deltas, each audio channel gives three channels.

    With `intensity` the recording must be first-order Ambisonics, and gives the channels of `foa_features`.
    `samples` stands in for `reader.blocks()`.
    """
    if intensity and reader.source_channels != FOA_CHANNELS:
        raise AudioError(reader.path, f"first-order Ambisonics has 4 channels, not {reader.source_channels}")
    frames = 0
    for features in _features(reader, samples or reader.blocks(), settings, intensity):
        if not (count := features.shape[-2]):
            continue
        if not np.isfinite(features).all():
            raise AudioError(reader.path, "has samples so large that their power overflows")
        frames += count
        yield np.ascontiguousarray(_frames_first(features))
    if not frames:
        raise AudioError(reader.path, "is shorter than one frame")


def file_features(
    path: PathLike,
    settings: LogMelSettings,
    mono: bool = True,
    intensity: bool = False,
    channel: int | None = None,
) -> np.ndarray:
    """A recording's float32 (frames, channels, mels) features, as `extract` stores them."""
    with AudioReader(path, settings.sample_rate, mono and not intensity, channel) as reader:
        return np.concatenate(list(feature_blocks(reader, settings, intensity)))


def _features(
    reader: AudioReader, blocks: Iterator[np.ndarray], settings: LogMelSettings, intensity: bool
) -> Iterator[np.ndarray]:
    head, samples = [], 0
    for block in blocks:
        head.append(block)
        samples += block.size
        # Wrapped padding puts the recording's end before its start, which no stream can do.
        if samples > _WHOLE_CLIP_SAMPLES and settings.pad_mode != "wrap":
            break
    else:
        waveform = np.concatenate(head, axis=-1)
        if settings.frame_count(waveform.shape[-1]):
            yield (foa_features if intensity else logmel)(waveform, settings)
        return
    if intensity:
        stream = FoaStream(settings)
        yield from map(stream.push, itertools.chain(head, blocks))
        yield stream.finish()
        return
    channels = 1 if reader.mono else reader.source_channels
    own_settings = [settings] * channels if settings.top_db is None else _with_fixed_floors(reader, settings)
    streams = [LogMelStream(own) for own in own_settings]
    for block in itertools.chain(head, blocks):
        yield np.stack([stream.push(row) for stream, row in zip(streams, np.atleast_2d(block), strict=True)])
    yield np.stack([stream.finish() for stream in streams])


def _with_fixed_floors(reader: AudioReader, settings: LogMelSettings) -> list[LogMelSettings]:
    """Reads the recording once more for each channel's peak, and turns top_db into a floor below that."""
    decibels = dataclasses.replace(settings, top_db=None, gain=1.0, bias=0.0, deltas=False)
    with AudioReader(reader.path, settings.sample_rate, reader.mono, reader.channel) as first_pass:
        ranges = [(block.min((0, 2)), block.max((0, 2))) for block in feature_blocks(first_pass, decibels)]
    floors = np.maximum(np.max(ranges, (0, 1)) - settings.top_db, np.min(ranges, (0, 1))).tolist()
    return [
        dataclasses.replace(settings, top_db=None, floor=10 ** (db * settings.power / 20)) for db in floors
    ]
