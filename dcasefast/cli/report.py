"""`dcasefast report`."""

import functools
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .label_options import LABELS_HELP, with_label_flags
from .options import Channel, Device
from .show import progress_bars


@with_label_flags
def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A run, or a folder of runs to average.")],
    audio: Annotated[
        Path | None, Argument(metavar="[AUDIO]", help="The folder of recordings to try it on.")
    ] = None,
    labels: Annotated[Path | None, Option(help=LABELS_HELP)] = None,
    out: Annotated[Path | None, Option(help="The file to write.  [default: RUN/report.html]")] = None,
    fold: Annotated[str | None, Option(help="Use only this fold of the labels.")] = None,
    folds: Annotated[int | None, Option(help="As in train, for labels without folds.")] = None,
    collar: Annotated[
        float | None, Option(help="Seconds by which an onset may be off.  [default: the run's]")
    ] = None,
    errors: Annotated[int, Option(help="How many errors to show. With 0 the page holds no audio.")] = 12,
    *,
    label_options: dict[str, Any],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is there.")] = False,
    channel: Channel = None,
    device: Device = None,
) -> None:
    """Write one HTML page with a run's curves, its figures for each class and its worst errors."""
    from ..training.report import report as write_report

    with progress_bars() as progress:
        path = write_report(
            run,
            audio,
            labels,
            out,
            fold=fold,
            folds=folds,
            collar=collar,
            errors=errors,
            overwrite=overwrite,
            channel=channel,
            device=device,
            progress=functools.partial(progress, "Scoring"),
            **label_options,
        )
    if audio and errors:
        print(f"Wrote {path}, which holds audio from the recordings")
    else:
        print(f"Wrote {path}")


def point_to_report(run: Path) -> None:
    from ..training.report import REPORT_FILE

    if (path := run / REPORT_FILE).exists():
        print(f"Report: {path}")
