"""`dcasefast train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..errors import InputError
from ..training.recipe import SETTINGS, as_recipe
from ..training.settings import CHECKPOINT_SECONDS
from .flags import with_setting_flags
from .label_options import LABELS_HELP, with_label_flags
from .options import Device, Overrides, parse_overrides
from .report import point_to_report
from .show import figures_text, print_table, progress_bars, shown_log, warn_of_files
from .tasks import train_with_task_recipe

if TYPE_CHECKING:
    from ..training.cross_validation import CrossValidationResult

_POOL_NAMES = {"weak": "tagged", "pseudo": "pseudo-labelled", "unlabelled": "unlabelled"}


@with_setting_flags(SETTINGS.values())
@with_label_flags
def train(
    audio: Annotated[
        Path, Argument(metavar="AUDIO", help="The folder of recordings, or a DCASE data set's.")
    ],
    out: Annotated[Path, Option(help="The run folder. The same command resumes a run that was stopped.")],
    labels: Annotated[
        list[Path] | None,
        Option(help=f"{LABELS_HELP} It can be repeated."),
    ] = None,
    unlabelled: Annotated[
        Path | None, Option(help="A folder or list of recordings to learn from through a teacher.")
    ] = None,
    recipe: Annotated[
        str | None, Option(help="A name from `dcasefast recipes`, or a TOML file of settings.")
    ] = None,
    overrides: Overrides = None,
    valid_fold: Annotated[
        str | None, Option(help="The fold to validate on and not train on, or `all` to cross-validate.")
    ] = None,
    folds: Annotated[
        int | None, Option(help="How many folds to split labels into that have none.  [default: 5]")
    ] = None,
    classes: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="The only classes to learn. The others' recordings stay, as background."),
    ] = None,
    features: Annotated[Path | None, Option(help="A feature store to keep and share between runs.")] = None,
    *,
    label_options: dict[str, Any],
    device: Device = None,
    report: Annotated[bool, Option(help="Write report.html, which holds excerpts of held-out audio.")] = True,
    checkpoint_seconds: Annotated[float, Option(help="The time between checkpoints.")] = CHECKPOINT_SECONDS,
    tensorboard: Annotated[
        bool, Option(help="Write the curves for TensorBoard into the run folder.")
    ] = False,
    **flags: Any,
) -> None:
    """Train a classifier, tagger or event detector on labelled recordings, or on a DCASE data set.

    With --recipe, the recipe's settings take the place of the defaults shown here.
    """
    from ..tasks.task_recipe import names_a_task

    settings = flags | parse_overrides(overrides)
    data: dict[str, Any] = {
        "labels": labels or None,
        "unlabelled": unlabelled,
        "valid_fold": valid_fold,
        "folds": folds,
        "classes": classes or None,
    }
    data = {name: value for name, value in data.items() if value is not None} | label_options
    runtime: dict[str, Any] = {
        "device": device,
        "features": features,
        "report": report,
        "checkpoint_seconds": checkpoint_seconds,
    }
    if recipe is not None and names_a_task(recipe):
        if tensorboard:
            raise InputError("--tensorboard is for training on your own labels")
        return train_with_task_recipe(audio, out, recipe, settings, data, runtime)
    if not labels:
        raise InputError("give --labels for your own recordings, or --recipe for a DCASE data set")
    own_recipe = as_recipe(recipe, settings)

    from ..training import api
    from ..training.cross_validation import CrossValidationResult

    with progress_bars() as progress, shown_log():
        result = api.train(
            audio, out=out, recipe=own_recipe, progress=progress, tensorboard=tensorboard, **data, **runtime
        )
    if isinstance(result, CrossValidationResult):
        return _print_folds(result)
    warn_of_files("warning", result.record["remarks"])
    used = result.record["recipe"]
    clips = {part: one["clips"] for part, one in result.record["data"].items()}
    done, kept = (result.record.get(name, used["steps"]) for name in ("steps_done", "kept_step"))
    print(f"Trained {used['model']} on {clips['training']} clips for {done} steps: {out}")
    if result.record.get("stopping"):
        print(
            f"Kept the weights of step {kept}, which did best on a tenth of those clips, held out for that."
        )
    if others := [f"{clips[pool]} {kind}" for pool, kind in _POOL_NAMES.items() if pool in clips]:
        print(f"Each batch also drew on {' and '.join(others)} clips.")
    if valid_fold is None:
        print("Nothing was validated: hold a fold out with --valid-fold, as in --valid-fold 1.")
    else:
        print(f"Fold {valid_fold}, {clips['validation']} clips: {figures_text(result.metrics)}")
    if "event_f1" in result.metrics:
        print(f"Event F1 is the mean over classes, with a collar of {used['collar']:g} s.")
    point_to_report(out)


def _print_folds(result: "CrossValidationResult") -> None:
    records = [fold.record for fold in result.folds.values()]
    warn_of_files("warning", {name: cause for record in records for name, cause in record["remarks"].items()})
    names, used = list(result.metrics), records[0]["recipe"]

    def cells(figures: dict[str, float]) -> list[str]:
        return [f"{figures[name]:.3f}" if name in figures else "" for name in names]

    rows = [[fold, str(own["clips"]), *cells(own["metrics"])] for fold, own in result.record["folds"].items()]
    rows += [["mean", "", *cells(result.metrics)], ["standard deviation", "", *cells(result.spread)]]
    print_table(["fold", "clips", *(name.replace("_", " ") for name in names)], rows)
    if "event_f1" in names:
        print(f"Event F1 is the mean over classes, with a collar of {used['collar']:g} s.")
    print(f"Trained {used['model']} on {len(records)} folds: {result.run}")
    print("Given this folder, predict averages the folds' runs.")
