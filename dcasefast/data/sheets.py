"""Reading a table as people save it: any common separator, a title above the header, empty rows."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import InputError
from .files import PathLike

MAX_SHEET_BYTES = 1 << 30
FILE_COLUMNS = (
    *("filename", "fname", "file", "filepath", "path", "audiofilename", "audiofile", "audiopath"),
    *("slicefilename", "audio", "recording", "clip", "wav"),
)
_SEPARATORS = "\t,;|"
_MAX_TITLE_LINES = 100


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: Path
    titles: list[str]  # as written
    rows: list[tuple[int, list[str]]]  # line number, and a stripped cell for each title

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}")

    def column(self, names: Iterable[str]) -> int | None:
        """The position of the first of `names` that is a title, whatever its case, spacing or punctuation."""
        keys = [title_key(title) for title in self.titles]
        for name in names:
            if keys.count(name) > 1:
                raise InputError(f"{self.path} has two columns called {self.titles[keys.index(name)]!r}")
            if name in keys:
                return keys.index(name)
        return None


def title_key(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_SHEET_BYTES:
            raise InputError(f"{path} is larger than {MAX_SHEET_BYTES >> 30} GiB, the limit for a sheet")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from error


def _records(path: Path, text: str, separator: str, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line number and cells. An empty row comes last, unless a quote was left open."""
    lines = io.StringIO(text + "\n\n")
    for _ in range(skip):
        lines.readline()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = skip + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}; is a quote left open?") from error


def _find_header(path: Path, text: str, known: set[str]) -> tuple[int, str] | None:
    """How many lines lie above the header, and its separator: where the most known titles stand."""
    best, most = None, 0
    for above, line in enumerate(text[: 1 << 16].split("\n")[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            keys = {title_key(cell) for _, cells in _records(path, line, separator) for cell in cells}
            if not keys.isdisjoint(FILE_COLUMNS) and len(keys & known) > most:
                best, most = (above, separator), len(keys & known)
    return best


def _parse(path: Path, text: str, above: int, separator: str) -> Sheet:
    records = list(_records(path, text, separator, above))
    if records[-1][1]:
        raise InputError(f"{path}, line {records[-1][0]}: a quote is opened and never closed")
    _, titles = records.pop(0)
    while not titles[-1]:
        titles.pop()
    sheet = Sheet(path, titles, [])
    for line, cells in records:
        if any(cells[len(titles) :]):
            raise sheet.error(
                line, f"there are more cells than titles; put quotes around a value that holds {separator!r}"
            )
        cells = cells[: len(titles)] + [""] * (len(titles) - len(cells))
        # Sheets that were joined end to end repeat their header; those copied from a chat end in a fence.
        if any(cells) and cells != titles and cells[0] != "```":
            sheet.rows.append((line, cells))
    return sheet


def read_sheet(path: PathLike, other_titles: Iterable[str]) -> Sheet:
    """A sheet with a column of file names. `other_titles` help to tell its header from a title."""
    path = Path(path)
    text = _read_text(path)
    if header := _find_header(path, text, {*FILE_COLUMNS, *other_titles}):
        return _parse(path, text, *header)
    first_line = text.lstrip()[:80].partition("\n")[0]
    raise InputError(f"{path} needs a header with a 'filename' column; it starts with {first_line!r}")


def read_file_list(path: Path) -> list[str]:
    """The paths in a sheet's column of file names, or on the lines of a file without a header."""
    text = _read_text(path)
    if header := _find_header(path, text, set(FILE_COLUMNS)):
        sheet = _parse(path, text, *header)
        column = sheet.column(FILE_COLUMNS) or 0
        names = [cells[column] for _, cells in sheet.rows]
    else:
        names = [line.strip().strip('"') for line in text.split("\n") if not line.startswith("#")]
    return [name.replace("\\", "/") for name in names if name]
