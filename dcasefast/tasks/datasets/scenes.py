"""Task 1: acoustic scenes. Subtask A has one device, B has three, and C has scenes outside the ten."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, ClassVar

from ..._core.tables import path_cell, write_table
from ...data.audio.recordings import Recordings
from ...data.clips import ClipTable
from ...data.labels import read_labels
from ...data.sheets import read_file_list
from ...errors import InputError
from ...metrics import TASKS, Report
from ...metrics.scenes import SCENE_CLASSES, UNKNOWN, device_of, scene_report
from ..task import DataSet, Task, split
from .layout import find_root, require_audio

if TYPE_CHECKING:
    from ...inference.predictor import Predictor
    from ...inference.scores import RecordingScores

_SHEETS = ("evaluation_setup/fold1_train.csv", "evaluation_setup/fold1_evaluate.csv")
_TEST_SHEET = "evaluation_setup/test.csv"
_FOLDERS = {"a": "", "b": "mobile-", "c": "openset-"}


def _folder(subtask: str, part: str) -> str:
    return f"TAU-urban-acoustic-scenes-2019-{_FOLDERS[subtask]}{part}"


@dataclasses.dataclass(frozen=True)
class Scenes(Task):
    name: ClassVar = "dcase2019-task1a"
    classes: ClassVar = SCENE_CLASSES

    @property
    def subtask(self) -> str:
        return self.name[-1]

    def objectives(self) -> Sequence[str]:
        return "class", "tag"

    def read(self, root: Path) -> DataSet:
        named = root / _folder(self.subtask, "development")
        root, _ = find_root(named if named.is_dir() else root, self.name, [("audio/", *_SHEETS)])
        tables = [read_labels(root / sheet) for sheet in _SHEETS]
        self._check_subtask(root, tables[1])
        training, held_out = (
            table.with_classes([*SCENE_CLASSES, UNKNOWN], root / sheet).without_classes([UNKNOWN])
            for table, sheet in zip(tables, _SHEETS, strict=True)
        )
        training = training.select(training.targets.any(1))
        for table, sheet in zip((training, held_out), _SHEETS, strict=True):
            require_audio(root, table.filenames, sheet)
        known = held_out.select(held_out.targets.any(1))
        return DataSet(root, {1: split(root, training, known, held_out)}, self._test_sets(root))

    def _check_subtask(self, root: Path, table: ClipTable) -> None:
        found = (
            "c" if UNKNOWN in table.classes else "b" if len({*map(device_of, table.filenames)}) > 1 else "a"
        )
        if found != self.subtask:
            marks = {"a": "ten scenes from one device", "b": "several devices", "c": "'unknown' scenes"}
            raise InputError(
                f"{self.name} expects {_folder(self.subtask, 'development')}, with {marks[self.subtask]}; "
                f"found {marks[found]} in {root}, which suits dcase2019-task1{found}"
            )

    def _test_sets(self, root: Path) -> dict[str, Recordings]:
        sets = {}
        for part in ("leaderboard", "evaluation"):
            beside = Path(os.path.abspath(root)).parent / _folder(self.subtask, part)
            if (beside / _TEST_SHEET).is_file():
                sets[part] = Recordings(beside, read_file_list(beside / _TEST_SHEET))
                require_audio(*sets[part], _TEST_SHEET)
        return sets

    def _labels(self, predictor: "Predictor", clips: Sequence["RecordingScores"]) -> list[str]:
        thresholds, labels = predictor.thresholds, []
        for clip in clips:
            best = clip.clip.argmax()
            is_known = not TASKS[self.name].open_set or clip.clip[best] >= thresholds[best]
            labels.append(predictor.classes[best] if is_known else UNKNOWN)
        return labels

    def write(
        self, data: DataSet, stem: Path, predictor: "Predictor", clips: Sequence["RecordingScores"]
    ) -> Path:
        path, names = stem.with_suffix(".csv"), [clip.filename for clip in clips]
        labels = self._labels(predictor, clips)
        if stem.name == "leaderboard":
            ids = [path_cell(PurePosixPath(name).stem) for name in names]
            write_table(path, [("Id", "Scene_label"), *zip(ids, labels, strict=True)])
        else:
            write_table(path, zip(map(path_cell, names), labels, strict=True), "\t")
        return path

    def score(self, truth: ClipTable, predictor: "Predictor", clips: Sequence["RecordingScores"]) -> Report:
        true = [truth.classes[row.argmax()] if row.any() else UNKNOWN for row in truth.targets]
        scoring = TASKS[self.name]
        devices = list(map(device_of, truth.filenames)) if scoring.by_device else None
        return scene_report(true, self._labels(predictor, clips), devices, scoring.open_set, official=True)


@dataclasses.dataclass(frozen=True)
class MismatchedDevices(Scenes):
    name: ClassVar = "dcase2019-task1b"


@dataclasses.dataclass(frozen=True)
class OpenSet(Scenes):
    name: ClassVar = "dcase2019-task1c"

    def objectives(self) -> Sequence[str]:
        return "tag", "class"
