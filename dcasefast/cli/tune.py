"""`dcasefast tune`."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from .label_options import LABELS_HELP, with_label_flags
from .options import Channel, Device
from .show import print_table, progress_bars

if TYPE_CHECKING:
    from ..inference.precision import ClassPrecision


@with_label_flags
def tune(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="A run, or several to average.")],
    audio: Annotated[Path, Argument(metavar="AUDIO", help="The folder of recordings.")],
    labels: Annotated[list[Path], Option(help=f"{LABELS_HELP} Repeat for more, such as verdicts.")],
    out: Annotated[Path, Option(help="A new folder, which `predict` takes in place of the runs.")],
    fold: Annotated[str | None, Option(help="Search on this fold of the labels only.")] = None,
    folds: Annotated[int | None, Option(help="As in train, for labels without folds.")] = None,
    collar: Annotated[
        float | None, Option(help="How exact an event's times must be, in seconds.  [default: the run's]")
    ] = None,
    precision: Annotated[
        float | None, Option(help="Find the most at this precision, such as 0.9.  [default: the best F1]")
    ] = None,
    decoding: Annotated[
        str | None, Option(metavar="median|change-points", help="How events are found.  [default: the run's]")
    ] = None,
    channel: Channel = None,
    *,
    label_options: dict[str, Any],
    device: Device = None,
) -> None:
    """Search each class's threshold and filter, on clips other than those that you will report."""
    from ..inference import tuning

    with progress_bars() as progress:
        found = tuning.tune(
            runs,
            audio,
            labels,
            out,
            fold=fold,
            folds=folds,
            collar=collar,
            precision=precision,
            decoding=decoding,
            channel=channel,
            device=device,
            progress=functools.partial(progress, "Scoring"),
            **label_options,
        )
    titles = ["Class", "Threshold", "Filter, s"]
    each = zip(found.classes, found.decoding.thresholds, found.decoding.window_seconds, strict=True)
    rows = [[name, f"{threshold:.3g}", f"{seconds:.3f}"] for name, threshold, seconds in each]
    measure = "F1"
    if found.precision is not None:
        measure = f"precision {precision:g}"
        titles += ["Right", "Precision", "95% interval", "Recall", "Reached"]
        rows = [row + _precision_cells(one) for row, one in zip(rows, found.precision, strict=True)]
    print_table(titles, rows)
    goal = (
        f"clip {measure}" if found.collar is None else f"event {measure} with a collar of {found.collar:g} s"
    )
    print(f"Searched on {found.clips} clips for {goal}: {out}")


def _precision_cells(one: "ClassPrecision") -> list[str]:
    return [
        f"{one.hits} of {one.detections}",
        f"{one.hits / one.detections:.2f}" if one.detections else "",
        f"{one.low:.2f} to {one.high:.2f}" if one.detections else "",
        f"{one.hits / one.references:.2f}" if one.references else "",
        "yes" if one.reached else "no",
    ]
