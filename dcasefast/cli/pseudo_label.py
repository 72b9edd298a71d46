"""`dcasefast pseudo-label`."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..data.labels.pseudo_sheet import MAX_LABELS, THRESHOLD
from .options import Channel, Device, Precision
from .show import counts_text, progress_bars, warn_of_files


def pseudo_label(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="A run, or several to average.")],
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A folder, a recording or a list of paths.")],
    out: Annotated[Path, Option(metavar="LABELS", help="The sheet to write: .csv, or else tab-separated.")],
    threshold: Annotated[float, Option(help="The least score of a label.")] = THRESHOLD,
    max_labels: Annotated[int, Option(help="The most labels of one recording.")] = MAX_LABELS,
    exclude: Annotated[
        list[Path] | None, Option(help="A folder or sheet of further clips to pass over. It can be repeated.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier pseudo-labels.")] = False,
    channel: Channel = None,
    device: Device = None,
    precision: Precision = "fp32",
) -> None:
    """Tag unlabelled recordings with a model, as a sheet for `train`. The same command resumes.

    The clips that the runs trained on or held out are passed over, and so are their copies.
    """
    from ..inference import pseudo_labels

    with progress_bars() as progress:
        done = pseudo_labels.pseudo_label(
            runs,
            audio,
            out,
            threshold=threshold,
            max_labels=max_labels,
            exclude=exclude or (),
            overwrite=overwrite,
            channel=channel,
            device=device,
            precision=precision,
            progress=functools.partial(progress, "Scoring"),
        )
    warn_of_files("warning", done.remarks, done.remarks_path)
    warn_of_files("failed", done.failed, done.remarks_path)
    counts = {
        f"with no score of {threshold:g}": done.untagged,
        "held out or excluded": done.held_out,
        "labelled already": done.labelled,
        "failed": len(done.failed),
    }
    print(f"Gave {done.tagged} of {done.total} recordings labels: {out}{counts_text(counts)}")
