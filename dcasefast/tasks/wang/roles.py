"""Which clips the chain trains on, labels, searches thresholds on and reports. No clip has two roles."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.files import PathLike
from ...data.clips import ClipTable, join_tables
from ...data.leaks import Groups, KnownClips
from ...data.sheets import read_file_list
from ...data.splits import assign_folds, count_groups, groups_from_names
from ...errors import InputError
from ...training.batches.pools import labelled_tables
from ...training.data import read_sources
from ..datasets.domestic import read_set
from ..datasets.layout import find_root
from ..task import DataSet
from .chain import HELD_OUT, Chain

TEST = "test"
_HELD_OUT_PARTS = 10
_UNLABELLED = "unlabel_in_domain"
# Each set's audio and sheet: in 2018, and as DESED has held the same clips since.
_EDITIONS = [
    {
        "weak": ("audio/train/weak/", "metadata/train/weak.csv"),
        TEST: ("audio/test/", "metadata/test/test.csv"),
        "eval": ("audio/eval/", "metadata/eval/eval.csv"),
    },
    *(
        {
            "weak": ("audio/train/weak/", f"metadata/train/weak.{suffix}"),
            TEST: ("audio/validation/", f"metadata/validation/test_dcase2018.{suffix}"),
            "eval": ("audio/validation/", f"metadata/validation/eval_dcase2018.{suffix}"),
            "synthetic": ("audio/train/synthetic/", f"metadata/train/synthetic.{suffix}"),
        }
        for suffix in ("tsv", "csv")
    ),
]


@dataclasses.dataclass
class Clips:
    """File names are relative to `root`."""

    root: Path
    training: ClipTable
    more: dict[str, ClipTable]  # further pools of every CRNN
    unlabelled: list[str]
    held_out: ClipTable  # watched during training
    searched: ClipTable
    reported: dict[str, ClipTable]  # by the name of the set
    known: KnownClips
    notes: list[str]
    missing: dict[str, int]  # listed clips without audio, by set
    sheet: str | None = None  # a user's own

    @property
    def reported_names(self) -> list[str]:
        return [name for table in self.reported.values() for name in table.filenames]

    def tagger_folds(self, count: int) -> list[tuple[ClipTable, ClipTable]]:
        """Each fold's training and validation clips, with tags only."""
        tables = labelled_tables(self.training, self.more)
        bare: dict[str, Any] = dict.fromkeys(("events", "directions", "bands", "folds"))
        tags = join_tables([dataclasses.replace(table, groups=_groups(table), **bare) for table in tables])
        if (groups := count_groups(tags)) < count:
            raise InputError(
                f"tagger_folds is {count}, but there are only {groups} recordings or groups to train on"
            )
        folds = assign_folds(tags, count).astype(int)
        return [(tags.select(folds != fold), tags.select(folds == fold)) for fold in range(1, count + 1)]


def read_dcase(given: Path, chain: Chain) -> Clips:
    """The data set as it was downloaded."""
    layouts = [[*sets["weak"], *sets[TEST]] for sets in _EDITIONS]
    root, layout = find_root(given, "dcase2018-task4", layouts)
    sets, data = _EDITIONS[layouts.index(list(layout))], DataSet(root, {}, {})
    if chain.search_on != HELD_OUT and not _is_there(root, sets.get(chain.search_on)):
        raise InputError(
            f"search_on is {chain.search_on!r}, but {root} does not have that set's audio and sheet"
        )
    weak = read_set(data, *sets["weak"])
    timed = {
        name: read_set(data, *sets[name], with_times=True)
        for name in dict.fromkeys((TEST, "eval", chain.search_on))
        if name == TEST or _is_there(root, sets.get(name))
    }
    training, held_out = _hold_out(weak, sets["weak"][1])
    withheld = [name for table in (held_out, *timed.values()) for name in table.filenames]
    known = KnownClips.of(root, withheld, training.filenames)
    unlabelled = (
        _find_unlabelled(data, Path(sets["weak"][1]).with_stem(_UNLABELLED)) if chain.tagger_folds else []
    )
    searched = timed.pop(chain.search_on, held_out)
    return Clips(root, training, {}, unlabelled, held_out, searched, timed, known, data.notes, data.missing)


