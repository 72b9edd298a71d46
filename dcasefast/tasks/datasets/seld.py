"""Task 3: detecting sound events and their directions in four-channel recordings."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ..._core.settings import setting
from ..._core.tables import write_table
from ...data.clips import ClipTable, Events
from ...errors import InputError
from ...metrics import Report, read_seld_events
from ...metrics.seld import AZIMUTH, FRAME_RATE, SELD_CLASSES, SeldEvents, seld_report
from ...training.settings import TrainingSettings
from ..task import FOLDS, DataSet, Task, chosen_folds, split
from .layout import find_root, find_test_sets, require_audio

if TYPE_CHECKING:
    from ...inference.predictor import Predictor
    from ...inference.scores import RecordingScores

_METADATA = "metadata_dev/"
_GRID_DEGREES = 10


@dataclasses.dataclass(frozen=True)
class Seld(Task):
    name: ClassVar = "dcase2019-task3"
    classes: ClassVar = SELD_CLASSES

    array: str = setting("foa", "Ambisonics, or the microphone array.", choices=("foa", "mic"))
    fold: int | str = setting("all", "The split that is held out.", choices=(*FOLDS, "all"))
    train_splits: int = setting(3, "With 2, the next split is for validation.", choices=(3, 2))
    angles: str = setting(
        "truncated", "How a submission's angles are rounded.", choices=("truncated", "grid")
    )

    def objectives(self) -> Sequence[str]:
        return "doa", "accdoa"

    def check(self, settings: TrainingSettings) -> None:
        super().check(settings)
        if settings.intensity and self.array != "foa":
            raise InputError("intensity vectors need Ambisonics: set array to foa, or intensity to false")

    def read(self, root: Path) -> DataSet:
        root, (audio, _) = find_root(root, self.name, [(f"{self.array}_dev/", _METADATA)])
        table, splits = _read_table(root, audio), {}
        require_audio(root, table.filenames, _METADATA)
        for fold in chosen_folds(self.fold):
            # The organisers validate on the next split. Kong trains on it.
            tested = table.fold_mask(fold)
            watched = table.fold_mask(fold % len(FOLDS) + 1) if self.train_splits == 2 else tested
            splits[fold] = split(root, *map(table.select, (~tested & ~watched, watched, tested)))
        return DataSet(root, splits, find_test_sets(root, {"evaluation": f"{self.array}_eval"}))

    def _rows(self, sources: np.ndarray) -> np.ndarray:
        """Whole numbers. The official scorer floors angles to its grid, so rounding to it first gains 5°."""
        rows = sources.copy()
        if self.angles == "grid":
            rows[:, AZIMUTH:] = (rows[:, AZIMUTH:] / _GRID_DEGREES).round() * _GRID_DEGREES
            rows[:, AZIMUTH] = (rows[:, AZIMUTH] + 180) % 360 - 180
        return rows.astype(np.int64)

    def write(
        self, data: DataSet, stem: Path, predictor: "Predictor", clips: Sequence["RecordingScores"]
    ) -> Path:
        for clip in clips:
            rows = self._rows(_sources(predictor, clip)).tolist()
            write_table(stem / f"{PurePosixPath(clip.filename).stem}.csv", rows)
        return stem

    def score(self, truth: ClipTable, predictor: "Predictor", clips: Sequence["RecordingScores"]) -> Report:
        assert truth.events is not None and truth.directions is not None
        clip_of, onset, offset, label = truth.events
        columns = label, onset, offset, *truth.directions.T
        references = [
            SeldEvents(*(column[clip_of == row] for column in columns)) for row in range(len(truth))
        ]
        sources = [_sources(predictor, clip) for clip in clips]
        report = seld_report(references, list(map(self._rows, sources)), official=True)
        # The official figure counts a direction without a partner as exact, so false alarms lower it.
        plain = seld_report(references, sources, official=False)
        report.metrics["paired_doa_error"] = plain.metrics["doa_error"]
        return report


def _read_table(root: Path, audio: str) -> ClipTable:
    paths = sorted((root / _METADATA).glob("split[1-4]_*.csv"))
    if not paths:
        raise InputError(f"{root / _METADATA}: expected files such as split1_ir0_ov1_1.csv; found none")
    recordings = [read_seld_events(path) for path in paths]
    label, onset, offset, azimuth, elevation = map(np.concatenate, zip(*recordings, strict=True))
    clip = np.repeat(np.arange(len(paths)), [len(events.label) for events in recordings])
    targets = np.zeros((len(paths), len(SELD_CLASSES)), np.float32)
    targets[clip, label] = 1
    return ClipTable(
        [f"{audio}{path.stem}.wav" for path in paths],
        list(SELD_CLASSES),
        targets,
        np.ones(len(paths), bool),
        Events(clip, onset, offset, label),
        folds=np.array([path.name[len("split")] for path in paths]),
        directions=np.stack([azimuth, elevation], 1),
    )


def _sources(predictor: "Predictor", scores: "RecordingScores") -> np.ndarray:
    """Rows of output frame, class, azimuth and elevation. Each copies the nearest model frame."""
    frames = np.arange(math.ceil(scores.duration * FRAME_RATE))
    assert scores.angles is not None
    nearest = (frames * predictor.front_end.frame_rate / FRAME_RATE).round().astype(np.int64)
    steps = np.minimum(nearest // predictor.frames_per_step, len(scores.steps) - 1)
    frame, label = np.nonzero(scores.steps[steps] > predictor.thresholds)
    return np.column_stack([frame, label, scores.angles[steps[frame], :, label]])
