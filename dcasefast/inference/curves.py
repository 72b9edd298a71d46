"""Each class's precision and recall at each threshold."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from ..data.clips import ClipTable
from ..decoding.settings import Decoding
from ..metrics.events import COLLAR
from ..metrics.figures import ratio
from ..metrics.verdicts import table_scores
from .decoding import detect_all
from .scores import RecordingScores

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
    decoding: Decoding, table: ClipTable, scores: Sequence[RecordingScores], collar: float = COLLAR
) -> Curves:
    """Decodes at rising thresholds, among them each class's own, and counts events, or tags without times.

    `scores` has an entry for each row of `table`, all of which are annotated or reviewed.
    """
    classes = len(table.classes)
    thresholds = np.sort(np.c_[decoding.thresholds, np.tile(CURVE_THRESHOLDS, (classes, 1))])
    counts = np.zeros((3, *thresholds.shape))
    for column, own in enumerate(thresholds.T):
        if table.events is None:
            found, present = np.stack([one.clip for one in scores]) >= own, table.targets > 0
            counts[..., column] = (found & present).sum(0), present.sum(0), found.sum(0)
        else:
            detected = detect_all(scores, dataclasses.replace(decoding, thresholds=own))
            result = table_scores(table, detected, collar)
            counts[..., column] = result.hits, result.references, result.detections
    return Curves(thresholds, *counts)
