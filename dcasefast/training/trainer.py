"""From clips and a recipe to a finished run: for a user's labels, a DCASE task and a chain alike."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

from .. import distributed
from .._core.outputs import State
from .._core.progress import StageProgress
from ..data.labels.clip_sheet import write_labels
from ..data.labels.plausibility import warn_of_band
from ..data.leaks import same_audio
from ..data.store import FeatureStore
from ..errors import InputError
from ..models import Model
from ..models.compact import PAIR
from ..models.run import save_run
from .curves import draw_curves, loss_curve
from .custom import NOTHING_CUSTOM, Custom
from .data import TrainingData
from .loop import run_steps
from .plan import TrainingPlan, make_plan
from .pool_agreement import settle_pair
from .recipe import SETTINGS, Recipe
from .run_folder import RECORD, TrainingFolder
from .runtime import Runtime
from .setup import prepare, seeded_model
from .starting import Start
from .stopping import with_stopping_clips
from .stores import Stores, fill_stores
from .threshold_search import tune_run, with_searched_clips
from .time_budget import step_seconds
from .validation import validate

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """A finished training. It is also a path, so `load_model(train(...))` works.

    Attributes:
        run: The run folder.
        metrics: The figures on the validation fold, of the weights that were kept.
        record: The content of the run's training.json.
    """

    run: Path
    metrics: dict[str, float]
    record: dict[str, Any] = dataclasses.field(repr=False)

    def __fspath__(self) -> str:
        return str(self.run)


def fit(
    data: TrainingData, recipe: Recipe, out: Path, runtime: Runtime, custom: Custom = NOTHING_CUSTOM
) -> TrainingResult:
    """Trains the run `out`, or resumes it. Every rank of a job makes this call, and the first writes."""
    refuse_unlike_ranks(recipe, data)
    if custom.fingerprints:  # a graph would replay one call's Python, random draws and all
        recipe = recipe.with_defaults(cuda_graph=False)
    folder, start = TrainingFolder(out), Start.of(recipe)
    if data.known is None:
        data = distributed.on_leader(data.with_known)
    history = distributed.on_leader(lambda: folder.history(recipe.init))
    data = distributed.on_leader(lambda: data.screened(() if history.began_with_old_split else history.start))
    ranks = distributed.world_size()
    plan, job = distributed.on_leader(lambda: _plan_job(data, recipe, start, folder, runtime, ranks))
    model = seeded_model(plan, plan.objective, len(data.training.classes))
    warn_of_band(data.training, plan.front_end)
    with folder.claim(job | custom.fingerprints) as state:
        if state is not State.FINISHED:
            if data.held_out:
                _LOG.info(data.held_out)
            _train(model, data, plan, start, folder, runtime, history.began_with_old_split, custom)
        distributed.on_leader(folder.tidy)
        record = distributed.on_leader(folder.read_record)
    last = record["validations"][-1] if record["validations"] else {}
    return TrainingResult(folder.path, {name: last[name] for name in last if name != "step"}, record)


def refuse_unlike_ranks(recipe: Recipe, data: TrainingData) -> None:
    summary = sorted(recipe.asked.items()), len(data.training), len(data.validation)
    if len(set(distributed.gather(repr(summary)))) > 1:
        raise InputError("the ranks were given different settings or labels; give each the same command")


def _plan_job(
    data: TrainingData,
    recipe: Recipe,
    start: Start | None,
    folder: TrainingFolder,
    runtime: Runtime,
    ranks: int,
) -> tuple[TrainingPlan, dict[str, Any]]:
    """The plan, and the part of the training record that tells this job from any other."""
    timer = functools.partial(step_seconds, data=data, device=runtime.device, ranks=ranks)
    plan = make_plan(recipe, data, start, runtime.features, folder.decided_settings(), timer, runtime.device)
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
    if data.stopping is not None:
        held_out += data.stopping.filenames
    copies = {name for table in data.pools.values() for name in same_audio(store, table.filenames, held_out)}
    kept = data.without_copies(copies)
    return dataclasses.replace(kept, searched=kept.training) if data.searched is data.training else kept


def load_clips(
    data: TrainingData,
    plan: TrainingPlan,
    store: Path,
    progress: StageProgress | None,
    keeps_copies: bool = False,
) -> tuple[TrainingData, Stores]:
    """Extracts the features, and gives each clip its final role."""
    data, stores = fill_stores(data, plan, store, progress)
    data = with_searched_clips(data, plan.tune_on)
    if plan.patience:
        data = with_stopping_clips(data)
    if not keeps_copies:
        data = distributed.on_leader(lambda: _without_same_audio(data, stores.features))
    return data, stores


def _train(
    model: Model,
    data: TrainingData,
    plan: TrainingPlan,
    start: Start | None,
    folder: TrainingFolder,
    runtime: Runtime,
    keeps_copies: bool,
    custom: Custom,
) -> None:
    data, stores = load_clips(data, plan, runtime.features or folder.features, runtime.progress, keeps_copies)
    run, step = prepare(model, plan, data, stores, runtime.device, start, custom)
    decided = folder.read_record()["decided"]
    if data.training.events is not None or "collar" not in decided:
        run.collar = plan.collar
    check, check_stopping = (
        functools.partial(validate, run, table, stores.features, plan.precision, plan.collar)
        if table
        else None
        for table in (data.validation, data.stopping)
    )
    history = run_steps(step, plan, runtime, folder, check, check_stopping)
    if not distributed.is_leader():
        return
    agreement = None
    if "model" in decided and start is None and plan.model.endswith(PAIR) and plan.teacher == "labelling":
        agreement = settle_pair(run, plan, data.pools["unlabelled"], stores.features)
    tuning_clips = tune_run(run, plan, data.searched, stores.features)
    kept_step = history.selection.best_step if check_stopping else history.done
    if check and (tuning_clips or kept_step < plan.steps or run.model is not model):
        earlier = [one for one in history.validations if one["step"] < kept_step]
        history.validations = [*earlier, {"step": kept_step, **check()}]
    losses, pace = history.losses[: history.done].cpu().numpy(), history.pace(plan.batch_size)
    results = {
        "device": str(runtime.device),
        "ranks": distributed.world_size(),
        "crop_frames": run.min_frames,
        "examples_per_second": pace["clips_per_second"],
        "data_wait_share": pace["data_wait_share"],
        "tuning_clips": tuning_clips,
        "pool_agreement": agreement,
        "held_out": data.held_out,
        "remarks": stores.remarks,
        "steps_done": history.done,
        "kept_step": kept_step,
        "stopping": history.selection.checks,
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
