"""Scores any system's output files: picks the metrics by the task, or by what the files hold."""

import contextlib
import heapq
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..._core.files import PathLike
from ...data.clips import ClipTable
from ...data.labels.rows import BlankLabels, LabelOptions
from ...data.sheets import Sheet, read_sheet
from ...errors import InputError
from ..events import COLLAR, DESED_CLASSES, SEGMENT
from ..figures import Report, note_on
from ..scenes import SCENE_CLASSES, UNKNOWN
from ..seld import seld_report
from .alignment import holds_scores, with_classes
from .inputs import Labelled, labels_of, read_output, read_side
from .scorers import TABLE_SUFFIXES, Comparison, tables_in
from .task_tables import (
    SELD_LABEL_COLUMN,
    SONYC_ANNOTATOR_COLUMN,
    read_seld_events,
    read_seld_output,
    sonyc_annotations,
)

# What each task scores, and the classes that a system may name even if the reference has none of them.
TASKS: dict[str, tuple[str, Sequence[str]]] = {
    "dcase2019-task1a": ("scenes", SCENE_CLASSES),
    "dcase2019-task1b": ("scenes", SCENE_CLASSES),
    "dcase2019-task1c": ("scenes", (*SCENE_CLASSES, UNKNOWN)),
    "dcase2019-task2": ("tags", ()),
    "dcase2019-task3": ("directions", ()),
    "dcase2019-task4": ("events", DESED_CLASSES),
    "dcase2019-task5": ("urban tags", ()),
    "dcase2018-task4": ("events", DESED_CLASSES),
}


def evaluate(
    reference: PathLike,
    predictions: PathLike,
    task: str | None = None,
    *,
    collar: float | None = None,
    segment: float | None = None,
    durations: PathLike | None = None,
    fold: int | str | None = None,
    extra_classes: Sequence[str] = (),
    skip_missing: bool = False,
    blank_labels: BlankLabels | None = None,
    columns: Mapping[str, str] | None = None,
    prediction_columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    sed_eval: bool = False,
) -> Report:
    """With `task`, the organisers' scorer is copied, quirks and all. Without it, the plain definitions apply.

    `reference` holds labels in any format of `read_labels`, which explains `columns` and `encoding`.
    `predictions` holds such labels or a table of scores, or is the folder that `predict` wrote. With
    `durations` it is a folder with the events at each threshold, and the result is PSDS. Task 3 has a file
    for each recording on both sides.
    """
    if task is not None and task not in TASKS:
        raise InputError(f"there is no task {task!r}; the tasks are {', '.join(TASKS)}")
    reference, predictions = Path(reference), Path(predictions)
    kind, task_classes = TASKS[task] if task else (None, ())
    event_flags = {"--collar": collar, "--segment": segment, "--official": sed_eval or None}

    options = LabelOptions(blank_labels, columns=columns, encoding=encoding)
    output_options = LabelOptions("unlabelled", columns=prediction_columns, encoding=None)

    is_seld_folder = not task and reference.is_dir() and _holds_directions(reference)
    sheet = None if kind == "directions" or is_seld_folder else read_side(reference, options)
    if sheet is None or (not task and isinstance(sheet, Sheet) and sheet.has([SELD_LABEL_COLUMN])):
        _refuse_flags(event_flags | {"--durations": durations, "--fold": fold}, "localisation")
        report = _directions(reference, predictions, official=bool(task))
    else:
        (_, table, notes, _), kind = _reference_labels(sheet, kind, options)
        wanted = table.annotated if fold is None else table.annotated & table.fold_mask(fold)
        if not wanted.any():
            raise InputError(f"{reference} has no labelled recording to score")
        classes = with_classes(with_classes(table.classes, task_classes), extra_classes)
        comparison = Comparison(table, wanted, classes, bool(task), skip_missing, notes)
        if kind != "events":
            _refuse_flags(event_flags | {"--durations": durations}, f"{reference}, which has no event times")
            report = _clips(comparison, predictions, output_options, kind, task)
        elif durations is not None:
            _refuse_flags(event_flags, "PSDS")
            report = comparison.psds(predictions, Path(durations), output_options)
        else:
            report = _events(comparison, predictions, output_options, collar, segment, sed_eval)
        report.settings = {"recordings": int(comparison.wanted.sum())} | report.settings
        report.notes = list(dict.fromkeys(comparison.notes + report.notes))
    report.settings = ({"task": task} if task else {}) | report.settings
    return report


def _refuse_flags(flags: Mapping[str, object], subject: str) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise InputError(f"{flag} does not apply to {subject}")


