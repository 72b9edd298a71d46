"""`dcasefast predict`."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Channel, Device, EventFormat, Precision
from .show import counts_text, progress_bars, warn_of_files


def predict(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="A run, or several to average.")],
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A folder, a recording or a list of paths.")],
    out: Annotated[Path, Option(help="The folder for scores.csv, events.tsv and failed.csv.")],
    threshold: Annotated[float | None, Option(help="The score that starts an event; else the run's.")] = None,
    event_format: EventFormat = "tsv",
    keep_scores: Annotated[
        bool, Option("--keep-scores", help="Also keep the scores over time, for decode and for PSDS.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace results that are there.")] = False,
    channel: Channel = None,
    device: Device = None,
    precision: Precision = "fp32",
) -> None:
    """Score recordings and find the events in them. After an interruption the same command resumes."""
    from ..inference import load_model
    from ..inference.results import FAILED_FILE, REMARKS_FILE

    predictor = load_model(*runs, device=device, channel=channel, precision=precision)
    with progress_bars() as progress:
        report = functools.partial(progress, "Scoring")
        done = predictor.predict_to(
            audio,
            out,
            threshold=threshold,
            format=event_format.lower(),
            keep_scores=keep_scores,
            overwrite=overwrite,
            progress=report,
        )
    warn_of_files("warning", done.remarks, out / REMARKS_FILE)
    warn_of_files("failed", done.failed, out / FAILED_FILE)
    notes = counts_text({"failed": len(done.failed), "done earlier": done.reused})
    print(f"Scored {done.scored} of {done.total} recordings and found {done.events} events: {out}{notes}")
