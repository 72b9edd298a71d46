"""A function for each kind of task, from the truth and a system's output to the report."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...errors import InputError, option
from ..challenge import TaskScoring
from ..events import COLLAR, SEGMENT, event_report
from ..figures import Report, note_on, some_of
from ..intersection import intersection_report, psds_report
from ..scenes import device_of, scene_report
from ..sed_eval_report import sed_eval_report
from ..sonyc import level_of, sonyc_report
from ..tagging import tag_report
from ..verdicts import verdict_report
from .alignment import AlignedScores, Truth, align_choices, align_events, align_scores
from .inputs import Labelled, Output
from .name_matching import with_classes
from .score_table import ScoreTable


def accounted(truth: Truth, report: Report) -> Report:
    """The report, with how many recordings it covers and what was left out."""
    return Report(report.rules, {}, {}, {"recordings": int(truth.wanted.sum())}, truth.notes) | report


def _scores_of(output: Output) -> ScoreTable:
    if output.scores is None:
        raise InputError(f"{output.path} holds labels; tags need a column of scores for each class")
    return output.scores


def _complete_scores(truth: Truth, output: Output) -> AlignedScores:
    aligned = align_scores(truth, _scores_of(output))
    if absent := [aligned.classes[index] for index in np.flatnonzero(np.isnan(aligned.scores[0]))]:
        raise InputError(f"{output.path} has no column for the reference's class {some_of(absent)}")
    return aligned


def score_tags(truth: Truth, output: Output, official: bool) -> Report:
    truth, classes, targets, scores = _complete_scores(truth, output)
    return accounted(truth, tag_report(targets, scores, classes, official))


def score_scenes(truth: Truth, output: Output, task: TaskScoring | None) -> Report:
    """Accuracy of one label for each clip, or of the best of its scores."""
    if output.labels:
        truth, classes, targets, scores = align_choices(truth, output.labels)
    else:
        truth, classes, targets, scores = _complete_scores(truth, output)
    devices = None
    if task and task.by_device:
        devices = [device_of(name) for name in truth.table.select(truth.wanted).filenames]
    true, chosen = ([classes[label] for label in side.argmax(1)] for side in (targets, scores))
    report = scene_report(true, chosen, devices, bool(task and task.open_set), official=bool(task))
    if output.scores and not task:
        report |= tag_report(targets, scores, classes)
    return accounted(truth, report)


def score_urban_tags(truth: Truth, output: Output, official: bool) -> Report:
    table = _scores_of(output)
    truth, _, targets, scores = align_scores(truth, table)
    if official and not truth.skip_missing and len(table.filenames) > len(scores):
        raise InputError(
            f"{table.path} has {len(table.filenames)} recordings, but task 5 takes only the "
            f"{len(scores)} verified ones; pass {option('skip_missing', True)} to score those"
        )
    tags = truth.table.classes
    absent, levels = np.isnan(scores[0, : len(tags)]), np.array([level_of(tag) for tag in tags])
    is_scored = np.isin(levels, levels[~absent])
    truth = truth.noting(note_on(tags, absent & is_scored, "Tags without a column score 0"))
    columns = np.flatnonzero(is_scored)
    scores = np.where(absent[columns], 0, scores[:, columns])
    scorer = sonyc_report if official else tag_report
    return accounted(truth, scorer(targets[:, columns], scores, [tags[index] for index in columns]))


def _detectors_tags(truth: Truth, table: ScoreTable, official: bool) -> tuple[Truth, Report]:
    wanted = truth.wanted
    truth = dataclasses.replace(truth, skip_missing=truth.skip_missing or official)
    truth, classes, targets, scores = align_scores(truth, table)
    if official:  # the organisers count the events of a clip that a system lacks as missed
        truth = dataclasses.replace(truth, wanted=wanted)
    absent = np.isnan(scores[0])
    truth = truth.noting(note_on(classes, absent, "Classes without a column get the lowest score"))
    report = tag_report(targets, np.where(absent, -np.inf, scores), classes, official)
    return dataclasses.replace(truth, classes=with_classes(truth.classes, classes)), report


def score_events(
    truth: Truth, output: Output, official: bool, collar: float, segment: float, sed_eval: bool
) -> Report:
    """The figures of a detector's events, and of its clip scores, as far as it gave each."""
    tags = Report("plain", {})
    if output.scores:
        truth, tags = _detectors_tags(truth, output.scores, official)
    if output.labels is None:
        return accounted(truth, tags)
    if truth.skip_missing and not output.scores and not output.labels.per_recording:
        raise InputError(
            f"{option('skip_missing', True)} needs predict's folder: {output.path} does not say which "
            "recordings were scored"
        )
    truth, detections = align_events(truth, output.labels, output.scores.filenames if output.scores else ())
    true, found = truth.on_wanted(truth.table.events), truth.on_wanted(detections)
    report = event_report(true, found, truth.classes, collar, segment, official)
    report |= intersection_report(true, found, truth.classes)
    if official and (collar, segment) != (COLLAR, SEGMENT):
        note = f"The challenge's collar is {COLLAR:g} s and its segments are {SEGMENT:g} s"
        report |= Report("official", {}, notes=[note])
    report = accounted(truth, report | tags)
    if not sed_eval:
        return report
    text = sed_eval_report(true, found, truth.classes, int(truth.wanted.sum()), collar, segment)
    return dataclasses.replace(report, sed_eval_report=text)


def score_verdicts(truth: Truth, output: Output) -> Report:
    """The reference is a sheet of reviewed detections, which need not have every class of the system."""
    if output.labels is None:
        raise InputError(f"{output.path} has no events to compare with the reviewed detections")
    if output.scores:
        truth, rows = truth.rows_of(output.scores.filenames, output.scores.path)
        truth, _ = truth.narrowed_to(rows, output.scores.path)
    truth = dataclasses.replace(truth, classes=with_classes(truth.classes, output.labels.table.classes))
    truth, detections = align_events(truth, output.labels, output.scores.filenames if output.scores else ())
    accepted, rejected, found = map(truth.on_wanted, (truth.table.events, truth.table.rejected, detections))
    return accounted(truth, verdict_report(accepted, rejected, found, truth.classes))


def score_psds(truth: Truth, outputs: Sequence[Labelled], seconds: np.ndarray, official: bool) -> Report:
    """`outputs` are the detections at each threshold."""
    points = []
    for output in outputs:
        truth, detections = align_events(truth, output)
        points.append(detections)
    true, found = truth.on_wanted(truth.table.events), list(map(truth.on_wanted, points))
    return accounted(truth, psds_report(true, found, truth.classes, seconds[truth.wanted], official))
