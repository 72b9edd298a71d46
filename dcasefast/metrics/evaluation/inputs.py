"""Reads what `evaluate` is given: the true labels, and a system's labels or scores."""

import contextlib
import dataclasses
import heapq
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.clips import ClipTable
from ...data.labels.clip_sheet import sheet_labels
from ...data.labels.formats import SHEET, format_of
from ...data.labels.names import LabelNames
from ...data.labels.reading import assemble, collect_labels
from ...data.labels.rows import COLUMNS, PREDICTED_COLUMNS, LabelFile, LabelOptions
from ...data.labels.source import LabelSource
from ...data.problems import Problem, raise_errors, summaries
from ...data.sheets import FILE_COLUMNS, Sheet, read_sheet, title_key
from ...data.workbooks import WORKBOOK_SUFFIXES
from ...errors import InputError, option
from ..challenge import Kind
from .score_table import ScoreTable, holds_scores, score_table
from .task_tables import SELD_LABEL_COLUMN, SONYC_ANNOTATOR_COLUMN, sonyc_annotations

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", *WORKBOOK_SUFFIXES)
# All that a system detected is scored, whatever a reviewer made of it.
_OUTPUT_OPTIONS = LabelOptions("unlabelled", columns={"verdict": "none"}, encoding=None, accept_guesses=True)


class Labelled(NamedTuple):
    path: Path
    table: ClipTable
    notes: list[str]
    files: Sequence[LabelFile] = ()

    @property
    def per_recording(self) -> bool:
        """Whether each recording has a file of its own, so that one without a file was not scored."""
        return len(self.files) >= len(self.table) > 0 and (
            self.path.is_dir() or not any(row.name for row in self.files[0].rows)
        )


class Output(NamedTuple):
    """What a system wrote: labels, scores or both."""

    path: Path
    labels: Labelled | None = None
    scores: ScoreTable | None = None


def tables_in(path: Path) -> list[Path]:
    """The tables in a folder, or the one that `path` is."""
    if not path.is_dir():
        return [path]
    paths = (path for path in path.iterdir() if not path.name.startswith("."))
    if found := sorted(path for path in paths if path.suffix.lower() in _TABLE_SUFFIXES):
        return found
    raise InputError(f"{path} holds no CSV or TSV file")


def _open(path: Path, options: LabelOptions, classes: Sequence[str] = ()) -> Sheet | Labelled:
    """A table that names its recordings stays a sheet: it may hold labels, scores or a task's own columns."""
    problems: list[Problem] = []
    if path.is_dir():
        labels = collect_labels(path, None, options, problems)
    else:
        titles = tuple(map(title_key, classes))
        source = LabelSource(path, options, problems, True, (SELD_LABEL_COLUMN, "id"), titles)
        label_format = format_of(source)
        if label_format is SHEET and (sheet := source.sheet).has(source.file_titles):
            raise_errors(problems)
            if not sheet.has(FILE_COLUMNS) and (column := sheet.column(["id"])) is not None:
                return _with_role(sheet, column, "file")  # Kaggle's leaderboards
            return sheet
        labels = assemble(path, {path.name: label_format.read(source)}, options, problems)
    raise_errors(problems)
    return Labelled(path, labels.table, summaries(problems), labels.files)


def _with_role(sheet: Sheet, column: int | None, role: str, classes: Sequence[str] = ()) -> Sheet:
    """The sheet in which only this column has a title of the role."""
    rivals = {title for title in sheet.titles if title_key(title) in COLUMNS[role]} - {*classes}
    titles = ["" if title in rivals else title for title in sheet.titles]
    if column is not None:
        titles[column] = COLUMNS[role][0]
    return dataclasses.replace(sheet, titles=titles)


def _labels_of(side: Sheet | Labelled, options: LabelOptions) -> Labelled:
    """It may have no clips, as when nothing was detected."""
    if isinstance(side, Labelled):
        return side
    problems: list[Problem] = []
    labels = assemble(side.path, {side.path.name: sheet_labels(side, options, problems)}, options, problems)
    raise_errors(problems)
    return Labelled(side.path, labels.table, summaries(problems))


