"""The formats of label files. A new one is a module beside this, and a row in FORMATS."""

from collections.abc import Callable
from typing import NamedTuple

from ...errors import option
from ..problems import FileError
from ..sheets import missing_header
from ..workbooks import WORKBOOK_SUFFIXES
from . import audacity, clip_sheet, raven, textgrid
from .rows import LabelFile
from .source import LabelSource


class LabelFormat(NamedTuple):
    suffixes: tuple[str, ...]  # of the files that are tried in a folder
    recognises: Callable[[LabelSource], bool]
    read: Callable[[LabelSource], LabelFile]


_TEXT = tuple(f".{kind}{gz}" for kind in ("txt", "csv", "tsv", "ann", "lab") for gz in ("", ".gz"))
_TABLES = (*_TEXT, *WORKBOOK_SUFFIXES)
SHEET = LabelFormat(_TABLES, clip_sheet.recognises, clip_sheet.read)
# The first that recognises a file reads it.
FORMATS = (
    LabelFormat((textgrid.SUFFIX,), textgrid.recognises, textgrid.read),
    LabelFormat(_TEXT, audacity.recognises, audacity.read),
    LabelFormat(_TABLES, raven.recognises, raven.read),
    SHEET,
)
LABEL_SUFFIXES = tuple({suffix for entry in FORMATS for suffix in entry.suffixes})


class NotLabels(FileError):
    """A file that is in none of the formats."""


def format_of(source: LabelSource) -> LabelFormat:
    for entry in FORMATS:
        if entry.recognises(source):
            return entry
    cause = missing_header(source.text, source.options.title("file") or "filename")
    raise NotLabels(source.path, f"{cause}. Name the column with {option('columns', {'file': 'TITLE'})}")


def read_label_file(source: LabelSource) -> LabelFile:
    return format_of(source).read(source)
