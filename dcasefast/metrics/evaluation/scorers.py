"""Scores a system's tables against a clip table, and keeps account of the clips on only one side."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...data.audio.recordings import name_stem
from ...data.clips import ClipTable, Events
from ...data.labels.rows import LabelOptions
from ...data.sheets import Sheet
from ...errors import InputError
from ..events import event_report
from ..figures import Report, note_on, some_of
from ..intersection import intersection_report, psds_report
from ..scenes import device_of, scene_report
from ..sed_eval_report import sed_eval_report
from ..sonyc import level_of, sonyc_report
from ..tagging import tag_report
from .alignment import (
    ScoreTable,
    clip_rows,
    events_on,
    holds_scores,
    refuse_namesakes,
    relabelled,
    score_table,
    with_classes,
)
from .inputs import Labelled, labels_of, read_output
from .task_tables import read_durations

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz")
_OUTPUT_LABELS = LabelOptions("unlabelled")


def tables_in(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith("."))
    if found := sorted(path for path in paths if path.suffix.lower() in TABLE_SUFFIXES):
        return found
    raise InputError(f"{folder} holds no CSV or TSV file")


@dataclasses.dataclass(eq=False)
class Comparison:
    reference: ClipTable
    wanted: np.ndarray  # the reference's clips that are to be scored
    classes: list[str]  # the reference's, then the others that a system may name
    official: bool
    skip_missing: bool
    notes: list[str] = dataclasses.field(default_factory=list)

    def _rows(self, names: Sequence[str], path: Path) -> np.ndarray:
        rows = clip_rows(names, self.reference.filenames, path)
        self.notes += note_on(names, rows < 0, "Recordings that the reference does not list were left out")
        return rows

    def _narrow_to(self, rows: np.ndarray, path: Path) -> np.ndarray:
        """Keeps the wanted clips that a table lists, and returns the table's row for each."""
        position = np.full(len(self.reference), -1)
        position[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
        missing = [self.reference.filenames[row] for row in np.flatnonzero(self.wanted & (position < 0))]
        lacks = f"{path} lacks {len(missing)} of the reference's {self.wanted.sum()} recordings"
        if len(missing) == self.wanted.sum():
            raise InputError(f"{lacks}, so there is nothing to score")
        if missing and not self.skip_missing:
            raise InputError(f"{lacks} ({some_of(missing)}); pass --skip-missing to score the others")
        if missing:
            self.notes.append(f"{lacks}, which have no part in its figures: {some_of(missing)}")
        self.wanted = self.wanted & (position >= 0)
        return position[self.wanted]

    def _scores(self, sheet: Sheet) -> tuple[ScoreTable, np.ndarray, np.ndarray]:
        """The table, and the targets and scores of the wanted clips."""
        table = score_table(sheet, self.reference.classes)
        scores = table.scores[self._narrow_to(self._rows(table.filenames, sheet.path), sheet.path)]
        self.notes += table.notes
        targets = np.zeros(scores.shape, bool)
        targets[:, : len(self.reference.classes)] = self.reference.targets[self.wanted]
        return table, targets, scores

    def _complete_scores(self, sheet: Sheet) -> tuple[list[str], np.ndarray, np.ndarray]:
        table, targets, scores = self._scores(sheet)
        if absent := [table.classes[index] for index in np.flatnonzero(np.isnan(scores[0]))]:
            raise InputError(f"{sheet.path} has no column for the reference's class {some_of(absent)}")
        return table.classes, targets, scores

    def _labels(self, output: Sheet | Labelled) -> ClipTable:
        labelled = labels_of(output, _OUTPUT_LABELS)
        self.notes += labelled.notes
        return labelled.table

    def tags(self, sheet: Sheet | Labelled) -> Report:
        if isinstance(sheet, Labelled) or not holds_scores(sheet, self.reference.classes):
            raise InputError(f"{sheet.path} holds labels; tags need a column of scores for each class")
        classes, targets, scores = self._complete_scores(sheet)
        return tag_report(targets, scores, classes, self.official)

    def scenes(self, sheet: Sheet | Labelled, by_device: bool = False, open_set: bool = False) -> Report:
        """Accuracy of one label for each clip, or of the best of its scores."""
        ranking = None
        if isinstance(sheet, Sheet) and holds_scores(sheet, self.reference.classes):
            classes, targets, scores = self._complete_scores(sheet)
            ranking = None if self.official else tag_report(targets, scores, classes)
        else:
            table = relabelled(self._labels(sheet), self.classes, sheet.path)
            if not (single := table.targets.sum(1) == 1).all():
                name = table.filenames[single.argmin()]
                raise InputError(f"{sheet.path} must give each recording one label, unlike {name!r}")
            classes = self.classes
            scores = table.targets[self._narrow_to(self._rows(table.filenames, sheet.path), sheet.path)]
        true = self.reference.select(self.wanted)
        report = scene_report(
            [true.classes[label] for label in true.targets.argmax(1)],
            [classes[label] for label in scores.argmax(1)],
            [device_of(name) for name in true.filenames] if by_device else None,
            open_set,
            self.official,
        )
        return report | ranking if ranking else report

    def sonyc(self, sheet: Sheet) -> Report:
        table, targets, scores = self._scores(sheet)
        if self.official and not self.skip_missing and len(table.filenames) > len(scores):
            raise InputError(
                f"{sheet.path} has {len(table.filenames)} recordings, but task 5 takes only the "
                f"{len(scores)} verified ones; pass --skip-missing to score those"
            )
        tags = self.reference.classes
        absent, levels = np.isnan(scores[0, : len(tags)]), np.array([level_of(tag) for tag in tags])
        scored = np.flatnonzero(np.isin(levels, levels[~absent]))
        self.notes += note_on(
            tags, absent & np.isin(levels, levels[~absent]), "Tags without a column score 0"
        )
        scores[:, np.flatnonzero(absent)] = 0
        report = sonyc_report if self.official else tag_report
        return report(targets[:, scored], scores[:, scored], [tags[index] for index in scored])

    def _numbering(self) -> np.ndarray:
        """Each reference clip's number among the wanted ones, or -1. A last entry maps row -1 to -1."""
        return np.append(np.where(self.wanted, np.cumsum(self.wanted) - 1, -1), -1)

    def _true_events(self) -> Events:
        assert self.reference.events is not None
        return events_on(self.reference.events, self._numbering())

    def _detections(self, sheet: Sheet | Labelled, scored: Sequence[str] = ()) -> Events:
        """`scored` are the recordings that the system is known to have heard; they settle unclear names."""
        table = self._labels(sheet)
        if not self.reference.classes:
            self.classes = with_classes(self.classes, table.classes)
        if (events := relabelled(table, self.classes, sheet.path).events) is None:
            raise InputError(f"{sheet.path} needs 'onset' and 'offset' columns, as the reference has events")
        if isinstance(sheet, Labelled) and sheet.per_recording:
            # One recording's file, against labels of one recording, may have any name.
            if len(self.reference) == 1 and sheet.path.is_file():
                rows = np.zeros(1, np.int64)
                if name_stem(name := self.reference.filenames[0]) != name_stem(table.filenames[0]):
                    self.notes.append(f"{sheet.path} was taken to be about the reference's {name!r}")
            else:
                rows = self._rows(table.filenames, sheet.path)
            self._narrow_to(rows, sheet.path)
        else:
            rows = self._rows(list(dict.fromkeys([*table.filenames, *scored])), sheet.path)
            if not scored:
                refuse_namesakes(table.filenames, rows, self.reference.filenames, sheet.path)
        return events_on(events, self._numbering()[rows])

    def event_tags(self, sheet: Sheet) -> tuple[Report, list[str]]:
        """The clip scores of a detector, and the recordings that it scored."""
        wanted, self.skip_missing = self.wanted, self.skip_missing or self.official
        table, targets, scores = self._scores(sheet)
        if self.official:  # the organisers count the events of a clip that a system lacks as missed
            self.wanted = wanted
        absent = np.isnan(scores[0])
        self.notes += note_on(table.classes, absent, "Classes without a column get the lowest score")
        self.classes = with_classes(self.classes, table.classes)
        return tag_report(
            targets, np.where(absent, -np.inf, scores), table.classes, self.official
        ), table.filenames

    def events(
        self, sheet: Sheet | Labelled, scored: Sequence[str], collar: float, segment: float, sed_eval: bool
    ) -> Report:
        detections, true = self._detections(sheet, scored), self._true_events()
        report = event_report(true, detections, self.classes, collar, segment, self.official)
        report |= intersection_report(true, detections, self.classes)
        if sed_eval:
            clips = int(self.wanted.sum())
            report.sed_eval_report = sed_eval_report(true, detections, self.classes, clips, collar, segment)
        return report

    def psds(self, predictions: Path, durations_path: Path, options: LabelOptions) -> Report:
        durations = read_durations(durations_path)
        rows = clip_rows(list(durations), self.reference.filenames, durations_path)
        seconds = np.array(list(durations.values()))[self._narrow_to(rows, durations_path)]
        paths = tables_in(predictions) if predictions.is_dir() else [predictions]
        points = [self._detections(read_output(path, options)) for path in paths]
        return psds_report(self._true_events(), points, self.classes, seconds, self.official)