def read_reference(path: Path, kind: Kind | None, options: LabelOptions) -> tuple[Kind, Labelled | None]:
    """What kind of scores the truth calls for, and its labels. Directions are read with their outputs."""
    if kind == "directions" or (kind is None and path.is_dir() and _holds_directions(path)):
        return "directions", None
    side = _open(path, options)
    if kind is None and isinstance(side, Sheet):
        if side.has([SELD_LABEL_COLUMN]):
            return "directions", None
        has_presence = any(title.lower().endswith("presence") for title in side.titles)
        if has_presence and side.has([SONYC_ANNOTATOR_COLUMN]):
            kind = "urban tags"
    if kind == "urban tags":
        return kind, _verified_urban_tags(side)

    labelled = _labels_of(side, options)
    table = labelled.table
    has_one_each = bool((table.targets[table.annotated].sum(1) == 1).all())
    if kind == "scenes" and not has_one_each:
        raise InputError(f"{path} must give each recording one scene label")
    if kind in (None, "events") and table.events is not None:
        return "events", labelled
    if kind == "scenes" or (kind is None and has_one_each):
        return "scenes", labelled
    return "tags", labelled  # task 4's weak labels too


def _holds_directions(folder: Path) -> bool:
    names = (name for name in os.listdir(folder) if not name.startswith("."))
    # A README may be among them.
    for name in heapq.nsmallest(3, (name for name in names if name.lower().endswith(_TABLE_SUFFIXES))):
        with contextlib.suppress(InputError):
            return bool(read_sheet(folder / name, (), [SELD_LABEL_COLUMN]))
    return False


def _verified_urban_tags(side: Sheet | Labelled) -> Labelled:
    if isinstance(side, Labelled):
        raise InputError(f"task 5 needs its annotations.csv as the reference, not {side.path}")
    annotations = sonyc_annotations(side)
    filenames, truth = annotations.verified()
    if not filenames:
        raise InputError(f"{side.path} has no verified labels: annotator 0's, in the split 'validate'")
    table = ClipTable(filenames, annotations.tags, truth.astype(np.float32), np.ones(len(filenames), bool))
    return Labelled(side.path, table, [])


def _open_output(path: Path, options: LabelOptions, classes: Sequence[str] = ()) -> Sheet | Labelled:
    """Beside a column of predicted labels, any other labels are the truth, and are set aside."""
    side = _open(path, options, classes)
    if isinstance(side, Labelled):
        if path.is_dir() and any(map(_is_event_table, side.files)):
            remedy = f"for PSDS over its tables, pass {option('durations')}"
            raise InputError(f"{path} has no events.tsv; {remedy}")
        return side
    chosen = {role: options.column(side, role) for role in options.columns or ()}
    column = side.column(PREDICTED_COLUMNS)
    if column is not None and side.titles[column] not in classes:
        chosen.setdefault("label", column)
    for role, column in chosen.items():
        side = _with_role(side, column, role, classes)
    return side


def _is_event_table(file: LabelFile) -> bool:
    """Such tables in a folder are a system's events at several thresholds, not parts of one output."""
    if file.format != "sheet" or not file.has_times:
        return False
    names = {row.name for row in file.rows} - {""}
    return not all(LabelNames(file.path.name).is_named_after(name) for name in names)


def output_options(columns: Mapping[str, str] | None) -> LabelOptions:
    return dataclasses.replace(_OUTPUT_OPTIONS, columns={"verdict": "none", **(columns or {})})


def read_detections(path: Path, options: LabelOptions) -> Labelled:
    return _labels_of(_open_output(path, options), _OUTPUT_OPTIONS)


def read_output(path: Path, kind: Kind, classes: Sequence[str], options: LabelOptions) -> Output:
    """`path` is a system's file or folder, or the folder that `predict` wrote. `classes` are the truth's."""
    detections = None
    if kind == "events" and (path / "events.tsv").exists():
        detections = read_detections(path / "events.tsv", options)
        if not (path / "scores.csv").exists():
            return Output(detections.path, detections)
    if (detections or kind != "events") and (path / "scores.csv").exists():
        path /= "scores.csv"
    side = _open_output(path, options, classes)
    if isinstance(side, Sheet) and (detections or kind == "urban tags" or holds_scores(side, classes)):
        return Output(path, detections, score_table(side, classes))
    return Output(path, detections or _labels_of(side, _OUTPUT_OPTIONS))


def pair_direction_files(reference: Path, predictions: Path) -> list[tuple[str, Path, Path | None]]:
    """Each reference's name and file, and the output of that name if there is one."""
    references, outputs = (
        {path.name.lower().removesuffix(".gz").rpartition(".")[0]: path for path in tables_in(side)}
        for side in (reference, predictions)
    )
    if not reference.is_dir() and not predictions.is_dir():
        references = dict.fromkeys(outputs, reference)
    if not reference.is_dir():
        outputs = {name: outputs[name] for name in references if name in outputs} or outputs
    for name, path in outputs.items():
        if name not in references:
            raise InputError(f"{path} has no reference of its name in {reference}")
    return [(name, path, outputs.get(name)) for name, path in references.items()]
