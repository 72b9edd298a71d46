"""From a user's label files of any kinds and unlabelled audio to the data of one run."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import distributed
from .._core.files import PathLike, as_paths
from ..data.audio.recordings import Recordings, find_recordings
from ..data.clips import ClipTable, fold_name, join_tables
from ..data.labels import read_labels
from ..data.labels.agreement import conflicts, has_nothing_to_learn
from ..data.labels.plausibility import refuse_unlisted_among, warn_of_split, warn_of_unlisted
from ..data.labels.pseudo_sheet import (
    open_pseudo_labels,
    read_pseudo_labels,
    refuse_as_only_labels,
    refuse_leaking_tagger,
)
from ..data.labels.reviews import as_annotated, beside_held_out, check_negatives, merge_reviews
from ..data.labels.rows import LabelOptions
from ..data.labels.subsets import other_classes
from ..data.leaks import Groups, KnownClips, earlier_split
from ..data.problems import raise_errors
from ..data.sheets import Sheet
from ..data.splits import (
    TEST_FOLDS,
    check_groups_apart,
    every_fold,
    hold_out,
    is_automatic_fold,
)
from ..errors import InputError, warn
from .data import TrainingData, path_prefix, unlabelled_table


@dataclasses.dataclass(frozen=True)
class History:
    """What earlier work says about the split."""

    is_resumed: bool = False  # the run has its split already, so that is no longer questioned
    began_with_old_split: bool = False  # see migrations.py
    start: Sequence[KnownClips] = ()  # the clips of the run that training starts from


@dataclasses.dataclass(frozen=True)
class _HeldOut:
    validation: set[str]
    withheld: set[str]  # all the files that must not be trained on
    groups: set[str]  # theirs
    reason: str  # for the validation files
    others: str  # why files outside the validation fold are withheld, if any are


class _Sheets(NamedTuple):
    audio: Path  # the folder that the names in `human` start from
    paths: list[Path]
    human: dict[Path, ClipTable]
    pseudo: dict[Path, tuple[Path, ClipTable]]
    piles: list[Recordings]  # without labels
    by_models: list[Sheet]  # the pseudo-label sheets as they were opened
    classes: list[str]
    origin: str
    is_by_people: bool


def read_training_data(
    audio: Path,
    labels: PathLike | Iterable[PathLike],
    unlabelled: PathLike | Iterable[PathLike] | None = None,
    valid_fold: int | str | None = None,
    folds: int | None = None,
    history: History = History(),
    classes: str | Iterable[str] | None = None,
    **options: Any,
) -> TrainingData:
    """`options` are those of `read_labels`, and hold for the labels that people made."""
    audio, paths, human, pseudo, piles, by_models, names, origin, is_by_people = _read_sheets(
        audio, labels, unlabelled, options
    )
    left_out, has_background = _left_out_classes(list(human.values()), classes, origin)
    human, reviewed = _apart_from_reviews(human, origin)
    group_by, to_split = options.get("group_by"), _tables_to_split(human, reviewed)
    pools = _by_kind(human)
    if reviewed is not None and not human:
        pools = {"strong": reviewed}
    # With all the classes, so that the folds are those of any other run on these labels.
    held = _hold_out(audio, to_split, valid_fold, folds, group_by, origin, history)

    pools = {name: table.without_classes(left_out) for name, table in pools.items()}
    trained = {name: table.without_files(held.withheld) for name, table in pools.items()}
    checked = [
        table.select([name in held.validation for name in table.filenames]) for table in pools.values()
    ]
    validation = next((table for table in checked if len(table)), checked[0])
    if reviewed is not None and human:
        usable = _trainable(reviewed, held, trained.values(), valid_fold, group_by).without_classes(left_out)
        if usable.reviewed.any():
            timed = [trained.pop("strong")] if "strong" in trained else []
            trained = {"strong": join_tables([*timed, usable.select(usable.reviewed)]), **trained}
    trained = {name: table for name, table in trained.items() if len(table)}
    _check(list(trained.values()), validation, valid_fold, held.others, origin)
    if not any(table.annotated.any() for table in trained.values()):
        check_negatives(trained["strong"], origin)
    labelled = [name for table in trained.values() for name in table.filenames if is_by_people]
    named = Groups(os.path.realpath(audio), group_by, sorted(held.groups)) if group_by else None
    known = distributed.on_leader(lambda: KnownClips.of(audio, sorted(held.withheld), labelled, named))
    if is_automatic_fold(validation):
        known = dataclasses.replace(known, fold=fold_name(str(valid_fold)))
    data = TrainingData(audio, trained, validation, known=known, origin=origin, has_background=has_background)
    if is_automatic_fold(validation) or not history.began_with_old_split:
        data = data.without_copies(set(distributed.on_leader(known.copies_of_held_out)))
    if is_by_people and not history.is_resumed:
        if len(paths) == 1 and reviewed is None and unlabelled is None and options.get("unlisted") is None:
            warn_of_unlisted(human[paths[0]], audio)
        warn_of_split(data.labelled, validation, group_by)
        for sheet in by_models:
            refuse_leaking_tagger(sheet, Recordings(audio, validation.filenames))

    others = {
        "pseudo": [
            (folder, table.with_classes(names, path).without_classes(left_out))
            for path, (folder, table) in pseudo.items()
        ],
        "unlabelled": [(pile.root, unlabelled_table(pile.filenames)) for pile in piles],
    }
    root = _common_root(audio, [folder for parts in others.values() for folder, _ in parts])
    pools = {name: _under(root, audio, table) for name, table in data.pools.items()}
    for name, parts in others.items():
        if parts:
            pools[name] = _first_of_each([_under(root, *part) for part in parts])
    validation = _under(root, audio, validation)
    held_out = _describe(held, len(validation), sum(map(len, data.labelled)))
    return dataclasses.replace(data, root=root, pools=pools, validation=validation, held_out=held_out)


def _read_sheets(
    audio: Path,
    labels: PathLike | Iterable[PathLike],
    unlabelled: PathLike | Iterable[PathLike] | None,
    options: dict[str, Any],
) -> _Sheets:
    if not audio.is_dir():
        raise InputError(f"{audio}: no such folder of recordings")
    if not (paths := as_paths(labels)):
        raise InputError("training needs at least one label sheet")
    refuse_unlisted_among(paths, options.get("unlisted"))
    human: dict[Path, ClipTable] = {}
    pseudo: dict[Path, tuple[Path, ClipTable]] = {}
    piles, by_models = [] if unlabelled is None else [find_recordings(unlabelled)], []
    for path in dict.fromkeys(paths):
        if sheet := open_pseudo_labels(path, options.get("encoding")):
            by_models.append(sheet)
            pseudo[path] = read_pseudo_labels(
                sheet, audio, options.get("encoding"), [pile.root for pile in piles]
            )
        else:
            human[path] = read_labels(path, audio, **options)
    origin, is_by_people = " and ".join(map(str, human or pseudo)), bool(human)
    if not is_by_people:  # a model's labels then take their place
        for sheet in by_models:
            refuse_as_only_labels(sheet, LabelOptions(**options))
        audio = _common_root(audio, [folder for folder, _ in pseudo.values()])
        human, pseudo = {path: _under(audio, *part) for path, part in pseudo.items()}, {}
    raise_errors(list(conflicts(human)))
    names = sorted({name for table in human.values() for name in table.classes})
    human = {path: table.with_classes(names, path) for path, table in human.items()}
    return _Sheets(audio, paths, human, pseudo, piles, by_models, names, origin, is_by_people)


def is_every_fold(valid_fold: int | str | None) -> bool:
    return str(valid_fold).casefold() == "all"


def list_folds(
    audio: Path,
    labels: PathLike | Iterable[PathLike],
    unlabelled: PathLike | Iterable[PathLike] | None,
    folds: int | None,
    **options: Any,
) -> list[str]:
    """Every `valid_fold` of a cross-validation."""
    sheets = _read_sheets(audio, labels, unlabelled, options)
    table = _join_without_times(_tables_to_split(*_apart_from_reviews(sheets.human, sheets.origin)))
    names = every_fold(table, folds, options.get("group_by"))
    if len(names) < 2:
        raise InputError(
            f"a cross-validation needs two folds or more, but {sheets.origin} has only {names[0]}"
        )
    return names


def take_label_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes the keywords of `read_labels` from `keywords`, and returns those that have a value."""
    given = {field.name: keywords.pop(field.name, None) for field in dataclasses.fields(LabelOptions)}
    return {name: value for name, value in given.items() if value is not None}


