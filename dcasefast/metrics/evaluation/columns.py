"""A sheet's columns as numbers and as file names. The first bad cell is named with its line."""

from collections.abc import Sequence

import numpy as np

from ..._core.tables import path_from_cell
from ...data.labels.cells import Numbers
from ...data.sheets import Sheet
from ...errors import InputError
from ..figures import some_of


def required_column(sheet: Sheet, names: Sequence[str]) -> int:
    if (column := sheet.column(names)) is None:
        raise InputError(f"{sheet.path} needs a {names[0]!r} column; it has {some_of(sheet.titles)}")
    return column


def numbers_or_nan(sheet: Sheet, columns: Sequence[int]) -> np.ndarray:
    """The (rows, columns) values."""
    texts = [cells[column] for _, cells in sheet.rows for column in columns]
    try:
        values = np.array(texts, np.float64)
    except ValueError:
        values = np.array(list(map(Numbers(texts, sheet.separator).signed, texts)))
    return values.reshape(len(sheet.rows), len(columns))


def read_numbers(sheet: Sheet, columns: Sequence[int], finite: bool = True) -> np.ndarray:
    values = numbers_or_nan(sheet, columns)
    bad = ~np.isfinite(values) if finite else np.isnan(values)
    refuse_cells(sheet, columns, bad, "a plain number, like 0.25")
    return values


def refuse_cells(sheet: Sheet, columns: Sequence[int], bad: np.ndarray, wanted: str) -> None:
    if bad.any():
        row, position = divmod(int(bad.argmax()), len(columns))
        (line, cells), column = sheet.rows[row], columns[position]
        raise sheet.error(line, f"{sheet.titles[column]} is {cells[column]!r:.40}, but must be {wanted}")


def read_filenames(sheet: Sheet, column: int) -> list[str]:
    """The names in a table that lists each clip once."""
    lines: dict[str, int] = {}
    for line, cells in sheet.rows:
        if not (name := path_from_cell(cells[column]).replace("\\", "/")):
            raise sheet.error(line, "the file name is empty")
        if lines.setdefault(name, line) != line:
            raise sheet.error(line, f"{name!r} is also on line {lines[name]}; list each recording once")
    return list(lines)
