"""Task 2: tagging FSDKaggle2019, from curated labels, noisy labels or both."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ..._core.settings import setting
from ..._core.tables import write_table
from ...data.clips import ClipTable, join_tables
from ...data.labels import read_labels
from ...data.sheets import read_sheet
from ...metrics import Report, tag_report
from ..task import FOLDS, DataSet, Task, chosen_folds, score_cells, split
from .layout import base_name, find_root, find_test_sets, require_audio

if TYPE_CHECKING:
    from ...inference.predictor import Predictor
    from ...inference.scores import RecordingScores

_SOURCES = ("curated", "noisy")
# A part's audio folder and sheet, as Kaggle and as Zenodo have them.
_LAYOUTS = (("{}/", "{}.csv"), ("FSDKaggle2019.audio_{}/", "FSDKaggle2019.meta/{}_post_competition.csv"))
_SAMPLE_SUBMISSION = "sample_submission.csv"


@dataclasses.dataclass(frozen=True)
class Freesound(Task):
    name: ClassVar = "dcase2019-task2"

    train_on: str = setting("curated", "The labels to train on.", choices=(*_SOURCES, "both"))
    fold: int | str = setting(1, "The fold that is held out.", choices=(*FOLDS, "all"))

    def objectives(self) -> Sequence[str]:
        return ("tag",)

    def read(self, root: Path) -> DataSet:
        needed = _SOURCES if self.train_on == "both" else [self.train_on]
        layouts = [[path.format(f"train_{part}") for part in needed for path in paths] for paths in _LAYOUTS]
        root, found = find_root(root, self.name, layouts)
        folder, sheet = _LAYOUTS[layouts.index(list(found))]
        sheets = {part: sheet.format(f"train_{part}") for part in _SOURCES}
        tables = {part: read_labels(root / path) for part, path in sheets.items() if (root / path).is_file()}
        classes = sorted({name for table in tables.values() for name in table.classes})
        if (root / _SAMPLE_SUBMISSION).is_file():
            classes = read_sheet(root / _SAMPLE_SUBMISSION, ()).titles[1:]

        parts, notes = [], []
        for part in _SOURCES:
            audio = folder.format(f"train_{part}")
            if part not in tables or not (root / audio).is_dir():
                notes.append(f"The {part} clips were not scored: {root} lacks {audio} or {sheets[part]}")
                continue
            table = tables[part].with_classes(classes, root / sheets[part]).under(audio)
            require_audio(root, table.filenames, sheets[part])
            folds = (np.arange(len(table)) % len(FOLDS) + 1).astype(str)
            parts.append(dataclasses.replace(table, folds=folds, groups=np.full(len(table), part)))
        table, splits = join_tables(parts), {}
        assert table.groups is not None
        for fold in chosen_folds(self.fold):
            held_out, chosen = table.fold_mask(fold), np.isin(table.groups, needed)
            splits[fold] = split(root, *map(table.select, (chosen & ~held_out, chosen & held_out, held_out)))
        return DataSet(root, splits, find_test_sets(root, {"test": folder.format("test")}), notes)

    def write(
        self, data: DataSet, stem: Path, predictor: "Predictor", clips: Sequence["RecordingScores"]
    ) -> Path:
        rows = ([base_name(clip.filename), *score_cells(clip.clip)] for clip in clips)
        write_table(stem.with_suffix(".csv"), [["fname", *predictor.classes], *rows])
        return stem.with_suffix(".csv")

    def score(self, truth: ClipTable, predictor: "Predictor", clips: Sequence["RecordingScores"]) -> Report:
        scores, report = np.array([clip.clip for clip in clips]), Report("official", {})
        for part in _SOURCES:
            if np.any(own := truth.groups == part):
                figures = tag_report(truth.targets[own], scores[own], truth.classes, official=True)
                report.metrics[f"{part}_lwlrap"] = figures.metrics["lwlrap"]
                report.per_class[f"{part}_lwlrap"] = figures.per_class["lwlrap"]
        return report
