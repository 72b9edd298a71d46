"""From a decoder's raw blocks to float samples: the one place that converts, mixes and resamples."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
import soxr
from numpy.typing import DTypeLike


def to_floats(block: np.ndarray, mono: bool, dtype: DTypeLike = np.float32) -> np.ndarray:
    """A new (samples, channels) array whose full scale is 1. With `mono`, one channel: their mean."""
    scale = 2.0 ** (1 - 8 * block.itemsize) if block.dtype.kind == "i" else 1.0
    samples = block.astype(dtype)
    if mono and (channels := block.shape[1]) > 1:
        # Column by column: NumPy's mean over a short last axis is ten times slower.
        samples = functools.reduce(np.add, samples.T)[:, None]
        scale /= channels
    if scale != 1:
        samples *= scale
    return samples


def converted(
    raw_blocks: Iterable[np.ndarray], old_rate: float, new_rate: float, mono: bool
) -> Iterator[np.ndarray]:
    """Raw blocks as float32 (samples, channels) blocks at `new_rate`."""
    return resample_blocks((to_floats(block, mono) for block in raw_blocks), old_rate, new_rate)


def conformed(
    raw_blocks: Iterable[np.ndarray], old_rate: int, new_rate: int, channels: int
) -> Iterator[np.ndarray]:
    """A stretch of a recording in the format of the rest. Its mono mix stays what it was."""
    for block in converted(raw_blocks, old_rate, new_rate, mono=False):
        if block.shape[1] == channels:
            yield np.ascontiguousarray(block)
            continue
        wider = np.repeat(to_floats(block, mono=True), channels, axis=1)
        if block.shape[1] < channels:
            wider[:, : block.shape[1]] = block
        yield wider


def resample_blocks(
    blocks: Iterable[np.ndarray], old_rate: float, new_rate: float, quality: str = "soxr_hq"
) -> Iterator[np.ndarray]:
    """Resamples (samples, channels) blocks as one signal of librosa's length, ceil(samples * new / old)."""
    if old_rate == new_rate:
        yield from blocks
        return
    stream, taken, given = None, 0, 0
    for block in blocks:
        stream = stream or soxr.ResampleStream(old_rate, new_rate, block.shape[1], block.dtype, quality)
        resampled = stream.resample_chunk(block)
        taken, given = taken + len(block), given + len(resampled)
        if len(resampled):
            yield resampled
    if stream:
        rest = stream.resample_chunk(block[:0], last=True)
        tail = np.zeros((int(np.ceil(taken * (new_rate / old_rate))) - given, block.shape[1]), block.dtype)
        tail[: len(rest)] = rest[: len(tail)]
        yield tail
