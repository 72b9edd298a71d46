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
from .rows import EVENT_TITLES, LabelFile, LabelOptions, Row
from .source import LabelSource


def recognises(source: LabelSource) -> bool:
    return source.header is not None and source.sheet.has(source.file_titles + source.options.names("onset"))


def read(source: LabelSource) -> LabelFile:
    found = sheet_labels(source.sheet, source.options, source.problems)
    if source.sheet.rows or (source.is_alone and source.sheet.has(source.file_titles)):
        return found
    # A header alone says that the recording which the file is named after has no events.
    return found._replace(rows=[Row(source.path, None, "")])


def sheet_labels(sheet: Sheet, options: LabelOptions, problems: list[Problem]) -> LabelFile:
    """A sheet without a column of file names is about the recording that it is named after."""
    file, label = options.column(sheet, "file"), options.column(sheet, "label")
    if label is None:
        remedy = f"Name one with {option('columns', {'label': 'TITLE'})}"
        raise FileError(sheet.path, f"needs a 'label' column; it has {sheet.listed_titles}. {remedy}")
    times = _time_columns(sheet, file, options)
    labels = [labels_in(cell, several=not times) for cell in sheet.cells(label)]
    found = labelled_rows(sheet, sheet.cells(file), labels, times, options, problems)
    if file is not None and not all(row.name for row in found.rows):
        empty = (row.line for row in found.rows if not row.name)
        problems += (Problem("missing audio", sheet.path, line, "the file name is empty") for line in empty)
        return found._replace(rows=[row for row in found.rows if row.name])
    return found


def _time_columns(sheet: Sheet, file_column: int | None, options: LabelOptions) -> tuple[int, int] | None:
    given = options.title("onset"), options.title("offset")
    # UrbanSound8K's times say where a slice was cut from its source, not where its events are.
    is_slice = file_column is not None and title_key(sheet.titles[file_column]) == "slicefilename"
    if "none" in given or (is_slice and not any(given)):
        return None
    onset, offset = options.column(sheet, "onset"), options.column(sheet, "offset")
    if onset is not None and offset is not None:
        return onset, offset
    for column, title in enumerate(sheet.titles):
        is_given = any(given) and column in (onset, offset)
        if is_given or re.match(r"(on|off)set|(start|begin|end)(time|ms|sample|$)", title_key(title)):
            raise FileError(
                sheet.path,
                f"has a column {title!r}, but events need 'onset' and 'offset', both in seconds; name them "
                f"with {option('columns')}, or pass {option('columns', {'onset': 'none'})} for labels "
                "without times",
            )
    return None


def labelled_rows(
    sheet: Sheet,
    names: Sequence[str],
    labels: Sequence[tuple[str, ...]],
    times: tuple[int, int] | None,
    options: LabelOptions,
    problems: list[Problem],
) -> LabelFile:
    """A Row for each of the sheet's. One with bad times loses its labels, and is added to `problems`."""
    onsets = offsets = lows = highs = [math.nan] * len(labels)
    if times:
        onsets, offsets = event_times(sheet, times, list(map(bool, labels)), problems)
        labels = [
            own if start <= end else () for own, start, end in zip(labels, onsets, offsets, strict=True)
        ]
        low, high = options.column(sheet, "low"), options.column(sheet, "high")
        if low is not None and high is not None:
            read = Numbers(sheet.cells(low) + sheet.cells(high), sheet.separator).read
            lows, highs = list(map(read, sheet.cells(low))), list(map(read, sheet.cells(high)))
    fold, group = options.column(sheet, "fold"), options.column(sheet, "group")
    lines, folds, groups = [line for line, _ in sheet.rows], sheet.cells(fold), sheet.cells(group)
    columns = [sheet.path] * len(lines), lines, names, labels, onsets, offsets, lows, highs, folds, groups
    rows = list(map(Row._make, zip(*columns, strict=True)))
    return LabelFile(sheet.path, "sheet", bool(times), rows, fold is not None, group is not None)


def event_times(
    sheet: Sheet, columns: tuple[int, int], are_labelled: Sequence[bool], problems: list[Problem]
) -> tuple[list[float], list[float]]:
    """Each row's onset and offset. A row with neither times nor labels is a recording without events."""
    starts, ends = map(sheet.cells, columns)
    numbers = Numbers(starts + ends, sheet.separator)
    onsets, offsets = list(map(numbers.read, starts)), list(map(numbers.read, ends))
    for row, (is_labelled, onset, offset) in enumerate(zip(are_labelled, onsets, offsets, strict=True)):
        if is_labelled and not onset <= offset:
            cause = numbers.why_no_event(starts[row], ends[row])
            problems.append(Problem("impossible time", sheet.path, sheet.rows[row][0], cause))
        elif not is_labelled and (starts[row] or ends[row]):
            cause = "the event has times but no label"
            problems.append(Problem("empty label", sheet.path, sheet.rows[row][0], cause))
    return onsets, offsets


def write_labels(path: PathLike, table: ClipTable) -> None:
    """The annotated clips as a TSV sheet. Without times, a clip that has none of the classes gets a blank."""
    write_table(Path(path), _sheet_rows(table.select(table.annotated)), "\t")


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
