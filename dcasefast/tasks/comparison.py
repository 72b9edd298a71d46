"""The paper's comparison: the same models on several tasks."""

import dataclasses
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._core.files import PathLike
from .._core.outputs import OutputFolder
from .._core.progress import StageProgress, staged
from .._core.settings import settings_of
from ..errors import InputError
from ..models.registry import is_model, list_models
from ..training.run_folder import FEATURES_FOLDER
from . import published
from .comparison_report import CHART_FILE, FIGURES_FILE, TABLES_FILE, Line, Table, write_report
from .runner import train_task
from .task_recipe import TASKS, TaskRecipe, list_recipes, load_recipe

_MARKER = ".dcasefast-comparison"


@dataclasses.dataclass
class _Entry:
    """One recipe's share of the work."""

    root: Path
    table: Table
    runs: dict[tuple[str, str], TaskRecipe]  # by the task options that the paper varies, and the model


def compare_tasks(
    roots: Mapping[Any, PathLike],
    out: PathLike,
    models: Sequence[str] = published.MODELS,
    *,
    overrides: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    progress: StageProgress | None = None,
) -> list[Table]:
    """Trains the same models on several DCASE tasks, and tabulates them beside the published figures.

    Args:
        roots: Each recipe's name or file, with the folder of its data set.
        out: The folder for the runs, tables and chart. Finished runs are skipped.
        models: The models' names. The default is the paper's four.
        overrides: Settings to replace in every recipe that has them.
        device: As for `train`.
        progress: As for `train`.

    Returns:
        A table for each recipe.

    Example:
        >>> compare_tasks({"dcase2019-task2": "FSDKaggle2019"}, "comparison", ["cnn5-avg", "cnn9-avg"])
    """
    folder, models, overrides = Path(out), list(dict.fromkeys(models)), overrides or {}
    if not roots or not models or not all(map(is_model, models)) or "model" in overrides:
        raise InputError(f"a comparison needs a task, and a list of models from {', '.join(list_models())}")
    entries = [_plan(recipe, Path(root), models, overrides) for recipe, root in roots.items()]
    if len({entry.table.recipe for entry in entries}) < len(entries):
        raise InputError("two of the recipes have the same name; rename one of the files")
    offered = {option for entry in entries for option in settings_of(TASKS[entry.table.task])}
    if unused := sorted((overrides.keys() & _task_options()) - offered):
        raise InputError(f"none of the chosen tasks has the option {unused[0]!r}")
    tables = [entry.table for entry in entries]
    output, report_files = OutputFolder(folder, _MARKER), (TABLES_FILE, FIGURES_FILE, CHART_FILE)
    with output.claim("comparing models"):
        output.check_own(*report_files)
        for entry in entries:
            _measure(entry, folder, device, progress)
        with output.rewriting(*report_files):
            write_report(folder, tables, models)
    return tables


def _measure(
    entry: _Entry, folder: Path, device: str | torch.device | None, progress: StageProgress | None
) -> None:
    """Trains the entry's runs, and fills in its table."""
    store = folder / FEATURES_FOLDER / entry.table.recipe
    noted_in: dict[str, list[str]] = {}
    for (variant, model), recipe in entry.runs.items():
        run = Path(entry.table.recipe, f"{variant}-{model}" if variant else model)
        out, shown = folder / "runs" / run, staged(progress, f"{run}: ")
        result = train_task(
            entry.root, recipe, out, device=device, features=store, report=False, progress=shown
        )
        for line in entry.table.lines:
            if _variant(line.row) == variant:
                line.measured[model] = result.metrics.get(line.row.metric, math.nan)
        for note in result.report.notes:
            noted_in.setdefault(note, []).append(run.name)
    for note, runs in noted_in.items():
        entry.table.notes.append(note if len(runs) == len(entry.runs) else f"{', '.join(runs)}: {note}")
    shutil.rmtree(store.parent, ignore_errors=True)


def _task_options() -> set[str]:
    return {option for task in TASKS.values() for option in settings_of(task)}


def _variant(row: published.Row) -> str:
    return "-".join(row.options.values())


def _plan(source: PathLike, root: Path, models: list[str], overrides: Mapping[str, Any]) -> _Entry:
    """Finds every fault in the settings and the root now, rather than after hours of training."""
    stated = load_recipe(source)
    stated.require_one_model("a comparison")
    task = stated.task
    foreign = _task_options() - settings_of(type(task)).keys()
    own = {name: value for name, value in overrides.items() if name not in foreign}
    base = load_recipe(source, **own)
    rows = [
        row
        for row in published.ROWS[task.name]
        if all(own.get(option, value) == value for option, value in row.options.items())
    ]
    runs = {
        (_variant(row), model): load_recipe(source, **{**own, **row.options, "model": model})
        for row in rows
        for model in models
    }
    for variant in {recipe.task for recipe in runs.values()}:
        variant.read(root)
    is_papers = source in list_recipes() and source in published.ROWS
    notes = [published.CAVEATS[task.name]] if is_papers and task.name in published.CAVEATS else []
    if base.overrides:
        notes.insert(
            0, "Changed from the recipe: " + ", ".join(f"{k} = {v}" for k, v in base.overrides.items())
        )
    return _Entry(root, Table(base.name, task.name, is_papers, [Line(row, {}) for row in rows], notes), runs)
