"""From labelled clips and their features to what the loop needs: a new model, a bank and a step."""

import numpy as np
import torch

from ..data.clips import ClipTable
from ..data.file_features import silent_frame
from ..data.store import FeatureStore
from ..errors import InputError
from ..inference.scoring import segment_starts
from ..models import Model, create_model
from ..models.run import Run
from ..ops.mixup_batch import Bank
from .batches import Batches
from .losses import LOSSES
from .recipe import Recipe
from .sampling import Sampler
from .step import TrainingStep
from .targets import frame_targets

_SCALER_ROWS = 1 << 14
# A band that hardly varies in training, as in resampled audio, must not be amplified without bound.
_LEAST_RELATIVE_STD = 0.1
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
        )
    if recipe.front_end.n_mels < model.frames_per_step:
        raise InputError(f"{recipe.model} needs n_mels of at least {model.frames_per_step}")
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
        thresholds=np.full(len(classes), recipe.threshold),
        max_gap_seconds=default_gap if recipe.max_gap_seconds is None else recipe.max_gap_seconds,
        peak_threshold=recipe.peak_threshold,
        min_event_seconds=recipe.min_event_seconds,
        audio_channels=recipe.audio_channels,
        intensity=recipe.intensity,
        pad_with_silence=recipe.crops == "start",
        segment_hop_frames=max(1, round(recipe.segment_hop_seconds * rate)) if segmented else 0,
    )


def prepare(
    model: Model, recipe: Recipe, table: ClipTable, store: FeatureStore, device: torch.device
) -> tuple[Run, TrainingStep]:
    """The untrained run for the clips in `table`, and the step that trains its model."""
    objective = objective_for(recipe, table)
    frames = recipe.crop_frames(store.lengths(table.filenames), objective == "tag", model.frames_per_step)
    if recipe.batch_size == 1 and max(frames, recipe.front_end.n_mels) < 2 * model.frames_per_step:
        raise InputError("batch norm would see one value at a time: raise batch_size or crop_seconds")
    if recipe.crops == "start":
        silence = silent_frame(recipe.front_end, recipe.audio_channels, recipe.intensity)
        features, starts, lengths = store.bank(table.filenames, frames, silence)
    else:
        features, starts, lengths = store.bank(table.filenames)
    scaler = fit_scaler(features, recipe.audio_channels, recipe.front_end.channels)
    run = new_run(model, recipe, objective, table.classes, frames, scaler)

    spans, of_clips, of_frames = np.stack([starts, lengths], 1), table.targets, None
    if model.head != "clip":
        of_frames = frame_targets(table, lengths, recipe.front_end.frame_rate, objective)
        # The batch kernel mixes clip and frame targets of one width.
        of_clips = np.pad(of_clips, ((0, 0), (0, of_frames.shape[1] - of_clips.shape[1])))
    if run.segment_hop_frames:
        offsets = [segment_starts(length, frames, run.segment_hop_frames) for length in lengths.tolist()]
        clips = np.repeat(np.arange(len(table)), list(map(len, offsets)))
        spans = np.stack([starts[clips] + np.concatenate(offsets), lengths[clips].clip(max=frames)], 1)
        of_clips = of_clips[clips]
    bank = Bank(
        torch.from_numpy(features),
        torch.from_numpy(spans),
        run.scaler(),
        torch.tensor(of_clips).contiguous(),
        None if of_frames is None else torch.from_numpy(of_frames),
    )
    batches = Batches(bank, Sampler(bank, recipe, frames), device)
    return run, TrainingStep(model, batches, LOSSES[objective], recipe)


def fit_scaler(
    features: np.ndarray, audio_channels: int = 1, maps_per_channel: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Each map's and band's mean and standard deviation over the rows of `features`.

    The audio channels share theirs, which keeps the differences in level between them.
    """
    sums = np.zeros((2, *features.shape[1:]))
    for start in range(0, len(features), _SCALER_ROWS):
        rows = features[start : start + _SCALER_ROWS].astype(np.float64)
        sums += rows.sum(0), np.einsum("rcm,rcm->cm", rows, rows)
    for first in range(maps_per_channel):
        alike = sums[:, first : audio_channels * maps_per_channel : maps_per_channel]
        alike[:] = alike.mean(1, keepdims=True)
    mean, square = sums / len(features)
    std = np.sqrt(np.maximum(square - mean**2, 1e-10))
    std = np.maximum(std, _LEAST_RELATIVE_STD * std.mean(1, keepdims=True))
    return mean.astype(np.float32), std.astype(np.float32)
