"""Raven's selection tables, for one recording or for a sequence of them."""

import dataclasses
import itertools
import math
import re

from ...errors import option
from ..problems import FileError, Problem
from ..sheets import Sheet, parse_sheet, title_key, with_stray_quotes_escaped
from .cells import Numbers, labels_in
from .clip_sheet import labelled_rows
from .guesses import Review
from .rows import LABEL_COLUMNS, RAVEN_TITLES, UNNAMED, LabelFile, LabelOptions, Row
from .source import LabelSource
from .times import TimeColumns

_LABEL_COLUMNS = ("label", "class", "species", "commonname", "annotation", *LABEL_COLUMNS)
_NO_LABELS = re.compile(r"view|(begin|end).*|notes?|comments?|remarks?")
# Raven rounds times to 0.1 ms.
_ROUNDING_SECONDS = 1e-3
_DECIMALS = 9


def recognises(source: LabelSource) -> bool:
    if (header := source.header) is None:
        return False
    line = source.text.split("\n", header.above + 1)[header.above]
    keys = set(map(title_key, line.split(header.separator)))
    return not keys.isdisjoint(RAVEN_TITLES) and not keys.isdisjoint(("begintimes", "fileoffsets"))


def read(source: LabelSource) -> LabelFile:
    assert source.header is not None
    text, options, problems = source.text, source.options, source.problems
    if '"' in text and source.header.separator == "\t":
        text = with_stray_quotes_escaped(text)
    sheet = parse_sheet(source.path, text, source.header, problems)
    if not sheet.rows:  # nobody adds a column of labels to a table without selections
        plain = LabelOptions(accept_guesses=options.accept_guesses, unreviewed=options.unreviewed)
        is_reviewed = Review(sheet, None, plain).verdicts(True, problems).on_detections
        return LabelFile(sheet.path, "Raven", True, [Row(sheet.path, None, "")], is_reviewed=is_reviewed)
    begin, end = options.column(sheet, "onset"), options.column(sheet, "offset")
    is_duration = end is None
    if is_duration:
        end = options.column(sheet, "duration")
        begin = sheet.column(("fileoffsets",)) if begin is None else begin
    if begin is None or end is None:
        raise FileError(sheet.path, "needs Raven's columns 'Begin Time (s)' and 'End Time (s)'")
    own_file = options.column(sheet, "file")
    raven_file = None if options.title("file") else sheet.column(("beginpath", "beginfile"))
    file = own_file if raven_file is None else raven_file
    label = _label_column(sheet, options, file)
    labels = [labels_in(cell, several=False) or (UNNAMED,) for cell in sheet.cells(label)]
    # A row with no times lists a recording without events.
    for row, (_, cells) in enumerate(sheet.rows):
        if not (cells[begin] or cells[end] or (label is not None and cells[label])):
            labels[row] = ()
    verdicts = Review(sheet, label, options).verdicts(True, problems)
    times = TimeColumns(begin, end, is_duration)
    found = labelled_rows(sheet, sheet.cells(file), labels, times, verdicts, options, problems)
    sheet, rows = _once_each(sheet, found.rows, problems)
    if len(names := {row.name for row in rows}) > 1 and "" in names:
        raise sheet.error(next(row.line or 0 for row in rows if not row.name), "the file name is empty")
    if (offsets := sheet.column(("fileoffsets",))) is not None and not options.title("onset"):
        rows = _in_their_files(sheet, rows, offsets, problems)
    elif raven_file is not None and not options.title("onset") and (later := _may_run_on(rows)):
        raise sheet.error(
            later.line or 0,
            f"the times of {later.name!r} may count from an earlier file; add Raven's measurement "
            f"'File Offset (s)', or pass {option('columns', {'onset': sheet.titles[begin]})} if each file "
            "starts at 0",
        )
    return found._replace(format="Raven", rows=rows)


