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


class _Track(NamedTuple):
    """One class's reference events in a batch, on a clock that runs on through the clips."""

    onset: np.ndarray
    offset: np.ndarray
    seconds: np.ndarray  # at each of the batch's times; two in a clip differ by how long it sounds between


class _Detections(NamedTuple):
    """All that any threshold gives. The first four are places among the batch's times."""

    begin: np.ndarray
    end: np.ndarray
    lowest: np.ndarray  # the step whose score is the highest threshold that gives it
    merges_at: np.ndarray  # the step whose score makes it part of a longer one
    scores: np.ndarray  # at each place, with -inf after each clip

    def changes(self, rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The thresholds at which the summed weight of those `rows` that exist changes, and by how much."""
        change = np.zeros(len(self.scores))
        change[self.lowest[rows]] = weights
        np.subtract.at(change, self.merges_at[rows], weights)
        places = np.flatnonzero(change != 0)
        return self.scores[places], change[places]


class _Tally:
    """A count that changes as the threshold falls."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray]] = [(np.empty(0), np.empty(0))]
        self._size, self._limit = 0, _BATCH_STEPS

    def add(self, thresholds: np.ndarray, changes: np.ndarray) -> None:
        self._parts.append((thresholds, changes))
        self._size += len(thresholds)
        if self._size > self._limit:  # kept scores have few levels, so this bounds their memory
            self._parts = [self._summed()]
            self._size = len(self._parts[0][0])
            self._limit = max(4 * self._size, _BATCH_STEPS)

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The rising thresholds at which it changes, and the count at each. The last is infinite."""
        thresholds, changes = self._summed()
        is_real = thresholds > -np.inf
        return np.append(thresholds[is_real], np.inf), np.append(changes[is_real][::-1].cumsum()[::-1], 0)

    def _summed(self) -> tuple[np.ndarray, np.ndarray]:
        thresholds, changes = map(np.concatenate, zip(*self._parts, strict=True))
        thresholds, positions = np.unique(thresholds, return_inverse=True)
        return thresholds, np.bincount(positions, changes)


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
        times, tracks = _on_one_clock(reference, batch)
        is_step = np.ones(len(times), bool)
        is_step[np.cumsum([len(own) for own in batch.times]) - 1] = False
        for label, scores in batch.lines:
            if label not in trigger_rates:
                continue
            found = _all_detections(scores, is_step)
            lengths = times[found.end] - times[found.begin]
            covered = np.zeros(len(lengths))
            if (true := tracks.get(label)) is not None:
                covered = true.seconds[found.end] - true.seconds[found.begin]
            for scenario, by_class in zip(scenarios, tallies, strict=True):
                hits, false_rate = by_class[label]
                is_right = covered >= _least(scenario.dtc * lengths)
                if true is not None:
                    _count_hits(found, np.flatnonzero(is_right), times, true, scenario.gtc, hits)
                false = np.flatnonzero(~is_right & (lengths > 0))
                rates = np.full(len(false), 3600 / total_seconds)
                if scenario.alpha_ct:
                    begin, end, least = (
                        found.begin[false],
                        found.end[false],
                        _least(scenario.cttc * lengths[false]),
                    )
                    for other, track in tracks.items():
                        if other != label:
                            triggers = track.seconds.take(end) - track.seconds.take(begin) >= least
                            rates += triggers * (scenario.alpha_ct * trigger_rates[other])
                false_rate.add(*found.changes(false, rates))

    results = []
    for scenario, by_class in zip(scenarios, tallies, strict=True):
        rates_of, recalls_of = [], []
        for label, (hits, false_rate) in by_class.items():
            (of_hits, hit), (of_rates, rates) = hits.counts(), false_rate.counts()
            thresholds = np.concatenate([of_hits, of_rates[rates < scenario.max_false_per_hour]])
            rates_of.append(np.maximum(rates[np.searchsorted(of_rates, thresholds)], 0))
            recalls_of.append(hit[np.searchsorted(of_hits, thresholds)] / references[label])
        results.append(area(rates_of, recalls_of, scenario))
    return results


def _least(seconds: np.ndarray) -> np.ndarray:
    """The shortest time above 0 that is no less than `seconds` once both are rounded."""
    return (np.maximum(np.rint(seconds * 10**_DECIMALS), 1) - 0.5) / 10**_DECIMALS


def _on_one_clock(reference: Events, batch: Batch) -> tuple[np.ndarray, dict[int, _Track]]:
    """The batch's times and the events of each class in it, with a clip starting after the one before."""
    clip, rows = expand_ranges(*(np.searchsorted(reference.clip, batch.clips + after) for after in (0, 1)))
    ends, sizes = np.array([own[-1] for own in batch.times]), np.array([len(own) for own in batch.times])
    np.maximum.at(ends, clip, reference.offset[rows])
    spans = np.ceil(ends) + 1
    starts = spans.cumsum() - spans
    times, tracks = np.concatenate(batch.times) + np.repeat(starts, sizes), {}
    for label in np.unique(reference.label[rows]).tolist():
        own = reference.label[rows] == label
        onset, offset = (edge[rows[own]] + starts[clip[own]] for edge in (reference.onset, reference.offset))
        sums, seconds = np.cumsum(np.c_[np.zeros_like(onset), offset - onset]), np.zeros(len(times))
        clips = np.unique(clip[own])  # the zeros of the others take no memory
        places = np.flatnonzero(np.repeat(np.isin(np.arange(len(sizes)), clips), sizes))
        seconds[places] = np.interp(times[places], np.c_[onset, offset].ravel(), sums)
        tracks[label] = _Track(onset, offset, seconds)
    return times, tracks


def _all_detections(scores: np.ndarray, is_step: np.ndarray) -> _Detections:
    line = np.full(len(is_step), -np.inf, np.result_type(scores, np.float32))
    line[is_step] = scores
    longest = int(np.diff(np.flatnonzero(~is_step), prepend=-1).max())
    before, after = _lower_neighbours(line, longest)
    # The place -1 is the last, and so outside every clip. Of equal lowest scores, the first stands for all.
    left, right = line.take(before), line.take(after)
    merges_at = after + (left > right) * (before - after)
    lowest = np.flatnonzero(np.maximum(left, right) < line)
    return _Detections(before[lowest] + 1, after[lowest], lowest, merges_at[lowest], line)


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
        begin -= (lowest[power].take(begin - (1 << power)) > floor) * (1 << power)
        end += (lowest[power].take(end) >= floor) * (1 << power)
    return begin - margin - 1, np.minimum(end - margin, len(line) - 1)


def _count_hits(
    found: _Detections, rows: np.ndarray, times: np.ndarray, true: _Track, share: float, hits: _Tally
) -> None:
    """At any threshold an event lies within one of the detections `rows`, or else several may cut it."""
    onset, offset = times[found.begin[rows]], times[found.end[rows]]
    first, end = np.searchsorted(true.offset, onset, "right"), np.searchsorted(true.onset, offset)
    cuts_first = (true.onset[first] < onset) | (true.offset[first] > offset)
    cuts_last = (end - 1 > first) & (true.offset[end - 1] > offset)
    hits.add(*found.changes(rows, (end - first - cuts_first - cuts_last).astype(np.float64)))

    cuts = np.concatenate([np.flatnonzero(cuts_first), np.flatnonzero(cuts_last)])
    rows, event = rows[cuts], np.concatenate([first[cuts_first], end[cuts_last] - 1])
    overlap = np.minimum(offset[cuts], true.offset[event]) - np.maximum(onset[cuts], true.onset[event])
    thresholds = found.scores[np.concatenate([found.lowest[rows], found.merges_at[rows]])]
    event = np.concatenate([event, event]).astype(np.min_scalar_type(len(true.onset)))  # sorts faster
    order = np.argsort(-thresholds)
    order = order[np.argsort(event[order], kind="stable")]
    # Each event's sum ends at zero, so one running sum serves them all.
    covered = np.cumsum(np.concatenate([overlap, -overlap])[order])
    is_hit = covered >= _least(share * (true.offset - true.onset)).take(event[order])
    changes = np.flatnonzero(np.diff(is_hit, prepend=False))
    hits.add(thresholds[order[changes]], np.where(is_hit[changes], 1.0, -1.0))
