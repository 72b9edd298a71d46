"""The random part of a plan for the batch kernel: weights, levels, masks and alterations."""

import dataclasses
import math
from typing import TypeVar

import numpy as np

from ...ops.mixup_batch import AUGMENTED_EXAMPLE, EXAMPLE, KNOTS, MASKS, TICKS_PER_FRAME
from ..settings import BatchSettings

Settings = TypeVar("Settings", bound=BatchSettings)

_BACKGROUND_DB = (-30, -10)
# With less of the weight, the second crop may not be heard, and its targets are weighted too.
_LEAST_HEARD_WEIGHT = 0.05
_UNALTERED = dict.fromkeys(
    ("time_stretch", "mel_shift", "equaliser_db", "peak_matching_db", "background_share"), 0
)


def blank_examples(settings: BatchSettings, count: int) -> np.ndarray:
    """Records of the narrowest type that these settings need."""
    alters = settings.mixup_on == "powers" or any(getattr(settings, name) for name in _UNALTERED)
    return np.zeros(count, AUGMENTED_EXAMPLE if alters else EXAMPLE)


def unaltered(settings: Settings) -> Settings:
    """The settings without what needs `AUGMENTED_EXAMPLE`."""
    mixup_on = "features" if settings.mixup_on == "powers" else settings.mixup_on
    return dataclasses.replace(settings, mixup_on=mixup_on, **_UNALTERED)  # type: ignore[arg-type]


def unmasked(settings: Settings) -> Settings:
    """The settings without masks and changes of level."""
    return dataclasses.replace(settings, time_mask=0, mel_mask=0, level_shift=0)


def mixup_weights(rng: np.random.Generator, settings: BatchSettings, count: int) -> np.ndarray:
    """The first clip of a pair gets the larger weight, so that the class whose turn it is can be heard."""
    weights = rng.beta(settings.mixup, settings.mixup, count) if settings.mixup else np.ones(count)
    if settings.mixup_share < 1:
        weights[rng.random(count) >= settings.mixup_share] = 1
    return np.maximum(weights, 1 - weights)


def augment(
    rng: np.random.Generator, examples: np.ndarray, settings: BatchSettings, frames: int, mels: int
) -> None:
    """Draws the levels, masks and alterations of `examples`."""
    examples["level"] = rng.uniform(-settings.level_shift, settings.level_shift, len(examples))
    examples["time_masks"] = _masks(rng, len(examples), frames, settings.time_mask)
    examples["mel_masks"] = _masks(rng, len(examples), mels, settings.mel_mask)
    if examples.dtype == AUGMENTED_EXAMPLE:
        _alter(rng, examples, settings, mels)


def unite_targets(examples: np.ndarray, settings: BatchSettings, single_label: bool) -> None:
    """A mixture of powers holds both sounds, so it has the tags and events of both in full."""
    if settings.mixup_on == "powers" and not single_label:
        examples["unites_targets"] = examples["weight"] <= 1 - _LEAST_HEARD_WEIGHT


def _masks(rng: np.random.Generator, count: int, size: int, widest_share: float) -> np.ndarray:
    widths = rng.integers(round(widest_share * size) + 1, size=(count, MASKS))
    begins = rng.integers(size - widths + 1)
    return np.stack([begins, begins + widths], -1)


def _alter(rng: np.random.Generator, examples: np.ndarray, settings: BatchSettings, mels: int) -> None:
    alterations, count = examples["alterations"], len(examples)
    speeds = (1 + settings.time_stretch) ** rng.uniform(-1, 1, alterations.shape)
    alterations["speed"] = np.rint((speeds - 1) * TICKS_PER_FRAME)
    alterations["shift"] = rng.uniform(-1, 1, alterations.shape) * settings.mel_shift * mels
    if (units := settings.units_per_decibel) is None:
        return
    alterations["equaliser"] = rng.uniform(-1, 1, (*alterations.shape, KNOTS)) * settings.equaliser_db * units
    examples["log2_per_unit"] = math.log2(10) / 10 / units
    examples["mixes_powers"] = settings.mixup_on == "powers"
    examples["most_matching"] = settings.peak_matching_db * units
    has_background = rng.random(count) < settings.background_share
    examples["background_weight"] = has_background * 10 ** (rng.uniform(*_BACKGROUND_DB, count) / 10)


def keep_inside(examples: np.ndarray, lengths: np.ndarray, frames: int) -> None:
    """Moves each stretched crop so that its middle stays where it was, as far as its clip allows."""
    if examples.dtype != AUGMENTED_EXAMPLE:
        return
    own = lengths[examples["clips"]]
    extra = np.ceil((frames - 1.0) * examples["alterations"]["speed"][:, :2] / TICKS_PER_FRAME).astype(
        np.int64
    )
    moved = (examples["offsets"] - extra // 2).clip(0, np.maximum(own - frames - extra, 0))
    examples["offsets"] = np.where(own < frames, examples["offsets"], moved)
