"""Reading a table as people save it: any common separator, a title above the header, empty rows."""

import csv
import dataclasses
import functools
import gzip
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._core.files import PathLike
from .._core.tables import path_from_cell
from ..errors import option
from .problems import FileError, Problem
from .workbooks import is_workbook, workbook_text

MAX_SHEET_BYTES = 1 << 30
FILE_COLUMNS = (
    *("filename", "fname", "file", "filepath", "path", "audiofilename", "audiofile", "audiopath"),
    *("slicefilename", "audio", "recording", "clip", "wav", "infile"),
)
_SEPARATORS = "\t,;|"
_MAX_TITLE_LINES = 100
_STRAY_QUOTE = re.compile(r'\t *(?!"(?:[^"\t\n]|"")*" *(?:\t|$))("[^\t\n]*)', re.MULTILINE)
_SURE_TITLES = 3
_MOST_SHARED_CELLS = 1 << 12

# Given the first row of a file without a header, its columns' titles; None if the row is not of that kind.
TitlesFor = Callable[[list[str]], Sequence[str] | None]


class Header(NamedTuple):
    above: int  # lines
    separator: str
    given_titles: Sequence[str] = ()  # for a file that starts with its first row


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: Path
    titles: list[str]  # as written
    rows: list[tuple[int, Sequence[str]]]  # line number, and a stripped cell for each title
    separator: str = ","

    @property
    def listed_titles(self) -> str:
        return f"{', '.join(map(repr, self.titles)):.200}"

    def error(self, line: int, problem: str) -> FileError:
        return FileError(self.path, problem, line)

    def has(self, names: Iterable[str]) -> bool:
        return bool(_positions(tuple(self.titles), tuple(names)))

    def column(self, names: Iterable[str]) -> int | None:
        """The position of the first of `names` that is a title, whatever its case, spacing or punctuation."""
        found = _positions(tuple(self.titles), tuple(names))
        if len(found) > 1:
            raise FileError(self.path, f"has two columns called {self.titles[found[0]]!r}")
        return found[0] if found else None

    def select(self, kept: Iterable[object]) -> "Sheet":
        return dataclasses.replace(self, rows=list(itertools.compress(self.rows, kept)))

    def cells(self, column: int | None) -> list[str]:
        """A column that the sheet lacks is blank."""
        return [""] * len(self.rows) if column is None else [cells[column] for _, cells in self.rows]


@functools.lru_cache(1024)
def _positions(titles: tuple[str, ...], names: tuple[str, ...]) -> list[int]:
    keys = list(map(title_key, titles))
    first = next((name for name in names if name in keys), None)
    return [column for column, key in enumerate(keys) if key == first]


