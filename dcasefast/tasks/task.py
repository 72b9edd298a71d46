"""What a DCASE task adds to the one training loop and predictor."""

import abc
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from .._core.settings import check_settings
from ..data.audio.recordings import Recordings
from ..data.clips import ClipTable
from ..errors import InputError
from ..metrics import Report
from ..training.data import TrainingData
from ..training.settings import TrainingSettings

if TYPE_CHECKING:
    from ..inference.predictor import Predictor
    from ..inference.scores import RecordingScores

FOLDS = (1, 2, 3, 4)
DEVELOPMENT = "development"  # the held-out set of a task, for which the labels are public


@dataclasses.dataclass
class DataSet:
    root: Path  # the tables' file names are relative to it
    splits: dict[int, TrainingData]  # by fold
    test_sets: dict[str, Recordings]  # by name: clips that only need a submission
    notes: list[str] = dataclasses.field(default_factory=list)
    missing: dict[str, int] = dataclasses.field(default_factory=dict)  # listed clips without audio, by set

    def note_missing(self, sheet: str, listed: int, found: int) -> None:
        self.missing[Path(sheet).stem] = missing = listed - found
        if missing:
            self.notes.append(f"{missing} of the {listed} clips in {sheet} have no audio, and were left out")


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A subclass's fields are settings, which a recipe for the task can give."""

    name: ClassVar[str]
    # In the order of Kong's outputs. None where the data set names them.
    classes: ClassVar[Sequence[str] | None] = None

    def __post_init__(self) -> None:
        check_settings(self)

    @abc.abstractmethod
    def objectives(self) -> Sequence[str]:
        """Those that the task can be trained with. The first is the default."""

    def check(self, settings: TrainingSettings) -> None:
        """Refuses settings whose model could not be scored on this task."""
        if settings.objective not in self.objectives():
            allowed = " or ".join(map(repr, self.objectives()))
            raise InputError(f"{self.name} needs objective {allowed} here, got {settings.objective!r}")

    @abc.abstractmethod
    def read(self, root: Path) -> DataSet:
        """The data set as it was downloaded."""

    @abc.abstractmethod
    def write(
        self, data: DataSet, stem: Path, predictor: "Predictor", clips: Sequence["RecordingScores"]
    ) -> Path:
        """Writes a submission at `stem` and the format's suffix, and returns its path."""

    @abc.abstractmethod
    def score(self, truth: ClipTable, predictor: "Predictor", clips: Sequence["RecordingScores"]) -> Report:
        """The official figures of what `write` writes for these clips, which are in the order of `truth`."""


def split(root: Path, training: ClipTable, validation: ClipTable, reported: ClipTable) -> TrainingData:
    """One fold's data. `validation` is watched during training, and is usually the same as `reported`."""
    return TrainingData.of(root, training, validation, reported={DEVELOPMENT: reported})


def chosen_folds(fold: int | str) -> Sequence[int]:
    return FOLDS if fold == "all" else [int(fold)]


def score_cells(scores: np.ndarray) -> list[str]:
    """The fewest digits that tell each float32 from every other, so that a file ranks as the scores do."""
    return scores.astype(np.float32).astype(str).tolist()
