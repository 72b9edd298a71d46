"""From labelled clips and their features to what the loop needs: a new model, a bank and a step."""

from collections.abc import Mapping

import numpy as np
import torch

from ..data.clips import ClipTable
from ..data.store import FeatureStore
from ..errors import InputError
from ..models import Model, create_model
from ..models.decoding import Decoding
from ..models.run import Run
from .batches.banks import make_batches, store_scaler
from .batches.feeding import own_count
from .batches.noise import WithNoise
from .batches.pools import Pools, as_distributions, by_pool, pool_recipes, quotas, step_count
from .batches.remix import Remix, unaugmented
from .batches.waveforms import WaveformBatches
from .losses import LOSSES, event_and_tag_loss
from .recipe import Recipe
from .starting import Start
from .step import BatchSource, TrainingStep
from .teacher import MeanTeacher

_WINDOW_SECONDS = 10.0
# Scores over time flicker when the model has seen no times.
_MAX_GAP_SECONDS_WITHOUT_TIMES = 0.25
_HEADS = {"class": "clip", "tag": "clip", "event": "frame", "doa": "doa", "accdoa": "accdoa"}


def objective_for(recipe: Recipe, table: ClipTable) -> str:
    """The recipe's objective, if these labels allow it; without one, the most that they allow."""
    needs = {
        "event": ("onsets and offsets", table.events is not None),
        "class": ("exactly one label on each clip, and no times", table.single_label),
        "tag": ("labels", True),
        **dict.fromkeys(("doa", "accdoa"), ("events with directions", table.directions is not None)),
    }
    objective = recipe.objective or next(name for name, (_, is_met) in needs.items() if is_met)
    if not needs[objective][1]:
        raise InputError(f"objective {objective!r} needs {needs[objective][0]}")
    return objective


def new_model(recipe: Recipe, table: ClipTable) -> Model:
    """The recipe's model for these labels."""
    return seeded_model(recipe, objective_for(recipe, table), len(table.classes))


def seeded_model(recipe: Recipe, objective: str, num_classes: int) -> Model:
    """Initial weights come from the recipe's seed. torch's own generator stays as it was."""
    mel_pool = recipe.mel_pool
    if mel_pool == "max-except-cnn5":
        mel_pool = "avg" if recipe.model.startswith("cnn5") else "max"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        model = create_model(
            recipe.model,
            num_classes,
            in_channels=recipe.input_maps,
            head=_HEADS[objective],
            mel_pool=mel_pool,
            fused=recipe.fused,
            imagenet=recipe.imagenet,
            frames_per_step=recipe.frames_per_step,
        )
    if recipe.front_end.n_mels < model.pooled_frames:
        raise InputError(f"{recipe.model} needs n_mels of at least {model.pooled_frames}")
    return model


def new_run(
    model: Model,
    recipe: Recipe,
    objective: str,
    classes: list[str],
    frames: int,
    scaler: tuple[np.ndarray, np.ndarray],
) -> Run:
    """A run that scores and decodes as `recipe` says, for a model trained on crops of `frames`."""
    rate, segmented = recipe.front_end.frame_rate, recipe.crops == "segments"
    # What a GRU has learnt holds for the length that it was trained on.
    keeps_length = segmented or model.context_frames is None
    default_gap = _MAX_GAP_SECONDS_WITHOUT_TIMES if model.head == "clip" else 0.0
    return Run(
        model_name=recipe.model,
        model=model,
        front_end=recipe.front_end,
        mean=scaler[0],
        std=scaler[1],
        classes=classes,
        single_label=objective == "class",
        min_frames=frames,
        window_frames=frames if keeps_length else max(frames, round(_WINDOW_SECONDS * rate)),
        decoding=Decoding.uniform(
            len(classes),
            recipe.threshold,
            recipe.median_seconds,
            max_gap_seconds=default_gap if recipe.max_gap_seconds is None else recipe.max_gap_seconds,
            peak_threshold=recipe.peak_threshold,
            min_event_seconds=recipe.min_event_seconds,
        ),
        audio_channels=recipe.audio_channels,
        intensity=recipe.intensity,
        pad_with_silence=recipe.crops == "start",
        segment_hop_frames=max(1, round(recipe.segment_hop_seconds * rate)) if segmented else 0,
    )


def prepare(
    model: Model,
    recipe: Recipe,
    table: ClipTable,
    store: FeatureStore,
    device: torch.device,
    more: Mapping[str, ClipTable] | None = None,
    samples: FeatureStore | None = None,
    start: Start | None = None,
) -> tuple[Run, TrainingStep]:
    """The untrained run for the clips in `table` and in `more` pools, and the step that trains its model.

    Mixup on waveforms needs the store of the labelled clips' `samples`.
    """
    objective, pools = objective_for(recipe, table), by_pool(table, more or {})
    tagged = [name for name in pools if name in ("weak", "pseudo")]
    # Tags hold for whole clips, so their lengths decide the crops.
    lengths = store.lengths(pools[tagged[0]].filenames if tagged else table.filenames)
    frames = recipe.crop_frames(lengths, objective == "tag", model.pooled_frames)
    if recipe.batch_size == 1 and max(frames, recipe.front_end.n_mels) < 2 * model.pooled_frames:
        raise InputError("batch norm would see one value at a time: raise batch_size or crop_seconds")
    if recipe.noise_share and objective == "class":
        raise InputError("a classifier names a class for any sound: noise_share needs objective 'tag'")
    if start:
        start.copy_to(model, table.classes)
    scaler = (
        (start.run.mean, start.run.std) if start else store_scaler(recipe, table.filenames, store, frames)
    )
    run = new_run(model, recipe, objective, table.classes, frames, scaler)

    is_mixed, has_teacher = "strong" in pools and bool(tagged), "unlabelled" in pools
    sources: dict[str, BatchSource] = {}
    for name, own in pool_recipes(unaugmented(recipe) if has_teacher else recipe, pools).items():
        targets = "tag" if name != "strong" else "event" if is_mixed else objective
        clips = as_distributions(pools[name]) if run.single_label else pools[name]
        if own.mixup_on == "waveforms":
            assert samples is not None
            waves = make_batches(unaugmented(own), clips, samples, run, targets, device)
            remix = Remix(own, frames, run.scaler().to(device), own_count(own.batch_size))
            sources[name] = WaveformBatches(waves, run, remix)
        else:
            sources[name] = make_batches(own, clips, store, run, targets, device)
        if recipe.noise_share and name in ("strong", "weak"):
            sources[name] = WithNoise(sources[name], own, run)
    batches = Pools(sources) if len(sources) > 1 else sources.popitem()[1]
    teacher = None
    if has_teacher:
        rows = {name: own_count(count) for name, count in quotas(recipe, pools).items()}
        teacher = MeanTeacher(run, recipe, step_count(recipe, pools), rows, device)
    loss = event_and_tag_loss if is_mixed else LOSSES[objective]
    return run, TrainingStep(model, batches, loss, recipe, teacher)
