"""A new run's thresholds and filters, searched on its training set and never on the validation set."""

import dataclasses

import numpy as np

from ..data.clips import ClipTable
from ..data.splits import TUNING_FOLDS, count_groups, tenths
from ..data.store import FeatureStore
from ..errors import InputError
from ..inference.streaming.scoring import score_features
from ..inference.thresholds import search_decoding
from ..models.run import Run
from .data import TrainingData
from .plan import TrainingPlan
from .validation import evaluating

_MOST_FRAMES, _MOST_SCORES = 1 << 21, 1 << 26


def with_searched_clips(data: TrainingData, tune_on: str) -> TrainingData:
    """The data with the clips to search on. Those that are held out for it leave the training clips."""
    table = data.training
    if tune_on != "held-out":
        return dataclasses.replace(data, searched=table if tune_on == "training" else None)
    if (groups := count_groups(table)) < TUNING_FOLDS:
        raise InputError(f"tune_on 'held-out' needs {TUNING_FOLDS} recordings or groups, got {groups}")
    held_out = spare_tenth(table)
    return dataclasses.replace(data.with_training(table.select(~held_out)), searched=table.select(held_out))


def spare_tenth(table: ClipTable) -> np.ndarray:
    """A mask of about a tenth of the clips, in whole groups. The table has at least two. Verdicts stay."""
    totals, folds = table.targets.sum(0).clip(min=1), tenths(table)
    # A class that few recordings have must not leave the training with them. Ties go by the folds' names.
    by_name = [folds[index] for index in sorted(range(len(folds)), key=lambda index: str(index + 1))]
    return min(by_name, key=lambda own: (own @ table.targets / totals).max()) & ~table.reviewed


def tune_run(run: Run, plan: TrainingPlan, table: ClipTable | None, store: FeatureStore) -> int:
    """Replaces the run's decoding, and returns the number of clips that it was searched on.

    They are a random part of `table` if scoring all would take long beside the training.
    """
    if table is None:
        return 0
    table = table.select(table.annotated)  # a model has learnt its verdicts by heart
    order = np.random.default_rng(plan.seed).permutation(len(table))
    lengths = store.lengths(table.filenames)[order]
    most = min(_MOST_FRAMES, _MOST_SCORES // len(run.classes), plan.steps * plan.batch_size * run.min_frames)
    table = table.select(np.sort(order[lengths.cumsum() - lengths < most]))
    if not table.targets.any():
        return 0
    # A recording may be far too long by itself, so that only its start is searched.
    longest, rate = _MOST_SCORES // len(run.classes), run.front_end.frame_rate
    with evaluating(run):
        scores = score_features(
            run, [store.verified(name)[:longest] for name in table.filenames], plan.precision
        )
    is_cut = store.lengths(table.filenames) > longest
    for one, duration in zip(scores, store.durations(table.filenames).tolist(), strict=True):
        one.duration = min(duration, longest / rate)
    if (events := table.events) is not None and is_cut.any():
        table = dataclasses.replace(
            table, events=events.select(events.onset < longest / rate), bands=None, directions=None
        )
    run.decoding = search_decoding(
        run.decoding, table, scores, plan.collar, trained_on=plan.tune_on == "training"
    )
    return len(table)
