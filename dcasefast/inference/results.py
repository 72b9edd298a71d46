"""What a predictor found, and the tables that hold it on disk."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from .._core.files import PathLike, file_checksum, write_json
from .._core.outputs import OutputExists, OutputFolder, edited, not_ours, or_overwrite
from .._core.tables import has_titles, path_cell, table_writer, text_cell, write_remarks
from ..data.audio.recordings import Recordings
from ..data.prediction_source import note_source
from ..decoding.kept_scores import INDEX_FILE
from ..errors import InputError
from ..metrics.evaluation.run_collar import note_collar

TABLES = SCORES_FILE, EVENTS_FILE, FAILED_FILE = "scores.csv", "events.tsv", "failed.csv"
REMARKS_FILE = "remarks.csv"
_FAILED_TITLES = "filename", "cause"
JOURNAL_FOLDER = ".journal"
RECORD_FILE = f"{JOURNAL_FOLDER}/outputs.json"  # says which job wrote the results


class _EventFields(NamedTuple):
    filename: str
    onset: float
    offset: float
    label: str


class Event(_EventFields):
    """A detection. It unpacks into, and compares as, its first four fields.

    Args:
        filename: Its recording.
        onset: Its start in seconds.
        offset: Its end in seconds.
        label: Its class.
        score: The highest score within it, or their mean under change-point decoding. It is NaN for work
            that version 0.2.1 began.

    Example:
        >>> best = sorted(found.events, key=lambda event: event.score, reverse=True)[:50]
    """

    score: float = math.nan

    def __new__(cls, filename: str, onset: float, offset: float, label: str, score: float = math.nan) -> Self:
        event = super().__new__(cls, filename, onset, offset, label)
        event.score = score
        return event

    def _replace(self, /, **fields: Any) -> Self:
        merged: dict[str, Any] = {**self._asdict(), "score": self.score, **fields}
        return type(self)(**merged)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, score={self.score:.4f})"


def score_cell(score: float) -> str:
    return "" if math.isnan(score) else f"{score:.4f}"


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
        collar: The tolerance for event times that the model was trained or tuned for, in seconds.
        durations: Each recording's length in seconds. It is NaN for work that version 0.2.1 began.
    """

    classes: list[str]
    filenames: list[str]
    scores: np.ndarray
    events: list[Event]
    failed: dict[str, str]
    remarks: dict[str, str]
    directions: list[tuple[float, float]] | None = None
    collar: float | None = None
    durations: list[float] = dataclasses.field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        """Each recording's best class."""
        return [self.classes[index] for index in self.scores.argmax(1)]

    @classmethod
    def join(cls, parts: Iterable[Self], locates: bool, collar: float | None) -> Self:
        parts = list(parts)
        return cls(
            parts[0].classes,
            [filename for part in parts for filename in part.filenames],
            np.concatenate([part.scores for part in parts]),
            [event for part in parts for event in part.events],
            {filename: cause for part in parts for filename, cause in part.failed.items()},
            {filename: remark for part in parts for filename, remark in part.remarks.items()},
            [angles for part in parts for angles in part.directions or ()] if locates else None,
            collar,
            [duration for part in parts for duration in part.durations],
        )

    def save(self, out: PathLike, overwrite: bool = False) -> None:
        """Writes scores.csv, events.tsv and failed.csv, and remarks.csv if there are remarks.

        Args:
            out: The folder for them.
            overwrite: Whether to replace earlier results.

        Example:
            >>> model.predict("recordings").save("results")
        """
        check_output_folder(out, overwrite)
        with OutputFolder(Path(out, JOURNAL_FOLDER)).lock("predicting"):
            for name in (RECORD_FILE, INDEX_FILE):
                Path(out, name).unlink(missing_ok=True)
            note_collar(Path(out), self.collar)
            note_source(Path(out), None)
            write_tables(Path(out), self.classes, self.directions is not None, [self])


