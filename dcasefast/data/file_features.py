"""The features of one recording, in memory that does not grow with its length."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from ..features import LogMelSettings, LogMelStream, logmel
from .audio import AudioError, AudioReader
from .files import PathLike

# Up to this many samples take one call of the kernel; longer recordings are streamed.
_WHOLE_CLIP_SAMPLES = 1 << 20


def feature_blocks(reader: AudioReader, settings: LogMelSettings) -> Iterator[np.ndarray]:
    """Contiguous (frames, channels, mels) blocks. With deltas, each audio channel gives three channels."""
    frames = 0
    for features in _features(reader, settings):
        if not (count := features.shape[-2]):
            continue
        if not np.isfinite(features).all():
            raise AudioError(reader.path, "has samples so large that their power overflows")
        frames += count
        yield np.ascontiguousarray(features.reshape(-1, count, settings.n_mels).swapaxes(0, 1))
    if not frames:
        raise AudioError(reader.path, "is shorter than one frame")


def file_features(path: PathLike, settings: LogMelSettings, mono: bool = True) -> np.ndarray:
    """A recording's float32 (frames, channels, mels) features, as `extract` stores them."""
    with AudioReader(path, settings.sample_rate, mono) as reader:
        return np.concatenate(list(feature_blocks(reader, settings)))


def _features(reader: AudioReader, settings: LogMelSettings) -> Iterator[np.ndarray]:
    blocks = reader.blocks()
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
            yield logmel(waveform, settings)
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
    with AudioReader(reader.path, settings.sample_rate, reader.mono) as first_pass:
        ranges = [(block.min((0, 2)), block.max((0, 2))) for block in feature_blocks(first_pass, decibels)]
    floors = np.maximum(np.max(ranges, (0, 1)) - settings.top_db, np.min(ranges, (0, 1))).tolist()
    return [
        dataclasses.replace(settings, top_db=None, floor=10 ** (db * settings.power / 20)) for db in floors
    ]
