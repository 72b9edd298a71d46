"""Resampling and log-mel on the model's device, for scoring in 16 bits. The features stay there."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.audio import AudioReader
from ...data.audio.conversion import librosa_length
from ...ops.logmel import logmel
from ...ops.resample import resample
from .ensemble import FrontEnd
from .sources import Blocks, file_blocks

# A recording is uploaded whole, by each decoding thread. This is 95 s at 44.1 kHz.
_MOST_SAMPLES = 1 << 22
# Louder than any audio in the scale of 32-bit integers, and no power overflows below it.
_LOUDEST = 2.0**32


def gpu_blocks(reader: AudioReader, front_ends: Sequence[FrontEnd], device: torch.device) -> Blocks:
    """As `file_blocks`, which streams what is too long, and refuses what has no features."""
    source, head, samples = reader.source_blocks(), [], 0
    for block in source:
        head.append(block)
        samples += block.size
        if samples > _MOST_SAMPLES:
            break
    if not 0 < samples <= _MOST_SAMPLES or not _suits(head, reader.source_rate, front_ends):
        yield from file_blocks(reader, front_ends, itertools.chain(head, source))
        return
    waveform = _uploaded(head, device)
    rates = {one.settings.sample_rate for one in front_ends}
    resampled = {rate: _resampled(waveform, reader.source_rate, rate) for rate in rates}
    for index, (settings, _) in enumerate(front_ends):
        maps = logmel(resampled[settings.sample_rate], settings)
        yield index, maps.flatten(0, -3).transpose(0, 1)


def _suits(blocks: list[np.ndarray], source_rate: int, front_ends: Sequence[FrontEnd]) -> bool:
    """Decided on the host, since a look at the features would wait for the GPU."""
    length = sum(map(len, blocks))
    for settings, intensity in front_ends:
        if intensity or not settings.frame_count(librosa_length(length, source_rate, settings.sample_rate)):
            return False
        if settings.power > 2:
            return False
    return all(max(block.max(), -block.min()) <= _LOUDEST for block in blocks)


def _uploaded(blocks: list[np.ndarray], device: torch.device) -> Tensor:
    """(samples, channels) blocks as one (channels, samples) tensor."""
    shape = blocks[0].shape[1], sum(map(len, blocks))
    waveform = torch.empty(shape, dtype=torch.float32, pin_memory=device.type == "cuda")
    np.concatenate([block.T for block in blocks], 1, out=waveform.numpy())
    return waveform.to(device, non_blocking=True)


def _resampled(waveform: Tensor, old_rate: int, new_rate: int) -> Tensor:
    """Of the length that a file is read with."""
    resampled = resample(waveform, old_rate, new_rate)
    missing = librosa_length(waveform.shape[1], old_rate, new_rate) - resampled.shape[1]
    return F.pad(resampled, (0, missing)) if missing else resampled
