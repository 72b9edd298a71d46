"""The chain's stages in turn. Each keeps its work in the run folder, where a later call finds it."""

import hashlib
import json
import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ... import distributed
from ..._core.files import PathLike
from ..._core.outputs import OutputExists, OutputFolder
from ..._core.progress import StageProgress, one_stage
from ...data.audio.band import HIGHEST_USUAL_RATE, recorded_rate
from ...data.audio.recordings import Recordings, find_recordings
from ...data.labels.pseudo_sheet import open_pseudo_labels, read_pseudo_labels, refuse_leaking_tagger
from ...data.leaks import clips_of_runs, refuse_trained_on
from ...errors import InputError, option
from ...inference.pseudo_labels import pseudo_label
from ...metrics import Report
from ...models.run import SETTINGS_FILE, load_run
from ...training.data import TrainingData, path_prefix
from ...training.plan import check_objective
from ...training.recipe import Recipe
from ...training.run_folder import FEATURES_FOLDER, RECORD_FILE, TrainingFolder, claimed_by_ranks
from ...training.runtime import Runtime
from ...training.settings import CHECKPOINT_SECONDS
from ...training.setup import seeded_model
from ...training.sources import History, read_training_data, take_label_options
from ...training.stores import left_out
from ...training.trainer import fit
from ..results import TaskResult
from ..task import DataSet
from ..task_recipe import TaskRecipe, as_task_recipe
from .chain import Chain
from .ensembles import Member, build_ensembles, finished_results
from .roles import assign_roles, read_dcase, tagger_folds

NAME = "dcase2018-task4"
PSEUDO_LABELS_FILE = "pseudo-labels.tsv"
_MARKER = ".chain"
_CLIP_SECONDS = 10
_INPUT_SETTINGS = ("front_end", "audio_channels", "channel", "intensity")


def train_chain(
    audio: PathLike,
    out: PathLike,
    *,
    recipe: PathLike | TaskRecipe = NAME,
    labels: PathLike | Iterable[PathLike] | None = None,
    unlabelled: PathLike | Iterable[PathLike] | None = None,
    valid_fold: int | str | None = None,
    folds: int | None = None,
    device: str | torch.device | None = None,
    features: PathLike | None = None,
    report: bool = True,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: StageProgress | None = None,
    **overrides: Any,
) -> TaskResult:
    """Runs Wang's chain: a tagger, pseudo-labels, CRNNs and ensembles. The same call again resumes it.

    Args:
        audio: The DCASE 2018 data set, or with `labels` a folder of your own recordings.
        out: The folder for every stage's work.
        recipe: The packaged recipe, or a TOML file made from it.
        labels: As for `train`.
        unlabelled: The recordings that the tagger labels.
        valid_fold: The fold of `labels` that is reported.
        folds: As for `train`.
        device: As for `train`.
        features: A folder in which to keep the feature stores.
        report: As for `train`.
        checkpoint_seconds: As for `train`.
        progress: As for `train`.
        **overrides: Any setting, in place of the recipe's, and the keywords of `read_labels`.

    Returns:
        The folder, and the figures of the ensemble of all the CRNNs.

    Example:
        >>> dcasefast.train_chain("recordings", "wang", labels="tags.csv", unlabelled="more", valid_fold=4)
    """
    options = take_label_options(overrides)
    recipe = as_task_recipe(recipe, overrides)
    if (chain := recipe.chain) is None:
        raise InputError(f"{recipe.name} trains one model, not a chain: use train_task")
    runtime = Runtime.of(device, features, checkpoint_seconds, progress, report)
    if labels is None:
        if unlabelled is not None or valid_fold is not None or folds is not None or options:
            raise InputError(
                f"without {option('labels')}, {NAME} takes all its clips and labels from the data set"
            )
        return run_chain(Path(audio), Path(out), chain, runtime)

    first = recipe.training

    def read() -> DataSet:
        runs = [TrainingFolder(path.parent) for path in Path(out).glob(f"*/*/{RECORD_FILE}")]
        history = History(began_with_old_split=any(run.history(None).began_with_old_split for run in runs))
        data = read_training_data(Path(audio), labels, unlabelled, valid_fold, folds, history, **options)
        if not runs:
            _refuse_lost_ultrasound(data, first)
        return assign_roles(data, Path(audio), chain, valid_fold)

    return _Job(chain, distributed.on_leader(read), Path(out), runtime).run()


