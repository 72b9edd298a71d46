"""Strong, weak, pseudo-labelled and unlabelled clips in one batch, each kind in rows of its own."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import torch

from ...data.audio.recordings import Recordings
from ...data.clips import ClipTable
from ...data.leaks import KnownClips, screen
from ...errors import InputError
from ...ops.mixup_batch import Batch
from ..recipe import Recipe
from ..step import BatchSource

POOLS = ("strong", "weak", "pseudo", "unlabelled")
MODEL_POOLS = POOLS[2:]


def by_pool(table: ClipTable, more: Mapping[str, ClipTable]) -> dict[str, ClipTable]:
    """The pools that have clips, in the order of their rows in a batch."""
    tables = {"weak" if table.events is None else "strong": table}
    if wrong := [name for name in more if name in tables or name not in POOLS[1:]]:
        raise InputError(f"further clips cannot go into a pool called {wrong[0]!r}")
    return tables | {name: more[name] for name in POOLS if len(more.get(name, ()))}


def labelled_tables(table: ClipTable, more: Mapping[str, ClipTable]) -> list[ClipTable]:
    """The training table, and any further clips that came with tags of their own."""
    return [table, more["weak"]] if "weak" in more else [table]


def unlabelled_table(filenames: list[str]) -> ClipTable:
    """It has one class, whatever the model has: the batch kernel needs one, and the clips may be millions."""
    return ClipTable(
        filenames, [""], np.zeros((len(filenames), 1), np.float32), np.zeros(len(filenames), bool)
    )


def without_files(table: ClipTable, filenames: Collection[str]) -> ClipTable:
    return table.select([name not in filenames for name in table.filenames]) if filenames else table


def screened(root: Path, more: Mapping[str, ClipTable], known: KnownClips) -> dict[str, ClipTable]:
    """The pools, where those that a model labels have lost the clips that people labelled or held out."""
    pools = dict(more)
    for name in more.keys() & set(MODEL_POOLS):
        pools[name] = without_files(more[name], screen(Recordings(root, more[name].filenames), [known]))
        if len(more[name]) and not len(pools[name]):
            kind = "pseudo-labelled" if name == "pseudo" else name
            raise InputError(f"every {kind} clip is one that the label sheets label or hold out")
    return pools


def for_pools(recipe: Recipe, pools: Mapping[str, ClipTable]) -> Recipe:
    """The recipe, with the objective that these pools need together."""
    if len(pools) > 1 and recipe.objective in ("doa", "accdoa"):
        raise InputError(f"objective {recipe.objective!r} learns from clips with directions only")
    is_mixed = "strong" in pools and ("weak" in pools or "pseudo" in pools)
    return recipe.replace(objective="tag") if is_mixed and not recipe.objective else recipe


def quotas(recipe: Recipe, names: Iterable[str]) -> dict[str, int]:
    """How many examples of a batch each pool gives: at least one, and otherwise by their shares."""
    shares = {name: getattr(recipe, f"{name}_share") for name in names}
    if recipe.batch_size < len(shares):
        raise InputError(f"batch_size must be at least {len(shares)}: a batch has {', '.join(shares)} clips")
    due = recipe.batch_size * np.array(list(shares.values())) / sum(shares.values())
    counts = np.maximum(due.astype(int), 1)
    while excess := counts.sum() - recipe.batch_size:
        if excess < 0:
            counts[(due - counts).argmax()] += 1
        else:
            counts[counts.argmax()] -= 1
    return dict(zip(shares, counts.tolist(), strict=True))


def pool_recipes(recipe: Recipe, names: Iterable[str]) -> dict[str, Recipe]:
    """How each pool's batches are drawn."""
    recipes = {
        name: recipe.replace(batch_size=count, seed=(recipe.seed + (index << 48)) % 2**63)
        for index, (name, count) in enumerate(quotas(recipe, names).items())
    }
    if "unlabelled" in recipes:
        # The teacher scores these clips as they are; they are mixed afterwards, with its scores.
        plain = {"mixup": 0, "mixup_on": "features", "balanced": False, "crop_loudness": 0}
        recipes["unlabelled"] = recipes["unlabelled"].replace(**plain)
    return recipes


def step_count(recipe: Recipe, pools: Mapping[str, ClipTable]) -> int:
    """By default a pool labelled by people gets the steps that it would alone, and any other one pass."""
    return recipe.steps or max(
        math.ceil(len(pools[name]) / own.batch_size)
        if name in MODEL_POOLS
        else own.step_count(len(pools[name]))
        for name, own in pool_recipes(recipe, pools).items()
    )


def as_distributions(table: ClipTable) -> ClipTable:
    """For a classifier, the labels of one clip share its weight."""
    return dataclasses.replace(table, targets=table.targets / table.targets.sum(1, keepdims=True).clip(min=1))


class Pools:
    """Joins the batches of several pools. Each has its own bank, so a huge one leaves the others on a GPU.

    Only the labelled rows of a batch have clip targets, and only the strong ones have frame targets.
    """

    def __init__(self, sources: Mapping[str, BatchSource]) -> None:
        self._sources = sources
        self.device = next(iter(sources.values())).device

    @property
    def lengths(self) -> torch.Tensor | None:
        parts = [source.lengths for source in self._sources.values() if source.lengths is not None]
        return torch.cat(parts) if parts else None

    def prepare(self, step: int) -> None:
        for source in self._sources.values():
            source.prepare(step)

    def make(self) -> Batch:
        parts = {name: source.make() for name, source in self._sources.items()}
        # A crop may miss an event of its clip.
        tags = [
            part.frame_targets.amax(1) if part.frame_targets.shape[1] else part.clip_targets
            for name, part in parts.items()
            if name != "unlabelled"
        ]
        return Batch(
            torch.cat([part.inputs for part in parts.values()]),
            torch.cat(tags),
            next(iter(parts.values())).frame_targets,
        )
