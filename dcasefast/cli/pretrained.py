"""`dcasefast import-panns` and `dcasefast embed`."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Channel, Device, Precision
from .show import progress_bars, warn_of_files


def import_panns(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A .pth file of Cnn6, Cnn10 or Cnn14.")],
    out: Annotated[Path, Option(help="A new folder for the run.")],
    classes: Annotated[
        Path | None, Option(help="AudioSet's class_labels_indices.csv.  [default: numbers]")
    ] = None,
    model: Annotated[
        str | None, Option(help="panns-cnn14 or panns-cnn14-decision, if the file was renamed.")
    ] = None,
    sample_rate: Annotated[int | None, Option(help="If it was not trained with the published one.")] = None,
    hop_length: Annotated[int | None, Option(help="Likewise.")] = None,
    fmin: Annotated[float | None, Option(help="Likewise.")] = None,
    fmax: Annotated[float | None, Option(help="Likewise.")] = None,
) -> None:
    """Make a run from a PANNs checkpoint, to predict, embed or start training with."""
    from ..models import panns_import
    from ..models.run import load_run

    front_end = {"sample_rate": sample_rate, "hop_length": hop_length, "fmin": fmin, "fmax": fmax}
    given = {name: value for name, value in front_end.items() if value is not None}
    run = load_run(panns_import.import_panns(checkpoint, out, classes=classes, model=model, **given))
    rate, hop = run.front_end.sample_rate, run.front_end.hop_length
    print(f"Imported {run.model_name} with {len(run.classes)} classes, at {rate} Hz with hop {hop}: {out}")


def embed(
    run: Annotated[Path, Argument(metavar="RUN", help="Any run.")],
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A folder, a recording or a list of paths.")],
    out: Annotated[Path, Option(help="A .npz file.")],
    windows: Annotated[bool, Option("--windows", help="A row for each window of a recording.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is there.")] = False,
    channel: Channel = None,
    device: Device = None,
    precision: Precision = "fp32",
) -> None:
    """Save a vector for each recording, from a run's last layer before the classes."""
    from ..inference import load_model

    predictor = load_model(run, device=device, channel=channel, precision=precision)
    with progress_bars() as progress:
        report = functools.partial(progress, "Embedding")
        found = predictor.embed(audio, out, windows=windows, overwrite=overwrite, progress=report)
    warn_of_files("warning", found.remarks, out)
    warn_of_files("failed", found.failed, out)
    done, (rows, width) = len(set(found.filenames)), found.vectors.shape
    print(f"Embedded {done} of {done + len(found.failed)} recordings as {rows} rows of {width} values: {out}")
