"""From recordings and a label sheet to a finished run."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.clips import ClipTable
from ..data.extraction import extract
from ..data.files import PathLike
from ..data.labels import BlankLabels, read_labels
from ..data.store import FeatureStore
from ..errors import InputError
from ..inference.device import choose_device
from ..models.run import save_run
from .curves import draw_curves, loss_curve
from .folder import TrainingFolder, fingerprint
from .loop import fit
from .recipe import CHECKPOINT_SECONDS, Recipe
from .setup import new_model, prepare
from .validation import validate

# Called with the stage, how much of it is done, its total, and the latest figures by name.
Progress = Callable[[str, float, int, dict[str, float]], None]
_TEST_FOLDS = ("test", "testing", "eval", "evaluate", "evaluation")
_LATE_EVENT_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """It is also a path, so `load_model(train(...))` works."""

    run: Path
    metrics: dict[str, float]  # on the validation fold, at the last step
    record: dict[str, Any] = dataclasses.field(repr=False)  # the run's training.json

    def __fspath__(self) -> str:
        return str(self.run)


def train(
    audio: PathLike,
    labels: PathLike,
    out: PathLike,
    *,
    valid_fold: int | str | None = None,
    recipe: Recipe | None = None,
    device: str | torch.device | None = None,
    features: PathLike | None = None,
    blank_labels: BlankLabels | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: Progress | None = None,
    **settings: Any,
) -> TrainingResult:
    """Trains on the recordings in the folder `audio` that the sheet `labels` names, and saves the run.

    Further keywords replace the recipe's settings. The same call again resumes a run that was stopped.
    """
    recipe = (recipe or Recipe()).replace(**settings)
    chosen_device, root = choose_device(device), Path(audio)
    if not root.is_dir():
        raise InputError(f"{audio}: no such folder of recordings")
    training, validation = _split(read_labels(labels, root, blank_labels=blank_labels), valid_fold, labels)
    options = chosen_device, features, checkpoint_seconds, progress
    return train_on_tables(root, training, validation, Path(out), recipe, *options, sheet=labels)


def train_on_tables(
    root: Path,
    training: ClipTable,
    validation: ClipTable,
    out: Path,
    recipe: Recipe,
    device: torch.device,
    features: PathLike | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: Progress | None = None,
    sheet: PathLike | None = None,
) -> TrainingResult:
    """`train` for clips that are already listed, by their paths under `root`.

    The events of a user's `sheet` must lie in their recordings. A published set has a few that do not.
    """
    progress = progress or (lambda *_: None)
    steps = recipe.step_count(len(training))
    model = new_model(recipe, training)
    data = {
        name: {"clips": len(table), "fingerprint": fingerprint(root, table)}
        for name, table in (("training", training), ("validation", validation))
    }
    job = {"recipe": recipe.replace(steps=steps).to_dict(), "data": data}
    folder = TrainingFolder(out)
    with folder.claim(job):
        if not folder.finished:
            filenames = training.filenames + validation.filenames
            store, remarks = _features(root, filenames, recipe, features, folder, progress)
            for table in (training, validation) if sheet else ():
                _check_events(table, store, remarks, sheet)
            run, step = prepare(model, recipe, training, store, device)
            check = functools.partial(validate, run, validation, store, recipe.precision)
            history = fit(
                step,
                recipe,
                steps,
                folder.checkpoint,
                checkpoint_seconds,
                check if len(validation) else None,
                lambda done, figures: progress("Training", done, steps, figures),
            )
            losses = history.losses.cpu().numpy()
            draw_curves(folder.curves, losses, history.validations)
            folder.write_record(
                **job,
                device=str(device),
                crop_frames=run.min_frames,
                examples_per_second=steps * recipe.batch_size / history.seconds,
                remarks=remarks,
                validations=history.validations,
                curve=loss_curve(losses),
            )
            save_run(run, folder.path)
        folder.tidy()
        record = folder.read_record()
    last = record["validations"][-1] if record["validations"] else {}
    return TrainingResult(folder.path, {name: last[name] for name in last if name != "step"}, record)


def _split(table: ClipTable, valid_fold: int | str | None, sheet: PathLike) -> tuple[ClipTable, ClipTable]:
    held_out = np.zeros(len(table), bool) if valid_fold is None else table.fold_mask(valid_fold)
    is_test = np.isin([""] if table.folds is None else table.folds, _TEST_FOLDS)
    training = table.select(table.annotated & ~held_out & ~is_test)
    validation = table.select(table.annotated & held_out)
    if not training.targets.any():
        where = "" if valid_fold is None else f" outside fold {valid_fold}"
        but = ", except in its test fold, which is never trained on" * bool((is_test & ~held_out).any())
        raise InputError(f"{sheet} has no clip with a label{where}{but}")
    if held_out.any() and not len(validation):
        raise InputError(f"{sheet} has no annotated clip in fold {valid_fold}")
    if training.events is None and (training.targets == training.targets[0]).all():
        raise InputError(f"{sheet} gives every training clip the same labels, so there is nothing to learn")
    if training.single_label and not validation.single_label:
        raise InputError(
            f"{sheet} gives each training clip one label, but not each clip of fold {valid_fold}"
        )
    return training, validation


def _check_events(table: ClipTable, store: FeatureStore, remarks: dict[str, str], sheet: object) -> None:
    """Times in milliseconds, in samples or by the clock would otherwise train a model on no events at all."""
    if (events := table.events) is None:
        return
    durations = store.durations(table.filenames)[events.clip]
    for late in np.flatnonzero(events.onset > durations + _LATE_EVENT_SECONDS):
        if (filename := table.filenames[events.clip[late]]) not in remarks:
            raise InputError(
                f"{sheet}: an event starts at {events.onset[late]:g} s in {filename!r}, which lasts "
                f"{durations[late]:.2f} s; times are seconds from the start of the file"
            )


def _features(
    root: Path,
    filenames: list[str],
    recipe: Recipe,
    shared_store: PathLike | None,
    folder: TrainingFolder,
    progress: Progress,
) -> tuple[FeatureStore, dict[str, str]]:
    """The store, and the faults of files that were read all the same."""
    path = folder.features if shared_store is None else shared_store
    report = extract(
        root,
        path,
        recipe.front_end,
        filenames=filenames,
        mono=recipe.audio_channels == 1,
        intensity=recipe.intensity,
        progress=lambda done, total: progress("Features", done, total, {}),
    )
    if report.failed:
        (filename, cause), others = next(iter(report.failed.items())), len(report.failed) - 1
        raise InputError(f"{root / filename}: {cause}" + (f" ({others} more files failed)" if others else ""))
    store = FeatureStore(path)
    for filename in filenames if recipe.audio_channels > 1 else ():
        if (maps := store[filename].shape[1]) != recipe.input_maps:
            found = maps // recipe.front_end.channels
            raise InputError(
                f"{root / filename}: the recipe takes {recipe.audio_channels} channels, not {found}"
            )
    return store, report.remarks
