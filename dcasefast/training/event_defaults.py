"""A detector's settings that nobody has chosen follow from the length of its events."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from ..data.clips import ClipTable
from ..data.splits import TUNING_FOLDS, count_groups
from ..decoding.settings import CHANGE_POINTS
from ..features import LogMelSettings
from ..features.foa import count_maps
from ..inference.thresholds import default_collar
from ..models import create_model
from ..models.compact import COMPACT_MODELS
from .batches.pools import step_count
from .data import TrainingData
from .recipe import Recipe
from .settings import LONGEST_DEFAULT_CROP_SECONDS, MOST_FRAMES_PER_STEP

_STEPS_PER_COLLAR = 3
_HOPS_PER_WINDOW = 4
_SHORTEST_HOP_SECONDS = 0.0009
_FEWEST_CROP_FRAMES = 128
EXAMPLES_PER_EVENT = 10
# With fewer in the held-out clips, a search finds less than the lost training data is worth.
_FEWEST_HELD_OUT_EVENTS = 20
_OF_MEDIAN_DECODING = "threshold", "median_seconds", "peak_threshold", "max_gap_seconds"


def event_defaults(
    recipe: Recipe, data: TrainingData, front_end: LogMelSettings, may_reframe: bool
) -> dict[str, Any]:
    """Values for a detector of these clips, which fit what the recipe asks for. Nothing for other models.

    With `may_reframe`, they can shorten the hop and the window of `front_end`.
    """
    events = data.training.events
    if events is not None and data.training.targets[data.training.annotated].any():
        events = events.select(data.training.annotated[events.clip])  # a verdict has a model's times
    if events is None or not len(events.label) or recipe.objective not in (None, "event"):
        return {}
    typical = float(np.median(events.offset - events.onset))
    collar = recipe.asked.get("collar", default_collar(events))
    longest_step = collar / _STEPS_PER_COLLAR

    framing = {}
    if may_reframe and not recipe.asks_for("hop_length"):
        framing = _framing_below(longest_step / (recipe.frames_per_step or 1), front_end, recipe)
    hop = 1 / dataclasses.replace(front_end, **framing).frame_rate
    with torch.device("meta"):
        maps = count_maps(front_end, recipe.audio_channels, recipe.intensity)
        frames = create_model(recipe.model, 1, in_channels=maps, n_mels=front_end.n_mels).frames_per_step
    while frames > 1 and (frames * hop > min(longest_step, typical) or frames > MOST_FRAMES_PER_STEP):
        frames = 1 if frames % 2 else frames // 2

    defaults = {
        **framing,
        "collar": collar,
        "frames_per_step": frames,
        "event_share": 0.5,
        "noise_share": 0.05,
        "target_gap_seconds": 0.75 * collar,
        "time_mask": 0,
        "median_seconds": min(collar, typical) / 2,
        "tune_on": _tune_on(recipe, data.training, events.label),
    }
    if not any(map(recipe.asks_for, _OF_MEDIAN_DECODING)):
        defaults["decoding"] = CHANGE_POINTS
    if recipe.model not in COMPACT_MODELS:  # they have a rule of their own
        usual = step_count(recipe.replace(front_end=front_end).settings(), data.pools)
        defaults["steps"] = max(usual, math.ceil(EXAMPLES_PER_EVENT * len(events.label) / recipe.batch_size))
    if not data.mixes_times_and_tags:  # a tag holds for its whole clip
        crop = max(min(2 * typical, LONGEST_DEFAULT_CROP_SECONDS), _FEWEST_CROP_FRAMES * hop)
        defaults["crop_seconds"] = round(crop, 3)
    return defaults


def _tune_on(recipe: Recipe, table: ClipTable, labels: np.ndarray) -> str:
    if recipe.asks_for("threshold") or recipe.asks_for("median_seconds"):
        return "nothing"
    held_out = np.median(np.unique(labels, return_counts=True)[1]) / TUNING_FOLDS
    has_plenty = held_out >= _FEWEST_HELD_OUT_EVENTS and count_groups(table) >= 2 * TUNING_FOLDS
    return "held-out" if has_plenty else "training"


def hop_below(seconds: float, front_end: LogMelSettings) -> int:
    """Halving keeps the choices few, so that the folds of one data set can share their features."""
    hop = front_end.hop_length
    while hop / front_end.sample_rate > max(seconds, 2 * _SHORTEST_HOP_SECONDS) and hop > 1:
        hop //= 2
    return hop


def _framing_below(seconds: float, front_end: LogMelSettings, recipe: Recipe) -> dict[str, Any]:
    hop = hop_below(seconds, front_end)
    is_window_open = not any(map(recipe.asks_for, ("n_fft", "win_length", "window", "framing")))
    if is_window_open and _HOPS_PER_WINDOW * hop < front_end.n_fft:
        return {"hop_length": hop, "win_length": _HOPS_PER_WINDOW * hop}
    return {"hop_length": hop}
