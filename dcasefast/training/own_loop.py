"""`dcasefast.batches`: what `train` does before its first step and after its last, around a user's loop."""

import dataclasses
import functools
import hashlib
import json
import shutil
import socket
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import distributed
from .._core.files import PathLike
from .._core.outputs import OutputExists, OutputFolder, State, or_overwrite
from .._core.progress import StageProgress
from ..data.labels.plausibility import warn_of_band
from ..data.leaks import CLIPS_FILE, clips_of_runs
from ..errors import InputError, option
from ..inference.device import choose_device
from ..models import Model
from ..models.compact import PAIR, TRIO
from ..models.run import SETTINGS_FILE, WEIGHTS_FILE, Run, save_run
from .custom import next_examples, refuse_verdicts
from .data import TrainingData
from .dataset import FeatureDataset
from .losses import Examples
from .plan import TrainingPlan, make_plan
from .recipe import Recipe, as_recipe
from .settings import PoolSettings
from .setup import batch_source, seeded_model, untrained_run
from .sources import History, is_every_fold, read_training_data, take_label_options
from .starting import Start
from .stores import Stores
from .threshold_search import tune_run
from .trainer import load_clips, refuse_unlike_ranks
from .validation import validate


def batches(
    audio: PathLike,
    labels: PathLike | Iterable[PathLike],
    *,
    unlabelled: PathLike | Iterable[PathLike] | None = None,
    valid_fold: int | str | None = None,
    folds: int | None = None,
    classes: str | Iterable[str] | None = None,
    recipe: Recipe | PathLike | None = None,
    device: str | torch.device | None = None,
    features: PathLike | None = None,
    progress: StageProgress | None = None,
    **settings: Any,
) -> "TrainingBatches":
    """The batches that `train` would use with the same arguments, for a training loop of your own.

    Once torch.distributed is initialised, every rank makes this call and gets its own rows of each batch.

    Args:
        audio: The folder of recordings.
        labels: As for `train`.
        unlabelled: Further recordings. They are the last rows of `inputs`, and have no rows of targets.
        valid_fold: The fold to hold out.
        folds: As for `train`.
        classes: As for `train`.
        recipe: As for `train`.
        device: Where the batches are made. The default is a GPU if there is one.
        features: A feature store to keep. Without one, the features go into a temporary folder.
        progress: As for `train`.
        **settings: As for `train`, such as `batch_size`, which counts all ranks' rows, `steps` and `n_mels`.

    Returns:
        An iterable of `steps` batches, each with `inputs`, `clip_targets` and `frame_targets`.

    Example:
        >>> for batch in dcasefast.batches("recordings", "labels.csv", batch_size=32, n_mels=64):
        ...     loss = F.cross_entropy(model(batch.inputs), batch.clip_targets)
    """
    label_options = take_label_options(settings)
    recipe, store = as_recipe(recipe, settings), None if features is None else Path(features)
    if is_every_fold(valid_fold):
        raise InputError("batches holds out one fold; call it for each")
    for name in ("patience", "minutes"):
        if recipe.asks_for(name):
            raise InputError(f"your loop decides when to stop, so batches takes no {name}")
    with distributed.as_torch_ranks():
        chosen, start = choose_device(device), Start.of(recipe)
        history = History(start=clips_of_runs([start.folder] if start else []))
        data = read_training_data(
            Path(audio), labels, unlabelled, valid_fold, folds, history, classes, **label_options
        )
        refuse_unlike_ranks(recipe, data)
        if data.training.rejected is not None:
            refuse_verdicts("batches")
        data = distributed.on_leader(lambda: data.screened(history.start))
        plan = distributed.on_leader(lambda: _plan(recipe, data, start, store))
        data, stores = _load(data, plan, store, progress)
        return TrainingBatches(plan, data, stores, start, chosen)


def _plan(recipe: Recipe, data: TrainingData, start: Start | None, store: Path | None) -> TrainingPlan:
    plan = make_plan(recipe, data, start, store)
    if plan.objective in ("doa", "accdoa"):
        raise InputError(f"batches has no targets for the objective {plan.objective!r}")
    warn_of_band(data.training, plan.front_end)
    if start is None and not recipe.asks_for(
        "model"
    ):  # a usual loop has one loss, and each network needs one
        return dataclasses.replace(plan, model=plan.model.removesuffix(TRIO).removesuffix(PAIR))
    return plan


def _load(
    data: TrainingData, plan: TrainingPlan, store: Path | None, progress: StageProgress | None
) -> tuple[TrainingData, Stores]:
    """A temporary store lasts as long as anything reads from it."""
    if store is not None:
        return load_clips(data, plan, store, progress)
    if len(set(distributed.gather(socket.gethostname()))) > 1:
        raise InputError(f"ranks on several machines need {option('features')}, a folder that they share")
    folder = Path(distributed.on_leader(lambda: tempfile.mkdtemp(prefix="dcasefast-")))
    try:
        data, stores = load_clips(data, plan, folder, progress)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    if distributed.is_leader():
        weakref.finalize(stores.features, shutil.rmtree, folder, ignore_errors=True)
    return data, stores


