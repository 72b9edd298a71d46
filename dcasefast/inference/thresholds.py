"""Each class's threshold and filter, searched on labelled clips whose figures are not reported."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..data.clips import ClipTable, Events
from ..decoding.line import Scored
from ..decoding.settings import FIRST_MERGE_RATIO, MEDIAN, ChangePoints, Decoding
from ..errors import InputError
from ..metrics.events import COLLAR
from .curves import count_events, count_tags

THRESHOLDS = np.arange(1, 20) / 20
MEDIAN_SECONDS_WITHOUT_TIMES = 0.4
# Filter lengths, as shares of a class's median event. A filter removes events of under half its length.
_FILTER_SHARES = np.array([0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1])
_LONGEST_FILTER_SECONDS = 4.0
# Change points' windows, in collars, and their limits for gaps: a difference, or else a ratio.
_WINDOW_COLLARS = 1.6, 2.4, 3.2
_MERGE_LIMITS = (0.2, 0), (0.3, 0), (0, 1.5), (0, 3), (0, 10), (0, 30)
_FIRST_WINDOW_COLLARS = 2.4
# What all the classes prefer counts as much as this many events, and fades as a class has as many itself.
_BORROWED_EVENTS = 8
# A move must gain this many events, plus this many for each unit that the threshold moves.
_MOVE_COST, _THRESHOLD_COST = 0.25, 2.0
_CLEAR_EVENTS, _CLEAR_SHARE = 2, 0.02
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


def with_method(
    decoding: Decoding, method: str, collar: float, merge_ratio: float = FIRST_MERGE_RATIO
) -> Decoding:
    """`decoding` by this method, with the settings that a search starts from if it had the other."""
    if method == MEDIAN:
        return dataclasses.replace(decoding, change_points=None)
    if decoding.change_points is not None:
        return decoding
    return _with_change_points(decoding, _FIRST_WINDOW_COLLARS * min(collar, COLLAR), 0, merge_ratio)


def _with_change_points(decoding: Decoding, *settings: float) -> Decoding:
    each = (np.full(len(decoding.thresholds), round(value, 6), np.float64) for value in settings)
    return dataclasses.replace(decoding, change_points=ChangePoints(*each))


def search_decoding(
    start: Decoding,
    table: ClipTable,
    scores: Sequence[Scored],
    collar: float = COLLAR,
    *,
    trained_on: bool = False,
) -> Decoding:
    """`start`, with the thresholds and filters that serve the annotated and reviewed clips of `table` best.

    `scores` has an entry for each of its rows. With times, the measure is event F1 within `collar`. With tags
    it is clip F1, which says nothing of filters: a class without one gets 0.4 s. `trained_on` says that the
    model has learnt from these clips.
    """
    if len(scores) != len(table) or len(table.classes) != len(start.thresholds):
        raise InputError("the search needs scores for each clip of the table, and the model's classes")
    is_known = table.annotated | table.reviewed
    scores, table = [scores[row] for row in np.flatnonzero(is_known).tolist()], table.select(is_known)
    if not table.targets.any():
        raise InputError("thresholds cannot be searched on clips that have no label")
    thresholds = np.c_[start.thresholds, np.tile(THRESHOLDS, (len(table.classes), 1))]
    if table.events is None:
        filters = np.where(start.median_seconds > 0, start.median_seconds, MEDIAN_SECONDS_WITHOUT_TIMES)
        tried = [dataclasses.replace(start, median_seconds=filters)]
        counts = count_tags(table, scores, thresholds)
    else:
        timed = table.events.select(table.annotated[table.events.clip])
        tried = [start, *_other_filters(start, timed, collar)]
        labels = np.unique(table.events.label).tolist()
        counts = count_events(table, scores, tried, thresholds, collar, labels)
    is_allowed = np.repeat((thresholds >= _lowest_thresholds(start, table)[:, None])[:, None], len(tried), 1)
    is_allowed[~_is_annotated(table), 1:] = False  # verdicts say nothing of edges
    if trained_on:
        is_allowed &= _holds_for_new_clips(counts, thresholds)
        if start.change_points is not None:
            is_allowed[:, 1:] &= _clearly_beats_first_filter(counts, is_allowed)[:, 1:]
    rows, columns = _choose(counts, thresholds, is_allowed)
    classes = np.arange(len(table.classes))
    return dataclasses.replace(_each_from(tried, rows), thresholds=thresholds[classes, columns])


def _lowest_thresholds(start: Decoding, table: ClipTable) -> np.ndarray:
    """Nobody has reviewed what a lower threshold would find, so verdicts alone cannot lower one."""
    if not table.reviewed.any():
        return np.zeros_like(start.thresholds)
    return np.where(_is_annotated(table), 0, start.thresholds)


def _holds_for_new_clips(counts: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """A model is surer of its training events than of new ones, so there a high threshold seems to cost none.

    It may therefore rise only to find clearly more of them, which it does where it places their edges better.
    """
    hits, references, _ = counts
    gained = hits - hits[..., :1].max(1, keepdims=True)
    return _is_clear(gained, references) | (thresholds <= thresholds[:, :1])[:, None]


def _clearly_beats_first_filter(counts: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
    """Scores hardly waver within a training event, so there it seems to cost nothing to merge fewer gaps."""
    f1, references = np.where(is_allowed, _f1(counts), 0), counts[1]
    return _is_clear(references * (f1 - f1[:, :1].max(2, keepdims=True)), references)


def _is_clear(gained_events: np.ndarray, references: np.ndarray) -> np.ndarray:
    return gained_events >= np.maximum(_CLEAR_EVENTS, _CLEAR_SHARE * references)


def _f1(counts: np.ndarray) -> np.ndarray:
    hits, references, detections = counts
    return 2 * hits / np.maximum(references + detections, 1)


def _is_annotated(table: ClipTable) -> np.ndarray:
    return table.targets[table.annotated].any(0)


def _other_filters(start: Decoding, timed: Events, collar: float) -> list[Decoding]:
    if not len(timed.label):
        return []
    if start.change_points is not None:
        scale = min(collar, default_collar(timed))
        return [
            _with_change_points(start, collars * scale, *limits)
            for collars in _WINDOW_COLLARS
            for limits in _MERGE_LIMITS
        ]
    typical = np.zeros(len(start.thresholds))
    for label in np.unique(timed.label).tolist():
        lengths = (timed.offset - timed.onset)[timed.label == label]
        typical[label] = min(np.median(lengths), _LONGEST_FILTER_SECONDS)
    return [dataclasses.replace(start, median_seconds=(share * typical).round(3)) for share in _FILTER_SHARES]


def _each_from(tried: Sequence[Decoding], rows: np.ndarray) -> Decoding:
    """Each class's filter from its own one of `tried`."""
    classes = np.arange(len(rows))
    if tried[0].change_points is None:
        filters = np.array([one.median_seconds for one in tried])
        return dataclasses.replace(tried[0], median_seconds=filters[rows, classes])
    settings = np.array([one.change_points for one in tried])
    return dataclasses.replace(tried[0], change_points=ChangePoints(*settings[rows, :, classes].T))


