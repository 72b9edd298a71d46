"""Scores any system's output files: picks the metrics by the task, or by what the files hold."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..._core.files import PathLike
from ...data.labels.rows import BlankLabels, LabelOptions
from ...data.labels.subsets import other_classes
from ...decoding.kept_scores import has_kept_scores
from ...errors import InputError, option
from ..challenge import TASKS
from ..events import COLLAR, SEGMENT
from ..figures import Report, note_on
from ..seld import seld_report
from .alignment import Truth, align_durations
from .frame_scores import holds_frame_scores, score_frames
from .inputs import (
    output_options,
    pair_direction_files,
    read_detections,
    read_output,
    read_reference,
    tables_in,
)
from .name_matching import with_classes
from .run_collar import noted_collar
from .scorers import (
    accounted,
    score_events,
    score_psds,
    score_scenes,
    score_tags,
    score_urban_tags,
    score_verdicts,
)
from .task_tables import read_durations, read_seld_events, read_seld_output


def evaluate(
    reference: PathLike,
    predictions: PathLike,
    task: str | None = None,
    *,
    collar: float | None = None,
    segment: float | None = None,
    durations: PathLike | None = None,
    fold: int | str | None = None,
    classes: str | Sequence[str] | None = None,
    extra_classes: Sequence[str] = (),
    skip_missing: bool = False,
    blank_labels: BlankLabels | None = None,
    columns: Mapping[str, str] | None = None,
    prediction_columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    worksheet: str | None = None,
    accept_guesses: bool = False,
    unreviewed: BlankLabels | None = None,
    sed_eval: bool = False,
) -> Report:
    """Compares a system's output with the true labels.

    Args:
        reference: The true labels, in any format of `read_labels`, or the metadata of DCASE 2019 task 3 or 5.
        predictions: The folder that `predict` wrote, labels in any format, or a table with a column of
            scores for each class. Task 3 has a file for each recording. Scores over time give PSDS over
            all thresholds: those that `predict` kept, or a folder of tables in sed_scores_eval's layout.
        task: A DCASE task, such as `"dcase2019-task4"`. Its organisers' scorer is then copied, quirks and
            all. Without it, the plain definitions apply.
        collar: The seconds by which an onset may be off. The default is that of the run that wrote
            `predictions`. With `task`, or for other files, it is 0.2.
        segment: The seconds in a segment. The default is 1.
        durations: A table of the recordings' lengths. The result is then PSDS, and `predictions` holds
            scores over time, or is a folder with the events at each threshold.
        fold: The only fold of the reference that is scored.
        classes: The only classes of the reference that are scored. The recordings of the others stay, and
            false alarms on them count.
        extra_classes: Classes that the system knows and the reference lacks.
        skip_missing: Leaves out the reference's recordings that the system did not score.
        blank_labels: What an empty label in the reference means, as in `read_labels`.
        columns: The titles of the reference's columns by role, as in `read_labels`.
        prediction_columns: The same for the predictions.
        encoding: That of the reference, if it is not UTF-8.
        worksheet: The reference's, if it is a workbook with several.
        accept_guesses: Takes a reference that a model wrote as true.
        unreviewed: What lies around the reference's rows with verdicts, as in `read_labels`.
        sed_eval: Adds sed_eval's own report on the events.

    Returns:
        The `metrics` and `per_class` figures, with the `settings` that gave them and `notes`.

    Example:
        ```python
        report = evaluate("run/validation.tsv", "found")
        print(report.metrics["event_f1_macro"])
        ```
    """
    if task is not None and task not in TASKS:
        raise InputError(f"there is no task {task!r}; the tasks are {', '.join(TASKS)}")
    scoring, official = TASKS.get(task or ""), task is not None
    reference, predictions = Path(reference), Path(predictions)
    options = LabelOptions(
        blank_labels,
        columns=columns,
        encoding=encoding,
        worksheet=worksheet,
        accept_guesses=accept_guesses,
        unreviewed=unreviewed,
    )
    their_options = output_options(prediction_columns)
    event_options = {"collar": collar, "segment": segment, "sed_eval": sed_eval or None}

    kind, labels = read_reference(reference, scoring.kind if scoring else None, options)
    if labels is None:
        _refuse_given(
            event_options | {"durations": durations, "fold": fold, "classes": classes}, "localisation"
        )
        return _named(task, _score_directions(reference, predictions, official))
    table, notes = labels.table, labels.notes
    if classes is not None:
        if official:
            raise InputError(f"{option('classes')} does not apply to a task, whose classes are fixed")
        table = table.without_classes(other_classes(classes, table.classes, reference))
        if kind == "scenes" and not table.single_label:
            kind = "tags"
    has_verdicts_only = table.reviewed.any() and not table.annotated.any()
    wanted = table.reviewed if has_verdicts_only else table.annotated
    notes = notes + note_on(table.filenames, table.reviewed & ~wanted, "Reviewed recordings were left out")
    if fold is not None:
        wanted = wanted & table.fold_mask(fold)
    if not wanted.any():
        raise InputError(f"{reference} has no labelled recording to score")
    names = with_classes(with_classes(table.classes, scoring.classes if scoring else ()), extra_classes)
    truth = Truth(table, wanted, names, skip_missing, notes)
    if kind != "events":
        _refuse_given(event_options | {"durations": durations}, f"{reference}, which has no event times")

    if has_verdicts_only:
        _refuse_given(event_options | {"durations": durations, "task": task}, "reviewed detections")
        return score_verdicts(truth, read_output(predictions, kind, table.classes, their_options))
    has_tables = kind == "events" and holds_frame_scores(predictions, truth.classes)
    if has_tables or (durations is not None and has_kept_scores(predictions)):
        _refuse_given(event_options | {"task": task}, "PSDS over all thresholds")
        lengths = None
        if durations is not None:
            truth, lengths = align_durations(truth, read_durations(durations), Path(durations))
        return accounted(*score_frames(truth, predictions, lengths))
    if durations is not None:
        _refuse_given(event_options, "PSDS")
        outputs = [read_detections(path, their_options) for path in tables_in(predictions)]
        truth, seconds = align_durations(truth, read_durations(durations), Path(durations))
        return _named(task, score_psds(truth, outputs, seconds, official))
    output = read_output(predictions, kind, table.classes, their_options)
    if kind == "scenes":
        return _named(task, score_scenes(truth, output, scoring))
    if kind == "tags":
        return _named(task, score_tags(truth, output, official))
    if kind == "urban tags":
        return _named(task, score_urban_tags(truth, output, official))
    if output.labels is None:
        _refuse_given(event_options, f"{predictions}, which has no events")
    if collar is None and not official:
        collar = noted_collar(predictions)
    collar, segment = COLLAR if collar is None else collar, SEGMENT if segment is None else segment
    report = score_events(truth, output, official, collar, segment, sed_eval)
    if has_kept_scores(predictions) and not official:
        report |= score_frames(truth, predictions)[1]
    return _named(task, report)


def _refuse_given(options: Mapping[str, object], subject: str) -> None:
    for keyword, value in options.items():
        if value is not None:
            raise InputError(f"{option(keyword)} does not apply to {subject}")


def _named(task: str | None, report: Report) -> Report:
    return dataclasses.replace(report, settings={"task": task} | report.settings) if task else report


def _score_directions(reference: Path, predictions: Path, official: bool) -> Report:
    """Scores the recordings that have an output file, as the organisers do for one fold."""
    pairs = pair_direction_files(reference, predictions)
    true = [read_seld_events(path) for _, path, output in pairs if output]
    found = [read_seld_output(output) for _, _, output in pairs if output]
    unscored = np.array([output is None for _, _, output in pairs])
    notes = note_on([pair[0] for pair in pairs], unscored, "References without an output file were left out")
    return seld_report(true, found, official) | Report("plain", {}, notes=notes)
