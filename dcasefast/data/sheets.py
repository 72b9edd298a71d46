"""Reading a table as people save it: any common separator, a title above the header, empty rows."""

import csv
import dataclasses
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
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

# Given the first row of a file without a header, its columns' titles; None if the row is not of that kind.
TitlesFor = Callable[[list[str]], Sequence[str] | None]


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
        if path.stat().st_size <= MAX_SHEET_BYTES:
            with (gzip.open if path.suffix.lower() == ".gz" else open)(
                path, "rt", encoding="utf-8-sig"
            ) as file:
                if len(text := file.read(MAX_SHEET_BYTES + 1)) <= MAX_SHEET_BYTES:
                    return text
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is not a whole gzip file") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    raise InputError(f"{path} is larger than {MAX_SHEET_BYTES >> 30} GiB, the limit for a sheet")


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


def _top_lines(path: Path, text: str) -> Iterator[tuple[int, str, list[str]]]:
    """The cells of each of the first lines under each separator, with the number of lines above."""
    for above, line in enumerate(text[: 1 << 16].split("\n")[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            yield above, separator, [cell for _, cells in _records(path, line, separator) for cell in cells]


def _find_header(
    path: Path, text: str, required: Sequence[str], others: Iterable[str] = ()
) -> tuple[int, str] | None:
    """How many lines lie above the header, and its separator: where the most known titles stand."""
    best, most, known = None, 0, {*required, *others}
    for above, separator, cells in _top_lines(path, text):
        keys = set(map(title_key, cells))
        if not keys.isdisjoint(required) and len(keys & known) > most:
            best, most = (above, separator), len(keys & known)
    return best


def _find_first_row(path: Path, text: str, titles_for: TitlesFor) -> tuple[int, str, Sequence[str]] | None:
    """Where a file without a header starts. A row that does not fit is never passed over as a title."""
    last, is_empty = _MAX_TITLE_LINES, not text.strip()
    for above, separator, cells in _top_lines(path, text):
        while cells and not cells[-1]:
            cells.pop()
        if above <= last and (cells or is_empty) and (titles := titles_for(cells)):
            return above, separator, titles
        if len(cells) > 1:
            last = min(last, above)
    return None


def _parse(path: Path, text: str, above: int, separator: str, given_titles: Sequence[str] = ()) -> Sheet:
    records = list(_records(path, text, separator, above))
    if records[-1][1]:
        raise InputError(f"{path}, line {records[-1][0]}: a quote is opened and never closed")
    titles = list(given_titles) or records.pop(0)[1]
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


def read_sheet(
    path: PathLike,
    other_titles: Iterable[str],
    required: Sequence[str] = FILE_COLUMNS,
    titles_for: TitlesFor | None = None,
) -> Sheet:
    """A sheet with one of the `required` columns. `other_titles` help to tell its header from a title."""
    path = Path(path)
    text = _read_text(path)
    if header := _find_header(path, text, required, other_titles):
        return _parse(path, text, *header)
    if titles_for and (first_row := _find_first_row(path, text, titles_for)):
        return _parse(path, text, *first_row)
    first_line = text.lstrip()[:80].partition("\n")[0]
    raise InputError(f"{path} needs a header with a {required[0]!r} column; it starts with {first_line!r}")


def read_file_list(path: Path) -> list[str]:
    """The paths in a sheet's column of file names, or on the lines of a file without a header."""
    text = _read_text(path)
    header = _find_header(path, text, FILE_COLUMNS)
    # Below a path, a line such as "audio" is no header.
    above = text.split("\n", header[0])[: header[0]] if header else []
    if header and not any(os.path.isfile(path.parent / line.strip()) for line in above):
        sheet = _parse(path, text, *header)
        column = sheet.column(FILE_COLUMNS) or 0
        names = [cells[column] for _, cells in sheet.rows]
    else:
        names = [line.strip().strip('"') for line in text.split("\n")]
        names = [name for name in names if not name.startswith("#") or os.path.exists(path.parent / name)]
    return [name.replace("\\", "/") for name in names if name]