class TrainingBatches:
    """What `batches` returns. A batch depends only on the data, the settings and its step.

    One `for` loop gives `len(batches)` batches. Another loop goes on with new ones, like a further epoch.

    Attributes:
        classes: The names of the targets' columns.
        settings: Every setting as `train` resolves it, such as `objective` and `front_end`.
        shape: One example's (channels, frames, mels).
        mean: What was subtracted from the features, as (channels, mels).
        std: What they were then divided by.
        device: Where the batches are.
        step: How many batches have been given.
        validation: The held-out recordings, whole and scaled alike, as a `FeatureDataset`.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        data: TrainingData,
        stores: Stores,
        start: Start | None,
        device: torch.device,
    ) -> None:
        self.settings, self.device, self.classes = plan, device, data.training.classes
        self._data, self._store, self._start = data, stores.features, start
        with torch.device("meta"):  # only its time stride is needed
            outline = self._untrained()
        self._run = untrained_run(outline, plan, data, stores, start)
        if data.training.events is not None:
            self._run.collar = plan.collar
        self.mean, self.std = self._run.mean, self._run.std
        self.shape = (plan.input_maps, self._run.min_frames, plan.front_end.n_mels)
        self.validation = FeatureDataset(self._store, data.validation, mean=self.mean, std=self.std)
        self._source = batch_source(self._run, plan, data, stores, device)
        self._is_leader = distributed.is_leader()
        self.step, self._end = 0, plan.steps

    def __len__(self) -> int:
        return self.settings.steps

    def __iter__(self) -> Iterator[Examples]:
        while self.step < self._end:
            batch = self.at(self.step)
            self.step += 1
            yield batch
        self._end = self.step + len(self)

    def __repr__(self) -> str:
        return (
            f"<{len(self)} batches of {self.settings.batch_size} x {self.shape} from "
            f"{len(self._data.training)} clips in {len(self.classes)} classes, on {self.device}>"
        )

    def at(self, step: int) -> Examples:
        """The batch of any step, counted from 0. It leaves the loop's place alone."""
        if step < 0:
            raise InputError(f"steps count from 0, got {step}")
        self._source.prepare(step)
        batch = next_examples(self._source)
        # For the sake of CUDA graphs, a source refills some tensors at each step.
        if self.device.type == "cuda":
            batch = Examples._make([*(tensor.clone() for tensor in batch[:3]), batch.lengths])
        return batch if batch.lengths is None else batch._replace(lengths=batch.lengths.clone())

    def state_dict(self) -> dict[str, Any]:
        """The loop's place, to save with a checkpoint."""
        return {"step": self.step, "end": self._end, "fingerprint": self._fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from `state_dict()`, with the same data and settings."""
        if state.get("fingerprint") != self._fingerprint:
            raise InputError("this state is of batches with other audio, labels or settings")
        self.step, self._end = state["step"], state["end"]

    @functools.cached_property
    def _fingerprint(self) -> str:
        names = [field.name for field in dataclasses.fields(PoolSettings)]
        drawing = {name: value for name, value in self.settings.to_dict().items() if name in names}
        text = json.dumps([drawing, self.shape, self._data.description()], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def create_model(self) -> Model:
        """A new `settings.model`, as `train` would start it, on the batches' device."""
        model = seeded_model(self.settings, self.settings.objective, len(self.classes))
        if self._start:
            self._start.copy_to(model, self.classes)
        return model.to(self.device)

    def validate(self, model: nn.Module) -> dict[str, float]:
        """`train`'s figures on the held-out fold, for a model from `create_model`. It needs no other rank."""
        if not len(self._data.validation):
            raise InputError(f"nothing is held out; give batches a {option('valid_fold')}")
        plan = self.settings
        return validate(self._run_of(model), self._data.validation, self._store, plan.precision, plan.collar)

    def save(self, model: nn.Module, out: PathLike, *, overwrite: bool = False) -> Path:
        """Writes a model from `create_model` as a run for `predict` and `export`. Only rank 0 writes.

        A detector's thresholds are searched as in `train`. `overwrite` replaces an earlier run from here.
        """
        folder = OutputFolder(out, ".dcasefast-own-loop", last=SETTINGS_FILE)
        if not self._is_leader:
            return folder.path
        run = self._run_of(model)
        with folder.claim("saving") as state:
            if state is State.FINISHED and not overwrite:
                raise OutputExists(f"{out} holds a run", or_overwrite("folder"))
            tune_run(run, self.settings, self._data.searched, self._store)
            with folder.rewriting(CLIPS_FILE, WEIGHTS_FILE, SETTINGS_FILE):
                assert self._data.known is not None
                self._data.known.save(folder.path)
                save_run(run, folder.path)
        return folder.path

    def _untrained(self) -> Model:
        settings = dataclasses.replace(self.settings, imagenet=False)
        return seeded_model(settings, settings.objective, len(self.classes))

    @functools.cached_property
    def _copy(self) -> Model:
        return self._untrained().to(self.device)

    def _run_of(self, model: nn.Module) -> Run:
        """With a copy of the weights, which shows that the run's name will rebuild this model."""
        own = next(
            (part for part in model.modules() if isinstance(part, Model)), model
        )  # under DDP or compile
        try:
            self._copy.load_state_dict(own.state_dict())
        except RuntimeError as error:
            raise InputError(
                f"the model is not the {self.settings.model} that create_model() of these batches gives; "
                f"register your trunk, and name it to batches as {option('model')}"
            ) from error
        return dataclasses.replace(self._run, model=self._copy)
