"""`dcasefast.train`: from recordings and label files to a finished run."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .. import distributed
from .._core.files import PathLike
from .._core.progress import StageProgress, one_stage
from .callbacks import Callback
from .cross_validation import cross_validate, fold_runs
from .custom import Custom, OwnLoss, Transform
from .data import TrainingData, path_prefix
from .recipe import Recipe, as_recipe
from .report import report_on_training
from .run_folder import TrainingFolder
from .runtime import Runtime
from .settings import CHECKPOINT_SECONDS
from .sources import is_every_fold, list_folds, read_training_data, take_label_options
from .trainer import TrainingResult, fit


def train(
    audio: PathLike,
    labels: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    unlabelled: PathLike | Iterable[PathLike] | None = None,
    valid_fold: int | str | None = None,
    folds: int | None = None,
    classes: str | Iterable[str] | None = None,
    recipe: Recipe | PathLike | None = None,
    device: str | torch.device | None = None,
    features: PathLike | None = None,
    report: bool = True,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: StageProgress | None = None,
    loss: OwnLoss | None = None,
    transform: Transform | None = None,
    callbacks: Callback | Iterable[Callback] = (),
    tensorboard: bool = False,
    **settings: Any,
) -> TrainingResult:
    """Trains a classifier, tagger or detector on labelled recordings. The same call again resumes it.

    Args:
        audio: The folder of recordings.
        labels: A label file or folder, or several: with times, with tags, with verdicts on detections, or
            from `pseudo_label`.
        out: The run folder.
        unlabelled: A folder or list of further recordings, learnt from through a teacher.
        valid_fold: The fold to validate on and not train on. With "all", `out` gets a run for each fold.
        folds: How many folds to split labels into that have none. The default is 5.
        classes: The only classes to learn. The recordings of the others stay, as background.
        recipe: A `Recipe`, or a TOML file of settings.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
        features: A feature store to keep, and to share between runs.
        report: Whether to write report.html, which holds excerpts of the validation recordings.
        checkpoint_seconds: The time between checkpoints.
        progress: Called with the stage, how much of it is done, its total, and the latest figures.
        loss: Called with logits and targets, in place of the usual loss. Both are (batch, classes), or for
            a detector (batch, frames, classes). Mixup makes the targets soft.
        transform: Called with each augmented batch. It returns new inputs, or `batch._replace(...)`.
        callbacks: Functions that are called with a `TrainingState` as the training goes, and may stop it.
        tensorboard: Whether to write the curves for TensorBoard, into the run folder.
        **settings: Any training or front-end setting, in place of the recipe's, and the keywords of
            `read_labels`, such as `group_by` and `columns`.

    Returns:
        The run folder, the validation figures and the training record. A cross-validation gives each
        figure's mean, with its `spread` and the `folds`' own results.

    Example:
        >>> result = dcasefast.train("recordings", "labels.csv", "run", valid_fold=4, n_mels=40)
        >>> dcasefast.load_model(result).predict("new-recordings")
    """
    label_options = take_label_options(settings)
    recipe = as_recipe(recipe, settings)
    runtime = Runtime.of(device, features, checkpoint_seconds, progress, report, callbacks, tensorboard)
    custom, folder = Custom(loss, transform), Path(out)
    sources = Path(audio), _repeatable(labels), _repeatable(unlabelled)
    wanted = _repeatable(classes)

    def read(fold: int | str | None, run: Path) -> TrainingData:
        history = distributed.on_leader(lambda: TrainingFolder(run).history(recipe.init))
        return read_training_data(*sources, fold, folds, history, wanted, **label_options)

    write_report = functools.partial(_write_report, Path(audio))
    if is_every_fold(valid_fold):
        runs = fold_runs(folder, list_folds(*sources, folds, **label_options))
        splits = {fold: read(fold, run) for fold, run in runs.items()}
        return cross_validate(splits, recipe, folder, runtime, custom, write_report)
    data = read(valid_fold, folder)
    result = fit(data, recipe, folder, runtime, custom)
    write_report(data, folder, runtime)
    return result


def _repeatable(given: Any) -> Any:
    """Each fold reads them, and a generator would give them only once."""
    return given if given is None or isinstance(given, str | os.PathLike) else list(given)


def _write_report(audio: Path, data: TrainingData, run: Path, runtime: Runtime) -> None:
    if not runtime.report:
        return
    prefix = path_prefix(data.root, audio)
    names = [name.removeprefix(prefix) for name in data.validation.filenames]
    held_out = dataclasses.replace(data.validation, filenames=names)
    shown = one_stage(runtime.progress, "Report")
    distributed.on_leader(lambda: report_on_training(run, audio, held_out, runtime.device, shown))
