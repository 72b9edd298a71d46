"""`dcasefast.train`: from recordings and label files to a finished run."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .. import distributed
from .._core.files import PathLike
from .._core.progress import StageProgress, one_stage
from .data import path_prefix
from .recipe import Recipe, as_recipe
from .report import report_on_training
from .run_folder import TrainingFolder
from .runtime import Runtime
from .settings import CHECKPOINT_SECONDS
from .sources import read_training_data, take_label_options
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
    **settings: Any,
) -> TrainingResult:
    """Trains a classifier, tagger or detector on labelled recordings. The same call again resumes it.

    Args:
        audio: The folder of recordings.
        labels: A label file or folder, or several: with times, with tags, with verdicts on detections, or
            from `pseudo_label`.
        out: The run folder.
        unlabelled: A folder or list of further recordings, learnt from through a mean teacher.
        valid_fold: The fold to validate on and not train on.
        folds: How many folds to split labels into that have none. The default is 5.
        classes: The only classes to learn. The recordings of the others stay, as background.
        recipe: A `Recipe`, or a TOML file of settings.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
        features: A feature store to keep, and to share between runs.
        report: Whether to write report.html, which holds excerpts of the validation recordings.
        checkpoint_seconds: The time between checkpoints.
        progress: Called with the stage, how much of it is done, its total, and the latest figures.
        **settings: Any training or front-end setting, in place of the recipe's, and the keywords of
            `read_labels`, such as `group_by` and `columns`.

    Returns:
        The run folder, the validation figures and the training record.

    Example:
        >>> result = dcasefast.train("recordings", "labels.csv", "run", valid_fold=4, n_mels=40)
        >>> dcasefast.load_model(result).predict("new-recordings")
    """
    label_options = take_label_options(settings)
    recipe = as_recipe(recipe, settings)
    runtime = Runtime.of(device, features, checkpoint_seconds, progress, report)
    history = distributed.on_leader(lambda: TrainingFolder(Path(out)).history(recipe.init))
    data = read_training_data(
        Path(audio), labels, unlabelled, valid_fold, folds, history, classes, **label_options
    )
    result = fit(data, recipe, Path(out), runtime)
    if report:
        prefix = path_prefix(data.root, audio)
        names = [name.removeprefix(prefix) for name in data.validation.filenames]
        held_out, shown = dataclasses.replace(data.validation, filenames=names), one_stage(progress, "Report")
        distributed.on_leader(
            lambda: report_on_training(result.run, Path(audio), held_out, runtime.device, shown)
        )
    return result
