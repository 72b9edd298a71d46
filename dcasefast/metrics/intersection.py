"""Intersection-based scores: F1 at one threshold, and the polyphonic sound detection score over many."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..data.clips import Events
from ..errors import InputError
from .events import DetectionScores
from .figures import Report, by_class, note_on, ratio, rules_name
from .intervals import (
    ROUNDING,
    checked_events,
    expand_ranges,
    merge_overlaps,
    sort_key,
    tracks,
)


class Scenario(NamedTuple):
    dtc: float  # the share of a detection that must lie on references of its class
    gtc: float  # the share of a reference that such detections must cover
    cttc: float = 0.3  # the share of a false alarm on another class that makes it a cross-trigger
    alpha_ct: float = 0.0  # the weight of cross-triggers
    alpha_st: float = 1.0  # the weight of the spread between classes
    max_false_per_hour: float = 100.0


SCENARIO_1 = Scenario(dtc=0.7, gtc=0.7)
SCENARIO_2 = Scenario(dtc=0.1, gtc=0.1, alpha_ct=0.5)
_F1_SHARE = 0.5


def disjoint(events: Events, num_classes: int, name: str) -> Events:
    events = checked_events(events, num_classes, name)
    return merge_overlaps(events.select(events.offset > events.onset), num_classes)


def _is_covered(
    events: Events, group: np.ndarray, by: Events, by_group: np.ndarray, share: float
) -> np.ndarray:
    """Whether the sorted, disjoint events `by` cover a share of each event of their group."""
    row, other = expand_ranges(
        np.searchsorted(sort_key(by_group, by.offset), sort_key(group, events.onset), "right"),
        np.searchsorted(sort_key(by_group, by.onset), sort_key(group, events.offset)),
    )
    overlap = np.minimum(events.offset[row], by.offset[other]) - np.maximum(
        events.onset[row], by.onset[other]
    )
    seconds = np.bincount(row, overlap, len(group))
    return (seconds > 0) & (seconds + ROUNDING >= share * (events.offset - events.onset))


def _judge(
    reference: Events, detections: Events, num_classes: int, dtc: float, gtc: float
) -> tuple[np.ndarray, Events]:
    """How many references of each class were found, and the false alarms."""
    true_track, track = tracks(reference, num_classes), tracks(detections, num_classes)
    right = _is_covered(detections, track, reference, true_track, dtc)
    found = _is_covered(reference, true_track, detections.select(right), track[right], gtc)
    return np.bincount(reference.label[found], minlength=num_classes), detections.select(~right)


def intersection_scores(
    reference: Events, detections: Events, num_classes: int, dtc: float = _F1_SHARE, gtc: float = _F1_SHARE
) -> DetectionScores:
    """Counts found references and false alarms by PSDS's criteria, at one threshold.

    Args:
        reference: The true events.
        detections: A system's events, with clips and classes numbered as in `reference`.
        num_classes: How many classes there are.
        dtc: The share of a detection that must lie on references of its class.
        gtc: The share of a reference that such detections must cover.

    Returns:
        The counts for each class, with `f1`, `macro_f1`, `micro_f1` and the error rates.

    Example:
        ```python
        intersection_scores(true, found, num_classes=10).macro_f1
        ```
    """
    reference = disjoint(reference, num_classes, "reference")
    hits, false = _judge(reference, disjoint(detections, num_classes, "detections"), num_classes, dtc, gtc)
    references, false_alarms = (
        np.bincount(events.label, minlength=num_classes) for events in (reference, false)
    )
    return DetectionScores(hits, references, hits + false_alarms)


def _cross_triggers_per_hour(
    reference: Events, false: Events, num_classes: int, cttc: float, official: bool
) -> np.ndarray:
    """Each class's mean, over the other classes, of its false alarms per hour of their events."""
    rates, present = np.zeros(num_classes), np.unique(reference.label)
    for label in present:
        other = reference.select(reference.label == label)
        triggered = _is_covered(false, false.clip, other, other.clip, cttc) & (false.label != label)
        hours = np.sum(other.offset - other.onset) / 3600
        rates += np.bincount(false.label[triggered], minlength=num_classes) / hours
    # Before version 0.5, psds_eval counted a class's own zero in the mean. DCASE 2021's figures do too.
    return rates / (len(present) if official else max(len(present) - 1, 1))


