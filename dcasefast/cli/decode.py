"""`dcasefast decode` and `dcasefast export-scores`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import InputError
from .options import EventFormat

Kept = Annotated[Path, Argument(metavar="PREDICTIONS", help="A folder of predict --keep-scores.")]


def decode(
    predictions: Kept,
    out: Annotated[Path, Option(help="Another folder, for the files that predict would write.")],
    threshold: Annotated[
        list[str] | None,
        Option(metavar="[CLASS=]SCORE", help="For all classes, or for one. Repeat for more."),
    ] = None,
    tuned: Annotated[
        Path | None, Option(help="A folder of tune, whose thresholds and filters replace the run's.")
    ] = None,
    event_format: EventFormat = "tsv",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace results that are there.")] = False,
) -> None:
    """Find the events in kept scores again, at other thresholds and without the model."""
    from ..inference import load_scores

    scores = load_scores(predictions)
    thresholds = _parse_thresholds(threshold or [], scores.classes)
    done = scores.decode_to(
        out, threshold=thresholds, tuned=tuned, format=event_format.lower(), overwrite=overwrite
    )
    print(f"Found {done.events} events in {done.scored} recordings: {out}")


def export_scores(
    predictions: Kept,
    out: Annotated[Path, Option(help="A new folder, for a table for each recording.")],
    raw: Annotated[bool, Option("--raw", help="The model's own scores, without the run's filters.")] = False,
) -> None:
    """Write kept scores in sed_scores_eval's layout."""
    from ..inference import load_scores

    print(f"Wrote {load_scores(predictions).export(out, raw=raw)} tables: {out}")


def _parse_thresholds(texts: list[str], classes: list[str]) -> float | dict[str, float] | None:
    given: dict[str, float] = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        if name in given:
            raise InputError(f"--threshold is given twice for {name or 'all classes'}")
        try:
            given[name] = float(number)
        except ValueError:
            raise InputError(f"--threshold takes a score such as 0.3 or dog=0.3, got {text!r}") from None
    common = given.pop("", None)
    if not given:
        return common
    return given if common is None else dict.fromkeys(classes, common) | given
