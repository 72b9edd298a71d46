"""What a predictor found, and the three tables that hold it on disk."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from .._core.files import PathLike
from .._core.outputs import OutputExists, OutputFolder, or_overwrite
from .._core.tables import path_cell, table_writer, text_cell
from ..data.audio.recordings import Recordings
from ..errors import InputError

TABLES = SCORES_FILE, EVENTS_FILE, FAILED_FILE = "scores.csv", "events.tsv", "failed.csv"
JOURNAL_FOLDER = ".journal"
RECORD_FILE = f"{JOURNAL_FOLDER}/outputs.json"  # says which job wrote the results


class Event(NamedTuple):
    """A detection of the class `label`, with its times in seconds."""

    filename: str
    onset: float
    offset: float
    label: str


@dataclasses.dataclass(eq=False)
class Predictions:
    """What `Predictor.predict` found.

    Attributes:
        classes: The names of the classes.
        filenames: The recordings that were scored.
        scores: (recordings, classes) probabilities.
        events: The detections, by recording and onset.
        failed: Why a recording could not be scored, by file name.
        remarks: What is wrong with a recording that was scored all the same, by file name.
        directions: From a model that locates sounds, each event's azimuth and elevation in degrees.
    """

    classes: list[str]
    filenames: list[str]
    scores: np.ndarray
    events: list[Event]
    failed: dict[str, str]
    remarks: dict[str, str]
    directions: list[tuple[float, float]] | None = None

    @property
    def labels(self) -> list[str]:
        """Each recording's best class."""
        return [self.classes[index] for index in self.scores.argmax(1)]

    @classmethod
    def join(cls, parts: Iterable[Self], locates: bool) -> Self:
        parts = list(parts)
        return cls(
            parts[0].classes,
            [filename for part in parts for filename in part.filenames],
            np.concatenate([part.scores for part in parts]),
            [event for part in parts for event in part.events],
            {filename: cause for part in parts for filename, cause in part.failed.items()},
            {filename: remark for part in parts for filename, remark in part.remarks.items()},
            [angles for part in parts for angles in part.directions or ()] if locates else None,
        )

    def save(self, out: PathLike, overwrite: bool = False) -> None:
        """Writes scores.csv, events.tsv and failed.csv.

        Args:
            out: The folder for them.
            overwrite: Whether to replace earlier results.

        Example:
            >>> model.predict("recordings").save("results")
        """
        check_output_folder(out, overwrite)
        for name in (RECORD_FILE, SCORES_FILE):
            Path(out, name).unlink(missing_ok=True)
        write_tables(Path(out), self.classes, self.directions is not None, [self])


def write_tables(
    out: Path, classes: list[str], locates: bool, parts: Iterable[Predictions], sole_writer: bool = False
) -> None:
    """scores.csv appears last, so a folder that has it is complete."""
    with (
        table_writer(out / SCORES_FILE, ",", sole_writer) as scores,
        table_writer(out / EVENTS_FILE, "\t", sole_writer) as events,
        table_writer(out / FAILED_FILE, ",", sole_writer) as failed,
    ):
        scores([["filename", *map(text_cell, classes)]])
        angles = ["azimuth", "elevation"] if locates else []
        events([["filename", "onset", "offset", "event_label", *angles]])
        failed([["filename", "cause"]])
        for part in parts:
            scores(
                (path_cell(name), *[f"{score:.7g}" for score in row.tolist()])
                for name, row in zip(part.filenames, part.scores, strict=True)
            )
            events(_event_rows(part))
            failed((path_cell(name), text_cell(cause)) for name, cause in part.failed.items())


def _event_rows(found: Predictions) -> Iterator[list[str]]:
    for index, (name, onset, offset, label) in enumerate(found.events):
        angles = [f"{angle:.1f}" for angle in found.directions[index]] if found.directions else []
        yield [path_cell(name), f"{onset:.3f}", f"{offset:.3f}", text_cell(label), *angles]


def nothing_readable(recordings: Recordings, failed: dict[str, str]) -> InputError:
    filename, cause = next(iter(failed.items()))
    others = " (nor can any other file be read)" if len(recordings.filenames) > 1 else ""
    return InputError(f"{recordings.root / filename}: {cause}{others}")


def check_output_folder(out: PathLike, overwrite: bool) -> None:
    """Makes the folder, and refuses one with a table that saving would replace."""
    OutputFolder(out).make()
    for name in TABLES:
        if Path(out, name).exists() and not overwrite:
            raise OutputExists(f"{Path(out, name)} exists", or_overwrite("folder"))
