"""A detector's settings that nobody has chosen follow from the length of its events."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from .._core.files import PathLike
from ..data.clips import ClipTable
from ..data.splits import count_groups
from ..data.store import FeatureStore
from ..errors import InputError
from ..features import LogMelSettings
from ..inference.thresholds import default_collar
from ..models import create_model
from .batches.pools import step_count
from .recipe import LONGEST_DEFAULT_CROP_SECONDS, Recipe
from .run_folder import TrainingFolder
from .threshold_search import HELD_OUT_FOLDS

_STEPS_PER_COLLAR = 3
_HOPS_PER_WINDOW = 4
_SHORTEST_HOP_SECONDS = 0.0009
_FEWEST_CROP_FRAMES = 128
_EXAMPLES_PER_EVENT = 10
# With fewer in the held-out clips, a search finds less than the lost training data is worth.
_FEWEST_HELD_OUT_EVENTS = 20


def follow_events(
    recipe: Recipe, pools: Mapping[str, ClipTable], out: Path, features: PathLike | None
) -> Recipe:
    """The recipe for a detector of these clips. docs/events.md has the rules."""
    events = pools["strong"].events if "strong" in pools else None
    if events is None or not len(events.label) or recipe.objective not in (None, "event"):
        return recipe
    if _began_without(recipe, TrainingFolder(out)):
        return recipe
    typical = float(np.median(events.offset - events.onset))
    recipe = recipe.with_defaults(collar=default_collar(events))
    longest_step = recipe.collar / _STEPS_PER_COLLAR

    if not recipe.given & {"front_end", "preset", "hop_length"} and not _holds(features, recipe.front_end):
        front_end = _with_hop_below(longest_step / (recipe.frames_per_step or 1), recipe)
        recipe = recipe.with_defaults(front_end=front_end)
    hop = 1 / recipe.front_end.frame_rate
    with torch.device("meta"):
        frames = create_model(recipe.model, 1).frames_per_step
    while frames > 1 and frames * hop > min(longest_step, typical):
        frames //= 2

    steps = math.ceil(_EXAMPLES_PER_EVENT * len(events.label) / recipe.batch_size)
    recipe = recipe.with_defaults(
        frames_per_step=frames,
        event_share=0.5,
        noise_share=0.05,
        target_gap_seconds=0.75 * recipe.collar,
        time_mask=0,
        median_seconds=min(recipe.collar, typical) / 2,
        tune_on=_tune_on(recipe, pools["strong"], events.label),
        steps=max(step_count(recipe, pools), steps),
    )
    if "weak" in pools or "pseudo" in pools:  # a tag holds for its whole clip
        return recipe
    crop = max(min(2 * typical, LONGEST_DEFAULT_CROP_SECONDS), _FEWEST_CROP_FRAMES * hop)
    return recipe.with_defaults(crop_seconds=round(crop, 3))


def _tune_on(recipe: Recipe, table: ClipTable, labels: np.ndarray) -> str:
    if recipe.given & {"threshold", "median_seconds"}:
        return "nothing"
    held_out = np.median(np.unique(labels, return_counts=True)[1]) / HELD_OUT_FOLDS
    has_plenty = held_out >= _FEWEST_HELD_OUT_EVENTS and count_groups(table) >= 2 * HELD_OUT_FOLDS
    return "held-out" if has_plenty else "training"


def _with_hop_below(seconds: float, recipe: Recipe) -> LogMelSettings:
    """Halving keeps the choices few, so that the folds of one data set can share their features."""
    front_end, hop = recipe.front_end, recipe.front_end.hop_length
    while hop / front_end.sample_rate > max(seconds, 2 * _SHORTEST_HOP_SECONDS) and hop > 1:
        hop //= 2
    window = front_end.win_length
    if _HOPS_PER_WINDOW * hop < front_end.n_fft and not recipe.given & {"n_fft", "win_length", "window"}:
        window = _HOPS_PER_WINDOW * hop
    return dataclasses.replace(front_end, hop_length=hop, win_length=window)


def _holds(store: PathLike | None, front_end: LogMelSettings) -> bool:
    """Naming a store that has these features is a way to choose them."""
    try:
        return store is not None and FeatureStore(store).settings == front_end
    except InputError:
        return False


def _began_without(recipe: Recipe, folder: TrainingFolder) -> bool:
    """Whether the folder holds the work of version 0.1.0, which had none of these rules."""
    if not (folder.record_file.exists() and folder.has_work):
        return False
    return not folder.read_record()["recipe"]["event_share"] and "event_share" not in recipe.given
