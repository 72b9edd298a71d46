"""Recipe files: flat TOML that names a task, and sets its options, the front end and the training."""

import dataclasses
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from .._core.files import PathLike
from ..errors import InputError
from ..training.recipe import FRONT_END_SETTINGS, Recipe
from .datasets.domestic import Domestic, Domestic2018
from .datasets.freesound import Freesound
from .datasets.scenes import MismatchedDevices, OpenSet, Scenes
from .datasets.seld import Seld
from .datasets.urban import Urban
from .task import Task
from .wang.chain import Chain

VERSION = 1
TASKS: Mapping[str, type[Task]] = {
    task.name: task
    for task in (Scenes, MismatchedDevices, OpenSet, Freesound, Seld, Domestic, Urban, Domestic2018)
}
_PACKAGED = resources.files(__package__) / "recipes"
_MAX_FILE_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class TaskRecipe:
    name: str
    task: Task
    training: Recipe
    overrides: Mapping[str, Any]  # the settings that differ from the file's
    chain: Chain | None = None  # where the recipe trains several models, of which `training` is the first

    def require_one_model(self, purpose: str) -> None:
        if self.chain:
            raise InputError(f"{self.name} is a chain of models, and {purpose} takes a recipe of one")


def list_recipes() -> dict[str, str]:
    """The packaged recipes' names, each with the first line of its file."""
    names = sorted(
        file.name.removesuffix(".toml") for file in _PACKAGED.iterdir() if file.name.endswith(".toml")
    )
    return {name: _packaged_text(name).partition("\n")[0].lstrip("# ") for name in names}


def _packaged_text(name: str) -> str:
    return (_PACKAGED / f"{name}.toml").read_text("utf-8")


def recipe_text(name_or_file: PathLike) -> str:
    if name_or_file in (names := list_recipes()):
        return _packaged_text(str(name_or_file))
    path = Path(name_or_file)
    if not path.is_file():
        raise InputError(f"{path} is neither a file nor a recipe; the recipes are {', '.join(names)}")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a recipe")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text") from error


def load_recipe(name_or_file: PathLike, /, **overrides: Any) -> TaskRecipe:
    """A packaged recipe or a TOML file, with any of its settings replaced."""
    try:
        stated = tomllib.loads(recipe_text(name_or_file))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{name_or_file} is not TOML: {error}") from error
    if "preset" in overrides:  # it stands for a whole front end
        stated = {name: value for name, value in stated.items() if name not in FRONT_END_SETTINGS}
    try:
        task, training, chain = _build(stated | overrides)
    except InputError as error:
        raise InputError(f"{name_or_file}: {error}") from error
    changed = {name: value for name, value in overrides.items() if stated.get(name, ...) != value}
    return TaskRecipe(Path(name_or_file).stem, task, training, changed, chain)


def as_task_recipe(recipe: PathLike | TaskRecipe, overrides: Mapping[str, Any]) -> TaskRecipe:
    if not isinstance(recipe, TaskRecipe):
        return load_recipe(recipe, **overrides)
    if overrides:
        raise InputError(f"give {next(iter(overrides))} to load_recipe, or give the recipe by name")
    return recipe


def _build(settings: dict[str, Any]) -> tuple[Task, Recipe, Chain | None]:
    if (version := settings.pop("version", VERSION)) != VERSION:
        raise InputError(f"it has format version {version}, but this dcasefast reads version {VERSION}")
    if (name := settings.pop("task", None)) not in list(TASKS):
        raise InputError(f"task must be one of {', '.join(TASKS)}, got {name!r}")
    kind = TASKS[name]
    if kind is Domestic2018:
        chain = Chain.from_settings(settings)
        return kind(), next(iter(chain.members.values())), chain
    task = kind(**{option: settings.pop(option) for option in kind.choices if option in settings})
    training = Recipe.from_settings({"objective": task.objectives()[0]} | settings, kind.choices)
    task.check(training)
    return task, training, None
