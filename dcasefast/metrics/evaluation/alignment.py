"""Reads what a system wrote, and puts it in the reference's order of clips and classes."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._core.files import PathLike
from ..._core.tables import text_from_cell
from ...data.audio.recordings import NameMatcher, Recordings, folder_depth
from ...data.clips import ClipTable, Events
from ...data.labels.cells import label_key
from ...data.labels.names import without_ending
from ...data.labels.rows import LABEL_COLUMNS, ONSET_COLUMNS
from ...data.sheets import FILE_COLUMNS, Sheet, title_key
from ...errors import InputError
from ..figures import some_of
from ..intervals import select_events
from .task_tables import number_or_nan, read_filenames, read_numbers, required_column


class ScoreTable(NamedTuple):
    filenames: list[str]
    classes: list[str]  # the reference's, then the system's others
    scores: np.ndarray  # NaN for a class that has no column
    notes: list[str]


def _class_name(text: str) -> str:
    return " ".join(text_from_cell(text).split())


def _spelling(name: str) -> str:
    return re.sub(r"\b-\b", " ", label_key(name))


def _class_positions(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Where each of a system's class names is in `classes`, whatever its case or hyphens; -1 if it is not."""
    names = [_class_name(name) for name in names]
    exact, used = {name: index for index, name in enumerate(classes)}, set(names)
    similar = {_spelling(name): index for name, index in exact.items() if name not in used}
    return np.array([exact.get(name, similar.get(_spelling(name), -1)) for name in names], np.int64)


def with_classes(classes: Sequence[str], others: Sequence[str]) -> list[str]:
    """`classes`, and after them those of `others` that are new."""
    new = (
        name for name, known in zip(others, _class_positions(others, classes) >= 0, strict=True) if not known
    )
    return [*classes, *dict.fromkeys(map(_class_name, new))]


def _file_column(sheet: Sheet, classes: Sequence[str]) -> int:
    """The first column, if a class is called 'filename' or the like."""
    first, *others = map(title_key, sheet.titles)
    if first in FILE_COLUMNS and (first in others or not {*map(title_key, classes)}.isdisjoint(FILE_COLUMNS)):
        return 0
    return required_column(sheet, FILE_COLUMNS)


def holds_scores(sheet: Sheet, classes: Sequence[str]) -> bool:
    """Whether there is a column for each class, and not labels or events. A class may be called 'target'."""
    titles = list(sheet.titles)
    del titles[_file_column(sheet, classes)]
    has_all = bool(classes) and set(_class_positions(titles, classes)) >= set(range(len(classes)))
    return has_all or not (sheet.has(LABEL_COLUMNS) or sheet.has(ONSET_COLUMNS))


def score_table(sheet: Sheet, classes: Sequence[str]) -> ScoreTable:
    """Columns of other names are the system's other classes, unless they do not look like its scores."""
    file_column = _file_column(sheet, classes)
    filenames = read_filenames(sheet, file_column)
    titled = [column for column, title in enumerate(sheet.titles) if title and column != file_column]
    positions = _class_positions([sheet.titles[column] for column in titled], classes)
    column_of: dict[int, int] = {}
    for position, column in zip(positions.tolist(), titled, strict=True):
        if position >= 0 and column_of.setdefault(position, column) != column:
            raise InputError(f"{sheet.path} has two columns for the class {classes[position]!r}")
    if classes and not column_of:
        raise InputError(
            f"{sheet.path} needs a 'label' column, or a column of scores for each of {some_of(classes)}; "
            f"it has {some_of(sheet.titles)}"
        )
    known = read_numbers(sheet, list(column_of.values()), finite=False)
    unknown = [column for column, position in zip(titled, positions, strict=True) if position < 0]
    others = _columns_like(known, sheet, unknown)

    scores = np.full((len(filenames), len(classes) + len(others)), np.nan)
    scores[:, list(column_of)] = known
    scores[:, len(classes) :] = read_numbers(sheet, others, finite=False)
    skipped = [sheet.titles[column] for column in sorted({*unknown} - {*others})]
    notes = [f"Columns that do not hold scores were left out: {some_of(skipped)}"] if skipped else []
    return ScoreTable(
        filenames, [*classes, *(_class_name(sheet.titles[column]) for column in others)], scores, notes
    )


