"""`dcasefast extract`."""

import functools
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..features import FRONT_END_SETTINGS
from .flags import with_setting_flags
from .options import Channel
from .show import formats_text, progress_bars, warn_of_files


@with_setting_flags(FRONT_END_SETTINGS.values())
def extract(
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A folder, a recording or a list of paths.")],
    out: Annotated[Path, Option(help="The folder for the features. The same command resumes or updates it.")],
    npy: Annotated[bool, Option("--npy", help="Write one .npy file per recording, not a store.")] = False,
    mono: Annotated[bool, Option(help="Average a recording's channels.")] = True,
    intensity: Annotated[
        bool, Option("--intensity", help="Ambisonics: four channels and intensity vectors.")
    ] = False,
    channel: Channel = None,
    workers: Annotated[int | None, Option(help="Recordings at a time.  [default: one per core]")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the features that are there.")] = False,
    **front_end: Any,
) -> None:
    """Turn recordings into log-mel features."""
    from ..data.store import extraction
    from ..data.store.preparation import REMARKS_FILE

    with progress_bars() as progress:
        report = extraction.extract(
            audio,
            out,
            mono=mono,
            intensity=intensity,
            layout="npy" if npy else "store",
            channel=channel,
            workers=workers,
            overwrite=overwrite,
            progress=functools.partial(progress, "Extracting"),
            **front_end,
        )
    warn_of_files("warning", report.remarks, out / REMARKS_FILE)
    warn_of_files("failed", report.failed, out / REMARKS_FILE)
    if not report.formats:
        sys.exit(f"error: none of the {report.total} recordings could be read")
    print(f"{report.seconds / 60:.1f} minutes of audio: {formats_text(report.formats)}")
    print(
        f"{report.total} recordings: {report.extracted} extracted, {report.reused} already done, "
        f"{len(report.failed)} failed: {out}"
    )
