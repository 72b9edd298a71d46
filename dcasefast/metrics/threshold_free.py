"""PSDS over every threshold, from scores over time.

As the threshold falls, detections appear and merge. Each one that ever exists spans the steps around its
lowest score, so there is at most one for each step. Each is judged once, and counts from that score down to
the higher of its two neighbours', where it becomes part of a longer one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..data.clips import Events
from ..errors import InputError
from .figures import Report, note_on
from .intersection import SCENARIO_1, SCENARIO_2, Scenario, area, check_seconds, disjoint, merge_notes
from .intervals import expand_ranges

# sed_scores_eval rounds seconds to this many before it compares them.
_DECIMALS = 6
_BATCH_STEPS, _BATCH_SCORES = 1 << 15, 1 << 22


class Batch(NamedTuple):
    """The scores of some clips."""

    clips: np.ndarray  # their numbers in the reference
    times: Sequence[np.ndarray]  # for each, the start of every step and the end of the last
    lines: Iterable[tuple[int, np.ndarray]]  # a class, and its scores in one clip after another


class _Track:
    """One class's reference events in a batch, on a clock that runs on through the clips."""

    def __init__(self, onset: np.ndarray, offset: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        self.onset, self.offset = onset, offset
        self.clip_bounds = np.unique(starts), np.unique(ends)  # of the clips that have any
        self._times = np.c_[onset, offset].ravel()
        self._sums = np.cumsum(np.c_[np.zeros_like(onset), offset - onset])

    def covered(self, onset: np.ndarray, offset: np.ndarray) -> np.ndarray:
        if not len(self.onset):
            return np.zeros_like(onset)
        return np.interp(offset, self._times, self._sums) - np.interp(onset, self._times, self._sums)


class _Detections(NamedTuple):
    """All that any threshold gives, by the place of their lowest score."""

    onset: np.ndarray
    offset: np.ndarray
    place: np.ndarray
    merges_at: np.ndarray  # the place of the score at which it ends
    scores: np.ndarray  # at each place, with -inf after each clip

    def changes(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The thresholds at which the sum of the weights of those that exist changes, and by how much."""
        change = -np.bincount(self.merges_at, weights, len(self.scores))
        change[self.place] += weights
        places = np.flatnonzero((change != 0) & (self.scores > -np.inf))
        return self.scores[places], change[places]


class _Tally:
    """A count that changes as the threshold falls."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray]] = [(np.empty(0), np.empty(0))]

    def add(self, thresholds: np.ndarray, changes: np.ndarray) -> None:
        self._parts.append((thresholds, changes))
        if sum(len(own) for own, _ in self._parts[1:]) > max(len(self._parts[0][0]), _BATCH_STEPS):
            self.thresholds()

    def thresholds(self) -> np.ndarray:
        """Where it changes, rising. Equal ones become one, so kept scores give no more than their levels."""
        thresholds, changes = map(np.concatenate, zip(*self._parts, strict=True))
        thresholds, positions = np.unique(thresholds, return_inverse=True)
        self._parts = [(thresholds, np.bincount(positions, changes))]
        return thresholds

    def at(self, thresholds: np.ndarray) -> np.ndarray:
        """After `thresholds`: the count at each."""
        ((own, changes),) = self._parts
        return np.r_[np.cumsum(changes[::-1])[::-1], 0][np.searchsorted(own, thresholds)]


def psds_from_scores(
    reference: Events,
    scores: Sequence[np.ndarray],
    times: Sequence[np.ndarray],
    total_seconds: float,
    scenarios: Sequence[Scenario] = (SCENARIO_1, SCENARIO_2),
) -> list[float]:
    """The polyphonic sound detection score over all thresholds, as sed_scores_eval defines it.

    Args:
        reference: The true events. Classes without any are left out.
        scores: For each clip, a (steps, classes) array.
        times: For each clip, the start of every step and the end of the last, in seconds.
        total_seconds: The length of all the audio.
        scenarios: The criteria and weights. Several at once take less time than one after another.

    Returns:
        A score from 0 to 1 for each scenario. It is NaN if there is no reference event.

    Example:
        ```python
        psds_1, psds_2 = psds_from_scores(true, scores, [np.arange(157) * 0.064] * len(scores), 3600)
        ```
    """
    if not len(scores) or len(scores) != len(times):
        raise InputError(f"PSDS needs scores and times for each clip, got {len(scores)} and {len(times)}")
    classes = np.shape(scores[0])[-1]
    clips = [
        (np.asarray(own), np.asarray(edges, np.float64)) for own, edges in zip(scores, times, strict=True)
    ]
    for clip, (own, edges) in enumerate(clips):
        if own.shape != (edges.size - 1, classes) or not np.isfinite(own).all():
            raise InputError(f"clip {clip} needs {classes} finite scores between each two of its times")
        if not (np.isfinite(edges).all() and edges[0] >= 0 and (edges[1:] > edges[:-1]).all()):
            raise InputError(f"the times of clip {clip} must rise from 0 or more")
    if len(reference.clip) and not 0 <= np.min(reference.clip) <= np.max(reference.clip) < len(scores):
        raise InputError(f"the reference has events outside the {len(scores)} clips that have scores")
    batches = in_batches(((clip, *own) for clip, own in enumerate(clips)), range(classes))
    return _psds(reference, batches, classes, total_seconds, scenarios)


def in_batches(clips: Iterable[tuple[int, np.ndarray, np.ndarray]], labels: Sequence[int]) -> Iterator[Batch]:
    """From each clip's number, (steps, columns) scores and times. `labels` has the class of each column."""
    most, steps = min(_BATCH_STEPS, _BATCH_SCORES // max(len(labels), 1)), 0
    waiting: list[tuple[int, np.ndarray, np.ndarray]] = []

    def batch() -> Batch:
        numbers, scores, times = zip(*waiting, strict=True)
        return Batch(np.array(numbers), times, zip(labels, np.concatenate(scores).T, strict=True))

    for clip in clips:
        waiting.append(clip)
        if (steps := steps + len(clip[1])) >= most:
            yield batch()
            waiting, steps = [], 0
    if waiting:
        yield batch()


def threshold_free_report(
    reference: Events, batches: Iterable[Batch], classes: Sequence[str], total_seconds: float
) -> Report:
    first, second = _psds(reference, batches, len(classes), total_seconds, (SCENARIO_1, SCENARIO_2))
    absent = ~np.isin(np.arange(len(classes)), reference.label)
    return Report(
        "plain",
        {"psds_1": first, "psds_2": second},
        settings={"psds_thresholds": "all", "hours": total_seconds / 3600},
        notes=[
            *merge_notes(reference, [], len(classes)),
            *note_on(classes, absent, "Classes without reference events are left out of PSDS"),
        ],
    )


def _psds(
    reference: Events,
    batches: Iterable[Batch],
    num_classes: int,
    total_seconds: float,
    scenarios: Sequence[Scenario],
) -> list[float]:
    reference = disjoint(reference, num_classes, "reference")
    references = np.bincount(reference.label, minlength=num_classes)
    if not (present := np.flatnonzero(references).tolist()):
        return [math.nan] * len(scenarios)
    check_seconds(total_seconds)
    # What one cross-trigger on each class adds to a mean rate per hour.
    seconds = np.bincount(reference.label, reference.offset - reference.onset)
    trigger_rates = {label: 3600 / seconds[label] / max(len(present) - 1, 1) for label in present}
    tallies = [{label: (_Tally(), _Tally()) for label in present} for _ in scenarios]

    for batch in batches:
        times, tracks = _on_one_clock(reference, batch, present)
        is_step = np.ones(len(times), bool)
        is_step[np.cumsum([len(own) for own in batch.times]) - 1] = False
        for label, scores in batch.lines:
            if label not in tracks:
                continue
            found = _all_detections(scores, times, is_step)
            lengths = found.offset - found.onset
            covered = tracks[label].covered(found.onset, found.offset)
            for scenario, by_class in zip(scenarios, tallies, strict=True):
                hits, false_rate = by_class[label]
                is_right = _reaches(covered, scenario.dtc * lengths)
                _count_hits(found, is_right, tracks[label], scenario.gtc, hits)
                rates = ~is_right * (3600 / total_seconds)
                if scenario.alpha_ct:
                    others = [(tracks[own], rate) for own, rate in trigger_rates.items() if own != label]
                    rates += scenario.alpha_ct * ~is_right * _cross_triggers(found, others, scenario.cttc)
                false_rate.add(*found.changes(rates))

    results = []
    for scenario, by_class in zip(scenarios, tallies, strict=True):
        rates_of, recalls_of = [], []
        for label, (hits, false_rate) in by_class.items():
            thresholds = np.r_[np.union1d(hits.thresholds(), false_rate.thresholds()), np.inf]
            rates_of.append(np.maximum(false_rate.at(thresholds), 0))
            recalls_of.append(hits.at(thresholds) / references[label])
        results.append(area(rates_of, recalls_of, scenario))
    return results


def _reaches(seconds: np.ndarray, needed: np.ndarray) -> np.ndarray:
    return np.rint(seconds * 10**_DECIMALS) >= np.rint(needed * 10**_DECIMALS)


def _on_one_clock(reference: Events, batch: Batch, labels: list[int]) -> tuple[np.ndarray, dict[int, _Track]]:
    """The batch's times and each class's events, with a clip starting after all of the one before."""
    first, end = (np.searchsorted(reference.clip, batch.clips, side) for side in ("left", "right"))
    clip, rows = expand_ranges(first, end)
    ends = np.array([own[-1] for own in batch.times])
    np.maximum.at(ends, clip, reference.offset[rows])
    spans = np.ceil(ends) + 1
    starts = spans.cumsum() - spans
    onset, offset = reference.onset[rows] + starts[clip], reference.offset[rows] + starts[clip]
    tracks = {}
    for label in labels:
        own = reference.label[rows] == label
        tracks[label] = _Track(onset[own], offset[own], starts[clip[own]], (starts + spans)[clip[own]])
    return np.concatenate(batch.times) + np.repeat(starts, list(map(len, batch.times))), tracks


def _all_detections(scores: np.ndarray, times: np.ndarray, is_step: np.ndarray) -> _Detections:
    line = np.full(len(times), -np.inf, np.result_type(scores, np.float32))
    line[is_step] = scores
    is_new = np.r_[True, line[1:] != line[:-1]]
    line, times = line[is_new], times[is_new]
    longest = int(np.diff(np.flatnonzero(line == -np.inf), prepend=-1).max())
    before, after = _lower_neighbours(line, longest)
    # The place -1 is the last, and so outside every clip. Of equal lowest scores, the first stands for all.
    merges_at = np.where(line[before] > line[after], before % len(line), after)
    place = np.flatnonzero(line[merges_at] < line)
    return _Detections(times[before[place] + 1], times[after[place]], place, merges_at[place], line)


def _lower_neighbours(line: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """The nearest place before each that is no higher, and the nearest after it that is lower.

    Both are within `longest` places, and are found by jumps of halving length over spans that are all higher.
    """
    margin = 1 << longest.bit_length()
    lowest = [np.pad(line, margin, constant_values=-np.inf)]  # of the 1, 2, 4, ... scores from each place
    for power in range(longest.bit_length() - 1):
        lowest.append(np.minimum(lowest[-1][: -(1 << power)], lowest[-1][1 << power :]))
    begin = np.arange(margin, margin + len(line))
    end, floor = begin + 1, np.where(line > -np.inf, line, np.inf)
    for power in reversed(range(len(lowest))):
        begin -= (lowest[power][begin - (1 << power)] > floor) * (1 << power)
        end += (lowest[power][end] >= floor) * (1 << power)
    return begin - margin - 1, np.minimum(end - margin, len(line) - 1)


def _count_hits(found: _Detections, is_right: np.ndarray, true: _Track, share: float, hits: _Tally) -> None:
    """At any threshold an event lies within one detection, or else it may be cut by several."""
    rows = np.flatnonzero(is_right)
    onset, offset = found.onset[rows], found.offset[rows]
    first, end = np.searchsorted(true.offset, onset, "right"), np.searchsorted(true.onset, offset)
    rows, onset, offset, first, end = (own[first < end] for own in (rows, onset, offset, first, end))
    cuts_first = (true.onset[first] < onset) | (true.offset[first] > offset)
    cuts_last = (end - 1 > first) & (true.offset[end - 1] > offset)
    within = np.zeros(len(is_right))
    within[rows] = end - first - cuts_first - cuts_last
    hits.add(*found.changes(within))

    rows, event = np.r_[rows[cuts_first], rows[cuts_last]], np.r_[first[cuts_first], end[cuts_last] - 1]
    overlap = np.minimum(found.offset[rows], true.offset[event])
    overlap -= np.maximum(found.onset[rows], true.onset[event])
    thresholds, event = found.scores[np.r_[found.place[rows], found.merges_at[rows]]], np.tile(event, 2)
    order = np.lexsort((-thresholds, event))
    thresholds, event = thresholds[order], event[order]
    # Each event's sum ends at zero, so one running sum serves them all.
    covered = np.cumsum(np.r_[overlap, -overlap][order])
    is_hit = _reaches(covered, share * (true.offset - true.onset)[event]) & (covered > 10**-_DECIMALS / 2)
    changes = np.diff(is_hit.astype(np.float64), prepend=0)
    counts = (changes != 0) & (thresholds > -np.inf)
    hits.add(thresholds[counts], changes[counts])


def _cross_triggers(found: _Detections, others: list[tuple[_Track, float]], share: float) -> np.ndarray:
    """For each detection, the sum of the rates of the classes that cover a share of it."""
    rates = np.zeros(len(found.onset))
    for other, rate in others:
        # Onsets are in order from clip to clip, which is all that a search for a clip's bounds needs.
        _, rows = expand_ranges(*(np.searchsorted(found.onset, bound) for bound in other.clip_bounds))
        onset, offset = found.onset[rows], found.offset[rows]
        rates[rows[_reaches(other.covered(onset, offset), share * (offset - onset))]] += rate
    return rates