def read_own(
    audio: Path,
    labels: PathLike | Iterable[PathLike],
    unlabelled: PathLike | Iterable[PathLike] | None,
    valid_fold: int | str | None,
    chain: Chain,
    **options: Any,
) -> Clips:
    """A user's recordings. `options` are those of `read_sources`."""
    if chain.search_on != HELD_OUT:
        raise InputError(
            f"search_on {chain.search_on!r} names a DCASE set; with labels it must be {HELD_OUT!r}"
        )
    sources = read_sources(audio, labels, unlabelled, valid_fold, **options)
    root, more, known = sources.root, dict(sources.more), sources.known
    waiting = more.pop("unlabelled").filenames if "unlabelled" in more else []
    if waiting and ("pseudo" in more or not chain.tagger_folds):
        cause = "a sheet of pseudo-labels is given" if "pseudo" in more else "tagger_folds is 0"
        raise InputError(f"the unlabelled audio would not be used, as {cause}; leave out one of the two")
    training, held_out = _hold_out(sources.training, sources.origin)
    groups = sorted(set(_groups(held_out).tolist()) - {""})
    withheld = [os.path.relpath(audio / name, root) for name in known.held_out] + held_out.filenames
    if "weak" in more:
        is_held = np.isin(_groups(more["weak"]), groups)
        withheld += more["weak"].select(is_held).filenames
        more["weak"] = more["weak"].select(~is_held)
    named = None
    if groups_from_names([], options.get("group_by")) is not None:
        named = Groups(known.root, options["group_by"], groups + (known.groups.names if known.groups else []))
    labelled = [name for table in labelled_tables(training, more) for name in table.filenames]
    known = KnownClips.of(root, withheld, labelled if known.labelled else [], named)
    reported = {f"fold {valid_fold}": sources.validation} if len(sources.validation) else {}
    notes = [] if waiting or "pseudo" in more else ["There was no unlabelled audio, so no tagger was trained"]
    return Clips(
        root, training, more, waiting, held_out, held_out, reported, known, notes, {}, sources.origin
    )


def _is_there(root: Path, paths: tuple[str, str] | None) -> bool:
    if paths is None or not (root / paths[1]).is_file():
        return False
    return any((root / paths[0] / name).is_file() for name in read_file_list(root / paths[1]))


def _find_unlabelled(data: DataSet, sheet: Path) -> list[str]:
    """Those that cannot be read are passed over when they are labelled."""
    folder = f"audio/train/{_UNLABELLED}/"
    if not _is_there(data.root, (folder, str(sheet))):
        raise InputError(
            f"{data.root} lacks {sheet} or its recordings in {folder}; to train without pseudo-labels, pass "
            "--set tagger_folds=0"
        )
    listed = [folder + name for name in dict.fromkeys(read_file_list(data.root / sheet))]
    found = [name for name in listed if (data.root / name).is_file()]
    data.note_missing(str(sheet), len(listed), len(found))
    return found


def _groups(table: ClipTable) -> np.ndarray:
    return np.full(len(table), "") if table.groups is None else table.groups


def _hold_out(table: ClipTable, origin: str) -> tuple[ClipTable, ClipTable]:
    """The clips to train on, and a tenth that has labels but leaves every class to the former."""
    count = min(_HELD_OUT_PARTS, count_groups(table))
    folds = assign_folds(table, count).astype(int) if count > 1 else np.ones(len(table))
    for fold in range(count, 0, -1):
        training, held_out = table.select(folds != fold), table.select(folds == fold)
        if held_out.targets.any() and (training.targets.any(0) == table.targets.any(0)).all():
            return training, held_out
    raise InputError(
        f"{origin} has too few recordings or groups to hold some out for the thresholds and still train on "
        "every class"
    )
