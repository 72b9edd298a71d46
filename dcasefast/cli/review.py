"""`dcasefast review`."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .show import progress_bars


def review(
    predictions: Annotated[Path, Argument(metavar="OUT", help="The folder that predict wrote.")],
    out: Annotated[Path | None, Option(help="The file to write.  [default: OUT/review.html]")] = None,
    per_class: Annotated[
        int | None, Option(help="Detections of each class.  [default: 50, and up to 1000 in all]")
    ] = None,
    pick: Annotated[
        str, Option(metavar="spread|best", help="From the highest score to the lowest, or the highest.")
    ] = "spread",
    classes: Annotated[list[str] | None, Option(metavar="A,B", help="The only classes to show.")] = None,
    audio: Annotated[Path | None, Option(help="The folder of recordings, if it has moved.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier page.")] = False,
) -> None:
    """Write a web page for accepting, rejecting and renaming detections. Train and tune read its verdicts."""
    from ..reporting.review import review as write_page

    with progress_bars() as progress:
        path = write_page(
            predictions,
            out,
            per_class=per_class,
            pick=pick,
            classes=classes or None,
            audio=audio,
            overwrite=overwrite,
            progress=functools.partial(progress, "Excerpts"),
        )
    print(f"Wrote {path}, which holds audio from the recordings. Open it in a browser.")
