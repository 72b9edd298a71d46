"""From a data set as it was downloaded to trained runs, official figures and submissions."""

import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from .. import distributed
from .._core.files import PathLike, parse_versioned, write_json
from ..data.audio.recordings import Recordings
from ..data.clips import ClipTable, join_tables
from ..errors import InputError
from ..inference import Predictor, load_model
from ..inference.device import choose_device
from ..inference.scores import RecordingScores
from ..metrics import Report
from ..training.api import Progress, train_on_tables
from ..training.recipe import CHECKPOINT_SECONDS
from ..training.report import REPORT_FILE, report_on_training
from .task import FOLDS, DataSet, Task
from .task_recipe import TaskRecipe, as_task_recipe

FORMAT, VERSION = "dcasefast-results", 1
RESULTS_FILE, SUBMISSION_FOLDER, _FEATURES_FOLDER = "results.json", "submission", ".features"
_HELD_OUT = "development"


@dataclasses.dataclass(frozen=True)
class TaskResult:
    """It is also a path, so `load_model(train_task(...))` works."""

    run: Path
    report: Report  # on the held-out development clips
    submissions: dict[str, Path]  # by the name of the set
    record: dict[str, Any] = dataclasses.field(repr=False)  # the run's results.json

    @property
    def metrics(self) -> dict[str, float]:
        return self.report.metrics

    def __fspath__(self) -> str:
        return str(self.run)


def train_task(
    root: PathLike,
    recipe: PathLike | TaskRecipe,
    out: PathLike,
    *,
    device: str | torch.device | None = None,
    features: PathLike | None = None,
    report: bool = True,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: Progress | None = None,
    **overrides: Any,
) -> TaskResult:
    """Trains on the data set at `root`, scores the held-out clips and writes the submissions.

    Further keywords replace the recipe's settings. The same call again does only what is left to do.
    """
    recipe = as_task_recipe(recipe, overrides)
    if recipe.chain:
        from .wang.stages import train_chain  # it builds on this module

        options: dict[str, Any] = {"features": features, "checkpoint_seconds": checkpoint_seconds}
        return train_chain(
            root, out, recipe=recipe, device=device, report=report, progress=progress, **options
        )
    chosen_device, folder, data = choose_device(device), Path(out), recipe.task.read(Path(root))
    _read_results(folder, recipe)
    runs, own_store = dict.fromkeys(data.splits, folder), None
    if len(data.splits) > 1:
        runs = {fold: folder / f"fold{fold}" for fold in data.splits}
        distributed.on_leader(lambda: _check_folder_of_folds(folder))
        if features is None:
            features = own_store = folder / _FEATURES_FOLDER
    remarks: dict[str, str] = {}
    test = [os.path.abspath(root / name) for root, names in data.test_sets.values() for name in names]
    for fold, (training, validation, scored) in data.splits.items():
        result = train_on_tables(
            data.root,
            _with_last_frames(training, recipe.training.front_end.frame_rate),
            validation,
            runs[fold],
            recipe.training,
            chosen_device,
            features,
            checkpoint_seconds,
            staged(progress, f"Fold {fold}: " * (len(runs) > 1)),
            test=scored.filenames + test,
        )
        remarks |= result.record["remarks"]
    if own_store and distributed.is_leader():
        shutil.rmtree(own_store, ignore_errors=True)
    return distributed.on_leader(
        lambda: score_runs(recipe, data, runs, folder, chosen_device, progress, remarks, report)
    )


