"""Writing tables. Any name becomes one cell, which reads back as it was and which no spreadsheet runs."""

import contextlib
import csv
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .files import atomic_write
from .outputs import check_output_file

# A spreadsheet works out whatever starts so: -abc.wav becomes #NAME?, and +A1 reads a cell.
_FORMULA = re.compile(r"\s*([=@]|[-+](?![\d.]*$))")
_CONTROLS = r"\x00-\x1f\x7f-\x9f\u2028\u2029"
# What a cell cannot hold: controls, bytes that are not UTF-8, a last space, and a separator before a formula,
# which would start a cell in a spreadsheet that is set to that separator.
_UNFIT = re.compile(rf"""[{_CONTROLS}\udc80-\udcff]|\s\Z|[,;](?=[\s"]*[-+=@])""")
_ENCODED = "file:"
_BREAKS = re.compile(r"[\t\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_MARKED_AS_TEXT = re.compile(r"'+\s*[-+=@]")
# How `atomic_write` spells a byte that is not UTF-8, as in a class that is named after a folder.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_REMARK_TITLES = "filename", "remark"


def path_cell(filename: str) -> str:
    """Most names as they are. `=a.wav` becomes `./=a.wav`, and `a<tab>b.wav` becomes `file:a%09b.wav`."""
    if _UNFIT.search(filename) or filename.startswith(_ENCODED):
        escaped = filename.replace("%", "%25")
        return _ENCODED + _UNFIT.sub(lambda found: urllib.parse.quote(os.fsencode(found[0])), escaped)
    if _FORMULA.match(filename) or filename[:1].isspace():
        return f"./{filename}"
    return filename


def path_from_cell(cell: str) -> str:
    """Undoes `path_cell`. A cell that it cannot have written is taken as it stands."""
    if cell.startswith(_ENCODED):
        filename = urllib.parse.unquote(cell.removeprefix(_ENCODED), errors="surrogateescape")
    elif cell.startswith("./"):
        filename = cell.removeprefix("./")
    else:
        return cell
    return filename if path_cell(filename) == cell else cell


def text_cell(text: str) -> str:
    """A class name or a message, on one line. `=a` becomes `'=a`."""
    text = _BREAKS.sub(" ", text)
    return f"'{text}" if _FORMULA.match(text) or _MARKED_AS_TEXT.match(text) else text


def text_from_cell(cell: str) -> str:
    if _MARKED_AS_TEXT.match(cell):
        cell = cell[1:]
    if cell.startswith('["'):  # a JSON list, which undoes its own escapes
        return cell
    return _ESCAPED_BYTE.sub(lambda found: chr(int(found[1], 16)), cell)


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


def has_titles(path: Path, titles: Sequence[str]) -> bool:
    """Whether `path` is a comma-separated table with exactly this header."""
    header = ",".join(titles).encode() + b"\n"
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(header)) == header


def write_remarks(path: Path, remarks: Mapping[str, str], failed: Mapping[str, str] | None = None) -> None:
    """Lists the recordings that were read in part, or that `failed`. Without any there is no table."""
    rows = dict(remarks) | {name: f"left out: {cause}" for name, cause in (failed or {}).items()}
    if rows:
        check_output_file(path, True, lambda path: has_titles(path, _REMARK_TITLES))
        write_table(
            path, [_REMARK_TITLES, *((path_cell(name), text_cell(rows[name])) for name in sorted(rows))]
        )
    elif has_titles(path, _REMARK_TITLES):
        path.unlink()


def read_remarks(path: Path) -> dict[str, str]:
    if not has_titles(path, _REMARK_TITLES):
        return {}
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        rows = [row for row in csv.reader(file) if len(row) == len(_REMARK_TITLES)]
    return {path_from_cell(name): text_from_cell(remark) for name, remark in rows[1:]}
