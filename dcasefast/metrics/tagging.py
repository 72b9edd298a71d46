"""Scores of ranked tags: average precision and label-weighted label-ranking average precision."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from .figures import Report, by_class, defined_mean, note_on, ratio, rules_name


class Lwlrap(NamedTuple):
    overall: float
    per_class: np.ndarray  # NaN for a class on no clip
    weights: np.ndarray  # each class's share of the true labels


def checked_scores(targets: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Boolean targets and float64 scores, both (clips, classes)."""
    targets, scores = np.asarray(targets), np.asarray(scores, np.float64)
    if targets.ndim != 2 or targets.shape != scores.shape:
        raise InputError(f"targets {targets.shape} and scores {scores.shape} must both be (clips, classes)")
    if ((targets != 0) & (targets != 1)).any():
        raise InputError("targets must be 0 or 1")
    if np.isnan(scores).any():
        raise InputError(f"the scores of clip {np.isnan(scores).any(1).argmax()} hold NaN")
    return targets == 1, scores


def _precisions(true: np.ndarray, scores: np.ndarray, break_ties: bool = False) -> np.ndarray:
    """At each true entry, the share of true ones among those of its row that score as high; elsewhere 0."""
    order = np.argsort(scores, axis=1, kind="stable")[:, ::-1]
    hits = np.take_along_axis(true, order, 1).cumsum(1)
    rank = np.broadcast_to(np.arange(true.shape[1]), true.shape)
    if not break_ties:
        ranked = np.take_along_axis(scores, order, 1)
        rank = rank.copy()
        rank[:, :-1][ranked[:, :-1] == ranked[:, 1:]] = true.shape[1]
        rank = np.minimum.accumulate(rank[:, ::-1], axis=1)[:, ::-1]
    precisions = np.empty(true.shape)
    np.put_along_axis(precisions, order, np.take_along_axis(hits, rank, 1) / (rank + 1), 1)
    return precisions * true


def average_precision(targets: ArrayLike, scores: ArrayLike) -> np.ndarray:
    """Each class's area under its precision-recall steps.

    Args:
        targets: (clips, classes), 1 where a clip has a class and otherwise 0.
        scores: (clips, classes). Higher means more likely.

    Returns:
        A value for each class, which is NaN for a class on no clip.

    Example:
        ```python
        average_precision([[1], [0], [1]], [[0.9], [0.8], [0.7]])  # [0.833]
        ```
    """
    true, scores = checked_scores(targets, scores)
    return ratio(_precisions(true.T, scores.T).sum(1), true.sum(0))


def lwlrap(targets: ArrayLike, scores: ArrayLike, official: bool = False) -> Lwlrap:
    """The label-weighted label-ranking average precision.

    Args:
        targets: (clips, classes), 1 where a clip has a class and otherwise 0.
        scores: (clips, classes). Higher means more likely.
        official: Ranks the later column of a tie first, as DCASE 2019 task 2 does. Otherwise tied classes all
            count as ranked above a label.

    Returns:
        The `overall` figure, that of each class, and the classes' `weights`.

    Example:
        ```python
        lwlrap([[1, 0], [0, 1]], [[0.9, 0.1], [0.6, 0.4]]).overall  # 0.75
        ```
    """
    true, scores = checked_scores(targets, scores)
    sums, labels = _precisions(true, scores, official).sum(0), true.sum(0)
    overall = float(ratio(sums.sum(), labels.sum()))
    return Lwlrap(overall, ratio(sums, labels), labels / max(labels.sum(), 1))


def tag_report(
    targets: ArrayLike, scores: ArrayLike, classes: Sequence[str], official: bool = False
) -> Report:
    """The mean average precision and the lwlrap of a tagger's scores.

    Args:
        targets: (clips, classes), 1 where a clip has a class and otherwise 0.
        scores: (clips, classes). Higher means more likely.
        classes: The classes' names.
        official: Ranks the later column of a tie first, as DCASE 2019 task 2 does. Otherwise tied classes all
            count as ranked above a label.

    Returns:
        Both figures, and those of each class.

    Example:
        ```python
        tag_report([[1, 0], [0, 1]], [[0.9, 0.1], [0.6, 0.4]], ["cat", "dog"]).metrics
        ```
    """
    precisions, ranking = average_precision(targets, scores), lwlrap(targets, scores, official)
    clips = np.count_nonzero(targets, axis=0)
    return Report(
        rules_name(official),
        {"lwlrap": ranking.overall, "mean_average_precision": defined_mean(precisions)},
        by_class(classes, clips=clips, average_precision=precisions, lwlrap=ranking.per_class),
        notes=note_on(classes, clips == 0, "Classes on no clip have no average precision and leave its mean"),
    )