def _choose(
    counts: np.ndarray, thresholds: np.ndarray, is_allowed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's filter and threshold. The first of each is where it started.

    The best F1 of a few events is mostly luck. So a threshold is judged with its neighbours, and all classes
    first move together. A class then leaves that common choice only for a gain that is worth the move.
    """
    (hits, references, _), f1 = counts, _f1(counts)
    around = np.pad(f1[..., 1:], ((0, 0), (0, 0), (1, 1)), "edge")
    f1[..., 1:] = (around[..., :-2] + 2 * f1[..., 1:] + around[..., 2:]) / 4
    on_grid = np.isclose(thresholds[:, :1], THRESHOLDS)
    for label, column in np.argwhere(on_grid):  # the start gets no advantage from being judged alone
        f1[label, :, 0] = f1[label, :, 1 + column]

    def cost(row: int, column: int) -> np.ndarray:
        """(classes, filters, thresholds), in events."""
        distance = np.abs(thresholds - thresholds[:, column, None])[:, None]
        is_other_filter = np.arange(f1.shape[1])[:, None] != row
        return _THRESHOLD_COST * distance + _MOVE_COST * (distance > 1e-9) + _MOVE_COST * is_other_filter

    events = references[:, :1, :1]
    votes = events * _BORROWED_EVENTS / (events + _BORROWED_EVENTS)  # so that no class outvotes the rest
    shared = (votes * np.where(is_allowed, f1, f1[:, :1, :1])).sum(0)
    row, column = np.divmod((shared - cost(0, 0).mean(0)).argmax(), thresholds.shape[1])
    borrowed = _BORROWED_EVENTS - votes
    worth = events * f1 + borrowed * shared / votes.sum() - cost(row, column)
    # A class never follows the others up to a threshold at which it finds nothing.
    is_allowed = is_allowed & ((hits > 0) | (thresholds <= thresholds[:, :1])[:, None])
    best = np.where(is_allowed, worth, -np.inf).reshape(len(worth), -1).argmax(1)
    return np.divmod(np.where(events.ravel() > 0, best, 0), thresholds.shape[1])
