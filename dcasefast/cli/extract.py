"""`dcasefast extract`."""

import functools
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from ..features import PRESETS
from .show import formats_text, progress_bars

_FRONT_END_OPTIONS = ("preset", "sample_rate", "n_fft", "hop_length", "n_mels", "fmin", "fmax", "deltas")


def extract(
    context: Context,
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A folder, a recording or a list of paths.")],
    out: Annotated[Path, Option(help="The folder for the features. The same command resumes or updates it.")],
    npy: Annotated[bool, Option("--npy", help="Write one .npy file per recording, not a store.")] = False,
    preset: Annotated[str | None, Option(help=f"A published front end: {', '.join(PRESETS)}.")] = None,
    sample_rate: Annotated[
        int | None, Option(help="The rate that audio is brought to.  [default: 32000]")
    ] = None,
    n_fft: Annotated[int | None, Option(help="Samples in a frame.  [default: 1024]")] = None,
    hop_length: Annotated[int | None, Option(help="Samples between frames.  [default: 500]")] = None,
    n_mels: Annotated[int | None, Option(help="Mel bands.  [default: 64]")] = None,
    fmin: Annotated[float | None, Option(help="The lowest frequency.  [default: 50]")] = None,
    fmax: Annotated[float | None, Option(help="The highest frequency.  [default: 14000 or Nyquist]")] = None,
    deltas: Annotated[bool | None, Option(help="Add the first and second deltas as channels.")] = None,
    mono: Annotated[bool, Option(help="Average a recording's channels.")] = True,
    intensity: Annotated[
        bool, Option("--intensity", help="Ambisonics: four channels and intensity vectors.")
    ] = False,
    workers: Annotated[int | None, Option(help="Recordings at a time.  [default: one per core]")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the features that are there.")] = False,
) -> None:
    """Turn recordings into log-mel features."""
    from ..data.store import extraction

    front_end = {
        name: context.params[name] for name in _FRONT_END_OPTIONS if context.params[name] is not None
    }
    with progress_bars() as progress:
        report = extraction.extract(
            audio,
            out,
            mono=mono,
            intensity=intensity,
            layout="npy" if npy else "store",
            workers=workers,
            overwrite=overwrite,
            progress=functools.partial(progress, "Extracting"),
            **front_end,
        )
    for kind, causes in (("warning", report.remarks), ("failed", report.failed)):
        for filename, cause in causes.items():
            print(f"{kind}: {filename}: {cause}", file=sys.stderr)
    if not report.formats:
        sys.exit(f"error: none of the {report.total} recordings could be read")
    print(f"{report.seconds / 60:.1f} minutes of audio: {formats_text(report.formats)}")
    print(
        f"{report.total} recordings: {report.extracted} extracted, {report.reused} already done, "
        f"{len(report.failed)} failed: {out}"
    )
