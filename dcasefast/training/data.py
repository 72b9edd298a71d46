"""The clips of one training, each in its role. Importing this does not import torch."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from .._core.files import PathLike
from ..data.audio.recordings import Recordings
from ..data.clips import ClipTable
from ..data.leaks import KnownClips, refuse_trained_on, screen
from ..data.store.workers import digest as file_digest
from ..errors import InputError, warn

# In the order of their rows in a batch: with times, with tags, with a model's tags, and without labels.
LABELLED_POOLS = ("strong", "weak")
MODEL_POOLS = ("pseudo", "unlabelled")
POOLS = (*LABELLED_POOLS, *MODEL_POOLS)
_ROWS_AT_ONCE = 1 << 14


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingData:
    """File names are relative to `root`, which holds every folder of recordings."""

    root: Path
    pools: Mapping[str, ClipTable]  # what batches are drawn from, by the names in POOLS
    validation: ClipTable  # scored during training
    reported: Mapping[str, ClipTable] = dataclasses.field(default_factory=dict)  # scored afterwards, by set
    searched: ClipTable | None = None  # thresholds are searched on these
    stopping: ClipTable | None = None  # early stopping judges by these
    known: KnownClips | None = None  # the labelled and held-out files by their content, once they are read
    origin: str | None = None  # a user's own label files, for messages
    held_out: str = ""  # what is held out and why, in words
    has_background: bool = False  # the labels have more classes, whose sounds are learnt as none

    def __post_init__(self) -> None:
        in_order = sorted(self.pools, key=POOLS.index)
        pools = {name: self.pools[name] for name in in_order if name == in_order[0] or len(self.pools[name])}
        object.__setattr__(self, "pools", pools)

    @classmethod
    def of(cls, root: Path, training: ClipTable, validation: ClipTable, **others: Any) -> Self:
        """The data with one pool."""
        return cls(root, {"weak" if training.events is None else "strong": training}, validation, **others)

    @property
    def training(self) -> ClipTable:
        """The first pool, which decides the classes, the objective and the scaler."""
        return next(iter(self.pools.values()))

    @property
    def labelled(self) -> list[ClipTable]:
        return [table for name, table in self.pools.items() if name in LABELLED_POOLS]

    @property
    def mixes_times_and_tags(self) -> bool:
        return "strong" in self.pools and ("weak" in self.pools or "pseudo" in self.pools)

    @property
    def reported_names(self) -> list[str]:
        return [name for table in self.reported.values() for name in table.filenames]

    def with_pools(self, **pools: ClipTable) -> Self:
        return dataclasses.replace(self, pools={**self.pools, **pools})

    def with_training(self, table: ClipTable) -> Self:
        return self.with_pools(**{next(iter(self.pools)): table})

    def without_pool(self, name: str) -> Self:
        return dataclasses.replace(self, pools={own: self.pools[own] for own in self.pools if own != name})

    def with_known(self, also_held_out: Iterable[str] = ()) -> Self:
        """Reads a little of each labelled and held-out file, by which their copies are told."""
        held_out = [*self.validation.filenames, *self.reported_names, *also_held_out]
        labelled = [name for table in self.labelled for name in table.filenames]
        return dataclasses.replace(self, known=KnownClips.of(self.root, held_out, labelled))

    def without_copies(self, copies: Collection[str]) -> Self:
        """Without these copies of held-out clips, in any pool."""
        if not copies:
            return self
        assert self.known is not None
        kept = self.with_pools(**{name: table.without_files(copies) for name, table in self.pools.items()})
        example = f"such as {min(copies)}"
        if not kept.training.targets.any():
            raise InputError(f"every training clip with a label, {example}, is a copy of a held-out one")
        warn(f"{len(copies)} recordings, {example}, are copies of held-out ones and are left out")
        prefix = path_prefix(Path(os.path.realpath(self.root)), self.known.root)
        labelled = {name: own for name, own in self.known.labelled.items() if prefix + name not in copies}
        return dataclasses.replace(kept, known=dataclasses.replace(self.known, labelled=labelled))

    def screened(self, start: Sequence[KnownClips] = ()) -> Self:
        """Without those clips, in the pools that a model labels, that people labelled or held out.

        What the starting run held out stays held out, and what it learnt is not validated on.
        """
        assert self.known is not None
        refuse_trained_on(Recordings(self.root, self.validation.filenames), start, "the starting run")
        known = [self.known, *(dataclasses.replace(clips, labelled={}) for clips in start)]
        kept = {}
        for name, table in self.pools.items():
            if name in MODEL_POOLS:
                kept[name] = table.without_files(screen(Recordings(self.root, table.filenames), known))
                if not len(kept[name]):
                    kind = "pseudo-labelled" if name == "pseudo" else name
                    raise InputError(f"every {kind} clip is one that the label sheets label or hold out")
        return self.with_pools(**kept)

    def description(self) -> dict[str, dict[str, Any]]:
        """What tells this data from any other, as the training record has it."""
        tables = {"training": self.training, "validation": self.validation}
        tables.update(list(self.pools.items())[1:])
        return {
            name: {"clips": len(table), "fingerprint": self.fingerprint(table)}
            for name, table in tables.items()
        }

    def fingerprint(self, table: ClipTable) -> str:
        """Tells tables apart by their names, labels, sizes and a sample of each file; copies are equal."""
        digest = hashlib.sha256(json.dumps([table.filenames, table.classes]).encode())
        verdicts = () if table.rejected is None else (table.annotated, *table.rejected)
        for column in (table.targets, *(table.events or ()), table.directions, *verdicts):
            if column is not None:
                for first in range(0, len(column), _ROWS_AT_ONCE):
                    digest.update(column[first : first + _ROWS_AT_ONCE].astype("<f8").tobytes())
        folder, read = os.path.realpath(self.root), {}
        if self.known and self.known.root == folder:
            read = self.known.held_out | self.known.labelled
        for name in table.filenames:
            sample = read.get(name) or file_digest(os.path.join(folder, name))
            if sample >= 0:  # otherwise reading its audio will say what is wrong
                digest.update(sample.to_bytes(4))
        return digest.hexdigest()


def unlabelled_table(filenames: list[str]) -> ClipTable:
    """It has one class, whatever the model has: the batch kernel needs one, and the clips may be millions."""
    return ClipTable(
        filenames, [""], np.zeros((len(filenames), 1), np.float32), np.zeros(len(filenames), bool)
    )


def path_prefix(root: Path, folder: PathLike) -> str:
    """What a path under `folder` needs before it to be one from `root`."""
    steps = os.path.relpath(folder, root)
    return "" if steps == "." else steps + "/"
