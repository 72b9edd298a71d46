"""The paper's comparison: the same models on several tasks."""

import dataclasses
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._core.files import PathLike
from ..errors import InputError
from ..models import list_models
from ..training.api import Progress
from . import published
from .comparison_report import Line, Table, write_report
from .runner import staged, train_task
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
    progress: Progress | None = None,
) -> list[Table]:
    """Trains each model with each recipe in `roots`, on the data set that it maps to, and reports to `out`.

    Finished runs are skipped. `overrides` replace a setting in every recipe that has it.
    """
    folder, models, overrides = Path(out), list(dict.fromkeys(models)), overrides or {}
    if not roots or not models or not set(models) <= set(list_models()) or "model" in overrides:
        raise InputError(f"a comparison needs a task, and a list of models from {', '.join(list_models())}")
    entries = [_plan(recipe, Path(root), models, overrides) for recipe, root in roots.items()]
    if len({entry.table.recipe for entry in entries}) < len(entries):
        raise InputError("two of the recipes have the same name; rename one of the files")
    offered = {option for entry in entries for option in TASKS[entry.table.task].choices}
    if unused := sorted((overrides.keys() & _task_options()) - offered):
        raise InputError(f"none of the chosen tasks has the option {unused[0]!r}")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / _MARKER).exists() and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files; choose a new or empty folder")
    (folder / _MARKER).touch()

    for entry in entries:
        name = entry.table.recipe
        store = folder / ".features" / name
        noted_in: dict[str, list[str]] = {}
        for (variant, model), recipe in entry.runs.items():
            run = Path(name, "-".join(filter(None, (variant, model))))
            shown = staged(progress, f"{run}: ")
            result = train_task(
                entry.root,
                recipe,
                folder / "runs" / run,
                device=device,
                features=store,
                report=False,
                progress=shown,
            )
            for line in entry.table.lines:
                if _variant(line.row) == variant:
                    line.measured[model] = result.metrics.get(line.row.metric, math.nan)
            for note in result.report.notes:
                noted_in.setdefault(note, []).append(run.name)
        for note, runs in noted_in.items():
            entry.table.notes.append(note if len(runs) == len(entry.runs) else f"{', '.join(runs)}: {note}")
        shutil.rmtree(store.parent, ignore_errors=True)
    tables = [entry.table for entry in entries]
    write_report(folder, tables, models)
    return tables


def _task_options() -> set[str]:
    return {option for task in TASKS.values() for option in task.choices}


def _variant(row: published.Row) -> str:
    return "-".join(row.options.values())


def _plan(source: PathLike, root: Path, models: list[str], overrides: Mapping[str, Any]) -> _Entry:
    """Finds every fault in the settings and the root now, rather than after hours of training."""
    stated = load_recipe(source)
    stated.require_one_model("a comparison")
    task = stated.task
    foreign = _task_options() - task.choices.keys()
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
