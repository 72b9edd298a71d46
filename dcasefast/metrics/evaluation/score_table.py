"""A system's table of scores: a row for each recording, and a column for each class."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._core.tables import text_from_cell
from ...data.labels.rows import LABEL_COLUMNS, ONSET_COLUMNS
from ...data.sheets import FILE_COLUMNS, Sheet, title_key
from ...errors import InputError
from ..figures import some_of
from .columns import numbers_or_nan, read_filenames, read_numbers, required_column
from .name_matching import class_name, class_positions


class ScoreTable(NamedTuple):
    path: Path
    filenames: list[str]
    classes: list[str]  # the reference's, then the system's others
    scores: np.ndarray  # NaN for a class that has no column
    notes: list[str]


def _file_column(sheet: Sheet, classes: Sequence[str]) -> int:
    """The first column, if a class is called 'filename' or the like."""
    first, *others = map(title_key, sheet.titles)
    if first in FILE_COLUMNS and (first in others or not {*map(title_key, classes)}.isdisjoint(FILE_COLUMNS)):
        return 0
    return required_column(sheet, FILE_COLUMNS)


def holds_scores(sheet: Sheet, classes: Sequence[str]) -> bool:
    """Whether there is a column for each class, and not labels or events. A class may be called 'target'."""
    titles = list(map(text_from_cell, sheet.titles))
    del titles[_file_column(sheet, classes)]
    has_all = bool(classes) and set(class_positions(titles, classes)) >= set(range(len(classes)))
    return has_all or not (sheet.has(LABEL_COLUMNS) or sheet.has(ONSET_COLUMNS))


def score_table(sheet: Sheet, classes: Sequence[str]) -> ScoreTable:
    """Columns of other names are the system's other classes, unless they do not look like its scores."""
    file_column = _file_column(sheet, classes)
    filenames = read_filenames(sheet, file_column)
    titles = list(map(text_from_cell, sheet.titles))
    titled = [column for column, title in enumerate(sheet.titles) if title and column != file_column]
    positions = class_positions([titles[column] for column in titled], classes)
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
    other_classes = [class_name(titles[column]) for column in others]
    return ScoreTable(sheet.path, filenames, [*classes, *other_classes], scores, notes)


def _columns_like(scores: np.ndarray, sheet: Sheet, columns: list[int]) -> list[int]:
    """The columns that hold such scores. Text, folds and row numbers do not, nor seconds among fractions."""
    has_fractions, is_bounded = np.any(scores != scores.round()), np.all((scores >= 0) & (scores <= 1))
    alike = []
    for column in columns:
        values = numbers_or_nan(sheet, [column])
        if not len(values := values[~np.isnan(values)]):
            continue
        counts = has_fractions and values.max() >= 1 and np.all(values == values.round())
        if not counts and not (is_bounded and (values.min() < 0 or values.max() > 1)):
            alike.append(column)
    return alike
