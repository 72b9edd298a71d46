"""Features for one or more front ends, from a file that is decoded once or from waveforms."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...data.audio import AudioReader
from ...data.audio.conversion import converted
from ...data.store.file_features import feature_blocks, waveform_features
from ...errors import InputError
from ...features.resample import check_rates
from ..device import convolution_search
from ..scores import S
from .ensemble import Ensemble, FrontEnd

# (frames, channels, mels) arrays, or tensors on the model's device, with the index of their front end
Blocks = Iterator[tuple[int, Any]]


def file_blocks(
    reader: AudioReader, front_ends: Sequence[FrontEnd], source: Iterator[np.ndarray] | None = None
) -> Blocks:
    """The front end that is furthest behind goes next, so that little audio waits for it.

    `source` stands in for `reader.source_blocks()`.
    """
    rates = collections.Counter(one.settings.sample_rate for one in front_ends)
    if source is None and list(rates) == [reader.sample_rate]:
        resampled = [reader.blocks()]
    else:
        sources = _branches(source or reader.source_blocks(), len(rates))
        resampled = list(map(reader.resampled, sources, rates))
    samples = {rate: _branches(blocks, rates[rate]) for rate, blocks in zip(rates, resampled, strict=True)}
    streams = [feature_blocks(reader, *one, samples[one.settings.sample_rate].pop()) for one in front_ends]
    seconds = dict.fromkeys(range(len(streams)), 0.0)
    while seconds:
        index = min(seconds, key=seconds.__getitem__)
        if (features := next(streams[index], None)) is None:
            del seconds[index]
        else:
            seconds[index] += len(features) / front_ends[index].settings.frame_rate
            yield index, features


def _branches(blocks: Iterator[np.ndarray], count: int) -> list[Iterator[np.ndarray]]:
    """As itertools.tee, which frees its items only 57 at a time."""
    queues: list[collections.deque[np.ndarray | None]] = [collections.deque() for _ in range(count)]

    def branch(own: collections.deque[np.ndarray | None]) -> Iterator[np.ndarray]:
        while True:
            if not own:
                block = next(blocks, None)
                for queue in queues:
                    queue.append(block)
            if (block := own.popleft()) is None:
                return
            yield block

    return list(map(branch, queues)) if count > 1 else [blocks]


def score_waveforms(
    ensemble: Ensemble, audio: np.ndarray | torch.Tensor, sample_rate: int | None, new_sink: Callable[[], S]
) -> list[S]:
    """A sink for each waveform, named by its position."""
    if sample_rate is None:
        raise InputError("a waveform needs its sample_rate")
    sinks = []
    with convolution_search(False):
        for index, wave in enumerate(as_waveforms(audio, ensemble.audio_channels)):
            sink = new_sink()
            ensemble.add(waveform_blocks(wave, sample_rate, ensemble.front_ends, str(index)), sink)
            sink.filename, sink.duration = str(index), wave.shape[1] / sample_rate
            sinks.append(sink)
        ensemble.drain()
    return sinks


def as_waveforms(audio: np.ndarray | torch.Tensor, channels: int) -> np.ndarray:
    """(batch, channels, samples) of floats or int16."""
    if isinstance(audio, torch.Tensor) and audio.is_floating_point():
        audio = audio.float()  # NumPy has no bfloat16
    waves = np.atleast_2d(audio.numpy(force=True) if isinstance(audio, torch.Tensor) else audio)
    if channels > 1:
        if waves.ndim > 3 or waves.shape[-2] != channels or not waves.size:
            shape = f"({channels}, samples) or (batch, {channels}, samples)"
            raise InputError(f"this run's waveforms must be {shape}, got {tuple(audio.shape)}")
    elif waves.ndim != 2 or not 0 < len(waves) < waves.shape[1]:
        raise InputError(f"waveforms must be (samples,) or (batch, samples), got {tuple(audio.shape)}")
    if waves.dtype.kind != "f" and waves.dtype != np.int16:
        raise InputError(f"waveforms must be floats or int16, got {waves.dtype}")
    return waves.reshape(-1, channels, waves.shape[-1])


def waveform_blocks(wave: np.ndarray, sample_rate: int, front_ends: Sequence[FrontEnd], name: str) -> Blocks:
    """For one of `as_waveforms`."""
    wave = wave.astype(np.float32) / (2**15 if wave.dtype == np.int16 else 1)
    if not np.isfinite(wave).all():
        raise InputError(f"waveform {name} holds NaN or infinity")
    for index, (settings, intensity) in enumerate(front_ends):
        check_rates(sample_rate, settings.sample_rate)
        blocks = converted([wave.T], sample_rate, settings.sample_rate)
        resampled = np.concatenate(list(blocks)).T
        if not settings.frame_count(resampled.shape[1]):
            raise InputError(f"waveform {name} is shorter than one frame")
        features = waveform_features(resampled if len(wave) > 1 else resampled[0], settings, intensity)
        if not np.isfinite(features).all():
            raise InputError(f"waveform {name} has samples so large that their power overflows")
        yield index, features
