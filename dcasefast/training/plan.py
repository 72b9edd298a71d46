"""The one place where a recipe, the data and the starting run become the value of every setting."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from .._core.settings import settings_of
from ..data.audio.band import HIGHEST_USUAL_RATE, band_settings, recorded_rate
from ..data.clips import ClipTable
from ..data.store import FeatureStore
from ..errors import InputError, option, warn
from ..features import FRONT_END_SETTINGS, LogMelSettings
from ..inference.device import default_precision
from ..models.compact import COMPACT_MODELS, TRIO
from .batches.pools import step_count
from .compact_defaults import (
    compact_defaults,
    default_model,
    front_end_defaults,
    typical_seconds,
)
from .data import TrainingData
from .event_defaults import event_defaults
from .recipe import Recipe
from .settings import TrainingSettings
from .starting import Start

# Scores over time flicker when the model has seen no times.
_MAX_GAP_SECONDS_WITHOUT_TIMES = 0.25
_NOISE_SHARE = 0.05
# Validation, checkpoints and the threshold search take the rest of `minutes`.
_TIME_FOR_STEPS = 0.9
# With this share of the usual steps, a trio is as accurate as one network that trains for as long.
_LEAST_TRIO_STEPS = 0.4
_BACKGROUNDS = {
    *("noise", "background", "backgroundnoise", "silence", "ambient", "ambience", "none", "nothing", "empty"),
    *("negative", "negatives", "absent", "other", "unknown", "nocall", "nosound", "noevent"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingPlan(TrainingSettings):
    """Every setting, resolved. A component takes the group of settings that it needs."""

    objective: str
    steps: int
    max_gap_seconds: float

    def to_dict(self) -> dict[str, Any]:
        """The settings as a training record has them."""
        values = {name: getattr(self, name) for name in settings_of(TrainingSettings) if name != "adaptive"}
        return {"front_end": self.front_end.to_dict(), **values}


def make_plan(
    recipe: Recipe,
    data: TrainingData,
    start: Start | None = None,
    features: Path | None = None,
    decided: Mapping[str, Any] | None = None,
    step_seconds: Callable[[TrainingPlan], float] | None = None,
    device: torch.device | None = None,
) -> TrainingPlan:
    """What the recipe asks for stands. Each rule below fills in settings that are still open.

    `features` is the store that the user named. `decided` holds the values that the rules gave when this run
    began, which it keeps. `step_seconds` times a plan's step, for a recipe that gives `minutes`.
    """
    if recipe.minutes and recipe.steps:
        raise InputError(f"give either {option('minutes')} or {option('steps')}, not both")
    kept = {name: value for name, value in (decided or {}).items() if not recipe.asks_for(name)}
    if device:
        recipe = recipe.with_defaults(precision=default_precision(device))
    if start:
        recipe = recipe.with_defaults(**start.settings_for(recipe))
    is_size_open = not recipe.asks_for("model")
    objective, seconds = _objective(recipe.objective, data), None
    if recipe.adaptive:
        recipe = recipe.with_defaults(model=kept.get("model") or default_model(recipe, objective, data))
        if recipe.model in COMPACT_MODELS and objective != "event":
            seconds = typical_seconds(data)
        recipe = recipe.with_defaults(**_following_the_data(recipe, data, features, seconds))
    recipe = recipe.with_defaults(objective=objective)
    if recipe.adaptive and objective in ("class", "tag"):
        recipe = recipe.with_defaults(noise_share=_NOISE_SHARE, background_class=_background_class(data))
    if recipe.adaptive and recipe.model in COMPACT_MODELS:
        recipe = recipe.with_defaults(**compact_defaults(recipe.replace(**kept), data, seconds))
    recipe = recipe.with_defaults(steps=step_count(recipe.settings(), data.pools))
    plan = plan_of(recipe.replace(**kept))
    if plan.minutes and "steps" not in kept:
        assert step_seconds is not None
        plan = _within_minutes(plan, is_size_open, step_seconds)
    return plan


def _within_minutes(
    plan: TrainingPlan, is_size_open: bool, step_seconds: Callable[[TrainingPlan], float]
) -> TrainingPlan:
    """The plan with the steps that fit. If the size is open, a trio is taken when it gets enough of them."""

    def filling(model: str) -> TrainingPlan:
        assert plan.minutes is not None
        seconds = step_seconds(dataclasses.replace(plan, model=model))
        return dataclasses.replace(
            plan, model=model, steps=math.ceil(_TIME_FOR_STEPS * 60 * plan.minutes / seconds)
        )

    single_name = plan.model.removesuffix(TRIO)
    if not is_size_open or single_name + TRIO not in COMPACT_MODELS:
        return filling(plan.model)
    single = filling(single_name)
    if single.steps < plan.steps:
        return single
    trio = filling(single_name + TRIO)
    return trio if trio.steps >= _LEAST_TRIO_STEPS * plan.steps else single


def _following_the_data(
    recipe: Recipe, data: TrainingData, features: Path | None, seconds: float | None
) -> dict[str, Any]:
    """The front end follows the audio's rate, and a detector's settings follow its events.

    Naming a store that holds a front end on the way is a way to choose that one, unless it lacks ultrasound.
    """
    rate, stored, band = recorded_rate(data.root, data.labelled), _stored_front_end(features), {}
    asked = {
        name: value
        for name, value in recipe.asked.items()
        if name in FRONT_END_SETTINGS or name == "front_end"
    }
    if (rate or 0) > HIGHEST_USUAL_RATE or not _is_front_end_of(stored, recipe):
        band = band_settings(rate, asked)
    front_end = recipe.with_defaults(**band).front_end
    if (
        rate
        and rate > HIGHEST_USUAL_RATE >= front_end.sample_rate
        and not {"sample_rate", "fmax"} & asked.keys()
    ):
        warn(
            f"the audio is at {rate} Hz, but the chosen front end ends at {front_end.highest_frequency:g} Hz"
        )
    if recipe.model in COMPACT_MODELS and data.training.events is None and front_end != stored:
        return band | front_end_defaults(recipe, front_end, seconds)
    return band | event_defaults(recipe, data, front_end, may_reframe=front_end != stored)


def _stored_front_end(features: Path | None) -> LogMelSettings | None:
    try:
        return None if features is None else FeatureStore(features).settings
    except InputError:  # it is yet to be made
        return None


def _is_front_end_of(front_end: LogMelSettings | None, recipe: Recipe) -> bool:
    try:
        return front_end is not None and front_end == recipe.front_end
    except InputError:  # such as an fmax that needs the audio's own rate
        return False


def _background_class(data: TrainingData) -> str | None:
    if data.training.events is not None:
        return None
    return next(
        (name for name in data.training.classes if re.sub(r"[\W_]", "", name.casefold()) in _BACKGROUNDS),
        None,
    )


def plan_of(recipe: Recipe) -> TrainingPlan:
    """The plan of a recipe that states its objective and its steps."""
    is_untimed = recipe.objective in ("class", "tag")
    recipe = recipe.with_defaults(max_gap_seconds=_MAX_GAP_SECONDS_WITHOUT_TIMES if is_untimed else 0.0)
    return TrainingPlan(**vars(recipe.settings()))


def _objective(asked: str | None, data: TrainingData) -> str:
    """The one that was asked for, if the labels allow it; otherwise the most that they allow."""
    if asked in ("doa", "accdoa") and len(data.pools) > 1:
        raise InputError(f"objective {asked!r} learns from clips with directions only")
    if asked:
        check_objective(asked, data.training)
        return asked
    if data.mixes_times_and_tags:
        return "tag"
    if data.training.events is not None:
        return "event"
    return "class" if data.training.single_label else "tag"


def check_objective(objective: str, table: ClipTable) -> None:
    if objective == "event" and table.events is None:
        raise InputError("objective 'event' needs onsets and offsets")
    if objective == "class" and not table.single_label:
        raise InputError("objective 'class' needs exactly one label on each clip, and no times")
    if objective in ("doa", "accdoa") and table.directions is None:
        raise InputError(f"objective {objective!r} needs events with directions")
