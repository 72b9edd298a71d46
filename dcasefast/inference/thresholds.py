"""Each class's threshold and median filter, searched on labelled clips whose figures are not reported."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..data.clips import ClipTable, Events
from ..decoding.settings import Decoding
from ..decoding.thresholding import count_votes, filter_reach, find_stretches, join_stretches, majority
from ..errors import InputError
from ..metrics.events import COLLAR, event_scores
from .scores import RecordingScores

THRESHOLDS = np.arange(1, 20) / 20
MEDIAN_SECONDS_WITHOUT_TIMES = 0.4
# Filter lengths, as shares of a class's median event. A filter removes events of under half its length.
_FILTER_SHARES = np.array([0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1])
_LONGEST_FILTER_SECONDS = 4.0
# What the other classes prefer counts as much as this many events, and fades as a class has as many itself.
_BORROWED_EVENTS = 8
# A move must gain this many events, plus this many for each unit that the threshold moves.
_MOVE_COST, _THRESHOLD_COST = 0.25, 2.0
_COLLARS = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005)
# A class with fewer events says little about its length, and does not set the pace for the others.
_FEWEST_EVENTS = 5


def default_collar(events: Events) -> float:
    """The largest usual collar that is at most half the median event of each class."""
    timed = events.offset > events.onset  # a point marks an event, but not its length
    lengths, labels = (events.offset - events.onset)[timed], events.label[timed]
    counts = np.bincount(labels)
    common = np.flatnonzero(counts >= min(_FEWEST_EVENTS, counts.max(initial=1)))
    shortest = min((np.median(lengths[labels == label]) for label in common), default=math.inf)
    return next((collar for collar in _COLLARS if 2 * collar <= shortest + 1e-9), _COLLARS[-1])


def search_decoding(
    start: Decoding, table: ClipTable, scores: Sequence[RecordingScores], collar: float = COLLAR
) -> Decoding:
    """`start`, with the thresholds and filters that serve the annotated clips of `table` best.

    `scores` has an entry for each of its rows. With times, the measure is event F1 within `collar`. With tags
    it is clip F1, which says nothing of filters: a class without one gets 0.4 s.
    """
    if len(scores) != len(table) or len(table.classes) != len(start.thresholds):
        raise InputError("the search needs scores for each clip of the table, and the model's classes")
    scores = [scores[row] for row in np.flatnonzero(table.annotated).tolist()]
    table = table.select(table.annotated)
    if not table.targets.any():
        raise InputError("thresholds cannot be searched on clips that have no label")
    thresholds = np.c_[start.thresholds, np.tile(THRESHOLDS, (len(table.classes), 1))]
    if table.events is None:
        filters = np.where(start.median_seconds > 0, start.median_seconds, MEDIAN_SECONDS_WITHOUT_TIMES)[
            :, None
        ]
        counts = _count_tags(np.stack([one.clip for one in scores]), table.targets > 0, thresholds)
    else:
        filters, counts = _count_events(start, table.events, scores, thresholds, collar)
    chosen_filter, chosen_threshold = _choose(counts, thresholds)
    classes = np.arange(len(table.classes))
    return dataclasses.replace(
        start,
        thresholds=thresholds[classes, chosen_threshold],
        median_seconds=filters[classes, chosen_filter],
    )


def _count_tags(scores: np.ndarray, present: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """(3, classes, 1, thresholds): hits, references and detections."""
    counts = np.empty((3, len(thresholds), 1, thresholds.shape[1]))
    for column, threshold in enumerate(thresholds.T):
        found = scores >= threshold
        counts[:, :, 0, column] = (found & present).sum(0), present.sum(0), found.sum(0)
    return counts


def _count_events(
    start: Decoding,
    reference: Events,
    scores: Sequence[RecordingScores],
    thresholds: np.ndarray,
    collar: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The filters tried, and (3, classes, filters, thresholds): hits, references and detections."""
    steps = np.array([len(one.steps) for one in scores])
    step_seconds = np.array([one.step_seconds for one in scores])
    durations = np.array([one.duration for one in scores])
    if np.ptp(step_seconds) > 1e-9:
        raise InputError("the scores of one search must all have the same step")
    filters = np.tile(start.median_seconds[:, None], 1 + len(_FILTER_SHARES))
    counts = np.zeros((3, *filters.shape, thresholds.shape[1]))
    for label in np.unique(reference.label).tolist():
        own = reference.select(reference.label == label)
        own = own._replace(label=np.zeros_like(own.label))
        typical = min(np.median(own.offset - own.onset), _LONGEST_FILTER_SECONDS)
        filters[label, 1:] = (_FILTER_SHARES * typical).round(3)
        reaches, rows = np.unique(filter_reach(filters[label], step_seconds[0]), return_inverse=True)

        # The clips lie end to end, with a margin between them that no filter reaches across.
        margin = int(reaches.max()) + 1
        firsts = np.cumsum(steps + margin) - steps - margin
        outside = np.full(margin, np.nan, np.float32)
        line = np.concatenate([outside, *(part for one in scores for part in (one.steps[:, label], outside))])
        middle = line[None, margin:-margin]
        inside = ~np.isnan(middle)
        for column, threshold in enumerate(thresholds[label]):
            votes = count_votes(line, threshold)
            for index, reach in enumerate(reaches.tolist()):
                found = find_stretches(majority(votes, reach, margin, middle.size) & inside, middle)
                found["track"] = np.searchsorted(firsts, found["begin"], "right") - 1
                for edge in ("begin", "end"):
                    found[edge] -= firsts[found["track"]]
                detected = join_stretches(found, start, steps, step_seconds, durations)
                result = event_scores(own, detected, 1, collar)
                counts[:, label, rows == index, column] = result.hits, result.references, result.detections
    return filters, counts


def _choose(counts: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's filter and threshold. The first of each is where it started, and where it stays in doubt.

    The best F1 of a few events is mostly luck. So a threshold is judged with its neighbours, a class listens
    to the others, and a move has a price.
    """
    hits, references, detections = counts
    f1 = 2 * hits / np.maximum(references + detections, 1)
    around = np.pad(f1[..., 1:], ((0, 0), (0, 0), (1, 1)), "edge")
    f1[..., 1:] = (around[..., :-2] + 2 * f1[..., 1:] + around[..., 2:]) / 4
    on_grid = np.isclose(thresholds[:, :1], THRESHOLDS)
    for label, column in np.argwhere(on_grid):  # the start gets no advantage from being judged alone
        f1[label, :, 0] = f1[label, :, 1 + column]

    gained = references * (f1 - f1[:, :1, :1])  # in events
    others = references.sum(0) - references
    borrowed = _BORROWED_EVENTS**2 / (_BORROWED_EVENTS + references)
    gained += (gained.sum(0) - gained) * borrowed / np.maximum(others, _BORROWED_EVENTS)
    gained -= _THRESHOLD_COST * np.abs(thresholds - thresholds[:, :1])[:, None]
    gained[:, 1:] -= _MOVE_COST
    gained[:, :, 1:] -= _MOVE_COST
    gained[references == 0] = 0
    return np.divmod(gained.reshape(len(gained), -1).argmax(1), thresholds.shape[1])
