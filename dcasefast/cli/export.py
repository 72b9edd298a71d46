"""`dcasefast export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def export(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="A run, or several to average.")],
    out: Annotated[Path, Option(help="The ONNX file to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is there.")] = False,
) -> None:
    """Write one ONNX file: waveforms in, scores out."""
    from ..inference.export import export as export_onnx

    path, difference = export_onnx(runs, out, overwrite=overwrite)
    print(f"Exported {path.stat().st_size / 1e6:.1f} MB, within {difference:.0e} of Python's scores: {path}")