def _label_column(sheet: Sheet, options: LabelOptions, file: int | None) -> int | None:
    """The first of the usual columns that is filled in. With no text anywhere, selections have no class."""
    if options.title("label"):
        return options.column(sheet, "label")
    keys = list(map(title_key, sheet.titles))
    for name in _LABEL_COLUMNS:
        if name in keys and any(sheet.cells(column := sheet.column((name,)))):
            return column
    others = file, *(options.column(sheet, role) for role in ("file", "fold", "group", "verdict"))
    for column, (title, key) in enumerate(zip(sheet.titles, keys, strict=True)):
        may_be_labels = column not in others and not _NO_LABELS.fullmatch(key) and "(" not in title
        if may_be_labels and any(re.match(r"[^\W\d]", cell) for cell in sheet.cells(column)):
            raise FileError(
                sheet.path,
                "has nothing under 'Annotation' or 'Species'; say which column holds the labels, as in "
                f"{option('columns', {'label': title})}, or pass {option('columns', {'label': 'none'})}",
            )
    return None


def _once_each(sheet: Sheet, rows: list[Row], problems: list[Problem]) -> tuple[Sheet, list[Row]]:
    """Raven lists a selection for each view and channel. A spectrogram's row has the frequencies."""
    numbers, views = (sheet.cells(sheet.column((title,))) for title in ("selection", "view"))
    kept: dict[object, tuple[int, Row]] = {}
    for index, (row, number, view) in enumerate(zip(rows, numbers, views, strict=True)):
        key = number or (row.labels, row.rejected), row.name, row.onset, row.offset
        first, known = kept.setdefault(key, (index, row))
        if known is row:
            continue
        if len(named := {known.labels, row.labels} - {(UNNAMED,), ()}) > 1:
            cause = f"is {row.labels[0]!r} here, but {known.labels[0]!r} {known.place(row)}"
            problems.append(row.problem("two labels", f"selection {number} {cause}"))
        else:
            boxed = row if view.lower().startswith("spectro") else known
            labels = named.pop() if named else known.labels or row.labels
            kept[key] = first, boxed._replace(labels=labels, rejected=known.rejected or row.rejected)
    if len(kept) < len(rows):
        sheet = dataclasses.replace(sheet, rows=[sheet.rows[index] for index, _ in kept.values()])
    return sheet, [row for _, row in kept.values()]


def _may_run_on(rows: list[Row]) -> Row | None:
    """The second file's first selection, unless the files' times interleave, as no sequence's do."""
    events = sorted((row for row in rows if row.onset <= row.offset), key=lambda row: row.onset)
    firsts = [next(run) for _, run in itertools.groupby(events, lambda row: row.name)]
    return firsts[1] if 1 < len(firsts) == len({row.name for row in firsts}) else None


def _in_their_files(sheet: Sheet, rows: list[Row], column: int, problems: list[Problem]) -> list[Row]:
    """Begin and end times run on through a sequence. A selection that crosses into a listed file is split."""
    texts = sheet.cells(column)
    numbers = Numbers(texts, sheet.separator)
    offsets = list(map(numbers.read, texts))
    timed = ((row, offset) for row, offset in zip(rows, offsets, strict=True) if row.onset <= row.offset)
    starts = {row.name: row.onset - offset for row, offset in timed}
    order = sorted((name for name in starts if not math.isnan(starts[name])), key=starts.__getitem__)
    following = dict(itertools.pairwise(order))
    # Tables that were joined end to end have no common clock.
    overruns = (row.onset - starts[following[row.name]] for row in rows if row.name in following)
    if any(overrun >= _ROUNDING_SECONDS for overrun in overruns):
        following = {}
    placed = []
    for row, offset, text in zip(rows, offsets, texts, strict=True):
        if (row.labels or row.rejected) and math.isnan(offset):
            problems.append(row.problem("impossible time", numbers.why_no_event(text, text)))
            row = row._replace(labels=(), rejected="")
        name, start, end = row.name, row.onset - offset, row.offset
        while later := following.get(name):
            if not start + _ROUNDING_SECONDS < starts[later] < end - _ROUNDING_SECONDS:
                break
            file_end = round(starts[later] - start, _DECIMALS)
            placed.append(row._replace(name=name, onset=offset, offset=file_end))
            name, start, offset = later, starts[later], 0.0
        own_end = max(offset, round(end - start, _DECIMALS))
        placed.append(row._replace(name=name, onset=offset, offset=own_end))
    return placed
