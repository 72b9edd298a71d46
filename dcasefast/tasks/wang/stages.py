"""The chain's stages in turn. Each keeps its work in the run folder, where a later call finds it."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ... import distributed
from ..._core.files import PathLike, locked_folder
from ..._core.outputs import OutputExists
from ...data.audio.recordings import Recordings, find_recordings
from ...data.clips import ClipTable
from ...data.labels.pseudo_sheet import open_pseudo_labels, read_pseudo_labels, refuse_leaking_tagger
from ...data.labels.rows import LabelOptions
from ...data.leaks import clips_of_runs, refuse_trained_on
from ...errors import InputError
from ...inference.device import choose_device
from ...inference.pseudo_labels import pseudo_label
from ...metrics import Report
from ...models.run import SETTINGS_FILE, load_run
from ...training.api import Progress, train_on_tables
from ...training.recipe import CHECKPOINT_SECONDS, Recipe
from ...training.setup import objective_for, seeded_model
from ..datasets.layout import under
from ..runner import TaskResult, staged
from ..task_recipe import TaskRecipe, as_task_recipe
from .chain import Chain
from .ensembles import Member, build_ensembles, finished_results
from .roles import Clips, read_dcase, read_own

NAME = "dcase2018-task4"
PSEUDO_LABELS_FILE = "pseudo-labels.tsv"
_MARKER, _FEATURES_FOLDER = ".chain", ".features"
_CLIP_SECONDS = 10
_INPUT_SETTINGS = ("front_end", "audio_channels", "intensity")
_LABEL_KEYWORDS = ("folds", *(field.name for field in dataclasses.fields(LabelOptions)))


def train_chain(
    audio: PathLike,
    out: PathLike,
    *,
    recipe: PathLike | TaskRecipe = NAME,
    labels: PathLike | Iterable[PathLike] | None = None,
    unlabelled: PathLike | Iterable[PathLike] | None = None,
    valid_fold: int | str | None = None,
    device: str | torch.device | None = None,
    features: PathLike | None = None,
    report: bool = True,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: Progress | None = None,
    **overrides: Any,
) -> TaskResult:
    """Runs Wang's chain on the DCASE data set in `audio`, or with `labels` on one's own recordings.

    `labels`, `unlabelled`, `valid_fold` and the keywords for reading and splitting labels are as for `train`.
    Further keywords replace the recipe's settings. The same call again does what is left.
    """
    options = {name: value for name in _LABEL_KEYWORDS if (value := overrides.pop(name, None)) is not None}
    recipe = as_task_recipe(recipe, overrides)
    if (chain := recipe.chain) is None:
        raise InputError(f"{recipe.name} trains one model, not a chain: use train_task")
    if labels is None and (unlabelled is not None or valid_fold is not None or options):
        raise InputError(
            f"without --labels, {NAME} takes its labels, unlabelled and test clips from the data set"
        )

    def read() -> Clips:
        if labels is None:
            return read_dcase(Path(audio), chain)
        return read_own(Path(audio), labels, unlabelled, valid_fold, chain, **options)

    folder = Path(out)
    store = folder / _FEATURES_FOLDER if features is None else Path(features)
    job = _Job(
        chain,
        distributed.on_leader(read),
        folder,
        store,
        choose_device(device),
        checkpoint_seconds,
        progress,
        report,
    )
    with contextlib.ExitStack() as held:
        distributed.on_leader(lambda: _claim(folder, held))
        return job.run()


def _claim(folder: Path, held: contextlib.ExitStack) -> None:
    held.enter_context(locked_folder(folder, "training"))
    if not (folder / _MARKER).exists() and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files; choose a new or empty folder")
    (folder / _MARKER).touch()


@dataclasses.dataclass
class _Job:
    chain: Chain
    clips: Clips
    folder: Path
    features: Path
    device: torch.device
    checkpoint_seconds: float
    progress: Progress | None
    with_page: bool

    def __post_init__(self) -> None:
        """Finds what is wrong with the settings before the first of many hours."""
        self.remarks: dict[str, str] = {}
        self.sheet = self.folder / PSEUDO_LABELS_FILE
        self.members = [self._member(name, recipe) for name, recipe in self.chain.members.items()]
        self.folds = {}
        if self.clips.unlabelled:
            _count_frames_per_step(self._fitted(self.chain.tagger))
            splits = self.clips.tagger_folds(self.chain.tagger_folds)
            self.folds = {
                self.folder / "tagger" / f"fold{fold}": split for fold, split in enumerate(splits, 1)
            }

    def run(self) -> TaskResult:
        stages, result = self.chain.stages, None
        if "ensembles" in stages and len(stages) > 1:
            result = distributed.on_leader(lambda: finished_results(self.folder, self.members, self.clips))
        if "tagger" in stages:
            for run, split in self.folds.items():
                self._train(self._fitted(self.chain.tagger), run, *split, {}, f"Tagger {run.name}")
        if "pseudo-labels" in stages and self.folds:
            self._label()
        if "crnns" in stages:
            more = self.clips.more | (distributed.on_leader(self._read_pseudo_labels) if self.folds else {})
            for member in self.members:
                self._train(
                    member.recipe, member.run, self.clips.training, self.clips.held_out, more, member.name
                )
        if "ensembles" not in stages:
            record = {"task": NAME, "remarks": self.remarks}
            return TaskResult(self.folder, Report("plain", {}, notes=self.clips.notes), {}, record)
        if result is None:
            _require("crnns", *(member.run / SETTINGS_FILE for member in self.members))
            distributed.on_leader(self._check_members)
            result = build_ensembles(
                self.folder,
                self.members,
                self.clips,
                self.remarks,
                self.device,
                self.progress,
                self.with_page,
            )
        distributed.on_leader(lambda: shutil.rmtree(self.folder / _FEATURES_FOLDER, ignore_errors=True))
        return result

    def _fitted(self, recipe: Recipe) -> Recipe:
        """DCASE's clips are whole examples. Those of a user are cropped as `train` would crop them."""
        if self.clips.training.events is None:
            recipe = recipe.with_defaults(objective="tag")
            objective_for(recipe, self.clips.training)
        return recipe if self.clips.sheet else recipe.with_defaults(crops="start", crop_seconds=_CLIP_SECONDS)

    def _member(self, name: str, recipe: Recipe) -> Member:
        recipe, rate = self._fitted(recipe), recipe.front_end.frame_rate
        if recipe.crop_seconds and (frames := math.floor(recipe.crop_seconds * rate)):
            recipe = recipe.replace(crop_seconds=frames / rate)  # 10 s are 240 frames at hop 664, not 241
        steps = math.floor(_CLIP_SECONDS * rate) // _count_frames_per_step(recipe)
        return Member(name, recipe, self.folder / "crnns" / name, self._store(recipe), steps)

    def _store(self, recipe: Recipe) -> Path:
        """One for each front end."""
        settings = json.dumps([recipe.front_end.to_dict(), recipe.audio_channels > 1, recipe.intensity])
        digest = hashlib.sha256(settings.encode()).hexdigest()
        return self.features / f"hop{recipe.front_end.hop_length}-{digest:.8}"

    def _train(
        self,
        recipe: Recipe,
        run: Path,
        training: ClipTable,
        watched: ClipTable,
        more: dict[str, ClipTable],
        title: str,
    ) -> None:
        clips, progress = self.clips, staged(self.progress, f"{title}: ")
        options = self.device, self._store(recipe), self.checkpoint_seconds, progress, clips.sheet
        result = train_on_tables(
            clips.root, training, watched, run, recipe, *options, more=more, known=clips.known
        )
        self.remarks |= result.record["remarks"]

    def _label(self) -> None:
        _require("tagger", *(run / SETTINGS_FILE for run in self.folds))
        progress, clips = self.progress or (lambda *_: None), self.clips
        try:
            found = pseudo_label(
                self.folds,
                [clips.root / name for name in clips.unlabelled],
                self.sheet,
                threshold=self.chain.pseudo_threshold,
                max_labels=self.chain.pseudo_max_labels,
                device=self.device,
                progress=lambda done, total: progress("Pseudo-labels", done, total, {}),
            )
        except OutputExists as error:
            raise InputError(
                f"{error.cause}; choose another folder, or leave pseudo-labels out of stages"
            ) from error
        self.remarks |= found.remarks | {
            name: f"{cause}; it is left out" for name, cause in found.failed.items()
        }
        clips.notes.append(f"The tagger gave labels to {found.tagged} of {found.total} unlabelled clips")

    def _read_pseudo_labels(self) -> dict[str, ClipTable]:
        _require("pseudo-labels", self.sheet)
        if (sheet := open_pseudo_labels(self.sheet)) is None:
            raise InputError(f"{self.sheet} lacks the columns that pseudo-label writes")
        if not sheet.cells(0):
            return {}
        clips = self.clips
        refuse_leaking_tagger(sheet, Recordings(clips.root, clips.reported_names))
        pile = find_recordings(clips.root / name for name in clips.unlabelled).root
        audio, table = read_pseudo_labels(sheet, pile)
        table = table.with_classes(clips.training.classes, self.sheet)
        if (steps := os.path.relpath(audio, clips.root)).split("/")[0] == "..":
            raise InputError(f"{self.sheet} labels clips in {audio}, which is outside {clips.root}")
        return {"pseudo": table if steps == "." else under(f"{steps}/", table)}

    def _check_members(self) -> None:
        """The last stage may be run alone, with other settings or labels than the CRNNs had."""
        clips = self.clips
        scored = Recordings(clips.root, clips.searched.filenames + clips.reported_names)
        for member in self.members:
            run = load_run(member.run)
            wanted = {name: getattr(member.recipe, name) for name in _INPUT_SETTINGS}
            for name, value in (wanted | {"classes": clips.training.classes}).items():
                if getattr(run, name) != value:
                    raise InputError(
                        f"{member.run} differs in its {name.replace('_', ' ')}; "
                        "give the settings and labels that it was trained with"
                    )
            refuse_trained_on(scored, clips_of_runs([member.run]), member.run)


def _count_frames_per_step(recipe: Recipe) -> int:
    """Building the model also shows that timm and any ImageNet weights are to be had."""
    with torch.device("cpu" if recipe.imagenet else "meta"):
        return seeded_model(recipe, "tag", 1).frames_per_step


def _require(stage: str, *paths: Path) -> None:
    if absent := distributed.on_leader(lambda: [path for path in paths if not path.exists()]):
        raise InputError(f"{absent[0]} does not exist yet: the stage {stage!r} comes first")
