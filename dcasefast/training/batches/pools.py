"""Strong, weak, pseudo-labelled and unlabelled clips in one batch, each kind in rows of its own."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
import torch.nn.functional as F

from ...data.clips import ClipTable
from ...errors import InputError
from ...ops.mixup_batch import Batch
from ..data import MODEL_POOLS, unlabelled_table
from ..settings import PoolSettings, TrainingSettings
from .augmentation import unaltered, unmasked
from .source import BatchSource

_FEWEST_DEFAULT_EXAMPLES = 14400
_DEFAULT_PASSES = 30


def drawn_pools(settings: PoolSettings, pools: Mapping[str, ClipTable]) -> Mapping[str, ClipTable]:
    """The pools that a training with a teacher draws from."""
    if settings.pseudo_as_unlabelled and "pseudo" in pools and "unlabelled" not in pools:
        return {**pools, "unlabelled": unlabelled_table(pools["pseudo"].filenames)}
    return pools


def quotas(settings: PoolSettings, names: Iterable[str]) -> dict[str, int]:
    """How many examples of a batch each pool gives: at least one, and otherwise by their shares."""
    shares = {name: getattr(settings, f"{name}_share") for name in names}
    if settings.batch_size < len(shares):
        raise InputError(f"batch_size must be at least {len(shares)}: a batch has {', '.join(shares)} clips")
    due = settings.batch_size * np.array(list(shares.values())) / sum(shares.values())
    counts = np.maximum(due.astype(int), 1)
    while excess := counts.sum() - settings.batch_size:
        if excess < 0:
            counts[(due - counts).argmax()] += 1
        else:
            counts[counts.argmax()] -= 1
    return dict(zip(shares, counts.tolist(), strict=True))


def pool_settings(settings: PoolSettings, names: Iterable[str]) -> dict[str, PoolSettings]:
    """How each pool's batches are drawn."""
    pools = {
        name: dataclasses.replace(settings, batch_size=count, seed=(settings.seed + (index << 48)) % 2**63)
        for index, (name, count) in enumerate(quotas(settings, names).items())
    }
    if "unlabelled" in pools:
        # The teacher scores these clips as they are; they are mixed afterwards, with its scores.
        plain = dataclasses.replace(
            unaltered(unmasked(pools["unlabelled"])), mixup=0, mixup_on="features", balanced=False
        )
        pools["unlabelled"] = dataclasses.replace(plain, crop_loudness=0) if plain.has_mean_teacher else plain
    return pools


def step_count(settings: TrainingSettings, pools: Mapping[str, ClipTable]) -> int:
    """By default a pool labelled by people gets the steps that it would alone, and any other one pass."""
    counts = []
    for name, rows in quotas(settings, pools).items():
        examples = len(pools[name])
        if name not in MODEL_POOLS:
            examples = max(_FEWEST_DEFAULT_EXAMPLES, _DEFAULT_PASSES * examples)
        counts.append(math.ceil(examples / rows))
    return settings.steps or max(counts)


def as_distributions(table: ClipTable) -> ClipTable:
    """For a classifier, the labels of one clip share its weight."""
    return dataclasses.replace(table, targets=table.targets / table.targets.sum(1, keepdims=True).clip(min=1))


class Pools:
    """Joins the batches of several pools. Each has its own bank, so a huge one leaves the others on a GPU.

    Only the labelled rows of a batch have clip targets, and only the strong ones have frame targets.
    """

    def __init__(self, sources: Mapping[str, BatchSource]) -> None:
        self.sources = sources
        self.device = next(iter(sources.values())).device

    @property
    def lengths(self) -> torch.Tensor | None:
        parts = [source.lengths for source in self.sources.values() if source.lengths is not None]
        return torch.cat(parts) if parts else None

    def prepare(self, step: int) -> None:
        for source in self.sources.values():
            source.prepare(step)

    def make(self) -> Batch:
        parts = {name: source.make() for name, source in self.sources.items()}
        # A crop may miss an event of its clip.
        tags = [
            part.frame_targets.amax(1) if part.frame_targets.shape[1] else part.clip_targets
            for name, part in parts.items()
            if name != "unlabelled"
        ]
        # Beside reviewed detections, whose targets have an unknown half, all of the others' are known.
        tags = [F.pad(own, (0, tags[0].shape[1] - own.shape[1])) for own in tags]
        return Batch(
            torch.cat([part.inputs for part in parts.values()]),
            torch.cat(tags),
            next(iter(parts.values())).frame_targets,
        )
