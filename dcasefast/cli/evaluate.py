"""`dcasefast evaluate`."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .label_options import AcceptGuesses, Columns, Encoding, Unreviewed, Worksheet, parse_columns
from .show import print_table

if TYPE_CHECKING:
    from ..metrics import Report

_RULES = {
    "official": "official, with the quirks of the organisers' scorer",
    "plain": "plain definitions; --task applies a challenge's own",
}


def evaluate(
    reference: Annotated[
        Path, Option(help="The true labels, in any format that train reads; or task 3's metadata.")
    ],
    predictions: Annotated[Path, Option(help="The folder that predict wrote, or any system's output.")],
    task: Annotated[
        str | None,
        Option(
            help="Score as its organisers do: dcase2019-task1a, 1b, 1c, 2, 3, 4 or 5, or dcase2018-task4."
        ),
    ] = None,
    collar: Annotated[
        float | None, Option(help="Seconds by which an onset may be off.  [default: the run's, or 0.2]")
    ] = None,
    segment: Annotated[float | None, Option(help="Seconds in a segment.  [default: 1]")] = None,
    durations: Annotated[
        Path | None, Option(help="A table of clip lengths, for PSDS over a folder of score or event tables.")
    ] = None,
    fold: Annotated[str | None, Option(help="Score only this fold of the label sheet.")] = None,
    classes: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Score only these classes. False alarms on the others' recordings count."),
    ] = None,
    extra_class: Annotated[
        list[str] | None,
        Option(help="A class that the system knows and the reference lacks. Repeat for more."),
    ] = None,
    skip_missing: Annotated[
        bool, Option("--skip-missing", help="Leave out the reference's recordings that were not scored.")
    ] = False,
    blank_labels: Annotated[
        str | None, Option(metavar="negative|unlabelled", help="What an empty label in the reference means.")
    ] = None,
    columns: Columns = None,
    prediction_columns: Annotated[
        list[str] | None,
        Option("--prediction-column", metavar="ROLE=TITLE", help="The same for the predictions."),
    ] = None,
    encoding: Encoding = "utf-8",
    worksheet: Worksheet = None,
    accept_guesses: AcceptGuesses = False,
    unreviewed: Unreviewed = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    official: Annotated[
        bool, Option("--official", help="Also print sed_eval's own report on events.")
    ] = False,
) -> None:
    """Compare a system's output with the true labels."""
    from .. import metrics

    report = metrics.evaluate(
        reference,
        predictions,
        task,
        collar=collar,
        segment=segment,
        durations=durations,
        fold=fold,
        classes=classes or None,
        unreviewed=unreviewed,  # type: ignore[arg-type]
        skip_missing=skip_missing,
        sed_eval=official,
        columns=parse_columns(columns),
        prediction_columns=parse_columns(prediction_columns),
        encoding=encoding,
        worksheet=worksheet,
        accept_guesses=accept_guesses,
        extra_classes=extra_class or (),
        blank_labels=blank_labels,  # type: ignore[arg-type]  # the label reader checks it
    )
    if as_json:
        print(json.dumps(report.as_dict(), indent=2, allow_nan=False))
    else:
        print_report(report)


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value)
    return "undefined" if math.isnan(value) else f"{value:.4f}"


def print_report(report: "Report") -> None:
    print(f"Rules: {_RULES[report.rules]}")
    settings = (
        f"{name.replace('_', ' ')} {round(value, 6) if isinstance(value, float) else value}"
        for name, value in report.settings.items()
    )
    print("Settings:", ", ".join(settings) or "none", end="\n\n")
    print_table(["metric", "value"], ([name, _figure(value)] for name, value in report.metrics.items()))
    if classes := dict.fromkeys(name for values in report.per_class.values() for name in values):
        print()
        columns = report.per_class.values()
        rows = ([name, *(_figure(values.get(name)) for values in columns)] for name in classes)
        print_table(["class", *report.per_class], rows)
    if report.notes:
        print("", *(f"Note: {note}." for note in report.notes), sep="\n")
    if report.sed_eval_report:
        print(f"\nsed_eval's own report\n\n{report.sed_eval_report}")