def score_runs(
    recipe: TaskRecipe,
    data: DataSet,
    runs: dict[int, Path],
    folder: Path,
    device: torch.device,
    progress: Progress | None = None,
    remarks: dict[str, str] | None = None,
    with_page: bool = False,
) -> TaskResult:
    """Scores each fold's held-out clips with its run, all together, and each test set with their mean."""
    task, record = recipe.task, _read_results(folder, recipe) or {"submissions": {}}
    done = {name: path for name, path in record["submissions"].items() if (folder / path).exists()}
    if sum(len(split.scored) for split in data.splits.values()) > record.get("clips", {}).get("scored", 0):
        done.pop(_HELD_OUT, None)  # more of the data set has been downloaded
    if due := [name for name in (_HELD_OUT, *data.test_sets) if name not in done]:
        predictor = load_model(*runs.values(), device=device, fused=recipe.training.fused)
    for name in due:
        if name == _HELD_OUT:
            clips, report = _score_held_out(task, data, predictor, progress)
            record = {
                "format": FORMAT,
                "version": VERSION,
                **_identity(recipe),
                "clips": {"scored": len(clips), "missing": data.missing},
                "remarks": (remarks or {}) | {clip.filename: clip.remark for clip in clips if clip.remark},
                "report": report.as_dict(),
            }
        else:
            clips = _score(predictor, data.test_sets[name], name.title(), progress)
        path = task.write(data, folder / SUBMISSION_FOLDER / name, predictor, clips)
        done[name] = path.relative_to(folder).as_posix()
        record["submissions"] = done
        write_json(folder / RESULTS_FILE, record)
        if name == _HELD_OUT and with_page:
            watched = join_tables([split.validation for split in data.splits.values()])
            report_on_training(folder, data.root, watched, device, scored=clips, official=report.metrics)
    submissions = {name: folder / path for name, path in done.items()}
    return TaskResult(folder, Report.from_dict(record["report"]), submissions, record)


def _score_held_out(
    task: Task, data: DataSet, predictor: Predictor, progress: Progress | None
) -> tuple[list[RecordingScores], Report]:
    clips = []
    for (fold, split), run in zip(data.splits.items(), predictor.runs, strict=True):
        stage = f"Fold {fold}: " * (len(data.splits) > 1) + "Scoring"
        clips += _score(Predictor([run]), Recordings(data.root, split.scored.filenames), stage, progress)
    report = task.score(join_tables([split.scored for split in data.splits.values()]), predictor, clips)
    report.notes[:0] = data.notes
    return clips, report


def _identity(recipe: TaskRecipe) -> dict[str, Any]:
    return {"task": recipe.task.name, "options": dataclasses.asdict(recipe.task)}


def _read_results(folder: Path, recipe: TaskRecipe) -> dict[str, Any] | None:
    """The results that `folder` holds, which must be of this task with these options."""
    if not (path := folder / RESULTS_FILE).is_file():
        return None
    record = parse_versioned(path.read_bytes(), path, FORMAT, VERSION)
    theirs, ours = ({"task": each["task"], **each["options"]} for each in (record, _identity(recipe)))
    for name, value in ours.items():
        if theirs.get(name, value) != value:
            raise InputError(
                f"{folder} holds a run with {name} {theirs[name]}, not {value}; choose another folder"
            )
    return record


def _check_folder_of_folds(folder: Path) -> None:
    names = {path.name for path in folder.iterdir() if path.name[0] != "."} if folder.exists() else set()
    ours = {*(f"fold{fold}" for fold in FOLDS), RESULTS_FILE, REPORT_FILE, SUBMISSION_FOLDER}
    if names and not (names <= ours and "fold1" in names):
        raise InputError(f"{folder} holds other files; choose a new or empty folder")


def _with_last_frames(table: ClipTable, frame_rate: float) -> ClipTable:
    """Kong's frame targets include the frame that an event ends at."""
    if table.events is None:
        return table
    return dataclasses.replace(
        table, events=table.events._replace(offset=table.events.offset + 1 / frame_rate)
    )


def staged(progress: Progress | None, prefix: str) -> Progress | None:
    return progress and (lambda stage, *state: progress(prefix + stage, *state))


def _score(
    predictor: Predictor, recordings: Recordings, stage: str, progress: Progress | None
) -> list[RecordingScores]:
    clips: list[RecordingScores] = []
    failed: dict[str, str] = {}
    for clip in predictor.score_files(*recordings, failed):
        clips.append(clip)
        if progress:
            progress(stage, len(clips), len(recordings.filenames), {})
    for filename, cause in failed.items():
        raise InputError(
            f"{recordings.root / filename}: {cause}; training is kept: mend it and run the command again"
        )
    return clips
