"""CSV and TSV sheets of labels: a row for each clip, or for each event."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..._core.files import PathLike
from ..._core.tables import path_cell, text_cell, write_table
from ...errors import option
from ..clips import ClipTable
from ..problems import FileError, Problem
from ..sheets import Sheet, title_key
from .cells import Numbers, labels_in
from .guesses import Guesses, Review, Verdicts, sign_of_model
from .rows import EVENT_TITLES, LabelFile, LabelOptions, Row
from .source import LabelSource
from .times import TimeColumns, event_times, time_columns

# BirdNET writes a row with this label for a recording in which it found nothing.
_NOTHING_FOUND = "nocall"
_NO_FREQUENCY = re.compile(r"(-.*|na|nan|n/a|none)?", re.IGNORECASE)


def recognises(source: LabelSource) -> bool:
    if source.header is None:
        return False
    sheet, options = source.sheet, source.options
    has_durations = sheet.has(options.names("duration")) and sheet.has(options.names("label"))
    return has_durations or sheet.has(source.file_titles + options.names("onset"))


def read(source: LabelSource) -> LabelFile:
    found = sheet_labels(source.sheet, source.options, source.problems)
    if source.sheet.rows or (source.is_alone and source.sheet.has(source.file_titles)):
        return found
    # A header alone says that the recording which the file is named after has no events.
    return found._replace(rows=[Row(source.path, None, "")])


def sheet_labels(sheet: Sheet, options: LabelOptions, problems: list[Problem]) -> LabelFile:
    """A sheet without a column of file names is about the recording that it is named after."""
    file, label = options.column(sheet, "file"), _label_column(sheet, options)
    review = Review(sheet, label, options)
    times = time_columns(sheet, file, options)
    verdicts = review.verdicts(bool(times), problems)
    if file is None and times is None and options.title("onset") != "none":
        raise FileError(sheet.path, f"needs a 'filename' column, or times; it has {sheet.listed_titles}")
    labels = [labels_in(cell, several=not times) for cell in sheet.cells(label)]
    found = labelled_rows(sheet, sheet.cells(file), labels, times, verdicts, options, problems)
    rows = found.rows
    if verdicts.rejected and not times and options.blank_labels is None:
        # That a clip's label is wrong does not say what is right.
        rows = [row for index, row in enumerate(rows) if index not in verdicts.rejected]
    if file is not None and not all(row.name for row in rows):
        problems += (row.problem("missing audio", "the file name is empty") for row in rows if not row.name)
        rows = [row for row in rows if row.name]
    return found._replace(rows=rows)


def _label_column(sheet: Sheet, options: LabelOptions) -> int:
    label = options.column(sheet, "label")
    if label is None:
        if not options.accept_guesses and (sign := sign_of_model(sheet, None)):
            raise Guesses(sheet.path, sign)
        remedy = f"Name one with {option('columns', {'label': 'TITLE'})}"
        raise FileError(sheet.path, f"needs a 'label' column; it has {sheet.listed_titles}. {remedy}")
    if options.title("label"):
        return label
    for column, title in enumerate(sheet.titles):
        is_further = re.fullmatch(rf"{title_key(sheet.titles[label])}\d+", title_key(title))
        if is_further and any(sheet.cells(column)):
            raise FileError(
                sheet.path,
                f"has more labels under {title!r}; give each a row of its own, or pass "
                f"{option('columns', {'label': sheet.titles[label]})} to leave them out",
            )
    return label


def labelled_rows(
    sheet: Sheet,
    names: Sequence[str],
    labels: Sequence[tuple[str, ...]],
    times: TimeColumns | None,
    verdicts: Verdicts,
    options: LabelOptions,
    problems: list[Problem],
) -> LabelFile:
    """A Row for each of the sheet's. One that was rejected, or has bad times, loses its labels."""
    labels, rejected = list(labels), verdicts.rejected
    onsets = offsets = lows = highs = [math.nan] * len(labels)
    if times:
        are_labelled = [bool(own) or row in rejected for row, own in enumerate(labels)]
        onsets, offsets = event_times(sheet, times, are_labelled, problems)
        for row, (own, onset, offset) in enumerate(zip(labels, onsets, offsets, strict=True)):
            if own and (own[0] == _NOTHING_FOUND or not onset <= offset):
                labels[row] = ()
        low, high = options.column(sheet, "low"), options.column(sheet, "high")
        if low is not None and high is not None:
            numbers = Numbers(sheet.cells(low) + sheet.cells(high), sheet.separator)
            lows, highs = (_frequencies(sheet, column, numbers, problems) for column in (low, high))
    elif (_NOTHING_FOUND,) in labels and sign_of_model(sheet, None):
        labels = [() if own == (_NOTHING_FOUND,) else own for own in labels]
    absent = [""] * len(labels)
    for row in rejected:
        if verdicts.on_detections and labels[row]:
            absent[row] = labels[row][0]
        labels[row] = verdicts.renamed.get(row, ())
    for row in verdicts.open if verdicts.on_detections else ():
        labels[row] = ()
    fold, group = options.column(sheet, "fold"), options.column(sheet, "group")
    lines, folds, groups = [line for line, _ in sheet.rows], sheet.cells(fold), sheet.cells(group)
    columns = [sheet.path] * len(lines), lines, names, labels, onsets, offsets, lows, highs, folds, groups
    rows = list(map(Row._make, zip(*columns, absent, strict=True)))
    return LabelFile(
        sheet.path, "sheet", bool(times), rows, fold is not None, group is not None, verdicts.on_detections
    )


