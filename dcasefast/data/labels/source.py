"""A label file before its format is known: its text and its header, each found at most once."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from ..audio.recordings import AUDIO_SUFFIXES
from ..problems import Problem
from ..sheets import Header, Sheet, find_first_row, find_header, parse_sheet, plain_header, read_text
from .rows import EVENT_TITLES, RAVEN_TITLES, SHEET_TITLES, LabelOptions

# DCASE's layouts without a header, by number of cells. A name alone is a clip without events.
_WITH_SCENE = ("filename", "scene", *EVENT_TITLES[1:])
_UNTITLED = {1: EVENT_TITLES, 2: ("filename", "label"), 4: EVENT_TITLES, 5: _WITH_SCENE}


def _dcase_titles(cells: list[str]) -> Sequence[str] | None:
    if cells and cells[0].lower().endswith(AUDIO_SUFFIXES):
        return _UNTITLED.get(len(cells))
    return None


@dataclasses.dataclass
class LabelSource:
    path: Path
    options: LabelOptions
    problems: list[Problem]  # readers add what is wrong with single rows
    is_alone: bool = True  # the user named this file, and not its folder
    other_file_titles: tuple[str, ...] = ()  # as keys, like the next
    other_titles: tuple[str, ...] = ()

    @property
    def file_titles(self) -> tuple[str, ...]:
        if self.options.title("file"):
            return self.options.names("file")
        return self.options.names("file") + self.other_file_titles

    @property
    def time_titles(self) -> tuple[str, ...]:
        """Any of them makes a table a sheet of events."""
        return self.options.names("onset") + self.options.names("duration")

    @functools.cached_property
    def text(self) -> str:
        return read_text(self.path, self.options.encoding, self.options.worksheet)

    @functools.cached_property
    def header(self) -> Header | None:
        required = (*self.file_titles, *self.time_titles)
        given = (*required, *self.options.names("offset"), *self.options.names("label"))
        known = (*SHEET_TITLES, *RAVEN_TITLES, *given, *self.other_titles)
        first_line = self.text[: self.text.find("\n") + 1 or None]
        header = plain_header(first_line, known) or find_header(self.path, self.text, required, known)
        if header is None and self.is_alone:
            return find_first_row(self.path, self.text, _dcase_titles)
        return header

    @functools.cached_property
    def sheet(self) -> Sheet:
        """The table below the header, for a file that has one."""
        assert self.header is not None
        return parse_sheet(self.path, self.text, self.header, self.problems)