def _apart_from_reviews(
    tables: dict[Path, ClipTable], origin: str
) -> tuple[dict[Path, ClipTable], ClipTable | None]:
    """The tables without their reviewed clips, and those clips."""
    whole = {}
    for path, table in tables.items():
        if table.rejected is None:
            whole[path] = table
        elif table.annotated.any():
            whole[path] = dataclasses.replace(table.select(table.annotated), rejected=None)
    timed = {name for table in whole.values() if table.events is not None for name in table.filenames}
    reviewed = merge_reviews(list(tables.values()), timed, origin)
    if not whole and reviewed is None:
        raise InputError(f"{origin} has no row with a verdict")
    return whole, reviewed


def _tables_to_split(whole: dict[Path, ClipTable], reviewed: ClipTable | None) -> list[ClipTable]:
    """Reviewed clips get folds only if there are no others."""
    return [as_annotated(reviewed)] if reviewed is not None and not whole else list(whole.values())


def _trainable(
    reviewed: ClipTable,
    held: _HeldOut,
    trained: Iterable[ClipTable],
    valid_fold: object,
    group_by: str | None,
) -> ClipTable:
    """Beside other labels, reviewed clips are never validated on. Those of held-out places are left out."""
    is_held = np.array([name in held.withheld for name in reviewed.filenames])
    if reviewed.folds is not None:
        is_held |= np.isin(reviewed.folds, (*TEST_FOLDS, fold_name(str(valid_fold))))
    if reviewed.groups is not None:
        is_held |= np.isin(reviewed.groups, list(held.groups))
    if group_by is None:
        is_held |= beside_held_out(
            reviewed, held.withheld, [name for own in trained for name in own.filenames]
        )
    if is_held.any():
        warn(
            f"{is_held.sum()} reviewed recordings, such as {reviewed.filenames[is_held.argmax()]}, belong "
            "with held-out clips, so their verdicts are not trained on"
        )
    return reviewed.select(~is_held)


