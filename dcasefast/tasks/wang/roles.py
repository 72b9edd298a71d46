"""Which clips the chain trains on, labels, searches thresholds on and reports. No clip has two roles."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ...data.clips import ClipTable, join_tables
from ...data.leaks import KnownClips
from ...data.sheets import read_file_list
from ...data.splits import assign_folds, count_groups, tenths
from ...errors import InputError, option
from ...training.data import MODEL_POOLS, TrainingData, path_prefix, unlabelled_table
from ..datasets.domestic import read_set
from ..datasets.layout import find_root
from ..task import DataSet
from .chain import HELD_OUT, Chain

TEST = "test"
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


def tagger_folds(data: TrainingData, count: int) -> list[TrainingData]:
    """Each fold's data: the labelled clips, with tags only."""
    bare: dict[str, Any] = dict.fromkeys(("events", "directions", "bands", "folds"))
    tags = join_tables([dataclasses.replace(table, **bare) for table in data.labelled])
    if (groups := count_groups(tags)) < count:
        raise InputError(
            f"tagger_folds is {count}, but there are only {groups} recordings or groups to train on"
        )
    folds = assign_folds(tags, count).astype(int)
    return [
        dataclasses.replace(
            data, pools={"weak": tags.select(folds != fold)}, validation=tags.select(folds == fold)
        )
        for fold in range(1, count + 1)
    ]


def read_dcase(given: Path, chain: Chain) -> DataSet:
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
    clips = TrainingData.of(root, training, held_out, reported=timed).with_known()
    if chain.tagger_folds:
        waiting = _find_unlabelled(data, Path(sets["weak"][1]).with_stem(_UNLABELLED))
        clips = clips.with_pools(unlabelled=unlabelled_table(waiting))
    searched = timed.pop(chain.search_on, held_out)
    data.splits[1] = dataclasses.replace(clips, reported=timed, searched=searched)
    return data


def assign_roles(data: TrainingData, audio: Path, chain: Chain, valid_fold: int | str | None) -> DataSet:
    """A user's data, whose validation fold is reported. A tenth of the rest is held out in its place."""
    if chain.search_on != HELD_OUT:
        raise InputError(
            f"search_on {chain.search_on!r} names a DCASE set; with labels it must be {HELD_OUT!r}"
        )
    if "unlabelled" in data.pools and ("pseudo" in data.pools or not chain.tagger_folds):
        cause = "a sheet of pseudo-labels is given" if "pseudo" in data.pools else "tagger_folds is 0"
        raise InputError(f"the unlabelled audio would not be used, as {cause}; leave out one of the two")
    assert data.known is not None and data.origin is not None
    root, known = data.root, data.known
    training, held_out = _hold_out(data.training, data.origin)
    groups = sorted(set(_groups(held_out).tolist()) - {""})
    prefix = path_prefix(root, audio)
    withheld = [prefix + name for name in known.held_out] + held_out.filenames
    data = data.with_training(training)
    if len(data.labelled) > 1:
        tagged = data.pools["weak"]
        is_held = np.isin(_groups(tagged), groups)
        withheld += tagged.select(is_held).filenames
        data = data.with_pools(weak=tagged.select(~is_held))
    named = known.groups and known.groups._replace(names=groups + known.groups.names)
    labelled = [name for table in data.labelled for name in table.filenames] if known.labelled else []
    data = dataclasses.replace(
        data,
        validation=held_out,
        searched=held_out,
        held_out="",
        reported={f"fold {valid_fold}": data.validation} if len(data.validation) else {},
        known=KnownClips.of(root, withheld, labelled, named),
    )
    notes = []
    if data.pools.keys().isdisjoint(MODEL_POOLS):
        notes.append("There was no unlabelled audio, so no tagger was trained")
    return DataSet(root, {1: data}, {}, notes)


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
            f"{option('tagger_folds', 0)}"
        )
    listed = [folder + name for name in dict.fromkeys(read_file_list(data.root / sheet))]
    found = [name for name in listed if (data.root / name).is_file()]
    data.note_missing(str(sheet), len(listed), len(found))
    return found


def _groups(table: ClipTable) -> np.ndarray:
    return np.full(len(table), "") if table.groups is None else table.groups


def _hold_out(table: ClipTable, origin: str) -> tuple[ClipTable, ClipTable]:
    """The clips to train on, and a tenth that has labels but leaves every class to the former."""
    for mask in reversed(tenths(table)):
        training, held_out = table.select(~mask), table.select(mask)
        if held_out.targets.any() and (training.targets.any(0) == table.targets.any(0)).all():
            return training, held_out
    raise InputError(
        f"{origin} has too few recordings or groups to hold some out for the thresholds and still train on "
        "every class"
    )