@functools.lru_cache(1024)
def title_key(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def read_text(path: Path, encoding: str | None = None, worksheet: str | None = None) -> str:
    """UTF-8 unless told otherwise, with any byte-order mark dropped and every line ended by a line feed."""
    try:
        size = os.stat(path).st_size
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            data = b"" if size > MAX_SHEET_BYTES else file.read(size + 1)
            if len(data) > size:  # compressed, or a pipe
                data += file.read(MAX_SHEET_BYTES)
        if max(size, len(data)) > MAX_SHEET_BYTES:
            raise FileError(path, f"is larger than {MAX_SHEET_BYTES >> 30} GiB, the limit for a sheet")
        if is_workbook(path):
            return workbook_text(path, data, worksheet)
        text = data.decode(encoding or "utf-8")
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise FileError(path, "is not a whole gzip file") from error
    except OSError as error:
        raise FileError(path, str(error.strerror)) from error
    except UnicodeDecodeError as error:
        cause = f"this is not {(encoding or 'utf-8').upper()} text; save it as 'CSV UTF-8'"
        if encoding:
            cause += f", or name its encoding, as in {option('encoding', 'cp1252')} or utf-16"
        raise FileError(path, cause, data.count(b"\n", 0, error.start) + 1) from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def with_stray_quotes_escaped(text: str) -> str:
    """Raven and Audacity write a quote between tabs as it is; a spreadsheet puts a pair around a cell."""
    return _STRAY_QUOTE.sub(lambda found: '\t"' + found[1].replace('"', '""') + '"', text)


def _records(path: Path, text: str, separator: str, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line number and cells. An empty row comes last, unless a quote was left open."""
    # A StringIO would copy the text, at four bytes a character.
    every_line = itertools.chain((found[0] for found in re.finditer(r".*\n|.+", text)), "\n\n")
    lines = itertools.islice(every_line, skip, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = skip + 1
    try:
        for cells in reader:
            yield line, list(map(str.strip, cells))
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise FileError(path, f"{error}; is a quote left open?", line) from error


def _top_lines(path: Path, text: str) -> Iterator[tuple[int, str, list[str]]]:
    """The cells of each of the first lines under each separator, with the number of lines above."""
    for above, line in enumerate(text[: 1 << 16].split("\n")[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            yield above, separator, [cell for _, cells in _records(path, line, separator) for cell in cells]


@functools.lru_cache(64)
def plain_header(line: str, known: tuple[str, ...]) -> Header | None:
    """`find_header` for a first line that can be nothing else. It spares a folder of files the search."""
    for separator in _SEPARATORS:
        if len({*map(title_key, line.split(separator))} & {*known}) >= _SURE_TITLES:
            return Header(0, separator)
    return None


def find_header(path: Path, text: str, required: Sequence[str], others: Iterable[str] = ()) -> Header | None:
    """The line and the separator with the most known titles."""
    best, most, known = None, 0, {*required, *others}
    for above, separator, cells in _top_lines(path, text):
        keys = set(map(title_key, cells))
        if not keys.isdisjoint(required) and len(keys & known) > most:
            best, most = Header(above, separator), len(keys & known)
    return best


def find_first_row(path: Path, text: str, titles_for: TitlesFor) -> Header | None:
    """Where a file without a header starts. A row that does not fit is never passed over as a title."""
    last, is_empty = _MAX_TITLE_LINES, not text.strip()
    for above, separator, cells in _top_lines(path, text):
        while cells and not cells[-1]:
            cells.pop()
        if above <= last and (cells or is_empty) and (titles := titles_for(cells)):
            return Header(above, separator, titles)
        if len(cells) > 1:
            last = min(last, above)
    return None


def parse_sheet(path: Path, text: str, header: Header, problems: list[Problem] | None = None) -> Sheet:
    """A row that cannot be read is an error, or is left out and added to `problems`."""
    above, separator, given_titles = header
    records = _records(path, text, separator, above)
    last = (above + 1, list(given_titles)) if given_titles else next(records)
    titles = list(last[1])
    while not titles[-1]:
        titles.pop()
    sheet = Sheet(path, titles, [], separator)
    shared: dict[str, str] = {}  # equal cells become one string
    for last in records:
        line, cells = last
        if len(cells) != len(titles):
            if any(cells[len(titles) :]):
                cause = f"there are more cells than titles; put quotes around a value with {separator!r}"
                if problems is None:
                    raise sheet.error(line, cause)
                problems.append(sheet.error(line, cause).problem)
                continue
            cells = cells[: len(titles)] + [""] * (len(titles) - len(cells))
        # Sheets that were joined end to end repeat their header; those copied from a chat end in a fence.
        if any(cells) and cells != titles and cells[0] != "```":
            if len(shared) > _MOST_SHARED_CELLS:
                shared.clear()
            sheet.rows.append((line, tuple(map(shared.setdefault, cells, cells))))
    if last[1]:
        raise sheet.error(last[0], "a quote is opened and never closed")
    return sheet


def read_sheet(
    path: PathLike,
    other_titles: Iterable[str],
    required: Sequence[str] = FILE_COLUMNS,
    titles_for: TitlesFor | None = None,
) -> Sheet:
    """A sheet with one of the `required` columns. `other_titles` help to tell its header from a title."""
    path = Path(path)
    text = read_text(path)
    if header := find_header(path, text, required, other_titles):
        return parse_sheet(path, text, header)
    if titles_for and (first_row := find_first_row(path, text, titles_for)):
        return parse_sheet(path, text, first_row)
    raise FileError(path, missing_header(text, required[0]))


def missing_header(text: str, title: str) -> str:
    first_line = text.lstrip()[:80].partition("\n")[0]
    return f"needs a header with a {title!r} column; it starts with {first_line!r}"


def read_file_list(path: Path) -> list[str]:
    """The paths in a sheet's column of file names, or on the lines of a file without a header."""
    text = read_text(path)
    header = find_header(path, text, FILE_COLUMNS)
    # Below a path, a line such as "audio" is no header.
    above = text.split("\n", header.above)[: header.above] if header else []
    if header and not any(os.path.isfile(path.parent / line.strip()) for line in above):
        sheet = parse_sheet(path, text, header)
        names = sheet.cells(sheet.column(FILE_COLUMNS))
    else:
        names = [line.strip().strip('"') for line in text.split("\n")]
        names = [name for name in names if not name.startswith("#") or os.path.exists(path.parent / name)]
    names = [path_from_cell(name) for name in names if name]
    # A backslash parts the folders of a Windows path, unless a file has one in its name.
    kept = {name for name in names if "\\" in name and os.path.exists(path.parent / name)}
    return [name if name in kept else name.replace("\\", "/") for name in names]
