"""A new run's thresholds and filters, searched on its training set and never on the validation set."""

import numpy as np

from ..data.clips import ClipTable
from ..data.splits import assign_folds, count_groups
from ..data.store import FeatureStore
from ..errors import InputError
from ..inference.thresholds import search_decoding
from ..models.run import Run
from .recipe import Recipe
from .validation import timed_scores

HELD_OUT_FOLDS = 10
_MOST_FRAMES, _MOST_SCORES = 1 << 21, 1 << 26


def split_for_tuning(recipe: Recipe, table: ClipTable) -> tuple[ClipTable, ClipTable]:
    """The clips to train on, and those to search on."""
    if recipe.tune_on != "held-out":
        return table, table if recipe.tune_on == "training" else table.select([])
    if (groups := count_groups(table)) < HELD_OUT_FOLDS:
        raise InputError(f"tune_on 'held-out' needs {HELD_OUT_FOLDS} recordings or groups, got {groups}")
    folds, totals = assign_folds(table, HELD_OUT_FOLDS), table.targets.sum(0).clip(min=1)
    # A class that few recordings have must not leave the training with them.
    held_out = min(
        (folds == fold for fold in np.unique(folds)), key=lambda own: (own @ table.targets / totals).max()
    )
    return table.select(~held_out), table.select(held_out)


def tune_run(run: Run, recipe: Recipe, steps: int, table: ClipTable, store: FeatureStore) -> int:
    """Replaces the run's decoding, and returns the number of clips that it was searched on.

    They are a random part of `table` if scoring all would take long beside the training.
    """
    order = np.random.default_rng(recipe.seed).permutation(len(table))
    lengths = store.lengths(table.filenames)[order]
    most = min(_MOST_FRAMES, _MOST_SCORES // len(run.classes), steps * recipe.batch_size * run.min_frames)
    table = table.select(np.sort(order[lengths.cumsum() - lengths < most]))
    if not table.targets.any():
        return 0
    scores = list(timed_scores(run, table.filenames, store, recipe.precision))
    run.decoding = search_decoding(run.decoding, table, scores, recipe.collar)
    return len(table)
