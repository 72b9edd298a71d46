"""From a data set as it was downloaded to trained runs, official figures and submissions."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import torch

from .. import distributed
from .._core.files import PathLike
from .._core.outputs import OutputExists
from .._core.progress import StageProgress, one_stage
from ..data.audio.recordings import Recordings
from ..data.clips import join_tables
from ..inference import Predictor, load_model
from ..inference.scores import RecordingScores
from ..metrics import Report
from ..training.data import TrainingData
from ..training.folds import claimed_for_folds, fold_run
from ..training.report import report_on_training
from ..training.runtime import Runtime
from ..training.settings import CHECKPOINT_SECONDS
from ..training.trainer import fit
from .results import TaskResult, new_results, read_results, remarks_of, write_results, write_submission
from .task import DEVELOPMENT, DataSet, Task
from .task_recipe import TaskRecipe, as_task_recipe
from .wang.stages import run_chain


def train_task(
    root: PathLike,
    recipe: PathLike | TaskRecipe,
    out: PathLike,
    *,
    device: str | torch.device | None = None,
    features: PathLike | None = None,
    report: bool = True,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: StageProgress | None = None,
    **overrides: Any,
) -> TaskResult:
    """Trains on a DCASE data set, scores its held-out clips and writes the submissions.

    The same call again does only what is left to do.

    Args:
        root: The data set's folder, as it was downloaded.
        recipe: A name from `list_recipes`, or a TOML file that names a task.
        out: The run folder.
        device: As for `train`.
        features: As for `train`.
        report: As for `train`.
        checkpoint_seconds: As for `train`.
        progress: As for `train`.
        **overrides: The task's options and any training or front-end setting, in place of the recipe's.

    Returns:
        The folder, the official figures and the submissions.

    Example:
        >>> dcasefast.train_task("FSDKaggle2019", "dcase2019-task2", "tagger", train_on="both").metrics
    """
    recipe, folder = as_task_recipe(recipe, overrides), Path(out)
    runtime = Runtime.of(device, features, checkpoint_seconds, progress, report)
    if recipe.chain:
        return run_chain(Path(root), folder, recipe.chain, runtime)
    data = recipe.task.read(Path(root))
    _earlier_results(folder, recipe.task)
    if len(data.splits) == 1:
        return _train_and_score(recipe, data, dict.fromkeys(data.splits, folder), folder, runtime)
    with claimed_for_folds(folder, runtime) as shared:
        runs = {fold: fold_run(folder, fold) for fold in data.splits}
        return _train_and_score(recipe, data, runs, folder, shared)


def _train_and_score(
    recipe: TaskRecipe, data: DataSet, runs: dict[int, Path], folder: Path, runtime: Runtime
) -> TaskResult:
    test = [os.path.abspath(root / name) for root, names in data.test_sets.values() for name in names]
    remarks: dict[str, str] = {}
    for fold, split in data.splits.items():
        split = _with_last_frames(split, recipe.training.front_end.frame_rate)
        split = distributed.on_leader(functools.partial(split.with_known, test))
        own = runtime.for_part(_fold_prefix(data, fold), runtime.features)
        remarks |= fit(split, recipe.training, runs[fold], own).record["remarks"]
    return distributed.on_leader(lambda: score_runs(recipe, data, runs, folder, runtime, remarks))


def score_runs(
    recipe: TaskRecipe,
    data: DataSet,
    runs: dict[int, Path],
    folder: Path,
    runtime: Runtime,
    remarks: dict[str, str],
) -> TaskResult:
    """Scores each fold's held-out clips with its run, all together, and each test set with their mean."""
    task, record = recipe.task, _earlier_results(folder, recipe.task) or {"submissions": {}}
    done = {name: path for name, path in record["submissions"].items() if (folder / path).exists()}
    held_out_count = sum(len(split.reported[DEVELOPMENT]) for split in data.splits.values())
    if DEVELOPMENT in done and held_out_count > record["clips"]["scored"]:
        del done[DEVELOPMENT]  # more of the data set has been downloaded
    if due := [name for name in (DEVELOPMENT, *data.test_sets) if name not in done]:
        predictor = load_model(*runs.values(), device=runtime.device, fused=recipe.training.fused)
    for name in due:
        if name == DEVELOPMENT:
            clips, report = _score_held_out(task, data, predictor, runtime.progress)
            options = dataclasses.asdict(task)
            record = new_results(task, options, data, len(clips), remarks | remarks_of(clips), report)
        else:
            clips = predictor.score_all(data.test_sets[name], one_stage(runtime.progress, name.title()))
        done[name] = write_submission(folder, name, task, data, predictor, clips)
        record["submissions"] = done
        write_results(folder, record)
        if name == DEVELOPMENT and runtime.report:
            watched = join_tables([split.validation for split in data.splits.values()])
            report_on_training(
                folder, data.root, watched, runtime.device, scored=clips, official=report.metrics
            )
    return TaskResult.of(folder, record | {"submissions": done})


def _score_held_out(
    task: Task, data: DataSet, predictor: Predictor, progress: StageProgress | None
) -> tuple[list[RecordingScores], Report]:
    clips = []
    for (fold, split), run in zip(data.splits.items(), predictor.runs, strict=True):
        shown = one_stage(progress, f"{_fold_prefix(data, fold)}Scoring")
        clips += Predictor([run]).score_all(Recordings(data.root, split.reported_names), shown)
    truth = join_tables([split.reported[DEVELOPMENT] for split in data.splits.values()])
    report = task.score(truth, predictor, clips)
    report.notes[:0] = data.notes
    return clips, report


def _fold_prefix(data: DataSet, fold: int) -> str:
    return f"Fold {fold}: " if len(data.splits) > 1 else ""


def _earlier_results(folder: Path, task: Task) -> dict[str, Any] | None:
    """The results that `folder` holds, which must be of this task with these options."""
    if (record := read_results(folder)) is None:
        return None
    theirs = {"task": record["task"], **record["options"]}
    for name, value in {"task": task.name, **dataclasses.asdict(task)}.items():
        if theirs.get(name, value) != value:
            raise OutputExists(
                f"{folder} holds a run with {name} {theirs[name]}, not {value}", "choose another folder"
            )
    return record


def _with_last_frames(data: TrainingData, frame_rate: float) -> TrainingData:
    """Kong's frame targets include the frame that an event ends at."""
    if (events := data.training.events) is None:
        return data
    longer = events._replace(offset=events.offset + 1 / frame_rate)
    return data.with_training(dataclasses.replace(data.training, events=longer))
