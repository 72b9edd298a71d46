"""A worksheet of an Excel or OpenDocument workbook as tab-separated text, with a line for each row."""

import csv
import datetime
import io
from pathlib import Path
from typing import Any

from ..errors import option
from .problems import FileError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def workbook_text(path: Path, data: bytes, worksheet: str | None) -> str:
    """That of the named worksheet, or else of the only visible one that holds a table."""
    import python_calamine as calamine

    try:
        with calamine.CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            if worksheet is None:
                visible = calamine.SheetVisibleEnum.Visible
                names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
            elif not (
                names := [name for name in book.sheet_names if name.casefold() == worksheet.casefold()]
            ):
                raise FileError(path, f"has no worksheet {worksheet!r}; it has {_listed(book.sheet_names)}")
            rows_of = {name: _rows(book.get_sheet_by_name(name)) for name in names}
    except calamine.PasswordError as error:
        raise FileError(path, "is protected by a password; save a copy without one") from error
    except calamine.CalamineError as error:
        raise FileError(path, f"cannot be opened as a workbook: {error}") from error
    # A worksheet with one cell to a row holds notes, unless there is no other.
    tables = [name for name, rows in rows_of.items() if any(sum(map(bool, row)) > 1 for row in rows)]
    tables = tables or [name for name, rows in rows_of.items() if rows]
    if len(tables) > 1:
        remedy = f"keep one, or choose that of the labels as in {option('worksheet', tables[0])}"
        raise FileError(path, f"has a table on each of the worksheets {_listed(tables)}; {remedy}")
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows_of[tables[0]] if tables else ())
    return text.getvalue()


def _listed(names: list[str]) -> str:
    return f"{', '.join(map(repr, names)):.200}"


def _rows(worksheet: Any) -> list[list[str]]:
    from python_calamine import MergedCellsNotSupported

    values = worksheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [list(map(_text, row)) for row in values]
    try:
        merged = worksheet.merged_cell_ranges
    except MergedCellsNotSupported:
        merged = []
    # A cell that is merged downwards holds for each of its rows.
    for (top, left), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return rows


def _text(value: Any) -> str:
    if isinstance(value, str):
        # Lines then keep the numbers of their rows.
        return "\N{LINE SEPARATOR}".join(value.splitlines())
    if isinstance(value, int | float):
        return repr(value).removesuffix(".0")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".removesuffix(".000000")
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    return str(value.value)  # an error, such as #N/A
