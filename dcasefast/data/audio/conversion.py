"""From a decoder's raw blocks to float samples: the one place that converts, mixes and resamples.

Blocks are (samples, channels). Those that come out may be transposed views, with each channel contiguous.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from ...features.pcm import fill_floats, float_rows
from ...features.resample import ResampleStream, fast_filter, resampled_length

# A damaged header may claim any length, so no more samples than this are set aside on its word.
_MOST_EXPECTED = 1 << 28


def to_floats(block: np.ndarray, mono: bool, dtype: DTypeLike = np.float32) -> np.ndarray:
    """A new array whose full scale is 1. With `mono`, one channel: their mean."""
    if np.dtype(dtype) == np.float32:
        return float_rows(block.T, mono).T
    rows = block.T.astype(dtype, order="C")
    if block.dtype.kind == "i":
        rows *= 2.0 ** (1 - 8 * block.itemsize)
    return rows.mean(axis=0)[:, None] if mono else rows.T


def converted(
    raw_blocks: Iterable[np.ndarray],
    old_rate: float,
    new_rate: float,
    mono: bool = False,
    dtype: DTypeLike = np.float32,
    quality: str = "soxr_hq",
) -> Iterator[np.ndarray]:
    """Raw or float blocks as one signal at `new_rate`, of librosa's length: ceil(samples * new / old)."""
    floats = (to_floats(block, mono, dtype) for block in raw_blocks)
    if old_rate == new_rate:
        return floats
    if quality == "soxr_hq" and (fir := fast_filter(old_rate, new_rate)):
        blocks = _by_our_kernel(raw_blocks, ResampleStream(fir, mono), old_rate, new_rate)
        return (block.astype(dtype, copy=False) for block in blocks)
    return _by_soxr(floats, old_rate, new_rate, quality)


def conformed(
    raw_blocks: Iterable[np.ndarray], old_rate: int, new_rate: int, channels: int
) -> Iterator[np.ndarray]:
    """A stretch of a recording in the format of the rest. Its mono mix stays what it was."""
    for block in converted(raw_blocks, old_rate, new_rate):
        if block.shape[1] == channels:
            yield np.ascontiguousarray(block)
            continue
        wider = np.repeat(to_floats(block, mono=True), channels, axis=1)
        if block.shape[1] < channels:
            wider[:, : block.shape[1]] = block
        yield wider


def joined(
    blocks: Iterable[np.ndarray], channels: int, expected: int, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """Raw or float blocks as one contiguous (channels, samples) array. One channel is the mean of all.

    If the `expected` length is right, each block is copied while it is in the cache, and none is kept.
    """
    rows = np.empty((channels, min(expected, _MOST_EXPECTED // channels)), dtype)
    filled = 0
    rest: list[np.ndarray] = []
    for block in blocks:
        end = filled + len(block)
        if rest or end > rows.shape[1]:
            rest.append(to_floats(block, channels == 1, dtype).T)
            continue
        if rows.dtype == np.float32:
            fill_floats(rows[:, filled:end], block.T)
        else:
            rows[:, filled:end] = to_floats(block, channels == 1, dtype).T
        filled = end
    if filled == rows.shape[1] and not rest:
        return rows
    return np.ascontiguousarray(np.concatenate([rows[:, :filled], *rest], axis=1))


def librosa_length(samples: int, old_rate: float, new_rate: float) -> int:
    """It may be one more than soxr gives. That sample is zero."""
    return math.ceil(samples * (new_rate / old_rate))


def _by_our_kernel(
    blocks: Iterable[np.ndarray], stream: ResampleStream, old_rate: float, new_rate: float
) -> Iterator[np.ndarray]:
    taken = given = 0
    for block in blocks:
        rows = stream.push(block.T)
        taken, given = taken + len(block), given + rows.shape[1]
        if rows.size:
            yield rows.T
    if taken:
        rows = stream.finish(librosa_length(taken, old_rate, new_rate) - given)
        rows[:, resampled_length(taken, old_rate, new_rate) - given :] = 0
        yield rows.T


def _by_soxr(
    blocks: Iterable[np.ndarray], old_rate: float, new_rate: float, quality: str
) -> Iterator[np.ndarray]:
    import soxr

    stream, taken, given = None, 0, 0
    for block in map(np.ascontiguousarray, blocks):
        stream = stream or soxr.ResampleStream(old_rate, new_rate, block.shape[1], block.dtype, quality)
        resampled = stream.resample_chunk(block)
        taken, given = taken + len(block), given + len(resampled)
        if len(resampled):
            yield resampled
    if stream:
        rest = stream.resample_chunk(block[:0], last=True)
        tail = np.zeros((librosa_length(taken, old_rate, new_rate) - given, block.shape[1]), block.dtype)
        tail[: len(rest)] = rest[: len(tail)]
        yield tail
