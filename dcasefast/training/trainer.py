"""From clips and a recipe to a finished run: for a user's labels, a DCASE task and a chain alike."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

from .. import distributed
from .._core.outputs import State
from ..data.labels.clip_sheet import write_labels
from ..data.labels.plausibility import warn_of_band
from ..data.leaks import same_audio, warn_of_copies
from ..data.store import FeatureStore
from ..errors import InputError
from ..models import Model
from ..models.run import save_run
from .curves import draw_curves, loss_curve
from .data import TrainingData
from .loop import run_steps
from .plan import TrainingPlan, make_plan
from .recipe import SETTINGS, Recipe
from .run_folder import RECORD, TrainingFolder
from .runtime import Runtime
from .setup import prepare, seeded_model
from .starting import Start
from .stores import fill_stores
from .threshold_search import tune_run, with_searched_clips
from .validation import validate

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """A finished training. It is also a path, so `load_model(train(...))` works.

    Attributes:
        run: The run folder.
        metrics: The figures on the validation fold, at the last step.
        record: The content of the run's training.json.
    """

    run: Path
    metrics: dict[str, float]
    record: dict[str, Any] = dataclasses.field(repr=False)

    def __fspath__(self) -> str:
        return str(self.run)


def fit(data: TrainingData, recipe: Recipe, out: Path, runtime: Runtime) -> TrainingResult:
    """Trains the run `out`, or resumes it. Every rank of a job makes this call, and the first writes."""
    summary = sorted(recipe.asked.items()), len(data.training), len(data.validation)
    if len(set(distributed.gather(repr(summary)))) > 1:
        raise InputError("the ranks were given different settings or labels; give each the same command")
    folder, start = TrainingFolder(out), Start.of(recipe)
    if data.known is None:
        data = distributed.on_leader(data.with_known)
    history = distributed.on_leader(lambda: folder.history(recipe.init))
    data = distributed.on_leader(lambda: data.screened(() if history.began_with_old_split else history.start))
    plan, job = distributed.on_leader(lambda: _plan_job(data, recipe, start, folder, runtime))
    model = seeded_model(plan, plan.objective, len(data.training.classes))
    warn_of_band(data.training, plan.front_end)
    with folder.claim(job) as state:
        if state is not State.FINISHED:
            if data.held_out:
                _LOG.info(data.held_out)
            _train(model, data, plan, start, folder, runtime, history.began_with_old_split)
        distributed.on_leader(folder.tidy)
        record = distributed.on_leader(folder.read_record)
    last = record["validations"][-1] if record["validations"] else {}
    return TrainingResult(folder.path, {name: last[name] for name in last if name != "step"}, record)


def _plan_job(
    data: TrainingData, recipe: Recipe, start: Start | None, folder: TrainingFolder, runtime: Runtime
) -> tuple[TrainingPlan, dict[str, Any]]:
    """The plan, and the part of the training record that tells this job from any other."""
    if start:
        start.refuse_leak(data.root, data.validation)
    plan = make_plan(recipe, data, start, runtime.features, folder.decided_settings())
    decided = [name for name in SETTINGS if not recipe.asks_for(name)]
    job = {"recipe": plan.to_dict(), "decided": decided, "data": data.description()}
    if start:
        job["start"] = start.fingerprint()
    return plan, job


def _without_same_audio(data: TrainingData, store: FeatureStore) -> TrainingData:
    """Whoever made the folds, a clip that sounds exactly as a held-out one does is not trained on."""
    held_out = list(data.validation.filenames)
    if data.searched is not None and data.searched is not data.training:
        held_out += data.searched.filenames
    copies = {name for table in data.labelled for name in same_audio(store, table.filenames, held_out)}
    if not copies:
        return data
    kept = data.without_files(copies)
    if not kept.training.targets.any():
        raise InputError(
            f"every training clip with a label, such as {min(copies)}, is a copy of a held-out one"
        )
    warn_of_copies(copies)
    return dataclasses.replace(kept, searched=kept.training) if data.searched is data.training else kept


def _train(
    model: Model,
    data: TrainingData,
    plan: TrainingPlan,
    start: Start | None,
    folder: TrainingFolder,
    runtime: Runtime,
    keeps_copies: bool,
) -> None:
    data, stores = fill_stores(data, plan, runtime.features or folder.features, runtime.progress)
    data = with_searched_clips(data, plan.tune_on)
    if not keeps_copies:
        data = distributed.on_leader(lambda: _without_same_audio(data, stores.features))
    run, step = prepare(model, plan, data, stores, runtime.device, start)
    if data.training.events is not None or "collar" not in folder.read_record()["decided"]:
        run.collar = plan.collar
    run.has_background = data.has_background
    check = None
    if len(data.validation):
        check = functools.partial(
            validate, run, data.validation, stores.features, plan.precision, plan.collar
        )
    history = run_steps(step, plan, runtime, folder.checkpoint, check)
    if not distributed.is_leader():
        return
    tuning_clips = tune_run(run, plan, data.searched, stores.features)
    if tuning_clips and check:
        history.validations[-1] = {"step": plan.steps, **check()}
    losses, pace = history.losses.cpu().numpy(), history.pace(plan.batch_size)
    results = {
        "device": str(runtime.device),
        "ranks": distributed.world_size(),
        "crop_frames": run.min_frames,
        "examples_per_second": pace["clips_per_second"],
        "data_wait_share": pace["data_wait_share"],
        "tuning_clips": tuning_clips,
        "held_out": data.held_out,
        "remarks": stores.remarks,
        "validations": history.validations,
        "curve": loss_curve(losses),
    }
    record = folder.read_record()
    RECORD.write(folder.record_file, record | {"recipe": plan.to_dict()} | results)
    with folder.output.rewriting(*folder.results):
        draw_curves(folder.curves, losses, history.validations)
        if data.origin and len(data.validation):
            write_labels(folder.validation_labels, data.validation)
        assert data.known is not None
        data.known.save(folder.path)
        save_run(run, folder.path)
