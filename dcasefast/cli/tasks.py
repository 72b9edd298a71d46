"""`dcasefast recipes`, `compare` and `import-kong`, and what `train --recipe` shares with them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from .._core.files import atomic_write
from .._core.outputs import check_output_file
from ..errors import InputError
from ..training.recipe import read_recipe_text
from .evaluate import print_report
from .options import Device, Overrides, parse_overrides, parse_pairs
from .report import point_to_report
from .show import progress_bars, warn_of_files

if TYPE_CHECKING:
    from ..tasks import TaskRecipe
    from ..tasks.results import TaskResult


def recipes(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The recipe to show.")] = None,
    out: Annotated[Path | None, Option(help="Copy it to this new file, for train --recipe.")] = None,
) -> None:
    """List the DCASE recipes, or show or copy one."""
    from ..tasks.task_recipe import list_recipes, recipe_file

    if name is None and out is not None:
        raise InputError(f"name the recipe to copy: {', '.join(list_recipes())}")
    if name is None:
        for recipe, summary in list_recipes().items():
            print(f"{recipe:<24}{summary}")
    elif out is None:
        print(read_recipe_text(recipe_file(name)), end="")
    else:
        check_output_file(out)
        text = read_recipe_text(recipe_file(name))
        with atomic_write(out, "w") as file:
            file.write(text)
        print(f"Copied {name}: {out}")


def compare(
    tasks: Annotated[
        list[str], Argument(metavar="RECIPE=ROOT...", help="A recipe's name or file, and its data set.")
    ],
    out: Annotated[Path, Option(help="The folder for runs, tables and chart. Finished runs are skipped.")],
    model: Annotated[
        list[str] | None, Option(help="It can be repeated.  [default: the paper's four]")
    ] = None,
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Train the same models on several DCASE tasks, and tabulate them beside the published figures."""
    roots, settings = parse_pairs(tasks, "RECIPE=ROOT"), parse_overrides(overrides)

    from ..tasks import comparison, comparison_report, published

    with progress_bars() as progress:
        folders = {recipe: Path(root).expanduser() for recipe, root in roots.items()}
        comparison.compare_tasks(
            folders, out, model or published.MODELS, overrides=settings, device=device, progress=progress
        )
    print((out / comparison_report.TABLES_FILE).read_text("utf-8"))
    print(f"Tables, figures and chart: {out}")


def import_kong(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A .pth file saved by Kong's code.")],
    scaler: Annotated[Path, Option(help="The HDF5 file with its features' mean and std.")],
    recipe: Annotated[str, Option(help="The recipe of the task that it was trained on.")],
    model: Annotated[
        str, Option(help="cnn5-avg, cnn9-avg, cnn9-max or cnn13-avg: weights hide the pooling.")
    ],
    out: Annotated[Path, Option(help="A new folder for the run.")],
    root: Annotated[Path | None, Option(help="The data set, to score it on. Tasks 2 and 5 need it.")] = None,
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Make a run from a checkpoint of Kong's DCASE 2019 code."""
    from ..tasks import kong, load_recipe

    settings = load_recipe(recipe, **parse_overrides(overrides) | {"model": model})
    with progress_bars() as progress:
        result = kong.import_kong(
            checkpoint, scaler, settings, out, root=root, device=device, progress=progress
        )
    print(f"Imported {model}: {out}")
    if result:
        print_task_result(result)


def train_with_task_recipe(
    audio: Path, out: Path, name: str, settings: dict[str, Any], data: dict[str, Any], runtime: dict[str, Any]
) -> None:
    """`data` are the keywords of `train` that say which clips to use, and `runtime` those of `Runtime.of`."""
    from ..tasks import load_recipe

    if (recipe := load_recipe(name, **settings)).chain:
        return _run_chain(audio, out, recipe, **data, **runtime)
    if data.keys() - {"valid_fold"}:
        raise InputError(
            "a recipe's task reads its own labels: leave out --labels, --unlabelled and the label options"
        )
    if data:
        recipe = load_recipe(name, **settings | parse_overrides([f"fold={data['valid_fold']}"]))

    from ..tasks.runner import train_task

    with progress_bars() as progress:
        result = train_task(audio, recipe, out, progress=progress, **runtime)
    print(f"Trained {recipe.training.model} with {recipe.name}: {out}")
    print_task_result(result)


def _run_chain(audio: Path, out: Path, recipe: "TaskRecipe", **options: Any) -> None:
    from ..tasks.wang.stages import train_chain
    from ..tasks.wang.table import TABLE_FILE

    with progress_bars() as progress:
        result = train_chain(audio, out, recipe=recipe, progress=progress, **options)
    warn_of_files("warning", result.record["remarks"])
    assert recipe.chain is not None
    if "ensembles" in recipe.chain.stages:
        print((out / TABLE_FILE).read_text("utf-8"))
    else:
        print(*(f"Note: {note}.\n" for note in result.report.notes), sep="", end="")
    print(f"Finished {', '.join(recipe.chain.stages)} of {recipe.name}: {out}")
    for name, path in result.submissions.items():
        print(f"Submission for the {name} set: {path}")
    point_to_report(result.run)


def print_task_result(result: "TaskResult") -> None:
    warn_of_files("warning", result.record["remarks"])
    print(f"{result.record['task']}, {result.record['clips']['scored']} held-out clips")
    print_report(result.report)
    for name, path in result.submissions.items():
        print(f"Submission for the {name} set: {path}")
    point_to_report(result.run)
