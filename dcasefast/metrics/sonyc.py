"""The areas under precision-recall curves of DCASE 2019 task 5, where a tag's subtype may be unknown."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from .figures import Report, ratio
from .tagging import checked_scores

# 5-3_siren is fine, 5-X_other-unknown-alert-signal is of unknown subtype, and 5_alert-signal is coarse.
_TAG = re.compile(r"(?P<category>\d+)(?:-(?P<subtype>\d+|X))?_.+", re.IGNORECASE)
_LOWEST_THRESHOLD = 0.01


class _Curve(NamedTuple):
    thresholds: np.ndarray  # rising
    counts: np.ndarray  # true positives, false positives and false negatives at each


def level_of(tag: str) -> str:
    return "fine" if _parts(tag)[1] else "coarse"


def _parts(tag: str) -> tuple[int, str]:
    if not (found := _TAG.fullmatch(tag)):
        raise InputError(f"{tag!r} is not a SONYC tag, such as '5-3_siren' or '5_alert-signal'")
    return int(found["category"]), (found["subtype"] or "").upper()


def _category_curve(true: np.ndarray, scores: np.ndarray, is_x: np.ndarray) -> _Curve:
    """Each of the official conditions holds over one range of thresholds, so sorted scores count them all."""
    true_x, score_x = true[:, is_x].max(1, initial=False), scores[:, is_x].max(1, initial=-1)
    true, scores = true[:, ~is_x], scores[:, ~is_x]
    thresholds = np.unique(np.append(scores[scores >= _LOWEST_THRESHOLD], 1))

    def reached(values: np.ndarray) -> np.ndarray:
        return len(values) - np.searchsorted(np.sort(values), thresholds)

    best = np.maximum(scores.max(1, initial=-1), score_x)
    best_true = scores.max(1, where=true, initial=-1)
    worst = np.minimum(scores.min(1, initial=1), score_x)
    only_x, silent = true_x & ~true.any(1), ~true_x & ~true.any(1)
    found = reached(scores[true])
    hits = found + reached(best[true_x]) - reached(best_true[true_x])
    false_alarms = (
        reached(scores[~true & ~true_x[:, None]]) + reached(score_x[silent]) - reached(worst[silent])
    )
    misses = true.sum() - found + only_x.sum() - reached(best[only_x])
    return _Curve(thresholds, np.stack([hits, false_alarms, misses]))


def _area(counts: np.ndarray) -> float:
    """Points of equal recall stay in the order given."""
    hits, false_alarms, misses = counts
    recall, precision = ratio(hits, hits + misses, 0.0), ratio(hits, hits + false_alarms, 0.0)
    order = np.argsort(recall, kind="stable")
    recall, precision = np.r_[0, recall[order], 1], np.r_[1, precision[order], 0]
    return float(np.diff(recall) @ (precision[1:] + precision[:-1]) / 2)


def sonyc_report(truth: ArrayLike, scores: ArrayLike, tags: Sequence[str]) -> Report:
    """The official figures of DCASE 2019 task 5, for the fine tags, the coarse tags or both.

    Args:
        truth: (clips, tags), 1 where a clip has a tag and otherwise 0.
        scores: (clips, tags), from 0 to 1.
        tags: The tags' names, such as `5-3_siren` and `5_alert-signal`.

    Returns:
        The micro and macro areas under the precision-recall curve, and the micro F1, at each level.

    Example:
        ```python
        sonyc_report([[1], [0]], [[0.9], [0.2]], ["5_alert-signal"]).metrics
        ```
    """
    truth, scores = checked_scores(truth, scores)
    if ((scores < 0) | (scores > 1)).any():
        raise InputError(f"SONYC scores must lie from 0 to 1, not from {scores.min():g} to {scores.max():g}")
    category, subtype = map(np.array, zip(*map(_parts, tags), strict=True))
    coarse_name = {number: tag for number, kind, tag in zip(category, subtype, tags, strict=True) if not kind}
    report = Report("official", {})
    for level, in_level in ("fine", subtype != ""), ("coarse", subtype == ""):
        curves = {}
        for number in np.unique(category[in_level]):
            columns = in_level & (category == number)
            curve = _category_curve(truth[:, columns], scores[:, columns], subtype[columns] == "X")
            curves[coarse_name.get(number, str(number))] = curve
        if not curves:
            continue
        areas = {name: _area(curve.counts[:, ::-1]) for name, curve in curves.items()}
        thresholds = np.unique(np.concatenate([curve.thresholds for curve in curves.values()]))
        pooled = np.sum(
            [counts[:, np.searchsorted(own, thresholds)] for own, counts in curves.values()], axis=0
        )
        hits, false_alarms, misses = pooled[:, np.searchsorted(thresholds, 0.5)]
        report.metrics |= {
            f"{level}_micro_auprc": _area(pooled),
            f"{level}_micro_f1": float(ratio(2 * hits, 2 * hits + false_alarms + misses, 0.0)),
            f"{level}_macro_auprc": float(np.mean(list(areas.values()))),
        }
        report.per_class[f"{level}_auprc"] = areas
    return report
