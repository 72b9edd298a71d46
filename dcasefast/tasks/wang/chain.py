"""What a recipe file says about the stages and their models. Importing this does not import torch."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..._core.settings import check_settings, refuse_unknown, setting, settings_of
from ...data.labels.pseudo_sheet import MAX_LABELS, THRESHOLD
from ...errors import InputError
from ...training.recipe import SETTINGS, Recipe
from ...training.settings import TrainingSettings

STAGES = ("tagger", "pseudo-labels", "crnns", "ensembles")
HELD_OUT = "held-out"
_VARIED = ("model", "hop_length", "seed")
_MOST_MEMBERS = 256
_TAGGER = "tagger_"


def _checked_stages(value: Any) -> tuple[str, ...]:
    stages = tuple(_listed("stages", value))
    if unknown := [stage for stage in stages if stage not in STAGES]:
        raise InputError(f"stages must be some of {', '.join(STAGES)}, got {unknown[0]!r}")
    return stages


@dataclasses.dataclass(frozen=True)
class Chain:
    tagger: Recipe
    members: Mapping[str, Recipe]  # the CRNNs, by the names of their folders
    stages: Sequence[str] = setting(
        STAGES, "The stages to run.", convert=_checked_stages, default_text="all four"
    )
    tagger_folds: int = setting(
        5, "The tagger's folds. 0 leaves out the tagger and the pseudo-labels.", choices=(0, *range(2, 10))
    )
    pseudo_threshold: float = setting(THRESHOLD, "The score that a tag needs.", above=0, within=(0, 1))
    pseudo_max_labels: int = setting(MAX_LABELS, "The most tags that a clip gets.", within=(1, math.inf))
    search_on: str = setting(
        HELD_OUT, "The clips on which thresholds are searched.", choices=(HELD_OUT, "eval", "synthetic")
    )

    def __post_init__(self) -> None:
        check_settings(self)
        if any(one.objective not in (None, "tag", "event") for one in (self.tagger, *self.members.values())):
            raise InputError("the chain needs objective 'tag' or 'event'")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """From one flat table, in which `model`, `hop_length` and `seed` may be lists."""
        shared, options = dict(settings), settings_of(cls)
        own = {name: shared.pop(name) for name in options if name in shared}
        of_tagger = {
            name.removeprefix(_TAGGER): shared.pop(name) for name in list(shared) if name.startswith(_TAGGER)
        }
        varied = {name: _listed(name, shared.pop(name)) for name in _VARIED if name in shared}
        combinations = list(itertools.islice(itertools.product(*varied.values()), _MOST_MEMBERS + 1))
        if len(combinations) > _MOST_MEMBERS:
            raise InputError(f"model, hop_length and seed give more than {_MOST_MEMBERS} CRNNs, the limit")
        members = [shared | dict(zip(varied, values, strict=True)) for values in combinations]
        refuse_unknown(shared, [*options, *SETTINGS, "front_end"])
        recipes = [Recipe(**member) for member in members]
        try:
            tagger = Recipe(**members[0] | of_tagger | {"objective": "tag"})
            tagger.settings()
        except InputError as error:
            raise InputError(f"for the tagger, {error}") from error
        return cls(tagger, {_member_name(recipe.settings()): recipe for recipe in recipes}, **own)


def _listed(name: str, value: Any) -> list[Any]:
    """A list, one value, or names with commas between them, as a shell lets through without quotes."""
    if isinstance(value, str):
        value = [word.strip(" '\"") for word in value.strip("[]").split(",")]
        value = [int(word) if word.isdecimal() else word for word in value]
    if not (values := list(value) if isinstance(value, list | tuple) else [value]):
        raise InputError(f"{name} must not be an empty list")
    return values


def _member_name(settings: TrainingSettings) -> str:
    name = f"{settings.model}-hop{settings.front_end.hop_length}"
    return f"{name}-seed{settings.seed}" if settings.seed else name
