"""What a predictor found, and the three tables that hold it on disk."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.files import PathLike
from ..data.tables import path_cell, text_cell, write_table
from ..errors import InputError

SCORES_FILE, EVENTS_FILE, FAILED_FILE = "scores.csv", "events.tsv", "failed.csv"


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
    # Each event's azimuth and elevation in degrees, from a model that locates sounds.
    directions: list[tuple[float, float]] | None = None

    @property
    def labels(self) -> list[str]:
        """Each recording's best class."""
        return [self.classes[index] for index in self.scores.argmax(1)]

    def save(self, out: PathLike, overwrite: bool = False) -> None:
        """Writes scores.csv last, so a folder that has it is complete."""
        check_output_folder(out, overwrite)
        Path(out, SCORES_FILE).unlink(missing_ok=True)
        failed = ((path_cell(name), text_cell(cause)) for name, cause in self.failed.items())
        write_table(Path(out, FAILED_FILE), [["filename", "cause"], *failed])
        header = ["filename", "onset", "offset", "event_label"]
        events = [
            [path_cell(name), f"{onset:.3f}", f"{offset:.3f}", text_cell(label)]
            for name, onset, offset, label in self.events
        ]
        if self.directions is not None:
            header += "azimuth", "elevation"
            for row, angles in zip(events, self.directions, strict=True):
                row += (f"{angle:.1f}" for angle in angles)
        write_table(Path(out, EVENTS_FILE), [header, *events], "\t")
        scores = (
            (path_cell(name), *(f"{score:.7g}" for score in row.tolist()))
            for name, row in zip(self.filenames, self.scores, strict=True)
        )
        write_table(
            Path(out, SCORES_FILE), itertools.chain([["filename", *map(text_cell, self.classes)]], scores)
        )


def check_output_folder(out: PathLike, overwrite: bool) -> None:
    """Makes the folder, and refuses one with a table that saving would replace."""
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {out}: {error.strerror}") from error
    for name in (SCORES_FILE, EVENTS_FILE, FAILED_FILE):
        if Path(out, name).exists() and not overwrite:
            raise InputError(f"{Path(out, name)} exists; choose another folder, or pass --overwrite")
