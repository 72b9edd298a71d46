"""What a predictor found, and the three tables that hold it on disk."""

import csv
import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.files import PathLike, atomic_write
from ..errors import InputError

SCORES_FILE, EVENTS_FILE, FAILED_FILE = "scores.csv", "events.tsv", "failed.csv"
# What a spreadsheet would run. Plain names after a sign, such as YouTube's ids, call nothing.
_FORMULA = re.compile(r"\s*([=@]|[-+].*[^\w./ -])", re.DOTALL)


class Event(NamedTuple):
    filename: str
    onset: float  # seconds
    offset: float
    label: str


@dataclasses.dataclass(eq=False)
class Predictions:
    classes: list[str]
    filenames: list[str]  # of the recordings that were scored
    scores: np.ndarray  # (recordings, classes) probabilities
    events: list[Event]
    failed: dict[str, str]  # the cause, by file name
    remarks: dict[str, str]  # faults in files that were scored all the same

    @property
    def labels(self) -> list[str]:
        """Each recording's best class."""
        return [self.classes[index] for index in self.scores.argmax(1)]

    def save(self, out: PathLike, overwrite: bool = False) -> None:
        """Writes scores.csv last, so a folder that has it is complete."""
        check_output_folder(out, overwrite)
        Path(out, SCORES_FILE).unlink(missing_ok=True)
        failed = ((_path_cell(name), _text_cell(cause)) for name, cause in self.failed.items())
        _write_table(Path(out, FAILED_FILE), ["filename", "cause"], failed)
        events = (
            (_path_cell(name), f"{onset:.3f}", f"{offset:.3f}", _text_cell(label))
            for name, onset, offset, label in self.events
        )
        _write_table(Path(out, EVENTS_FILE), ["filename", "onset", "offset", "event_label"], events, "\t")
        scores = (
            (_path_cell(name), *(f"{score:.7g}" for score in row.tolist()))
            for name, row in zip(self.filenames, self.scores, strict=True)
        )
        _write_table(Path(out, SCORES_FILE), ["filename", *map(_text_cell, self.classes)], scores)


def check_output_folder(out: PathLike, overwrite: bool) -> None:
    """Makes the folder, and refuses one with a table that saving would replace."""
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {out}: {error.strerror}") from error
    for name in (SCORES_FILE, EVENTS_FILE, FAILED_FILE):
        if Path(out, name).exists() and not overwrite:
            raise InputError(f"{Path(out, name)} exists; choose another folder, or pass --overwrite")


def _path_cell(filename: str) -> str:
    return f"./{filename}" if _FORMULA.match(filename) else filename


def _text_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def _write_table(path: Path, header: list[str], rows: Iterable[Sequence[str]], separator: str = ",") -> None:
    with atomic_write(path, "w") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
