"""Whether a pair still needs the network that was spared the teacher's labels.

The two networks mostly agree about sounds of the known classes, and guess differently at other sounds.
"""

import dataclasses
import logging

import numpy as np

from ..data.clips import ClipTable
from ..data.store import FeatureStore
from ..inference.streaming.scoring import score_features
from ..models.compact import PAIR
from ..models.run import Run
from .plan import TrainingPlan
from .validation import evaluating

_LOG = logging.getLogger(__name__)

# Fewer windows say too little, and more take long.
_FEWEST_WINDOWS, _MOST_WINDOWS = 100, 1000
_LEAST_AGREEMENT = 0.65


def settle_pair(run: Run, plan: TrainingPlan, pool: ClipTable, store: FeatureStore) -> float | None:
    """Returns the networks' agreement about the pool. If it is high, the run keeps only the taught one."""
    windows = _sampled_windows(pool, store, run.window_frames, plan.seed)
    if len(windows) < _FEWEST_WINDOWS:
        return None
    taught, spared = (dataclasses.replace(run, model=network) for network in run.model.learners())
    with evaluating(run):
        choices = [_best_classes(one, windows, plan.precision) for one in (taught, spared)]
    agreement = cohens_kappa(choices[0], choices[1], len(run.classes))
    if agreement >= _LEAST_AGREEMENT:
        run.model, run.model_name = taught.model, run.model_name.removesuffix(PAIR)
        _LOG.info("The unlabelled clips fit the classes, so only the network that learnt from them is kept.")
    return agreement


def _sampled_windows(pool: ClipTable, store: FeatureStore, frames: int, seed: int) -> list[np.ndarray]:
    """A short recording is one window, and a long one gives as many as fit into it."""
    counts = np.maximum(store.lengths(pool.filenames) // frames, 1)
    firsts, total = counts.cumsum() - counts, int(counts.sum())
    drawn = np.sort(np.random.default_rng(seed).choice(total, min(total, _MOST_WINDOWS), replace=False))
    rows = np.searchsorted(firsts, drawn, side="right") - 1
    starts = (drawn - firsts[rows]) * frames
    return [
        store.verified(pool.filenames[row])[start : start + frames]
        for row, start in zip(rows, starts, strict=True)
    ]


def _best_classes(run: Run, windows: list[np.ndarray], precision: str) -> np.ndarray:
    return np.array([scores.clip.argmax() for scores in score_features(run, windows, precision)])


def cohens_kappa(first: np.ndarray, second: np.ndarray, classes: int) -> float:
    """1 if two lists of classes are the same, and 0 if they agree only as often as by chance."""
    first_shares, second_shares = (np.bincount(one, minlength=classes) / len(one) for one in (first, second))
    by_chance = float(first_shares @ second_shares)
    if by_chance == 1:  # both name one class throughout
        return 0.0
    return (float(np.mean(first == second)) - by_chance) / (1 - by_chance)