def _refuse_lost_ultrasound(data: TrainingData, recipe: Recipe) -> None:
    """The front end is the paper's, which nobody chose for this audio."""
    rate, own_rate = recorded_rate(data.root, data.labelled) or 0, recipe.front_end.sample_rate
    if rate > HIGHEST_USUAL_RATE and "sample_rate" not in recipe.asked:
        raise InputError(
            f"the audio is at {rate} Hz, but the recipe resamples it to {own_rate} Hz; if that is meant, "
            f"pass {option('sample_rate', own_rate)}, or else give a copy of the recipe another front end"
        )


def run_chain(root: Path, out: Path, chain: Chain, runtime: Runtime) -> TaskResult:
    """The chain on the DCASE data set."""
    return _Job(chain, distributed.on_leader(lambda: read_dcase(root, chain)), out, runtime).run()


class _Job:
    def __init__(self, chain: Chain, data_set: DataSet, folder: Path, runtime: Runtime) -> None:
        """Finds what is wrong with the settings before the first of many hours."""
        self.chain, self.data_set, self.folder, self.runtime = chain, data_set, folder, runtime
        self.data = data_set.splits[1]
        self.remarks: dict[str, str] = {}
        self.sheet = folder / PSEUDO_LABELS_FILE
        self.members = [self._member(name, recipe) for name, recipe in chain.members.items()]
        self.tagger_folds: dict[Path, TrainingData] = {}
        if "unlabelled" in self.data.pools:
            _count_frames_per_step(self._fitted(chain.tagger))
            for fold, data in enumerate(tagger_folds(self.data, chain.tagger_folds), 1):
                self.tagger_folds[folder / "tagger" / f"fold{fold}"] = data

    def run(self) -> TaskResult:
        with claimed_by_ranks(OutputFolder(self.folder, _MARKER)):
            return self._run_stages()

    def _run_stages(self) -> TaskResult:
        stages, result = self.chain.stages, None
        if "ensembles" in stages and len(stages) > 1:
            result = distributed.on_leader(lambda: finished_results(self.folder, self.members, self.data))
        if "tagger" in stages:
            for run, data in self.tagger_folds.items():
                self._fit(data, self._fitted(self.chain.tagger), run, f"Tagger {run.name}")
        if "pseudo-labels" in stages and self.tagger_folds:
            self._label()
        if "crnns" in stages:
            data = distributed.on_leader(self._with_pseudo_labels) if self.tagger_folds else self.data
            for member in self.members:
                self._fit(data, member.recipe, member.run, member.name)
        if "ensembles" not in stages:
            record = {"task": NAME, "remarks": self.remarks}
            return TaskResult(self.folder, Report("plain", {}, notes=self.data_set.notes), {}, record)
        if result is None:
            _require("crnns", *(member.run / SETTINGS_FILE for member in self.members))
            distributed.on_leader(self._check_members)
            result = build_ensembles(self.folder, self.members, self.data_set, self.remarks, self.runtime)
        distributed.on_leader(lambda: shutil.rmtree(self.folder / FEATURES_FOLDER, ignore_errors=True))
        return result

    def _fitted(self, recipe: Recipe) -> Recipe:
        """DCASE's clips are whole examples. Those of a user are cropped as `train` would crop them."""
        if self.data.training.events is None:
            recipe = recipe.with_defaults(objective="tag")
            check_objective(recipe.objective, self.data.training)
        if self.data.origin:
            return recipe
        return recipe.with_defaults(crops="start", crop_seconds=_CLIP_SECONDS)

    def _member(self, name: str, recipe: Recipe) -> Member:
        recipe, rate = self._fitted(recipe), recipe.front_end.frame_rate
        if recipe.crop_seconds and (frames := math.floor(recipe.crop_seconds * rate)):
            recipe = recipe.replace(crop_seconds=frames / rate)  # 10 s are 240 frames at hop 664, not 241
        steps = math.floor(_CLIP_SECONDS * rate) // _count_frames_per_step(recipe)
        return Member(name, recipe, self.folder / "crnns" / name, steps)

    def _store(self, recipe: Recipe) -> Path:
        """One for each front end."""
        settings = json.dumps([recipe.front_end.to_dict(), recipe.audio_channels > 1, recipe.intensity])
        if recipe.channel is not None:
            settings += f" channel {recipe.channel}"
        digest = hashlib.sha256(settings.encode()).hexdigest()
        stores = self.runtime.features or self.folder / FEATURES_FOLDER
        return stores / f"hop{recipe.front_end.hop_length}-{digest:.8}"

    def _fit(self, data: TrainingData, recipe: Recipe, run: Path, title: str) -> None:
        runtime = self.runtime.for_part(f"{title}: ", self._store(recipe))
        self.remarks |= fit(data, recipe, run, runtime).record["remarks"]

    def _unlabelled_paths(self) -> list[Path]:
        return [self.data.root / name for name in self.data.pools["unlabelled"].filenames]

    def _label(self) -> None:
        _require("tagger", *(run / SETTINGS_FILE for run in self.tagger_folds))
        try:
            found = pseudo_label(
                self.tagger_folds,
                self._unlabelled_paths(),
                self.sheet,
                threshold=self.chain.pseudo_threshold,
                max_labels=self.chain.pseudo_max_labels,
                device=self.runtime.device,
                progress=one_stage(self.runtime.progress, "Pseudo-labels"),
            )
        except OutputExists as error:
            remedy = "choose another folder, or leave pseudo-labels out of stages"
            raise OutputExists(error.cause, remedy) from error
        self.remarks |= found.remarks | left_out(found.failed)
        self.data_set.notes.append(
            f"The tagger gave labels to {found.tagged} of {found.total} unlabelled clips"
        )

    def _with_pseudo_labels(self) -> TrainingData:
        """The data with the tagger's labels in place of the unlabelled clips."""
        _require("pseudo-labels", self.sheet)
        data = self.data.without_pool("unlabelled")
        if (sheet := open_pseudo_labels(self.sheet)) is None:
            raise InputError(f"{self.sheet} lacks the columns that pseudo-label writes")
        if not sheet.cells(0):
            return data
        refuse_leaking_tagger(sheet, Recordings(data.root, data.reported_names))
        audio, table = read_pseudo_labels(sheet, find_recordings(self._unlabelled_paths()).root)
        if (prefix := path_prefix(data.root, audio)).startswith("../"):
            raise InputError(f"{self.sheet} labels clips in {audio}, which is outside {data.root}")
        return data.with_pools(pseudo=table.with_classes(data.training.classes, self.sheet).under(prefix))

    def _check_members(self) -> None:
        """The last stage may be run alone, with other settings or labels than the CRNNs had."""
        data = self.data
        assert data.searched is not None
        scored = Recordings(data.root, data.searched.filenames + data.reported_names)
        for member in self.members:
            run = load_run(member.run)
            wanted = {name: getattr(member.recipe, name) for name in _INPUT_SETTINGS}
            for name, value in (wanted | {"classes": data.training.classes}).items():
                if getattr(run, name) != value:
                    raise InputError(
                        f"{member.run} differs in its {name.replace('_', ' ')}; "
                        "give the settings and labels that it was trained with"
                    )
            refuse_trained_on(scored, clips_of_runs([member.run]), member.run)


def _count_frames_per_step(recipe: Recipe) -> int:
    """Building the model also shows that timm and any ImageNet weights are to be had."""
    with torch.device("cpu" if recipe.imagenet else "meta"):
        return seeded_model(recipe.settings(), "tag", 1).frames_per_step


def _require(stage: str, *paths: Path) -> None:
    if absent := distributed.on_leader(lambda: [path for path in paths if not path.exists()]):
        raise InputError(f"{absent[0]} does not exist yet: the stage {stage!r} comes first")
