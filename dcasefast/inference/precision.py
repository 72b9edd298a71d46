"""For each class, the threshold that finds the most at a wanted precision."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.clips import ClipTable
from ..decoding.line import Scored
from ..decoding.settings import Decoding
from .curves import count_events, count_tags

_THRESHOLDS = np.r_[np.arange(1, 100) / 100, 0.995, 0.999]
# The normal quantile of a 95% interval.
_Z = 1.959964


class ClassPrecision(NamedTuple):
    """How a class's threshold did on the clips that it was searched on.

    Attributes:
        label: The class.
        threshold: The one that it was given.
        reached: Whether that has the wanted precision. If none has, it is the one with the highest `low`.
        hits: The detections that are right.
        detections: All that were judged.
        references: The true events, or tags.
        low: With `high`, Wilson's 95% interval for the precision.
        high: See `low`.

    Example:
        >>> [one.label for one in tuned.precision if not one.reached]
    """

    label: str
    threshold: float
    reached: bool
    hits: int
    detections: int
    references: int
    low: float
    high: float


def wilson_interval(hits: np.ndarray, trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From 0 to 1 where there is no trial."""
    spread = _Z * np.sqrt(hits * (trials - hits) / np.maximum(trials, 1) + _Z**2 / 4)
    low, high = ((hits + _Z**2 / 2 + side * spread) / (trials + _Z**2) for side in (-1, 1))
    return np.where(hits > 0, low, 0), np.where(hits < trials, high, 1)


def search_precision(
    decoding: Decoding,
    table: ClipTable,
    scores: Sequence[Scored],
    collar: float,
    wanted: float,
    start: Decoding,
) -> tuple[Decoding, list[ClassPrecision]]:
    """`decoding` with new thresholds. `start` has those that any reviewed detections were found with."""
    thresholds = np.c_[decoding.thresholds, np.tile(_THRESHOLDS, (len(table.classes), 1))]
    if table.rejected is not None:
        # Below what was reviewed, the verdicts would vouch for detections that nobody has judged.
        judged = np.unique(np.r_[table.accepted.label, table.rejected.label])
        thresholds[judged] = np.maximum(thresholds[judged], start.thresholds[judged, None])
    if table.events is None:
        counts = count_tags(table, scores, thresholds)
    else:
        counts = count_events(table, scores, [decoding], thresholds, collar, range(len(table.classes)))
    found = []
    for label, own, hits, references, detections in zip(
        table.classes, thresholds, *counts[:, :, 0], strict=True
    ):
        low, high = wilson_interval(hits, detections)
        reaches = (hits > 0) & (hits >= wanted * detections - 1e-9)
        best = np.flatnonzero(reaches & (hits == hits[reaches].max()) if reaches.any() else hits > 0)
        column = 0  # with nothing right at any threshold, none is better than the one that it has
        if len(best):
            # Of those that do equally well, the middle one is furthest from doing otherwise.
            best = best[low[best] == low[best].max()]
            column = best[np.argsort(own[best])[len(best) // 2]]
        found.append(
            ClassPrecision(
                label,
                float(own[column]),
                reached=bool(reaches.any()),
                hits=int(hits[column]),
                detections=int(detections[column]),
                references=int(references[column]),
                low=float(low[column]),
                high=float(high[column]),
            )
        )
    return dataclasses.replace(decoding, thresholds=np.array([one.threshold for one in found])), found
