"""From labelled clips and their features to what the loop needs: a new model, a bank and a step."""

import numpy as np
import torch

from ..data.clips import ClipTable
from ..data.store import FeatureStore
from ..errors import InputError
from ..models import CNN, create_model
from ..models.run import Run
from ..ops.mixup_batch import Bank
from .batches import Batches
from .losses import class_loss, event_loss, tag_loss
from .recipe import Recipe
from .sampling import Sampler
from .step import TrainingStep

_SCALER_ROWS = 1 << 14
# A band that hardly varies in training, as in resampled audio, must not be amplified without bound.
_LEAST_RELATIVE_STD = 0.1
_WINDOW_SECONDS = 10.0
_THRESHOLD = 0.5
# Scores over time flicker when the model has seen no times.
_MAX_GAP_SECONDS_WITHOUT_TIMES = 0.25


def new_model(recipe: Recipe, table: ClipTable) -> CNN:
    """The recipe's model for these labels, from its seed. torch's own generator stays as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        model = create_model(
            recipe.model,
            len(table.classes),
            in_channels=recipe.front_end.channels,
            head="clip" if table.events is None else "frame",
            fused=recipe.fused,
        )
    if recipe.front_end.n_mels < model.frames_per_step:
        raise InputError(f"{recipe.model} needs n_mels of at least {model.frames_per_step}")
    return model


def prepare(
    model: CNN, recipe: Recipe, table: ClipTable, store: FeatureStore, device: torch.device
) -> tuple[Run, TrainingStep]:
    """The untrained run for the clips in `table`, and the step that trains its model."""
    features, starts, lengths = store.bank(table.filenames)
    timed, rate = table.events is not None, recipe.front_end.frame_rate
    tags = not timed and not table.single_label
    frames = recipe.crop_frames(lengths, tags, model.frames_per_step)
    mean, std = fit_scaler(features)
    run = Run(
        model_name=recipe.model,
        model=model,
        front_end=recipe.front_end,
        mean=mean,
        std=std,
        classes=table.classes,
        single_label=table.single_label,
        min_frames=frames,
        window_frames=max(frames, round(_WINDOW_SECONDS * rate)),
        thresholds=np.full(len(table.classes), _THRESHOLD),
        max_gap_seconds=0.0 if timed else _MAX_GAP_SECONDS_WITHOUT_TIMES,
    )
    bank = Bank(
        torch.from_numpy(features),
        torch.from_numpy(np.stack([starts, lengths], 1)),
        run.scaler(),
        torch.tensor(table.targets).contiguous(),
        torch.from_numpy(frame_targets(table, lengths, rate)) if timed else None,
    )
    batches = Batches(bank, Sampler(bank, recipe, frames), device)
    return run, TrainingStep(
        model, batches, event_loss if timed else tag_loss if tags else class_loss, recipe
    )


def fit_scaler(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's and band's mean and standard deviation over the rows of `features`."""
    sums = np.zeros((2, *features.shape[1:]))
    for start in range(0, len(features), _SCALER_ROWS):
        rows = features[start : start + _SCALER_ROWS].astype(np.float64)
        sums += rows.sum(0), np.einsum("rcm,rcm->cm", rows, rows)
    mean, square = sums / len(features)
    std = np.sqrt(np.maximum(square - mean**2, 1e-10))
    std = np.maximum(std, _LEAST_RELATIVE_STD * std.mean(1, keepdims=True))
    return mean.astype(np.float32), std.astype(np.float32)


def frame_targets(table: ClipTable, lengths: np.ndarray, frame_rate: float) -> np.ndarray:
    """(frames of all clips, classes): 1 during the table's events. The shortest event still gets a frame."""
    assert table.events is not None
    clips, onsets, offsets, labels = table.events
    starts = (lengths.cumsum() - lengths)[clips]
    begins = np.minimum((onsets * frame_rate).round(), lengths[clips]).astype(np.int64)
    ends = np.minimum(np.maximum((offsets * frame_rate).round(), begins + 1), lengths[clips]).astype(np.int64)
    targets = np.zeros((lengths.sum(), len(table.classes)), np.float32)
    for begin, end, label in zip(starts + begins, starts + ends, labels, strict=True):
        targets[begin:end, label] = 1
    return targets
