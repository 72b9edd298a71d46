"""Task 5: tagging the urban sounds of SONYC-UST, at the fine or the coarse level."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ..._core.settings import setting
from ..._core.tables import write_table
from ...data.clips import ClipTable
from ...errors import InputError
from ...metrics import Report, read_sonyc_annotations, read_sonyc_taxonomy, sonyc_report
from ..task import DEVELOPMENT, DataSet, Task, score_cells, split
from .layout import base_name, find_root, find_test_sets, require_audio

if TYPE_CHECKING:
    from ...inference.predictor import Predictor
    from ...inference.scores import RecordingScores

_ANNOTATIONS, _TAXONOMY = "annotations.csv", "dcase-ust-taxonomy.yaml"


@dataclasses.dataclass(frozen=True)
class Urban(Task):
    name: ClassVar = "dcase2019-task5"

    level: str = setting("fine", "The level of the taxonomy to train on.", choices=("fine", "coarse"))
    annotators: str = setting("mean", "How the annotators' votes become a target.", choices=("mean", "or"))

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
            clips = ClipTable(list(names), classes, columns, np.ones(len(names), bool)).under(folder)
            require_audio(root, clips.filenames, _ANNOTATIONS)
            return clips

        classes, verified = fine if self.level == "fine" else coarse, sheet.verified()
        only = split(
            root,
            table("train/", names.tolist(), merged, classes),
            table("validate/", *verified, classes),
            table("validate/", *verified, fine + coarse),
        )
        return DataSet(root, {1: only}, find_test_sets(root, {"evaluation": "audio-eval"}))

    def write(
        self, data: DataSet, stem: Path, predictor: "Predictor", clips: Sequence["RecordingScores"]
    ) -> Path:
        tags = data.splits[1].reported[DEVELOPMENT].classes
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
