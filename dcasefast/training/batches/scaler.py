"""The mean and standard deviation that a model's inputs are scaled by."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from ...data.store.shard_map import ShardMap
from ...ops.mixup_batch import Bank
from ..settings import BatchSettings
from .crops import is_large

_ROWS_AT_ONCE = 1 << 14
_SAMPLED_STRETCHES, _STRETCH_BYTES = 4096, 64 << 10
# A band that hardly varies in training, as in resampled audio, must not be amplified without bound.
_LEAST_RELATIVE_STD = 0.1


def scaler_rows(bank: Bank, shards: ShardMap, settings: BatchSettings) -> Iterator[np.ndarray]:
    """All the bank's features, a part at a time. Of a large bank, a fixed sample from all over it."""
    total, length = bank.rows, -(-_STRETCH_BYTES // bank.frame_bytes)
    spacing = total // _SAMPLED_STRETCHES
    parts: Iterable[torch.Tensor]
    if is_large(bank, settings) and spacing > length:
        # Even spacing alone could meet every clip at the same moment.
        jitter = np.random.default_rng(0).integers(spacing - length + 1, size=_SAMPLED_STRETCHES)
        starts = torch.from_numpy(np.arange(_SAMPLED_STRETCHES) * spacing + jitter)
        parts = (starts[:, None] + torch.arange(length)).flatten().split(_ROWS_AT_ONCE)
    else:
        parts = (
            torch.arange(first, min(first + _ROWS_AT_ONCE, total)) for first in range(0, total, _ROWS_AT_ONCE)
        )
    for rows in parts:
        yield bank.features_of(rows).numpy()
        shards.let_go()


def fit_scaler(
    parts: Iterable[np.ndarray], audio_channels: int = 1, maps_per_channel: int = 1, reach: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Each map's and band's mean and standard deviation over the rows of (rows, maps, bands) `parts`.

    The audio channels share theirs, which keeps the differences in level between them. So do bands within
    `reach` of each other: a tone that is shifted into a quiet band must look as it does in its own.
    """
    sums, count = np.zeros(()), 0
    for part in parts:
        rows = part.astype(np.float64)
        sums, count = sums + np.stack([rows.sum(0), np.einsum("rcm,rcm->cm", rows, rows)]), count + len(rows)
    for first in range(maps_per_channel):
        alike = sums[:, first : audio_channels * maps_per_channel : maps_per_channel]
        alike[:] = alike.mean(1, keepdims=True)
    if reach:
        padded = np.pad(sums, ((0, 0), (0, 0), (reach, reach)), "edge")
        sums = np.lib.stride_tricks.sliding_window_view(padded, 2 * reach + 1, 2).mean(3)
    mean, square = sums / count
    std = np.sqrt(np.maximum(square - mean**2, 1e-10))
    std = np.maximum(std, _LEAST_RELATIVE_STD * std.mean(1, keepdims=True))
    return mean.astype(np.float32), std.astype(np.float32)