def _holds_directions(folder: Path) -> bool:
    names = (name for name in os.listdir(folder) if not name.startswith("."))
    # A README may be among them.
    for name in heapq.nsmallest(3, (name for name in names if name.lower().endswith(TABLE_SUFFIXES))):
        with contextlib.suppress(InputError):
            return bool(read_sheet(folder / name, (), [SELD_LABEL_COLUMN]))
    return False


def _reference_labels(
    sheet: Sheet | Labelled, kind: str | None, options: LabelOptions
) -> tuple[Labelled, str]:
    """The truth, and what kind of scores it calls for."""
    has_presence = isinstance(sheet, Sheet) and any(
        title.lower().endswith("presence") for title in sheet.titles
    )
    if kind == "urban tags" and isinstance(sheet, Labelled):
        raise InputError(f"task 5 needs its annotations.csv as the reference, not {sheet.path}")
    if isinstance(sheet, Sheet) and (
        kind == "urban tags" or (not kind and has_presence and sheet.has([SONYC_ANNOTATOR_COLUMN]))
    ):
        annotations = sonyc_annotations(sheet)
        filenames, truth = annotations.verified()
        if not filenames:
            raise InputError(
                f"{sheet.path} has no verified labels, which are annotator 0's in the split 'validate'"
            )
        annotated = np.ones(len(filenames), bool)
        table = ClipTable(filenames, annotations.tags, truth.astype(np.float32), annotated)
        return Labelled(sheet.path, table, []), "urban tags"

    labelled = labels_of(sheet, options)
    table = labelled.table
    one_each = bool((table.targets[table.annotated].sum(1) == 1).all())
    if kind == "scenes" and not one_each:
        raise InputError(f"{sheet.path} must give each recording one scene label")
    if kind == "events" and table.events is None:
        kind = "tags"  # task 4's weak labels
    return labelled, kind or ("events" if table.events is not None else "scenes" if one_each else "tags")


def _clips(
    comparison: Comparison, predictions: Path, options: LabelOptions, kind: str, task: str | None
) -> Report:
    path = predictions / "scores.csv" if (predictions / "scores.csv").exists() else predictions
    sheet = read_output(path, options, comparison.classes)
    if kind == "scenes":
        return comparison.scenes(
            sheet, by_device=task == "dcase2019-task1b", open_set=task == "dcase2019-task1c"
        )
    return (
        comparison.tags(sheet) if kind == "tags" or isinstance(sheet, Labelled) else comparison.sonyc(sheet)
    )


def _events(
    comparison: Comparison,
    predictions: Path,
    options: LabelOptions,
    collar: float | None,
    segment: float | None,
    sed_eval: bool,
) -> Report:
    tags = None
    scored: list[str] = []
    if (predictions / "events.tsv").exists():
        if (predictions / "scores.csv").exists():
            scores = read_output(predictions / "scores.csv", options, comparison.classes)
            tags, scored = comparison.event_tags(scores) if isinstance(scores, Sheet) else (None, [])
        predictions /= "events.tsv"
    sheet = read_output(predictions, options, comparison.classes)
    if not tags and isinstance(sheet, Sheet) and holds_scores(sheet, comparison.reference.classes):
        flags = {"--collar": collar, "--segment": segment, "--official": sed_eval or None}
        _refuse_flags(flags, f"{predictions}, which has no events")
        return comparison.event_tags(sheet)[0]
    if not tags and comparison.skip_missing and not (isinstance(sheet, Labelled) and sheet.per_recording):
        raise InputError(
            f"--skip-missing needs predict's folder: {predictions} does not say which recordings were scored"
        )
    collar, segment = COLLAR if collar is None else collar, SEGMENT if segment is None else segment
    report = comparison.events(sheet, scored, collar, segment, sed_eval)
    if comparison.official and (collar, segment) != (COLLAR, SEGMENT):
        report.notes.append(f"The challenge's collar is {COLLAR:g} s and its segments are {SEGMENT:g} s")
    return report | tags if tags else report


def _directions(reference: Path, predictions: Path, official: bool) -> Report:
    """Scores the recordings that have an output file, as the organisers do for one fold."""
    references, outputs = (
        {path.name.lower().removesuffix(".gz").rpartition(".")[0]: path for path in paths}
        for paths in (tables_in(side) if side.is_dir() else [side] for side in (reference, predictions))
    )
    if not reference.is_dir() and not predictions.is_dir():
        references = dict.fromkeys(outputs, reference)
    if not reference.is_dir():
        outputs = {name: outputs[name] for name in references if name in outputs} or outputs
    for name, path in outputs.items():
        if name not in references:
            raise InputError(f"{path} has no reference of its name in {reference}")
    report = seld_report(
        [read_seld_events(references[name]) for name in outputs],
        list(map(read_seld_output, outputs.values())),
        official,
    )
    unscored = np.array([name not in outputs for name in references])
    report.notes += note_on(list(references), unscored, "References without an output file were left out")
    return report
