"""The recipe that goes with the compact models. Its crops and steps follow the clips.

docs/performance.md has the trials behind it.
"""

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np

from ..data.audio.band import HIGHEST_USUAL_RATE
from ..data.audio.reader import AudioError, AudioReader
from ..errors import InputError
from ..features import LogMelSettings
from ..models.compact import PAIR, TRIO
from .batches.pools import drawn_pools, quotas
from .data import MODEL_POOLS, TrainingData
from .event_defaults import EXAMPLES_PER_EVENT, hop_below
from .pitch_probe import widest_harmless_shift
from .recipe import WHOLE_FRONT_ENDS, Recipe
from .settings import LONGEST_DEFAULT_CROP_SECONDS, TrainingSettings

_SAMPLED_CLIPS = 64
_FEWEST_MELS, _MELS = 16, 128
_FEWEST_CLIP_FRAMES, _CROP_FRAMES = 48, 128
_PASSES, _FEWEST_EXAMPLES = 30, 14400
_EXAMPLES_PER_ROOT_CLIP, _EXAMPLES_PER_ROOT_MODEL_CLIP, _EXAMPLES_PER_ROOT_EVENT = 2400, 1200, 1200
# Between these counts of clips a classifier is a trio. A smaller job should be quick; a larger one is long.
_TRIO_CLIPS = 300, 6400

_MEL_SHIFTS = 0.1, 0.04

_RECIPE = {
    **{"batch_size": 32, "time_mask": 0, "mel_mask": 0, "teacher_decay": 0.98},
    # Scores waver within an unfamiliar sound, but fall to almost nothing between two sounds.
    "merge_ratio": 30,
}
_FROM_SCRATCH = {"optimiser": "muon", "learning_rate": 0.01, "weight_decay": 0.2}
_ON_LEVELS = {"mixup_on": "powers", "mixup": 1, "mixup_share": 0.5, "equaliser_db": 5}
_TEACHING: dict[str, dict[str, Any]] = {
    "class": {"teacher": "labelling", "consistency": 1.5, "unlabelled_share": 1.5},
    "tag": {"teacher": "tagging", "unlabelled_share": 1, "pseudo_share": 0.5, "pseudo_as_unlabelled": True},
    "event": {"teacher": "detecting", "consistency": 0.5, "unlabelled_share": 0.6},
}


def default_model(recipe: Recipe, objective: str, data: TrainingData) -> str:
    """A compact model, unless it has no head for the objective or pools more bands than there are."""
    mels = recipe.front_end.n_mels if recipe.asked.keys() & WHOLE_FRONT_ENDS else recipe.n_mels
    if objective not in ("class", "tag", "event") or mels < _FEWEST_MELS:
        return recipe.model
    # A detector learns finer times than its trunk's from its labels. A tagger has only its trunk's.
    if objective == "tag":
        return "compact-fine"
    # A teacher's labels keep improving, so further steps gain more than a third network.
    if _is_taught_classifier(objective, data):
        return "compact" + PAIR
    fewest, most = _TRIO_CLIPS
    is_middling = fewest <= sum(map(len, data.pools.values())) <= most
    if objective == "class" and is_middling:
        return "compact" + TRIO
    return "compact"


def _is_taught_classifier(objective: str | None, data: TrainingData) -> bool:
    return objective == "class" and "unlabelled" in data.pools


def typical_seconds(data: TrainingData) -> float | None:
    """The median length of the clips that have tags or a class, from the headers of a few."""
    names, seconds = sorted(data.pools.get("weak", data.pools.get("pseudo", data.training)).filenames), []
    for name in names[:: -(-len(names) // _SAMPLED_CLIPS)]:
        # Reading its audio will say what is wrong with a file.
        with contextlib.suppress(AudioError), AudioReader(data.root / name) as reader:
            if reader.source_length:
                seconds.append(reader.source_length / reader.source_rate)
    return float(np.median(seconds)) if seconds else None


def front_end_defaults(recipe: Recipe, front_end: LogMelSettings, seconds: float | None) -> dict[str, Any]:
    """For clips without times: enough frames in a short clip, and otherwise finer bands."""
    if seconds and seconds * front_end.frame_rate < _FEWEST_CLIP_FRAMES:
        return (
            {}
            if recipe.asks_for("hop_length")
            else {"hop_length": hop_below(seconds / _FEWEST_CLIP_FRAMES, front_end)}
        )
    if not recipe.asks_for("n_mels") and "fine" not in recipe.model:
        with contextlib.suppress(InputError):  # the FFT is too short for them
            dataclasses.replace(front_end, n_mels=_MELS)
            return {"n_mels": _MELS}
    return {}


def compact_defaults(recipe: Recipe, data: TrainingData, seconds: float | None) -> dict[str, Any]:
    """For a recipe that has its objective and its front end."""
    defaults: dict[str, Any] = dict(_RECIPE)
    if recipe.init is None:
        defaults |= _FROM_SCRATCH
    # Ultrasonic bands are wide, and bats' calls may differ in little but their frequency.
    if recipe.front_end.sample_rate <= HIGHEST_USUAL_RATE and not recipe.asks_for("mel_shift"):
        defaults["mel_shift"] = widest_harmless_shift(
            _MEL_SHIFTS, data.root, data.training, recipe.front_end, recipe.channel
        )
    if recipe.settings().units_per_decibel is not None:
        defaults |= _ON_LEVELS
        if data.training.events is None:
            defaults["peak_matching_db"] = 30
    defaults |= _TEACHING.get(recipe.objective, {})
    if seconds and recipe.objective in ("class", "tag"):
        # A tag may hold for any part of its clip.
        longest = LONGEST_DEFAULT_CROP_SECONDS if recipe.objective == "tag" else 0
        longest = max(longest, _CROP_FRAMES / recipe.front_end.frame_rate)
        defaults["crop_seconds"] = round(max(min(seconds, longest), 1e-3), 3)
    defaults["steps"] = _steps(recipe.with_defaults(**defaults).settings(), data)
    return defaults


def _steps(settings: TrainingSettings, data: TrainingData) -> int:
    """Examples grow with the root of the data, until that would leave too few passes over a pool."""
    roots, least = [], []
    rows = quotas(settings, drawn_pools(settings, data.pools))
    if rows.keys() != data.pools.keys():  # the teacher's rows are pseudo-labelled clips too
        rows["pseudo"] += rows["unlabelled"]
    for name, table in data.pools.items():
        examples, root = _PASSES * len(table), _EXAMPLES_PER_ROOT_CLIP * math.sqrt(len(table))
        if name in MODEL_POOLS:
            examples, root = len(table), _EXAMPLES_PER_ROOT_MODEL_CLIP * math.sqrt(len(table))
        if table.events is not None:
            examples = max(examples, EXAMPLES_PER_EVENT * len(table.events.label))
            root = _EXAMPLES_PER_ROOT_EVENT * math.sqrt(len(table.events.label))
        if name not in MODEL_POOLS and _is_taught_classifier(settings.objective, data):
            examples = max(examples, math.ceil(root), _FEWEST_EXAMPLES)  # as many as it would get alone
        roots.append(root)
        least.append(examples / rows[name])
    return math.ceil(max(max(math.hypot(*roots), _FEWEST_EXAMPLES) / settings.batch_size, *least))