def _columns_like(scores: np.ndarray, sheet: Sheet, columns: list[int]) -> list[int]:
    """The columns that hold such scores. Text, folds and row numbers do not, nor seconds among fractions."""
    has_fractions, is_bounded = np.any(scores != scores.round()), np.all((scores >= 0) & (scores <= 1))
    alike = []
    for column in columns:
        values = np.array([number_or_nan(cells[column]) for _, cells in sheet.rows])
        if not len(values := values[~np.isnan(values)]):
            continue
        counts = has_fractions and values.max() >= 1 and np.all(values == values.round())
        if not counts and not (is_bounded and (values.min() < 0 or values.max() > 1)):
            alike.append(column)
    return alike


def clip_rows(names: Sequence[str], reference: Sequence[str], path: PathLike) -> np.ndarray:
    """The reference's row for each distinct name, or -1. Case, suffix and leading folders may differ."""
    rows = _matching_rows(names, reference, path)
    if (left := np.flatnonzero(rows < 0)).size:
        # Either side may be label files with names such as a_labels.txt.
        free = np.setdiff1d(np.arange(len(reference)), rows)
        found = _matching_rows(
            [without_ending(names[row]) for row in left.tolist()],
            [without_ending(reference[row]) for row in free.tolist()],
            path,
        )
        rows[left[found >= 0]] = free[found[found >= 0]]
    if names and rows.max() < 0:
        raise InputError(
            f"{path} has none of the reference's recordings: it has {names[0]!r}, not {reference[0]!r}"
        )
    return rows


def _matching_rows(names: Sequence[str], reference: Sequence[str], path: PathLike) -> np.ndarray:
    """The closest matches are made first, so that namesakes in other folders cannot claim them."""
    row_of = {name: row for row, name in enumerate(reference)}
    name_of = {name: name for name in names if name in row_of}
    # A name that starts at the root may also have more leading folders than its match.
    for find in (NameMatcher.at_same_path, NameMatcher.candidates):
        matcher = NameMatcher(Recordings(Path("/"), [name for name in reference if name not in name_of]))
        matched = set(name_of.values())
        for name in (name for name in names if name not in matched):
            found = find(matcher, f"/{name}")
            if len(found) > 1:
                cause = f"{name!r} may be the reference's {some_of(found)}"
                raise InputError(f"{path}: {cause}; give its full path")
            if found and name_of.setdefault(found[0], name) != name:
                cause = f"the reference's {found[0]!r} may be {name_of[found[0]]!r} or {name!r}"
                raise InputError(f"{path}: {cause}; give its full path")
    rows = {name: row_of[match] for match, name in name_of.items()}
    return np.array([rows.get(name, -1) for name in names], np.int64)


def refuse_namesakes(
    names: Sequence[str], rows: np.ndarray, reference: Sequence[str], path: PathLike
) -> None:
    """For a table that lists only some recordings, where a namesake could take an absent one's place.

    Pairs with folders on both sides show how many the two tables differ by. Any other difference is suspect.
    """
    pairs = [
        (name, reference[row], folder_depth(name), folder_depth(reference[row]))
        for name, row in zip(names, rows.tolist(), strict=True)
        if row >= 0
    ]
    if differences := {own - other for *_, own, other in pairs if own and other}:
        for name, match, own, other in pairs:
            if own != other and own - other not in differences:
                raise InputError(
                    f"{path}: {name!r} may be the reference's {match!r} or a namesake in another folder; "
                    "give both tables the same paths, or pass predict's whole folder"
                )


def relabelled(table: ClipTable, classes: Sequence[str], path: PathLike) -> ClipTable:
    """A system's labels or events, with its classes numbered as in `classes`."""
    positions = _class_positions(table.classes, classes)
    if unknown := [name for name, position in zip(table.classes, positions, strict=True) if position < 0]:
        raise InputError(
            f"{path} has the label {some_of(unknown)}, but the classes are {some_of(classes)}; correct the "
            "spelling, or name a class that the reference lacks with --extra-class"
        )
    targets = np.zeros((len(table), len(classes)), np.float32)
    targets[:, positions] = table.targets
    events = table.events and table.events._replace(label=positions[table.events.label])
    return dataclasses.replace(table, classes=list(classes), targets=targets, events=events)


def events_on(events: Events, rows: np.ndarray) -> Events:
    """The events with each clip's number replaced by its entry in `rows`, and those of -1 dropped."""
    return select_events(events._replace(clip=rows[events.clip]), rows[events.clip] >= 0)
