"""`dcasefast tune`."""

import functools
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .label_options import LABELS_HELP, with_label_flags
from .options import Channel, Device
from .show import print_table, progress_bars


@with_label_flags
def tune(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="A run, or several to average.")],
    audio: Annotated[Path, Argument(metavar="AUDIO", help="The folder of recordings.")],
    labels: Annotated[Path, Option(help=LABELS_HELP)],
    out: Annotated[Path, Option(help="A new folder, which `predict` takes in place of the runs.")],
    fold: Annotated[str | None, Option(help="Search on this fold of the labels only.")] = None,
    folds: Annotated[int | None, Option(help="As in train, for labels without folds.")] = None,
    collar: Annotated[
        float | None, Option(help="How exact an event's times must be, in seconds.  [default: the run's]")
    ] = None,
    channel: Channel = None,
    *,
    label_options: dict[str, Any],
    device: Device = None,
) -> None:
    """Search each class's threshold and median filter, on clips other than those that you will report."""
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
            channel=channel,
            device=device,
            progress=functools.partial(progress, "Scoring"),
            **label_options,
        )
    rows = zip(found.classes, found.decoding.thresholds, found.decoding.median_seconds, strict=True)
    print_table(["Class", "Threshold", "Filter, s"], ([name, f"{a:.2f}", f"{b:.3f}"] for name, a, b in rows))
    measure = "clip F1" if found.collar is None else f"event F1 with a collar of {found.collar:g} s"
    print(f"Searched on {found.clips} clips for {measure}: {out}")
