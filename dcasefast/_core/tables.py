"""Writing tables, and keeping a user's text from being run when a spreadsheet opens them."""

import contextlib
import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from .files import atomic_write

# A spreadsheet works out whatever starts so: -abc.wav becomes #NAME?, and +A1 reads a cell.
_FORMULA = re.compile(r"\s*([=@]|[-+](?![\d.]*$))")


def path_cell(filename: str) -> str:
    return f"./{filename}" if _FORMULA.match(filename) else filename


def path_from_cell(cell: str) -> str:
    return cell[2:] if cell.startswith("./") and _FORMULA.match(cell, 2) else cell


def text_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def text_from_cell(cell: str) -> str:
    return re.sub(r"^'(?=\s*[-+=@])", "", cell)


@contextlib.contextmanager
def table_writer(
    path: Path, separator: str = ",", sole_writer: bool = False
) -> Iterator[Callable[[Iterable[Sequence[object]]], None]]:
    """A function that adds rows to the table, which appears when the block ends."""
    with atomic_write(path, "w", sole_writer=sole_writer) as file:
        yield csv.writer(file, delimiter=separator, lineterminator="\n").writerows


def write_table(path: Path, rows: Iterable[Sequence[object]], separator: str = ",") -> None:
    with table_writer(path, separator) as add_rows:
        add_rows(rows)