def psds(
    reference: Events,
    operating_points: Iterable[Events],
    num_classes: int,
    total_seconds: float,
    scenario: Scenario = SCENARIO_1,
    official: bool = False,
) -> float:
    """The polyphonic sound detection score. Classes without reference events are left out.

    Args:
        reference: The true events.
        operating_points: The detections at each threshold.
        num_classes: How many classes there are.
        total_seconds: The length of all the audio.
        scenario: The criteria and weights: `SCENARIO_1`, `SCENARIO_2` or a `Scenario` of your own.
        official: Averages cross-triggers over all classes, as DCASE 2021 did, and not only over the others.

    Returns:
        The score, from 0 to 1. It is NaN if there is no reference event.

    Example:
        ```python
        psds(true, [strict, lenient], num_classes=10, total_seconds=3600, scenario=SCENARIO_2)
        ```
    """
    check_seconds(total_seconds)
    reference = disjoint(reference, num_classes, "reference")
    references = np.bincount(reference.label, minlength=num_classes)
    if not references.any():
        return math.nan
    recalls, rates = [np.zeros(num_classes)], [np.zeros(num_classes)]
    for detections in operating_points:
        detections = disjoint(detections, num_classes, "detections")
        hits, false = _judge(reference, detections, num_classes, scenario.dtc, scenario.gtc)
        recalls.append(ratio(hits, references))
        rates.append(np.bincount(false.label, minlength=num_classes) * 3600 / total_seconds)
        if scenario.alpha_ct:
            cross_triggers = _cross_triggers_per_hour(reference, false, num_classes, scenario.cttc, official)
            rates[-1] += scenario.alpha_ct * cross_triggers
    return area(list(np.array(rates).T[references > 0]), list(np.array(recalls).T[references > 0]), scenario)


def check_seconds(total_seconds: float) -> None:
    if not 0 < total_seconds < math.inf:
        raise InputError(f"PSDS needs the total length of the audio, got {total_seconds:g} s")


def area(rates: Sequence[np.ndarray], recalls: Sequence[np.ndarray], scenario: Scenario) -> float:
    """Each class's curve is the best recall at no more than each rate. There is an array for each class."""
    limit = scenario.max_false_per_hour
    corners = []
    for rate, recall in zip(rates, recalls, strict=True):
        order = np.flatnonzero(rate < limit)
        order = order[np.argsort(rate[order])]
        best = np.maximum.accumulate(recall[order])
        rises = np.diff(best, prepend=-1) > 0
        corners.append((rate[order][rises], best[rises]))
    steps = np.unique(np.concatenate([rate for rate, _ in corners]))
    total, squares = np.zeros((2, len(steps)))
    for rate, best in corners:
        curve = best[np.searchsorted(rate, steps, "right") - 1]
        total += curve
        squares += curve**2
    mean = total / len(rates)
    spread = np.sqrt(np.maximum(squares / len(rates) - mean**2, 0))
    return float(np.maximum(mean - scenario.alpha_st * spread, 0) @ np.diff(steps, append=limit) / limit)


def merge_notes(reference: Events, detections: Iterable[Events], num_classes: int) -> list[str]:
    true, *found = (
        len(events.clip) - len(disjoint(events, num_classes, "events").clip)
        for events in (reference, *detections)
    )
    note = (
        f"For intersection-based scores, {true} reference events and {sum(found)} detections were merged "
        "into one of their class that they overlap or touch, or dropped for having no length"
    )
    return [note] if true or any(found) else []


def intersection_report(reference: Events, detections: Events, classes: Sequence[str]) -> Report:
    scores = intersection_scores(reference, detections, len(classes))
    return Report(
        "plain",
        {"intersection_f1_macro": scores.macro_f1},
        by_class(classes, intersection_f1=scores.f1),
        {"intersection_share": _F1_SHARE},
        merge_notes(reference, [detections], len(classes)),
    )


def psds_report(
    reference: Events,
    operating_points: Sequence[Events],
    classes: Sequence[str],
    durations: np.ndarray,
    official: bool = False,
) -> Report:
    """PSDS in the two scenarios of DCASE 2021 task 4.

    Args:
        reference: The true events.
        operating_points: The detections at each threshold.
        classes: The classes' names.
        durations: Each clip's length in seconds.
        official: Averages cross-triggers over all classes, as DCASE 2021 did, and not only over the others.

    Returns:
        A report with `psds_1` and `psds_2`.

    Example:
        ```python
        psds_report(true, [strict, lenient], ["cat", "dog"], np.full(100, 10.0)).metrics
        ```
    """
    if official:  # psds_eval sees no false alarm in the padding after a short clip
        operating_points = [found.select(found.onset < durations[found.clip]) for found in operating_points]
    seconds = float(np.sum(durations))

    def score(scenario: Scenario, official: bool) -> float:
        return psds(reference, operating_points, len(classes), seconds, scenario, official)

    other_rule = "only the other classes, as defined" if official else "all classes, as in DCASE 2021"
    absent = ~np.isin(np.arange(len(classes)), reference.label)
    return Report(
        rules_name(official),
        {"psds_1": score(SCENARIO_1, official), "psds_2": score(SCENARIO_2, official)},
        settings={"operating_points": len(operating_points), "hours": seconds / 3600},
        notes=[
            f"PSDS is over a grid of {len(operating_points)} thresholds, not over all thresholds",
            f"PSDS 2 is {score(SCENARIO_2, not official):.4f} with cross-triggers averaged over {other_rule}",
            *merge_notes(reference, operating_points, len(classes)),
            *note_on(classes, absent, "Classes without reference events are left out of PSDS"),
        ],
    )