@dataclasses.dataclass
class Summary:
    """What became of the recordings. Each is scored or failed."""

    scored: int = 0
    events: int = 0
    failed: dict[str, str] = dataclasses.field(default_factory=dict)  # the cause, by file name
    remarks: dict[str, str] = dataclasses.field(default_factory=dict)  # faults in files that were scored
    reused: int = 0  # how many of all the recordings an earlier call had finished

    @property
    def total(self) -> int:
        return self.scored + len(self.failed)

    def counting(self, parts: Iterable[Predictions]) -> Iterator[Predictions]:
        for part in parts:
            self.scored += len(part.filenames)
            self.events += len(part.events)
            self.failed |= part.failed
            self.remarks |= part.remarks
            yield part


def write_tables(
    out: Path, classes: list[str], locates: bool, parts: Iterable[Predictions], sole_writer: bool = False
) -> None:
    """scores.csv appears last, so a folder that has it is complete."""
    refuse_foreign_tables(out)
    for path in (out / SCORES_FILE, listing_path(out, "tsv")):
        path.unlink(missing_ok=True)
    remarks: dict[str, str] = {}
    with (
        table_writer(out / SCORES_FILE, ",", sole_writer) as scores,
        table_writer(out / EVENTS_FILE, "\t", sole_writer) as events,
        table_writer(out / FAILED_FILE, ",", sole_writer) as failed,
    ):
        scores([["filename", *map(text_cell, classes)]])
        angles = ["azimuth", "elevation"] if locates else []
        events([["filename", "onset", "offset", "event_label", *angles, "score"]])
        failed([_FAILED_TITLES])
        for part in parts:
            scores(
                (path_cell(name), *[f"{score:.7g}" for score in row.tolist()])
                for name, row in zip(part.filenames, part.scores, strict=True)
            )
            events(_event_rows(part))
            failed((path_cell(name), text_cell(cause)) for name, cause in part.failed.items())
            remarks |= part.remarks
        write_remarks(out / REMARKS_FILE, remarks)
    write_json(listing_path(out, "tsv"), {name: file_checksum(out / name) for name in TABLES})


def listing_path(out: Path, kind: str) -> Path:
    """It has the checksum of each file that was written in this format."""
    return out / JOURNAL_FOLDER / f"{kind}.json"


def read_listing(out: Path, kind: str) -> dict[str, int | None]:
    """One that is missing or damaged vouches for no file."""
    try:
        listing = json.loads(listing_path(out, kind).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return listing if isinstance(listing, dict) else {}


def refuse_foreign_tables(out: Path) -> None:
    """People's own labels are often called events.tsv, and have the very same columns.

    Without checksums, failed.csv tells that the tables are predictions. It is the first to appear.
    """
    checksums = read_listing(out, "tsv")
    for path in filter(Path.exists, (out / name for name in TABLES)):
        if path.name in checksums:
            if file_checksum(path) != checksums[path.name]:
                raise edited(path)
        elif not has_titles(out / FAILED_FILE, _FAILED_TITLES):
            raise not_ours(path)


def _event_rows(found: Predictions) -> Iterator[list[str]]:
    for index, event in enumerate(found.events):
        name, onset, offset, label = event
        angles = [f"{angle:.1f}" for angle in found.directions[index]] if found.directions else []
        score = score_cell(getattr(event, "score", math.nan))  # a caller may have put in plain tuples
        yield [path_cell(name), f"{onset:.3f}", f"{offset:.3f}", text_cell(label), *angles, score]


def nothing_readable(recordings: Recordings, failed: dict[str, str]) -> InputError:
    filename, cause = next(iter(failed.items()))
    others = " (nor can any other file be read)" if len(recordings.filenames) > 1 else ""
    return InputError(f"{recordings.root / filename}: {cause}{others}")


def check_output_folder(out: PathLike, overwrite: bool) -> None:
    """Makes the folder, and refuses one with a table that saving would replace."""
    OutputFolder(out).make()
    refuse_foreign_tables(Path(out))
    for name in TABLES:
        if Path(out, name).exists() and not overwrite:
            raise OutputExists(f"{Path(out, name)} exists", or_overwrite("folder"))