def _frequencies(sheet: Sheet, column: int, numbers: Numbers, problems: list[Problem]) -> list[float]:
    values = list(map(numbers.read, sheet.cells(column)))
    for (line, cells), value in zip(sheet.rows, values, strict=True):
        if math.isnan(value) and not _NO_FREQUENCY.fullmatch(cells[column]):
            cause = f"{cells[column]!r:.40} is not a frequency; write a plain number of Hz, or nothing"
            problems.append(Problem("unreadable labels", sheet.path, line, cause))
    return values


def write_labels(path: PathLike, table: ClipTable) -> None:
    """The annotated clips as a TSV sheet. Without times, a clip that has none of the classes gets a blank.

    A table that has only reviewed clips gives a sheet of verdicts.
    """
    if table.reviewed.any() and not table.annotated.any():
        write_table(Path(path), _verdict_rows(table), "\t")
    else:
        write_table(Path(path), _sheet_rows(table.select(table.annotated)), "\t")


def _verdict_rows(table: ClipTable) -> Iterator[Sequence[object]]:
    assert table.rejected is not None
    yield (*EVENT_TITLES, "verdict")
    for verdict, events in (("accepted", table.accepted), ("rejected", table.rejected)):
        for clip, onset, offset, label in zip(*(column.tolist() for column in events), strict=True):
            yield path_cell(table.filenames[clip]), onset, offset, text_cell(table.classes[label]), verdict


def tags_cell(labels: tuple[str, ...]) -> str:
    """A cell that reads as these labels, even if a name holds a comma."""
    is_plain = labels_in(cell := text_cell(",".join(labels)), True) == labels
    return cell if is_plain else json.dumps(labels, ensure_ascii=False)


def _sheet_rows(table: ClipTable) -> Iterator[Sequence[object]]:
    names = list(map(path_cell, table.filenames))
    if table.events is None:
        yield "filename", "label"
        for name, targets in zip(names, table.targets, strict=True):
            yield name, tags_cell(tuple(table.classes[label] for label in np.flatnonzero(targets)))
        return
    yield EVENT_TITLES
    events: list[list[Sequence[object]]] = [[] for _ in names]
    for clip, onset, offset, label in zip(*(column.tolist() for column in table.events), strict=True):
        events[clip].append((names[clip], onset, offset, text_cell(table.classes[label])))
    for name, rows in zip(names, events, strict=True):
        yield from rows or [(name, "", "", "")]
