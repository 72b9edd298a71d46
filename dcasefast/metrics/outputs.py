"""Reads what a system wrote, and puts it in the reference's order of clips and classes."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.clips import ClipTable, Events
from ..data.files import PathLike
from ..data.labels import LABEL_COLUMNS, ONSET_COLUMNS, SHEET_TITLES, label_key
from ..data.recordings import AUDIO_SUFFIXES, NameMatcher, Recordings
from ..data.sheets import FILE_COLUMNS, Sheet, read_sheet, title_key
from ..errors import InputError
from .intervals import select_events
from .readers import SELD_LABEL_COLUMN, number_or_nan, read_filenames, read_numbers
from .report import some_of

_PREDICTED_COLUMNS = ("prediction", "predicted", "predictedlabel", "predictedclass", "pred", "ypred")
_EVENT_TITLES = ("filename", "onset", "offset", "event_label")
# The layouts without a header, by number of cells. A name alone is a clip without events.
_UNTITLED = {
    1: _EVENT_TITLES,
    2: ("filename", "label"),
    4: _EVENT_TITLES,
    5: ("filename", "scene", *_EVENT_TITLES[1:]),
}


class ScoreTable(NamedTuple):
    filenames: list[str]
    classes: list[str]  # the reference's, then the system's others
    scores: np.ndarray  # NaN for a class that has no column
    notes: list[str]


def _titles_for(cells: list[str]) -> Sequence[str] | None:
    return _UNTITLED.get(len(cells)) if cells and cells[0].lower().endswith(AUDIO_SUFFIXES) else None


def read_table(path: PathLike, classes: Sequence[str] = ()) -> Sheet:
    """Any table of clips, with a header or in one of the challenges' layouts that have none."""
    required = (*FILE_COLUMNS, SELD_LABEL_COLUMN, "id")
    sheet = read_sheet(path, (*SHEET_TITLES, *map(title_key, classes)), required, _titles_for)
    if sheet.column(FILE_COLUMNS) is None and (column := sheet.column(["id"])) is not None:
        sheet.titles[column] = "filename"  # Kaggle's leaderboards
    return sheet


def read_output(path: PathLike, classes: Sequence[str] = ()) -> Sheet:
    """A system's table. If it has a column of predicted labels, any other labels in it are the truth."""
    sheet = read_table(path, classes)
    column = sheet.column(_PREDICTED_COLUMNS)
    if column is not None and sheet.titles[column] not in classes:
        labels = {title for title in sheet.titles if title_key(title) in LABEL_COLUMNS} - {*classes}
        sheet.titles[:] = ["" if title in labels else title for title in sheet.titles]
        sheet.titles[column] = "label"
    return sheet


def _class_name(text: str) -> str:
    """The name without the apostrophe that keeps a spreadsheet from running it."""
    return " ".join(re.sub(r"^'(?=\s*[-+=@])", "", text).split())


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


def holds_scores(sheet: Sheet, classes: Sequence[str]) -> bool:
    """Whether there is a column for each class, and not labels or events. A class may be called 'target'."""
    has_all = bool(classes) and set(_class_positions(sheet.titles, classes)) >= set(range(len(classes)))
    return has_all or (sheet.column(LABEL_COLUMNS) is None and sheet.column(ONSET_COLUMNS) is None)


def score_table(sheet: Sheet, classes: Sequence[str]) -> ScoreTable:
    """Columns of other names are the system's other classes, unless they do not look like its scores."""
    filenames, file_column = read_filenames(sheet), sheet.column(FILE_COLUMNS)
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
    row_of = {name: row for row, name in enumerate(reference)}
    name_of = {name: name for name in names if name in row_of}
    matcher = NameMatcher(Recordings(Path("/"), [name for name in reference if name not in name_of]))
    rows = []
    for name in names:
        # A name that starts at the root may also have more leading folders than its match.
        found = [name] if name in row_of else matcher.candidates(f"/{name}")
        if len(found) > 1:
            raise InputError(f"{path}: {name!r} may be the reference's {some_of(found)}; give its full path")
        if found and name_of.setdefault(found[0], name) != name:
            raise InputError(
                f"{path}: the reference's {found[0]!r} may be {name_of[found[0]]!r} or {name!r}; "
                "give its full path"
            )
        rows.append(row_of[found[0]] if found else -1)
    if names and not name_of:
        raise InputError(
            f"{path} has none of the reference's recordings: it has {names[0]!r}, not {reference[0]!r}"
        )
    return np.array(rows, np.int64)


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
