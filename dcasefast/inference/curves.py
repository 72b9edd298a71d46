"""Each class's precision and recall at each threshold."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Self

import numpy as np

from ..data.clips import ClipTable, Events
from ..decoding.line import Scored, line_groups, lines
from ..decoding.settings import Decoding
from ..metrics.events import COLLAR
from ..metrics.figures import ratio
from ..metrics.verdicts import table_scores

CURVE_THRESHOLDS = np.r_[0.01, 0.02, np.arange(1, 20) / 20, 0.98, 0.99]


@dataclasses.dataclass(frozen=True, eq=False)
class Curves:
    """Every array is (classes, thresholds). The curves of two sets of recordings add up."""

    thresholds: np.ndarray
    hits: np.ndarray
    references: np.ndarray
    detections: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return ratio(self.hits, self.detections)

    @property
    def recall(self) -> np.ndarray:
        return ratio(self.hits, self.references)

    def __add__(self, other: Self) -> Self:
        counts = ("hits", "references", "detections")
        return dataclasses.replace(self, **{name: vars(self)[name] + vars(other)[name] for name in counts})


def precision_recall(
    decoding: Decoding, table: ClipTable, scores: Sequence[Scored], collar: float = COLLAR
) -> Curves:
    """Decodes at rising thresholds, among them each class's own, and counts events, or tags without times.

    `scores` has an entry for each row of `table`, all of which are annotated or reviewed.
    """
    classes = len(table.classes)
    thresholds = np.sort(np.c_[decoding.thresholds, np.tile(CURVE_THRESHOLDS, (classes, 1))])
    if table.events is None:
        return Curves(thresholds, *count_tags(table, scores, thresholds)[:, :, 0])
    counts = count_events(table, scores, [decoding], thresholds, collar, range(classes))
    return Curves(thresholds, *counts[:, :, 0])


def count_tags(table: ClipTable, scores: Sequence[Scored], thresholds: np.ndarray) -> np.ndarray:
    """(3, classes, 1, thresholds): hits, references and detections at each class's own `thresholds`."""
    clip_scores, present = np.stack([one.clip for one in scores]), table.targets > 0
    counts = np.empty((3, len(thresholds), 1, thresholds.shape[1]))
    for column, threshold in enumerate(thresholds.T):
        found = clip_scores >= threshold
        counts[:, :, 0, column] = (found & present).sum(0), present.sum(0), found.sum(0)
    return counts


def count_events(
    table: ClipTable,
    scores: Sequence[Scored],
    decodings: Sequence[Decoding],
    thresholds: np.ndarray,
    collar: float,
    labels: Sequence[int],
) -> np.ndarray:
    """As `count_tags`, with each of `decodings` on the third axis. Only the classes `labels` are counted."""
    counts = np.zeros((3, len(thresholds), len(decodings), thresholds.shape[1]))
    for rows in line_groups(scores):
        part = table.select(rows)
        for label, line in zip(labels, lines([scores[row] for row in rows], labels), strict=True):
            count, counted = _counter(part, label, collar), dict[Hashable, np.ndarray]()
            for index, decoding in enumerate(decodings):
                own = decoding.of_classes(slice(label, label + 1))
                if (key := line.effect_of(own)) not in counted:
                    counted[key] = np.array(list(map(count, line.events(own, thresholds[label])))).T
                counts[:, label, index] += counted[key]
    return counts


def _counter(table: ClipTable, label: int, collar: float) -> Callable[[Events], tuple[int, int, int]]:
    """What gives the hits, references and detections for one class's events, which are numbered 0."""
    own = table.without_classes({*table.classes} - {table.classes[label]})
    assert own.events is not None
    references = len(own.events.clip)

    def count(detected: Events) -> tuple[int, int, int]:
        if not len(detected.clip):
            return 0, references, 0
        result = table_scores(own, detected, collar)
        return result.hits[0], references, result.detections[0]

    return count
