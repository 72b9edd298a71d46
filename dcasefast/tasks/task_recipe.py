"""Recipes that name a DCASE task: they also hold its options, or those of Wang's chain."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._core.files import PathLike
from .._core.settings import refuse_unknown, settings_of
from ..errors import InputError
from ..training.recipe import SETTINGS, Recipe, overridden, read_recipe_file, read_recipe_text
from .datasets.domestic import Domestic, Domestic2018
from .datasets.freesound import Freesound
from .datasets.scenes import MismatchedDevices, OpenSet, Scenes
from .datasets.seld import Seld
from .datasets.urban import Urban
from .task import Task
from .wang.chain import Chain

TASKS: Mapping[str, type[Task]] = {
    task.name: task
    for task in (Scenes, MismatchedDevices, OpenSet, Freesound, Seld, Domestic, Urban, Domestic2018)
}
_PACKAGED = Path(__file__).parent / "recipes"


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
    """Lists the packaged DCASE recipes.

    Returns:
        A line that describes each, by its name.

    Example:
        >>> list_recipes()["dcase2019-task4"]
        'Domestic sound events'
    """
    paths = sorted(_PACKAGED.glob("*.toml"), key=lambda path: path.stem)
    return {path.stem: read_recipe_text(path).partition("\n")[0].lstrip("# ") for path in paths}


def recipe_file(name_or_file: PathLike) -> Path:
    if name_or_file in (names := list_recipes()):
        return _PACKAGED / f"{name_or_file}.toml"
    if not Path(name_or_file).is_file():
        raise InputError(f"{name_or_file} is neither a file nor a recipe; the recipes are {', '.join(names)}")
    return Path(name_or_file)


def names_a_task(name_or_file: PathLike) -> bool:
    return "task" in read_recipe_file(recipe_file(name_or_file))


def load_recipe(name_or_file: PathLike, /, **overrides: Any) -> TaskRecipe:
    """Reads a recipe that names a task.

    Args:
        name_or_file: A packaged recipe's name, or a TOML file.
        **overrides: Settings in place of the file's.

    Returns:
        The recipe, for `train_task`, `train_chain` or `import_kong`.

    Example:
        >>> load_recipe("dcase2019-task2", train_on="both").task
        Freesound(train_on='both', fold=1)
    """
    stated = read_recipe_file(recipe_file(name_or_file))
    try:
        task, training, chain = _build(overridden(stated, overrides))
    except InputError as error:
        raise InputError(f"{name_or_file}: {error}") from error
    changed = {
        name: value for name, value in overrides.items() if name not in stated or stated[name] != value
    }
    return TaskRecipe(Path(name_or_file).stem, task, training, changed, chain)


def as_task_recipe(recipe: PathLike | TaskRecipe, overrides: Mapping[str, Any]) -> TaskRecipe:
    if not isinstance(recipe, TaskRecipe):
        return load_recipe(recipe, **overrides)
    if overrides:
        raise InputError(f"give {next(iter(overrides))} to load_recipe, or give the recipe by name")
    return recipe


def _build(settings: dict[str, Any]) -> tuple[Task, Recipe, Chain | None]:
    settings.setdefault("adaptive", False)
    if (name := settings.pop("task", None)) not in list(TASKS):
        raise InputError(f"task must be one of {', '.join(TASKS)}, got {name!r}")
    kind = TASKS[name]
    if kind is Domestic2018:
        chain = Chain.from_settings(settings)
        return kind(), next(iter(chain.members.values())), chain
    options = settings_of(kind)
    refuse_unknown(settings, [*options, *SETTINGS, "front_end"])
    task = kind(**{name: settings.pop(name) for name in options if name in settings})
    training = Recipe(**settings).with_defaults(objective=task.objectives()[0])
    task.check(training.settings())
    return task, training, None
