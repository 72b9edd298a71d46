"""One recording's hits and mistakes. Each true label and each prediction is in exactly one of them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..data.clips import Events
from ..metrics.events import match_events
from ..metrics.verdicts import are_detected

# In place of a class. As indices they count from the end, so they come after the classes.
NOTHING, MISTIMED = -1, -2


class Mistake(NamedTuple):
    true: int  # a class, or NOTHING for a false alarm
    found: int  # another class, NOTHING for a miss, or MISTIMED
    true_score: float | None
    found_score: float | None
    span: tuple[float, float] | None = None  # seconds; None for the whole recording
    overlap: float = 0.0  # of a mistimed event with its detection, as a share of their union

    @property
    def severity(self) -> float:
        """From 0 to 1: how far the scores, or else the times, are from the truth."""
        if self.found == MISTIMED:
            return 1 - self.overlap
        if self.true_score is None:
            return self.found_score or 0.0
        if self.found_score is None:
            return 1 - self.true_score
        return (1 - self.true_score + self.found_score) / 2


def compare_tags(true: np.ndarray, found: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, list[Mistake]]:
    """The classes in both masks, and the mistakes. The weakest miss is taken for the strongest false tag."""

    def score(label: int) -> float | None:
        return None if label == NOTHING else scores.item(label)

    missed = sorted(np.flatnonzero(true & ~found).tolist(), key=scores.item)
    false = sorted(np.flatnonzero(found & ~true).tolist(), key=scores.item, reverse=True)
    pairs = itertools.zip_longest(missed, false, fillvalue=NOTHING)
    return np.flatnonzero(true & found), [
        Mistake(one, other, score(one), score(other)) for one, other in pairs
    ]


def compare_events(
    true: Events, found: Events, steps: np.ndarray, step_seconds: float, collar: float
) -> tuple[np.ndarray, list[Mistake]]:
    """The class of each hit, as `evaluate` counts them, and the mistakes, with their mean scores.

    An event that is not hit goes with the free detection that overlaps it most: one of its own class if there
    is any, else one of another.
    """
    hit, right, _ = match_events(true, found, collar)
    missed, false = _others_by_onset(true, hit), _others_by_onset(found, right)

    def score(events: Events, row: int) -> float:
        return _mean_score(events, row, steps, step_seconds)

    mistakes = []
    free = np.ones(len(missed.label), bool), np.ones(len(false.label), bool)
    for row, other, overlap in _overlapping(missed, false, *free):
        label, other_label = int(missed.label[row]), int(false.label[other])
        scores = score(missed, row), score(false, other)
        found_as = MISTIMED if label == other_label else other_label
        mistakes.append(Mistake(label, found_as, *scores, _span(missed, row), overlap))
    for row in np.flatnonzero(free[0]).tolist():
        mistakes.append(
            Mistake(int(missed.label[row]), NOTHING, score(missed, row), None, _span(missed, row))
        )
    for row in np.flatnonzero(free[1]).tolist():
        mistakes.append(Mistake(NOTHING, int(false.label[row]), None, score(false, row), _span(false, row)))
    return true.label[hit], mistakes


def compare_verdicts(
    accepted: Events, rejected: Events, found: Events, steps: np.ndarray, step_seconds: float
) -> tuple[np.ndarray, list[Mistake]]:
    """As `compare_events`, for a reviewed recording. Detections that nobody judged are in neither."""
    is_hit, is_false = (are_detected(own, found, steps.shape[1]) for own in (accepted, rejected))
    mistakes = []
    for row in np.flatnonzero(~is_hit).tolist():
        score = _mean_score(accepted, row, steps, step_seconds)
        mistakes.append(Mistake(int(accepted.label[row]), NOTHING, score, None, _span(accepted, row)))
    for row in np.flatnonzero(is_false).tolist():
        score = _mean_score(rejected, row, steps, step_seconds)
        mistakes.append(Mistake(NOTHING, int(rejected.label[row]), None, score, _span(rejected, row)))
    return accepted.label[is_hit], mistakes


def _mean_score(events: Events, row: int, steps: np.ndarray, step_seconds: float) -> float:
    first = min(int(events.onset[row] / step_seconds + 1e-6), len(steps) - 1)
    last = max(int(events.offset[row] / step_seconds - 1e-6), first)
    return float(steps[first : last + 1, events.label[row]].mean())


def _others_by_onset(events: Events, rows: np.ndarray) -> Events:
    others = np.delete(np.arange(len(events.label)), rows)
    return events.select(others[np.argsort(events.onset[others], kind="stable")])


def _span(events: Events, row: int) -> tuple[float, float]:
    return float(events.onset[row]), float(events.offset[row])


def _overlapping(
    true: Events, found: Events, free_true: np.ndarray, free_found: np.ndarray
) -> Iterator[tuple[int, int, float]]:
    """Rows that go together and their share of overlap. It takes them off the two masks."""
    firsts = np.searchsorted(np.maximum.accumulate(found.offset), true.onset, "right")
    ends = np.searchsorted(found.onset, true.offset)
    for same_class in (True, False):
        for row in np.flatnonzero(free_true & (firsts < ends)).tolist():
            near, (onset, offset) = slice(firsts[row], ends[row]), _span(true, row)
            shared = np.minimum(found.offset[near], offset) - np.maximum(found.onset[near], onset)
            union = np.maximum(found.offset[near], offset) - np.minimum(found.onset[near], onset)
            fits = free_found[near] & (found.offset[near] > onset)
            fits &= (found.label[near] == true.label[row]) == same_class
            if fits.any():
                best = int(np.where(fits, shared / union, -1).argmax())
                free_true[row] = free_found[near.start + best] = False
                yield row, near.start + best, float(shared[best] / union[best])
