"""Task 5: tagging the urban sounds of SONYC-UST, at the fine or the coarse level."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ..._core.tables import write_table
from ...data.clips import ClipTable
from ...errors import InputError
from ...metrics import Report, read_sonyc_annotations, read_sonyc_taxonomy, sonyc_report
from ..task import DataSet, Split, Task, score_cells
from .layout import base_name, find_root, find_test_sets, require_audio, under

if TYPE_CHECKING:
    from ...inference.predictor import Predictor
    from ...inference.scores import RecordingScores

_ANNOTATIONS, _TAXONOMY = "annotations.csv", "dcase-ust-taxonomy.yaml"


@dataclasses.dataclass(frozen=True)
class Urban(Task):
    name: ClassVar = "dcase2019-task5"
    choices: ClassVar = {"level": ("fine", "coarse"), "annotators": ("mean", "or")}

    level: str = "fine"
    annotators: str = "mean"

    def objectives(self) -> Sequence[str]:
        return ("tag",)

    def read(self, root: Path) -> DataSet:
        root, _ = find_root(root, self.name, [("train/", "validate/", _ANNOTATIONS, _TAXONOMY)])
        fine, coarse = map(list, read_sonyc_taxonomy(root / _TAXONOMY))
        sheet = read_sonyc_annotations(root / _ANNOTATIONS)
        tags, rows = list(sheet.tags), sheet.splits == "train"
        if differing := sorted({*tags} ^ {*fine, *coarse}):
            raise InputError(f"{root}: only one of {_ANNOTATIONS} and {_TAXONOMY} has the tag {differing[0]}")
        if not rows.any():
            raise InputError(f"{root / _ANNOTATIONS} has no rows of the split 'train'")
        names, clip = np.unique(sheet.filenames[rows], return_inverse=True)
        votes, judged = np.zeros((2, len(names), len(tags)), np.float32)
        np.add.at(votes, clip, sheet.presence[rows] > 0)
        np.add.at(judged, clip, sheet.presence[rows] >= 0)
        merged = votes > 0 if self.annotators == "or" else votes / judged.clip(1)

        def table(folder: str, names: Sequence[str], targets: np.ndarray, classes: list[str]) -> ClipTable:
            columns = targets[:, [tags.index(tag) for tag in classes]].astype(np.float32)
            clips = under(folder, ClipTable(list(names), classes, columns, np.ones(len(names), bool)))
            require_audio(root, clips.filenames, _ANNOTATIONS)
            return clips

        classes, verified = fine if self.level == "fine" else coarse, sheet.verified()
        split = Split(
            table("train/", names.tolist(), merged, classes),
            table("validate/", *verified, classes),
            table("validate/", *verified, fine + coarse),
        )
        return DataSet(root, {1: split}, find_test_sets(root, {"evaluation": "audio-eval"}))

    def write(
        self, data: DataSet, stem: Path, predictor: "Predictor", clips: Sequence["RecordingScores"]
    ) -> Path:
        tags = data.splits[1].scored.classes
        scores = _scores(tags, predictor, clips)
        rows = (
            [base_name(clip.filename), *score_cells(row)] for clip, row in zip(clips, scores, strict=True)
        )
        write_table(stem.with_suffix(".csv"), [["audio_filename", *tags], *rows])
        return stem.with_suffix(".csv")

    def score(self, truth: ClipTable, predictor: "Predictor", clips: Sequence["RecordingScores"]) -> Report:
        if self.level == "coarse":
            truth = truth.without_classes([tag for tag in truth.classes if tag not in predictor.classes])
        return sonyc_report(truth.targets > 0, _scores(truth.classes, predictor, clips), truth.classes)


def _scores(tags: Sequence[str], predictor: "Predictor", clips: Sequence["RecordingScores"]) -> np.ndarray:
    """(clips, tags). A fine model gives a category its best tag's score; a coarse one gives fine tags 0."""
    own = np.array([clip.clip for clip in clips])
    covered = [
        [name == tag or name.startswith(tag.partition("_")[0] + "-") for name in predictor.classes]
        for tag in tags
    ]
    return np.stack([own[:, columns].max(1, initial=0) for columns in covered], 1)
