"""A run for each fold of a user's labels, and the mean and spread of their figures."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import distributed
from .._core.formats import Format
from ..errors import InputError, option
from ..features import LogMelSettings
from ..models.compact import PAIR
from .custom import Custom
from .data import TrainingData
from .folds import claimed_for_folds, fold_run, folds_folder
from .recipe import Recipe
from .runtime import Runtime
from .trainer import TrainingResult, fit

FORMAT = Format("dcasefast-cross-validation", 1, fields={"folds": dict, "mean": dict, "spread": dict})
SUMMARY_FILE = "cross-validation.json"


@dataclasses.dataclass(frozen=True)
class CrossValidationResult(TrainingResult):
    """The result of `valid_fold="all"`. As a path, it stands for the mean of its folds' runs.

    Attributes:
        run: The folder that holds the folds' runs.
        metrics: Each figure's mean over the folds.
        spread: Each figure's sample standard deviation over the folds.
        folds: Each fold's own result, by the fold's name.
        record: The content of cross-validation.json.
    """

    spread: dict[str, float]
    folds: dict[str, TrainingResult] = dataclasses.field(repr=False)


def fold_runs(out: Path, folds: Sequence[str]) -> dict[str, Path]:
    """Folds with names of their own, which might not suit a folder, are numbered in their order."""
    if all(fold.isdecimal() for fold in folds):
        return {fold: fold_run(out, int(fold)) for fold in folds}
    return {fold: fold_run(out, number) for number, fold in enumerate(folds, 1)}


def cross_validate(
    splits: Mapping[str, TrainingData],
    recipe: Recipe,
    out: Path,
    runtime: Runtime,
    custom: Custom,
    after_fold: Callable[[TrainingData, Path, Runtime], None],
) -> CrossValidationResult:
    """Trains the folds that are not finished yet. `splits` has each fold's data."""
    validated = [name for data in splits.values() for name in data.validation.filenames]
    if len(set(validated)) < len(validated):
        raise InputError(
            f"the run of {option('init')} has learnt from some of these clips, so they cannot be "
            "cross-validated; validate on one fold"
        )
    runs, results = fold_runs(out, list(splits)), dict[str, TrainingResult]()
    with claimed_for_folds(out, runtime) as shared:
        for fold, data in splits.items():
            own = shared.for_part(f"Fold {fold}: ", shared.features)
            results[fold] = fit(data, recipe, runs[fold], own, custom)
            if len(results) == 1:
                recipe = _like_the_first(
                    recipe, results[fold].record["recipe"], data.training.events is not None
                )
                distributed.on_leader(functools.partial(_make_folders, list(runs.values())))
            after_fold(data, runs[fold], own)
        summary = _summary(results)
        distributed.on_leader(lambda: _write_summary(out, summary))
    return CrossValidationResult(out, summary["mean"], FORMAT.wrap(summary), summary["spread"], results)


def _like_the_first(recipe: Recipe, first: Mapping[str, Any], has_times: bool) -> Recipe:
    """The folds need one front end to share features, and one task and collar for comparable figures."""
    shared = {name: first[name] for name in ("model", "objective")}
    if first["model"].endswith(PAIR):  # each fold gets one anyway, and a pair that is named is kept whole
        del shared["model"]
    if has_times:
        shared["collar"] = first["collar"]
    return recipe.replace(front_end=LogMelSettings.from_dict(first["front_end"]), **shared)


def _make_folders(runs: Sequence[Path]) -> None:
    """While one of them is empty, the whole cannot be taken for a finished ensemble."""
    for run in runs:
        run.mkdir(exist_ok=True)


def _summary(results: Mapping[str, TrainingResult]) -> dict[str, Any]:
    """A fold without a labelled clip lacks some figures, and does not count in theirs."""
    values: dict[str, list[float]] = {}
    for result in results.values():
        for name, value in result.metrics.items():
            values.setdefault(name, []).append(value)
    folds = {
        fold: {
            "run": result.run.name,
            "clips": result.record["data"]["validation"]["clips"],
            "metrics": result.metrics,
        }
        for fold, result in results.items()
    }
    return {
        "folds": folds,
        "mean": {name: statistics.fmean(own) for name, own in values.items()},
        "spread": {name: statistics.stdev(own) for name, own in values.items() if len(own) > 1},
    }


def _write_summary(out: Path, summary: dict[str, Any]) -> None:
    with folds_folder(out).rewriting(SUMMARY_FILE):
        FORMAT.write(out / SUMMARY_FILE, summary)
