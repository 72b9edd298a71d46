"""What the user asked of a training, and recipe files. Importing this does not import torch."""

import dataclasses
import tomllib
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from .._core.files import PathLike
from .._core.settings import refuse_unknown, settings_of
from ..errors import InputError
from ..features import FRONT_END_SETTINGS, LogMelSettings, front_end_from
from .settings import TrainingSettings

VERSION = 1
SETTINGS = settings_of(TrainingSettings) | FRONT_END_SETTINGS
# Each of these stands for every front-end setting.
WHOLE_FRONT_ENDS = frozenset({"front_end", "preset"})
_MAX_FILE_BYTES = 1 << 20


class Recipe:
    """The training settings that were asked for. The data decides the others, or they have their defaults.

    A setting that is given stays as it is, even if it equals its default. Each is also an attribute.

    Args:
        **settings: Any training or front-end setting. `front_end` takes a whole `LogMelSettings`.

    Example:
        >>> recipe = Recipe(model="crnn-small", n_mels=40)
        >>> recipe.replace(seed=1)
        Recipe(model='crnn-small', n_mels=40, seed=1)
    """

    __slots__ = ("_asked",)

    def __init__(self, **settings: Any) -> None:
        refuse_unknown(settings, [*SETTINGS, "front_end"])
        if settings.keys() >= WHOLE_FRONT_ENDS:
            raise InputError("give either front_end or preset, not both")
        self._asked: dict[str, Any] = {}
        for name, value in settings.items():
            if name != "front_end":
                value = SETTINGS[name].checked(value)
            elif not isinstance(value, LogMelSettings):
                raise InputError(f"front_end must be a LogMelSettings, got {value!r}")
            # Of a front-end setting, None can be the value that replaces a preset's.
            if value is not None or name in settings_of(LogMelSettings):
                self._asked[name] = value

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """The recipe in a TOML file that has a key for each setting to be given."""
        settings = read_recipe_file(Path(path))
        try:
            if "task" in settings:
                raise InputError("it names a DCASE task, which reads its own labels: use train_task")
            return cls(**settings)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    @property
    def asked(self) -> Mapping[str, Any]:
        return MappingProxyType(self._asked)

    def replace(self, **settings: Any) -> Self:
        """This recipe with further settings. A `preset` or `front_end` replaces the whole front end."""
        return type(self)(**overridden(self._asked, settings))

    def with_defaults(self, **settings: Any) -> Self:
        """This recipe with these values for the settings that it leaves open."""
        return type(self)(**settings | self._asked)

    def asks_for(self, name: str) -> bool:
        """Whether the recipe fixes this setting, by its name or as part of a whole front end."""
        if name in FRONT_END_SETTINGS and self._asked.keys() & WHOLE_FRONT_ENDS:
            return True
        return name in self._asked

    @property
    def front_end(self) -> LogMelSettings:
        options = {name: value for name, value in self._asked.items() if name in FRONT_END_SETTINGS}
        if "front_end" in self._asked:
            return dataclasses.replace(self._asked["front_end"], **options)
        return front_end_from(**options)

    def settings(self) -> TrainingSettings:
        """Every setting, with the default for each that was not asked for. Refuses those that conflict."""
        own = {name: value for name, value in self._asked.items() if name in settings_of(TrainingSettings)}
        return TrainingSettings(front_end=self.front_end, **own)

    def __getattr__(self, name: str) -> Any:
        if name not in SETTINGS:
            raise AttributeError(f"a recipe has no setting {name!r}")
        return self._asked.get(name, SETTINGS[name].default)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._asked == other._asked

    def __hash__(self) -> int:
        return hash(frozenset(self._asked.items()))

    def __repr__(self) -> str:
        return f"Recipe({', '.join(f'{name}={value!r}' for name, value in self._asked.items())})"


def as_recipe(recipe: Recipe | PathLike | None, settings: Mapping[str, Any]) -> Recipe:
    """A recipe or a recipe file, with `settings` in place of its own."""
    if recipe is None:
        return Recipe(**settings)
    if not isinstance(recipe, Recipe):
        recipe = Recipe.load(recipe)
    return recipe.replace(**settings)


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    kept = dict(settings)
    if any(overrides.get(name) is not None for name in WHOLE_FRONT_ENDS):
        for name in (*FRONT_END_SETTINGS, "front_end"):
            kept.pop(name, None)
    return kept | dict(overrides)


def read_recipe_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path}: no such recipe file")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a recipe")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text") from error


def read_recipe_file(path: Path) -> dict[str, Any]:
    """The file's keys and values, without its format version."""
    try:
        settings = tomllib.loads(read_recipe_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not TOML: {error}") from error
    if (version := settings.pop("version", VERSION)) != VERSION:
        raise InputError(f"{path} has format version {version}, but this dcasefast reads version {VERSION}")
    # TOML has no null.
    return {name: None if value == "none" else value for name, value in settings.items()}
