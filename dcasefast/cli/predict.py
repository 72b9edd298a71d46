"""`dcasefast predict`."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Device
from .show import progress_bars, warn_of_files


def predict(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="A run, or several to average.")],
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A folder, a recording or a list of paths.")],
    out: Annotated[Path, Option(help="The folder for scores.csv, events.tsv and failed.csv.")],
    threshold: Annotated[float | None, Option(help="The score that starts an event; else the run's.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace tables that are there.")] = False,
    device: Device = None,
) -> None:
    """Score recordings and find the events in them."""
    from ..inference import load_model
    from ..inference.predictions import FAILED_FILE

    predictor = load_model(*runs, device=device)
    with progress_bars() as progress:
        report = functools.partial(progress, "Scoring")
        found = predictor.predict(audio, out, threshold=threshold, overwrite=overwrite, progress=report)
    warn_of_files("warning", found.remarks)
    warn_of_files("failed", found.failed, out / FAILED_FILE)
    total = len(found.filenames) + len(found.failed)
    print(f"Scored {len(found.filenames)} of {total} recordings and found {len(found.events)} events: {out}")
