"""Detections against a reviewer's verdicts. What nobody reviewed is neither right nor wrong."""

import numpy as np

from ..data.clips import ClipTable, Events
from .events import COLLAR, DetectionScores, event_scores
from .figures import Report, by_class
from .intervals import ROUNDING, expand_ranges, sort_key, tracks

# A detection that only spills over from the next stretch does not count.
_LEAST_SHARE = 0.5


def are_detected(stretches: Events, detections: Events, num_classes: int) -> np.ndarray:
    """Whether each stretch overlaps a detection of its class by at least half of the shorter of the two."""
    detections = detections.select(np.argsort(sort_key(tracks(detections, num_classes), detections.onset)))
    theirs, own = tracks(detections, num_classes), tracks(stretches, num_classes)
    reach = np.maximum.accumulate(sort_key(theirs, detections.offset))
    rows, others = expand_ranges(
        np.searchsorted(reach, sort_key(own, stretches.onset)),
        np.searchsorted(sort_key(theirs, detections.onset), sort_key(own, stretches.offset), "right"),
    )
    one, other = stretches.select(rows), detections.select(others)
    shared = np.minimum(one.offset, other.offset) - np.maximum(one.onset, other.onset)
    shorter = np.minimum(one.offset - one.onset, other.offset - other.onset)
    return np.isin(np.arange(len(own)), rows[shared >= _LEAST_SHARE * shorter - ROUNDING])


def verdict_scores(accepted: Events, rejected: Events, detections: Events, classes: int) -> DetectionScores:
    """An accepted stretch is a hit or a miss, and a rejected one that is detected is a false alarm."""
    hits, false_alarms = (
        np.bincount(own.label[are_detected(own, detections, classes)], minlength=classes)
        for own in (accepted, rejected)
    )
    return DetectionScores(hits, np.bincount(accepted.label, minlength=classes), hits + false_alarms)


def table_scores(table: ClipTable, detections: Events, collar: float = COLLAR) -> DetectionScores:
    """The counts of a table with times: events on its annotated clips, and verdicts on the others."""
    assert table.events is not None
    classes = len(table.classes)
    if table.rejected is None:
        return event_scores(table.events, detections, classes, collar)
    true, found = (events.select(table.annotated[events.clip]) for events in (table.events, detections))
    timed = event_scores(true, found, classes, collar)
    judged = verdict_scores(table.accepted, table.rejected, detections, classes)
    return DetectionScores(
        timed.hits + judged.hits, timed.references + judged.references, timed.detections + judged.detections
    )


def verdict_report(accepted: Events, rejected: Events, detections: Events, classes: list[str]) -> Report:
    scores = verdict_scores(accepted, rejected, detections, len(classes))
    per_class = by_class(
        classes,
        accepted=scores.references,
        rejected=np.bincount(rejected.label, minlength=len(classes)),
        verdict_precision=scores.precision,
        verdict_recall=scores.recall,
        verdict_f1=scores.f1,
    )
    note = "The reference is reviewed detections: only those stretches count, and no sound that was missed"
    metrics = {"verdict_f1_macro": scores.macro_f1, "verdict_f1_micro": scores.micro_f1}
    return Report("plain", metrics, per_class, notes=[note])
