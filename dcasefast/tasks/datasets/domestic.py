"""Task 4: domestic sound events, from weak labels or from synthetic soundscapes."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ..._core.settings import setting
from ..._core.tables import write_table
from ...data.audio import AudioError, AudioReader
from ...data.clips import ClipTable, Events
from ...data.labels import read_labels
from ...errors import InputError
from ...metrics import DESED_CLASSES, Report, event_report, tag_report
from ..task import DataSet, Task, split
from .layout import base_name, find_root, find_test_sets

if TYPE_CHECKING:
    from ...inference.predictor import Predictor
    from ...inference.scores import RecordingScores

# The held-out set and the sheets' suffix: today, during the 2019 challenge, and in 2018.
_EDITIONS = (("validation", "tsv"), ("validation", "csv"), ("test", "csv"))
_TIME_DECIMALS = 3


@dataclasses.dataclass(frozen=True)
class Domestic(Task):
    name: ClassVar = "dcase2019-task4"
    classes: ClassVar = DESED_CLASSES

    train_on: str = setting(
        "weak", "The training set, and its labels.", choices=("weak", "synthetic-weak", "synthetic-strong")
    )

    def objectives(self) -> Sequence[str]:
        return ("event" if self.train_on == "synthetic-strong" else "tag",)

    def read(self, root: Path) -> DataSet:
        source = self.train_on.partition("-")[0]
        layouts = [
            (
                *(f"audio/train/{source}/", f"metadata/train/{source}.{suffix}"),
                *(f"audio/{held_out}/", f"metadata/{held_out}/{held_out}.{suffix}"),
            )
            for held_out, suffix in _EDITIONS
        ]
        root, paths = find_root(root, self.name, layouts)
        data = DataSet(root, {}, find_test_sets(root, {"public": "audio/eval/public"}))
        training, validation = (
            read_set(data, paths[0], paths[1]),
            read_set(data, paths[2], paths[3], with_times=True),
        )
        data.splits[1] = split(root, training, validation, validation)
        return data

    def write(
        self, data: DataSet, stem: Path, predictor: "Predictor", clips: Sequence["RecordingScores"]
    ) -> Path:
        rows: list[Sequence[object]] = [("filename", "onset", "offset", "event_label")]
        for clip in clips:
            name, events = base_name(clip.filename), _detect(predictor, clip)
            rows += [(name, on, off, predictor.classes[label]) for on, off, label in events] or [
                (name, "", "", "")
            ]
        write_table(stem.with_suffix(".tsv"), rows, "\t")
        return stem.with_suffix(".tsv")

    def score(self, truth: ClipTable, predictor: "Predictor", clips: Sequence["RecordingScores"]) -> Report:
        assert truth.events is not None
        rows = [(row, *event) for row, clip in enumerate(clips) for event in _detect(predictor, clip)]
        row, onset, offset, label = np.reshape(rows, (-1, 4)).T
        found = Events(row.astype(np.int64), onset, offset, label.astype(np.int64))
        report = event_report(truth.events, found, truth.classes, official=True)
        tags = tag_report(truth.targets, np.array([clip.clip for clip in clips]), truth.classes)
        report.metrics["mean_average_precision"] = tags.metrics["mean_average_precision"]
        report.per_class["average_precision"] = tags.per_class["average_precision"]
        return report


@dataclasses.dataclass(frozen=True)
class Domestic2018(Domestic):
    """The same classes, scores and submissions. Its recipe is a chain of models."""

    name: ClassVar = "dcase2018-task4"


def read_set(data: DataSet, audio: str, sheet: str, with_times: bool = False) -> ClipTable:
    """The sheet's clips that have audio. Videos vanish from YouTube, and failed downloads leave stubs."""
    listed = read_labels(data.root / sheet).with_classes(DESED_CLASSES, data.root / sheet).under(audio)
    if with_times and listed.events is None:
        raise InputError(f"{data.root / sheet} needs the columns filename, onset, offset and event_label")
    table = listed.select([_has_audio(data.root / name) for name in listed.filenames])
    if not len(table):
        raise InputError(
            f"{data.root} has none of the {len(listed)} recordings in {sheet}, such as {listed.filenames[0]}"
        )
    data.note_missing(sheet, len(listed), len(table))
    return table


def _has_audio(path: Path) -> bool:
    try:
        with AudioReader(path) as reader:
            return any(block.size for block in reader.blocks())
    except AudioError:
        return False


def _detect(predictor: "Predictor", clip: "RecordingScores") -> list[tuple[float, float, int]]:
    _, *columns = (column.tolist() for column in predictor.detect(clip))
    return [
        (round(onset, _TIME_DECIMALS), round(offset, _TIME_DECIMALS), label)
        for onset, offset, label in zip(*columns, strict=True)
    ]
