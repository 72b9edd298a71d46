"""Writing tables, and keeping a user's text from being run when a spreadsheet opens them."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from .files import atomic_write

# What a spreadsheet would run. Plain names after a sign, such as YouTube's ids, call nothing.
_FORMULA = re.compile(r"\s*([=@]|[-+].*[^\w./ -])", re.DOTALL)
# Without a file's suffix, +A1 reads a cell and -1-1 is worked out.
_SIGNED_WORD = re.compile(r"\s*[-+](?![\d.]*$)")


def path_cell(filename: str) -> str:
    return f"./{filename}" if _FORMULA.match(filename) else filename


def text_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) or _SIGNED_WORD.match(text) else text


def write_table(path: Path, rows: Iterable[Sequence[object]], separator: str = ",") -> None:
    with atomic_write(path, "w") as file:
        csv.writer(file, delimiter=separator, lineterminator="\n").writerows(rows)
