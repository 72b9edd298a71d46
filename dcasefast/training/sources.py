"""From a user's label files of any kinds and unlabelled audio to the data of one run."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import distributed
from .._core.files import PathLike
from ..data.audio.recordings import Recordings, find_recordings
from ..data.clips import ClipTable, join_tables
from ..data.labels import read_labels
from ..data.labels.agreement import conflicts, has_nothing_to_learn
from ..data.labels.plausibility import refuse_unlisted_among, warn_of_split, warn_of_unlisted
from ..data.labels.pseudo_sheet import (
    open_pseudo_labels,
    read_pseudo_labels,
    refuse_as_only_labels,
    refuse_leaking_tagger,
)
from ..data.labels.rows import LabelOptions
from ..data.leaks import Groups, KnownClips
from ..data.problems import raise_errors
from ..data.splits import groups_from_names, hold_out, refuse_leaks, was_dealt
from ..errors import InputError, InputWarning
from .data import TrainingData, path_prefix, unlabelled_table


def read_training_data(
    audio: Path,
    labels: PathLike | Iterable[PathLike],
    unlabelled: PathLike | Iterable[PathLike] | None = None,
    valid_fold: int | str | None = None,
    folds: int | None = None,
    is_resumed: bool = False,
    **options: Any,
) -> TrainingData:
    """`options` are those of `read_labels`, and hold for the labels that people made.

    A run that `is_resumed` has its split already, so that is no longer questioned.
    """
    if not audio.is_dir():
        raise InputError(f"{audio}: no such folder of recordings")
    paths = [Path(path) for path in ([labels] if isinstance(labels, str | os.PathLike) else labels)]
    if not paths:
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
    classes = sorted({name for table in human.values() for name in table.classes})
    human = {path: table.with_classes(classes, path) for path, table in human.items()}
    held_out, withheld, groups = _hold_out(
        list(human.values()), valid_fold, folds, options.get("group_by"), origin, is_resumed
    )

    pools = _by_kind(human)
    trained = {name: table.without_files(withheld) for name, table in pools.items()}
    checked = [table.select([name in held_out for name in table.filenames]) for table in pools.values()]
    validation = next((table for table in checked if len(table)), checked[0])
    labelled = [name for table in trained.values() for name in table.filenames if is_by_people]
    named = _named_groups(audio, options.get("group_by"), groups)
    known = distributed.on_leader(lambda: KnownClips.of(audio, sorted(withheld), labelled, named))
    if was_dealt(validation):
        trained, known = _without_copies(trained, known)
    trained = {name: table for name, table in trained.items() if len(table)}
    _check(list(trained.values()), validation, valid_fold, bool(withheld - held_out), origin)
    if is_by_people and not is_resumed:
        if len(paths) == 1 and unlabelled is None and options.get("unlisted") is None:
            warn_of_unlisted(human[paths[0]], audio)
        warn_of_split(list(trained.values()), validation, options.get("group_by"))
        for sheet in by_models:
            refuse_leaking_tagger(sheet, Recordings(audio, validation.filenames))

    others = {
        "pseudo": [(folder, table.with_classes(classes, path)) for path, (folder, table) in pseudo.items()],
        "unlabelled": [(pile.root, unlabelled_table(pile.filenames)) for pile in piles],
    }
    root = _common_root(audio, [folder for parts in others.values() for folder, _ in parts])
    pools = {name: _under(root, audio, table) for name, table in trained.items()}
    for name, parts in others.items():
        if parts:
            pools[name] = _first_of_each([_under(root, *part) for part in parts])
    return TrainingData(root, pools, _under(root, audio, validation), known=known, origin=origin)


def take_label_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes the keywords of `read_labels` from `keywords`, and returns those that have a value."""
    given = {field.name: keywords.pop(field.name, None) for field in dataclasses.fields(LabelOptions)}
    return {name: value for name, value in given.items() if value is not None}


def _join(tables: Sequence[ClipTable]) -> ClipTable:
    """`join_tables` for sheets of which only some have a column."""
    blanks: dict[str, list[Any]] = {
        name: [np.full(len(table), "") for table in tables]
        for name in ("folds", "groups")
        if any(getattr(table, name) is not None for table in tables)
    }
    filled = [
        dataclasses.replace(
            table, **{name: of[row] for name, of in blanks.items() if getattr(table, name) is None}
        )
        for row, table in enumerate(tables)
    ]
    return join_tables(filled) if len(filled) > 1 else filled[0]


def _hold_out(
    tables: Sequence[ClipTable],
    valid_fold: int | str | None,
    folds: int | None,
    group_by: str | None,
    origin: str,
    is_resumed: bool,
) -> tuple[set[str], set[str], set[str]]:
    """The files of the validation fold, all those that must not be trained on, and the latter's groups.

    The sheets are split as one, so that a clip or a group that is in two of them lands on one side.
    """
    table = _join([dataclasses.replace(table, events=None, directions=None, bands=None) for table in tables])
    names = np.array(table.filenames, object)
    in_fold, is_test = hold_out(table, valid_fold, folds, group_by)
    held_out, withheld = set(names[in_fold]), set(names[in_fold | is_test])
    is_withheld = np.array([name in withheld for name in table.filenames])
    if not is_resumed:
        trained, others = (table.select(table.annotated & side) for side in (~is_withheld, is_withheld))
        refuse_leaks(trained, others, origin)
    if table.groups is None:
        return held_out, withheld, set()
    groups = set(table.groups[is_withheld].tolist()) - {""}
    return held_out, withheld | set(names[np.isin(table.groups, list(groups)) & ~table.annotated]), groups


def _without_copies(
    pools: dict[str, ClipTable], known: KnownClips
) -> tuple[dict[str, ClipTable], KnownClips]:
    """Folds are dealt by name, which a card that was copied twice would get round."""
    if not (copies := set(distributed.on_leader(known.copies_of_held_out))):
        return pools, known
    message = f"{len(copies)} recordings, such as {min(copies)}, are copies of held-out ones and are left out"
    warnings.warn(message, InputWarning, stacklevel=2)
    labelled = {name: content for name, content in known.labelled.items() if name not in copies}
    kept = {name: table.without_files(copies) for name, table in pools.items()}
    return kept, dataclasses.replace(known, labelled=labelled)


def _by_kind(tables: dict[Path, ClipTable]) -> dict[str, ClipTable]:
    """The annotated clips with times, and the others. Times say more than tags, so they win a clip."""
    pools: dict[str, ClipTable] = {}
    for kind in ("strong", "weak"):
        own = (table for table in tables.values() if (table.events is None) == (kind == "weak"))
        parts = [table.select(table.annotated) for table in own]
        if parts:
            pools[kind] = _join(parts).without_files(set(pools["strong"].filenames) if pools else set())
    return pools


def _first_of_each(tables: Sequence[ClipTable]) -> ClipTable:
    """Of two models' labels for one clip, those of the earlier sheet."""
    return functools.reduce(
        lambda joined, table: _join([joined, table.without_files(set(joined.filenames))]), tables
    )


def _check(
    trained: Sequence[ClipTable], validation: ClipTable, valid_fold: object, has_test: bool, origin: str
) -> None:
    if not any(table.targets.any() for table in trained):
        where = "" if valid_fold is None else f" outside fold {valid_fold}"
        but = ", except in its test fold, which is never trained on" if has_test else ""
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


def _named_groups(audio: Path, group_by: str | None, groups: set[str]) -> Groups | None:
    if group_by is None or not groups or groups_from_names([], group_by) is None:
        return None
    return Groups(os.path.realpath(audio), group_by, sorted(groups))
