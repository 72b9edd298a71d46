"""Scores, and readers for the files that they compare. Nothing here imports torch."""

from ..data.clips import Events
from .challenge import TASKS
from .evaluation.evaluator import evaluate
from .evaluation.task_tables import (
    SonycAnnotations,
    read_durations,
    read_seld_events,
    read_seld_output,
    read_sonyc_annotations,
    read_sonyc_taxonomy,
)
from .events import DESED_CLASSES, DetectionScores, event_report, event_scores, segment_scores
from .figures import Report
from .intersection import SCENARIO_1, SCENARIO_2, Scenario, intersection_scores, psds, psds_report
from .scenes import SCENE_CLASSES, device_of, scene_report
from .seld import SELD_CLASSES, SeldEvents, seld_report
from .sonyc import sonyc_report
from .tagging import Lwlrap, average_precision, lwlrap, tag_report
from .threshold_free import psds_from_scores

__all__ = [
    "DESED_CLASSES",
    "SCENARIO_1",
    "SCENARIO_2",
    "SCENE_CLASSES",
    "SELD_CLASSES",
    "TASKS",
    "DetectionScores",
    "Events",
    "Lwlrap",
    "Report",
    "Scenario",
    "SeldEvents",
    "SonycAnnotations",
    "average_precision",
    "device_of",
    "evaluate",
    "event_report",
    "event_scores",
    "intersection_scores",
    "lwlrap",
    "psds",
    "psds_from_scores",
    "psds_report",
    "read_durations",
    "read_seld_events",
    "read_seld_output",
    "read_sonyc_annotations",
    "read_sonyc_taxonomy",
    "scene_report",
    "segment_scores",
    "seld_report",
    "sonyc_report",
    "tag_report",
]
