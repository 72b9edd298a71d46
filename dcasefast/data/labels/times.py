"""Which of a sheet's columns hold its events' times, and what those are in seconds."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import option
from ..problems import FileError, Problem
from ..sheets import Sheet, title_key
from ..workbooks import is_workbook
from .cells import Numbers
from .rows import LabelOptions, in_seconds

_TIME_TITLES, _END_TITLES = in_seconds("time"), in_seconds("end", "endtime", "stop", "stoptime")
_OTHER_UNITS = {"ms", "msec", "millis", "milliseconds", "sample", "samples", "frame", "frames", "minutes"}
_EDGE_WORDS = {"onset", "offset", "start", "begin", "end", "stop", "anfang", "ende", "début", "fin", "inicio"}
_EDGE_TITLE = re.compile(r"((on|off)set|(start|begin|end)(time|ms|sample|$)).*")
_BARE_TITLES = (
    *in_seconds("from", "to", "von", "bis", "t", "t0", "t1", "tmin", "xmin"),
    *_TIME_TITLES,
    "timems",
)
_TIME_WORDS = {"time", "timestamp", "position", "second", "seconds", "sec", "s", "ms", "duration", "length"}
_NOT_TIMES = re.compile(r"lat|lon|freq|hz|score|prob|conf|temp|^[xyz]$")
# A start plus a duration is rounded, so that 0.1 + 0.2 ends where an event at 0.3 starts.
_DECIMALS = 9


class TimeColumns(NamedTuple):
    start: int
    end: int
    end_is_duration: bool = False


def time_columns(sheet: Sheet, file: int | None, options: LabelOptions) -> TimeColumns | None:
    """None for a sheet of tags. Times that cannot be read are refused, and never passed over."""
    given = options.title("onset"), options.title("offset"), options.title("duration")
    # UrbanSound8K's times say where a slice was cut from its source, not where its events are.
    is_slice = file is not None and title_key(sheet.titles[file]) == "slicefilename"
    if given[0] == "none" or (given[1] == "none" and not given[2]) or (is_slice and not any(given)):
        return None
    onset, offset, duration = (options.column(sheet, role) for role in ("onset", "offset", "duration"))
    if not given[1] and sheet.has(_END_TITLES) and not sheet.has(in_seconds("onset", "onsettime")):
        offset = sheet.column(_END_TITLES)  # beside a start and an end, an offset is something else
    if onset is None and duration is not None and not given[1]:
        onset = _start_beside_duration(sheet, offset)
        offset = None
    if onset is not None and duration is not None and (offset is None or (given[2] and not given[1])):
        return _in_seconds(sheet, TimeColumns(onset, duration, end_is_duration=True))
    if onset is not None and offset is not None:
        return _in_seconds(sheet, TimeColumns(onset, offset))
    named = next((title for title in given if title not in (None, "none")), None)
    if title := named or _title_of_times(sheet, file, options):
        raise FileError(
            sheet.path,
            f"has a column {title!r}, but events need 'onset' and 'offset' or 'duration', both in seconds; "
            f"name them with {option('columns')}, or pass {option('columns', {'onset': 'none'})} for labels "
            "without times",
        )
    return None


def _start_beside_duration(sheet: Sheet, offset: int | None) -> int | None:
    """Kaleidoscope calls it the offset, and Sonic Visualiser the time. With colons that may be a clock's."""
    if offset is not None and title_key(sheet.titles[offset]).startswith("offset"):
        return offset
    time = sheet.column(_TIME_TITLES)
    if time is None or any(":" in cell for cell in sheet.cells(time)):
        return None
    return time


def _words(title: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).casefold()))


def _in_seconds(sheet: Sheet, columns: TimeColumns) -> TimeColumns:
    for title in sheet.titles[columns.start], sheet.titles[columns.end]:
        if _words(title) & _OTHER_UNITS:
            raise FileError(sheet.path, f"the times under {title!r} must be in seconds; convert them")
    cells = sheet.cells(columns.start) + sheet.cells(columns.end) if is_workbook(sheet.path) else []
    clocks = [cell for cell in cells if ":" in cell]
    if clocks and all(re.fullmatch(r"\d+:\d\d:00", cell) for cell in clocks):
        cause = f"a spreadsheet takes 1:30 for hours and minutes, so {max(clocks)} may not be what was meant"
        raise FileError(sheet.path, f"{cause}; write the times as seconds")
    return columns


def _title_of_times(sheet: Sheet, file: int | None, options: LabelOptions) -> str | None:
    """That of a column which seems to say when things happen within a recording."""
    names = sheet.cells(file)
    has_repeats = len(set(names)) < len(names)
    roles = {file, *(options.column(sheet, role) for role in ("label", "fold", "group"))}
    seconds: dict[int, list[float]] = {}
    for column, title in enumerate(sheet.titles):
        if column in roles:
            continue
        key, words = title_key(title), _words(title)
        if _EDGE_TITLE.fullmatch(key):
            return title
        is_suspect = has_repeats or words & _EDGE_WORDS or key in _BARE_TITLES
        if not (title and is_suspect) or _NOT_TIMES.search(key):
            continue
        cells = sheet.cells(column)
        if not any(cell[:1].isdigit() for cell in cells):
            continue
        values = list(map(Numbers(cells, sheet.separator).read, cells))
        is_plain = any(":" not in cell and value >= 0 for cell, value in zip(cells, values, strict=True))
        if is_plain and (words & _EDGE_WORDS or key in _BARE_TITLES):
            return title
        if key in _TIME_TITLES and options.column(sheet, "duration") is not None:
            return title
        if words & (_TIME_WORDS | _EDGE_WORDS) and _varies_within_recordings(names, values):
            return title
        seconds[column] = values
    # In any language, a start stands before its end, and differs between a recording's rows.
    for (column, starts), (later, ends) in itertools.pairwise(seconds.items()):
        pairs = [(start, end) for start, end in zip(starts, ends, strict=True) if not math.isnan(start + end)]
        is_ordered = later == column + 1 and bool(pairs) and all(start < end for start, end in pairs)
        if is_ordered and _varies_within_recordings(names, starts) and _varies_within_recordings(names, ends):
            return sheet.titles[column]
    return None


def _varies_within_recordings(names: Sequence[str], values: Sequence[float]) -> bool:
    first: dict[str, float] = {}
    pairs = zip(names, values, strict=True)
    return any(first.setdefault(name, value) != value for name, value in pairs if not math.isnan(value))


def event_times(
    sheet: Sheet, columns: TimeColumns, are_labelled: Sequence[bool], problems: list[Problem]
) -> tuple[list[float], list[float]]:
    """Each row's onset and offset. A row with neither times nor labels is a recording without events."""
    starts, ends = sheet.cells(columns.start), sheet.cells(columns.end)
    numbers = Numbers(starts + ends, sheet.separator)
    onsets, offsets = list(map(numbers.read, starts)), list(map(numbers.read, ends))
    if columns.end_is_duration:
        offsets = [max(round(a + b, _DECIMALS), a) for a, b in zip(onsets, offsets, strict=True)]
    for row, (is_labelled, onset, offset) in enumerate(zip(are_labelled, onsets, offsets, strict=True)):
        if is_labelled and not onset <= offset:
            cause = numbers.why_no_event(starts[row], ends[row])
            problems.append(Problem("impossible time", sheet.path, sheet.rows[row][0], cause))
        elif not is_labelled and (starts[row] or ends[row]):
            cause = "the event has times but no label"
            problems.append(Problem("empty label", sheet.path, sheet.rows[row][0], cause))
    return onsets, offsets