def _left_out_classes(
    tables: Sequence[ClipTable], asked: str | Iterable[str] | None, origin: str
) -> tuple[set[str], bool]:
    """Those that were only ever rejected, or not asked for; and whether any sound becomes background so."""
    classes = tables[0].classes
    present = set(itertools.compress(classes, np.any([table.targets.any(0) for table in tables], 0)))
    rejected = {
        classes[label] for table in tables if table.rejected for label in table.rejected.label.tolist()
    }
    others = set() if asked is None else set(other_classes(asked, classes, origin))
    return others | (rejected - present), bool(others)


def _join_without_times(tables: Sequence[ClipTable]) -> ClipTable:
    return join_tables(
        [dataclasses.replace(table, events=None, directions=None, bands=None) for table in tables]
    )


def _hold_out(
    audio: Path,
    tables: Sequence[ClipTable],
    valid_fold: int | str | None,
    folds: int | None,
    group_by: str | None,
    origin: str,
    history: History,
) -> _HeldOut:
    """The sheets are split as one, so that a clip or a group that is in two of them lands on one side."""
    table = _join_without_times(tables)
    names, earlier = np.array(table.filenames, object), None
    if history.start and not history.began_with_old_split:
        earlier = distributed.on_leader(
            lambda: earlier_split(Recordings(audio, table.filenames), history.start)
        )
    split = hold_out(table, valid_fold, folds, group_by, earlier, balances=not history.began_with_old_split)
    withheld = set(names[split.validation | split.test])
    is_withheld = np.array([name in withheld for name in table.filenames])
    if not history.is_resumed:
        trained, held_out = (table.select(table.annotated & side) for side in (~is_withheld, is_withheld))
        check_groups_apart(trained, held_out, origin)
    others = ["in a test fold"] if (split.test & ~split.validation).any() else []
    if earlier is not None and (earlier.held_out & ~is_withheld).any():
        withheld |= set(names[earlier.held_out])
        others.append("held out by the starting run")
    groups = set()
    if table.groups is not None:
        groups = set(table.groups[is_withheld].tolist()) - {""}
        withheld |= set(names[np.isin(table.groups, list(groups)) & ~table.annotated])
    return _HeldOut(set(names[split.validation]), withheld, groups, split.reason, " or ".join(others))


def _describe(held: _HeldOut, validated: int, trained: int) -> str:
    sentences = []
    if validated:
        sentences.append(
            f"Validating on {validated} clips and training on {trained}. Held out: {held.reason}."
        )
    if held.others:
        sentences.append(f"Clips that are {held.others} are not trained on.")
    return " ".join(sentences)


def _by_kind(tables: dict[Path, ClipTable]) -> dict[str, ClipTable]:
    """The annotated clips with times, and the others. Times say more than tags, so they win a clip."""
    pools: dict[str, ClipTable] = {}
    for kind in ("strong", "weak"):
        own = (table for table in tables.values() if (table.events is None) == (kind == "weak"))
        parts = [table.select(table.annotated) for table in own]
        if parts:
            pools[kind] = join_tables(parts).without_files(set(pools["strong"].filenames) if pools else set())
    return pools


def _first_of_each(tables: Sequence[ClipTable]) -> ClipTable:
    """Of two models' labels for one clip, those of the earlier sheet."""
    return functools.reduce(
        lambda joined, table: join_tables([joined, table.without_files(set(joined.filenames))]), tables
    )


def _check(
    trained: Sequence[ClipTable], validation: ClipTable, valid_fold: object, withheld: str, origin: str
) -> None:
    if not any(table.targets.any() for table in trained):
        where = "" if valid_fold is None else f" outside fold {valid_fold}"
        but = f", except those that are {withheld}, which are never trained on" if withheld else ""
        raise InputError(f"{origin} has no clip with a label{where}{but}")
    if valid_fold is not None and not len(validation):
        raise InputError(f"{origin} has no annotated clip in fold {valid_fold}")
    training = trained[0]
    if has_nothing_to_learn(training):
        raise InputError(f"{origin} gives every training clip the same labels, so there is nothing to learn")
    if training.single_label and validation.events is None and not validation.single_label:
        raise InputError(
            f"{origin} gives each training clip one label, but not each clip of fold {valid_fold}"
        )


def _common_root(audio: Path, folders: Sequence[Path]) -> Path:
    common = os.path.commonpath([os.path.abspath(folder) for folder in (audio, *folders)])
    return audio if common == os.path.abspath(audio) else Path(common)


def _under(root: Path, folder: Path, table: ClipTable) -> ClipTable:
    """The table of clips under `folder`, with their paths from `root`."""
    return table.under(path_prefix(root, folder))
