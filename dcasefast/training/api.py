"""From recordings and a label sheet to a finished run."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from .. import distributed
from .._core.files import PathLike
from ..data.clips import ClipTable
from ..data.labels.clip_sheet import write_labels
from ..data.labels.plausibility import warn_of_band
from ..data.labels.reading import BlankLabels
from ..data.leaks import KnownClips
from ..errors import InputError
from ..inference.device import choose_device
from ..models.run import save_run
from .batches.pools import by_pool, for_pools, labelled_tables, screened, step_count
from .curves import draw_curves, loss_curve
from .data import read_sources
from .plan import follow_events
from .recipe import CHECKPOINT_SECONDS, Recipe
from .report import report_on_training
from .run_folder import TrainingFolder, fingerprint
from .setup import new_model, prepare
from .starting import Start
from .stores import check_events, fill_stores
from .threshold_search import split_for_tuning, tune_run
from .trainer import fit
from .validation import validate

# Called with the stage, how much of it is done, its total, and the latest figures by name.
Progress = Callable[[str, float, int, dict[str, float]], None]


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
    labels: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    unlabelled: PathLike | Iterable[PathLike] | None = None,
    valid_fold: int | str | None = None,
    folds: int | None = None,
    group_by: str | None = None,
    recipe: Recipe | None = None,
    device: str | torch.device | None = None,
    features: PathLike | None = None,
    blank_labels: BlankLabels | None = None,
    unlisted: BlankLabels | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    report: bool = True,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: Progress | None = None,
    **settings: Any,
) -> TrainingResult:
    """Trains on the recordings in the folder `audio` that `labels` names, and saves the run.

    `labels` may be several sheets: with times, with tags, and from `pseudo_label`. The recordings of
    `unlabelled`, a folder or a list, are learnt from through a mean teacher.
    The formats, and the keywords from `blank_labels` to `encoding`, are `read_labels`'s. Labels without folds
    are dealt into `folds` that keep the groups of `group_by` whole.
    With `report` the run gets a report.html, which holds excerpts of the validation recordings.
    Further keywords replace the recipe's settings. The same call again resumes a run that was stopped.
    """
    recipe = (recipe or Recipe()).replace(**settings)
    chosen_device = choose_device(device)
    root, training, validation, more, known, origin = read_sources(
        Path(audio),
        labels,
        unlabelled,
        valid_fold,
        folds,
        is_resumed=TrainingFolder(Path(out)).has_work,
        blank_labels=blank_labels,
        unlisted=unlisted,
        columns=columns,
        group_by=group_by,
        encoding=encoding,
    )
    options = chosen_device, features, checkpoint_seconds, progress
    result = train_on_tables(
        root,
        training,
        validation,
        Path(out),
        recipe,
        *options,
        origin,
        more=more,
        known=known,
        follows_events=True,
    )
    if report:
        prefix = os.path.relpath(audio, root) + "/"
        held_out = dataclasses.replace(
            validation, filenames=[name.removeprefix(prefix) for name in validation.filenames]
        )

        def shown(done: int, total: int) -> None:
            if progress:
                progress("Report", done, total, {})

        distributed.on_leader(
            lambda: report_on_training(result.run, Path(audio), held_out, chosen_device, shown)
        )
    return result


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
    *,
    more: Mapping[str, ClipTable] | None = None,
    test: Iterable[str] = (),
    known: KnownClips | None = None,
    follows_events: bool = False,
) -> TrainingResult:
    """`train` for clips that are already listed, by their paths under `root`.

    The events of a user's `sheet` must lie in their recordings. A published set has a few that do not.
    `more` holds the pools "weak", "pseudo" and "unlabelled". The clips of `test` are held out as those of
    `validation` are, unless `known` already says which clips are labelled and which held out.
    With `follows_events`, the events decide the settings that were not given.
    Every rank of a job makes this call, and the first does the writing.
    """
    progress = progress or (lambda *_: None)
    more = more or {}
    if len(set(distributed.gather(repr((recipe.to_dict(), len(training), len(validation)))))) > 1:
        raise InputError("the ranks were given different settings or labels; give each the same command")
    if known is None:
        labelled = [name for table in labelled_tables(training, more) for name in table.filenames]
        known = distributed.on_leader(lambda: KnownClips.of(root, [*validation.filenames, *test], labelled))
    pools = by_pool(training, distributed.on_leader(functools.partial(screened, root, more, known)))
    if start := Start.of(recipe):
        distributed.on_leader(lambda: start.refuse_leak(root, validation))
        recipe = start.adapt(recipe)
    if follows_events:
        recipe = distributed.on_leader(lambda: follow_events(recipe, pools, out, features))
    steps = step_count(recipe, pools)
    recipe = for_pools(recipe, pools).replace(steps=steps)
    more = dict(list(pools.items())[1:])
    model = new_model(recipe, training)
    warn_of_band(training, recipe.front_end)
    tables = {"training": training, "validation": validation, **more}
    job = distributed.on_leader(lambda: _describe(root, tables, known, recipe, start))
    folder = TrainingFolder(out)
    with folder.claim(job):
        if not distributed.on_leader(lambda: folder.finished):
            path = folder.features if features is None else Path(features)
            store, samples, pools, remarks = fill_stores(root, pools, validation, recipe, path, progress)
            for table in (training, validation) if sheet else ():
                check_events(table, store, remarks, sheet)
            training, tuning = split_for_tuning(recipe, training)
            more = {name: pools[name] for name in more}
            run, step = prepare(model, recipe, training, store, device, more, samples, start)
            check = functools.partial(validate, run, validation, store, recipe.precision, recipe.collar)
            history = fit(
                step,
                recipe,
                steps,
                folder.checkpoint,
                checkpoint_seconds,
                check if len(validation) else None,
                lambda done, figures: progress("Training", done, steps, figures),
            )
            if distributed.is_leader():
                tuning_clips = tune_run(run, recipe, steps, tuning, store)
                if tuning_clips and len(validation):
                    history.validations[-1] = {"step": steps, **check()}
                losses, pace = history.losses.cpu().numpy(), history.pace(recipe.batch_size)
                draw_curves(folder.curves, losses, history.validations)
                folder.write_record(
                    **job,
                    device=str(device),
                    ranks=distributed.world_size(),
                    crop_frames=run.min_frames,
                    examples_per_second=pace["clips_per_second"],
                    data_wait_share=pace["data_wait_share"],
                    tuning_clips=tuning_clips,
                    remarks=remarks,
                    validations=history.validations,
                    curve=loss_curve(losses),
                )
                if sheet and len(validation):
                    write_labels(folder.validation_labels, validation)
                known.save(folder.path)
                save_run(run, folder.path)
        distributed.on_leader(folder.tidy)
        record = distributed.on_leader(folder.read_record)
    last = record["validations"][-1] if record["validations"] else {}
    return TrainingResult(folder.path, {name: last[name] for name in last if name != "step"}, record)


def _describe(
    root: Path, tables: Mapping[str, ClipTable], known: KnownClips, recipe: Recipe, start: Start | None
) -> dict[str, Any]:
    """What tells this job from any other."""
    data = {
        name: {"clips": len(table), "fingerprint": fingerprint(root, table, known)}
        for name, table in tables.items()
    }
    return {"recipe": recipe.to_dict(), "data": data} | ({"start": start.fingerprint()} if start else {})
