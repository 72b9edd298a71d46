"""What a recipe file says about the stages and their models. Importing this does not import torch."""

import dataclasses
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ...data.labels.pseudo_sheet import MAX_LABELS, THRESHOLD
from ...errors import InputError
from ...training.recipe import Recipe

STAGES = ("tagger", "pseudo-labels", "crnns", "ensembles")
HELD_OUT = "held-out"
_CHOICES: Mapping[str, Sequence[Any]] = {
    "tagger_folds": (0, *range(2, 10)),
    "search_on": (HELD_OUT, "eval", "synthetic"),
}
_VARIED = ("model", "hop_length", "seed")
_MOST_MEMBERS = 256
_TAGGER = "tagger_"


@dataclasses.dataclass(frozen=True)
class Chain:
    tagger: Recipe
    members: Mapping[str, Recipe]  # the CRNNs, by the names of their folders
    stages: Sequence[str] = STAGES
    tagger_folds: int = 5
    pseudo_threshold: float = THRESHOLD
    pseudo_max_labels: int = MAX_LABELS
    search_on: str = HELD_OUT

    def __post_init__(self) -> None:
        if unknown := [stage for stage in self.stages if stage not in STAGES]:
            raise InputError(f"stages must be some of {', '.join(STAGES)}, got {unknown[0]!r}")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices or isinstance(value, bool | float):
                raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")
        if not isinstance(self.pseudo_threshold, numbers.Real) or not 0 < float(self.pseudo_threshold) <= 1:
            raise InputError(f"pseudo_threshold must be above 0 and at most 1, got {self.pseudo_threshold!r}")
        if type(self.pseudo_max_labels) is not int or self.pseudo_max_labels < 1:
            raise InputError(
                f"pseudo_max_labels must be a whole number from 1 up, got {self.pseudo_max_labels!r}"
            )
        if any(one.objective not in (None, "tag", "event") for one in (self.tagger, *self.members.values())):
            raise InputError("the chain needs objective 'tag' or 'event'")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """From one flat table, in which `model`, `hop_length` and `seed` may be lists."""
        shared, options = dict(settings), [field.name for field in dataclasses.fields(cls)[2:]]
        own = {name: shared.pop(name) for name in options if name in shared}
        own["stages"] = _listed("stages", own.get("stages", STAGES))
        of_tagger = {
            name.removeprefix(_TAGGER): shared.pop(name) for name in list(shared) if name.startswith(_TAGGER)
        }
        varied = {name: _listed(name, shared.pop(name)) for name in _VARIED if name in shared}
        combinations = list(itertools.islice(itertools.product(*varied.values()), _MOST_MEMBERS + 1))
        if len(combinations) > _MOST_MEMBERS:
            raise InputError(f"model, hop_length and seed give more than {_MOST_MEMBERS} CRNNs, the limit")
        members = [shared | dict(zip(varied, values, strict=True)) for values in combinations]
        recipes = [Recipe.from_settings(member, options) for member in members]
        try:
            tagger = Recipe.from_settings(members[0] | of_tagger | {"objective": "tag"})
        except InputError as error:
            raise InputError(f"for the tagger, {error}") from error
        return cls(tagger, {_member_name(recipe): recipe for recipe in recipes}, **own)


def _listed(name: str, value: Any) -> list[Any]:
    """A list, one value, or names with commas between them, as a shell lets through without quotes."""
    if isinstance(value, str):
        value = [word.strip(" '\"") for word in value.strip("[]").split(",")]
        value = [int(word) if word.isdecimal() else word for word in value]
    if not (values := list(value) if isinstance(value, list | tuple) else [value]):
        raise InputError(f"{name} must not be an empty list")
    return values


def _member_name(recipe: Recipe) -> str:
    return f"{recipe.model}-hop{recipe.front_end.hop_length}" + f"-seed{recipe.seed}" * bool(recipe.seed)
