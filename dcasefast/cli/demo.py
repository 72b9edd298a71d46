"""`dcasefast demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..training.settings import DEMO_STEPS
from .options import Device
from .report import point_to_report
from .show import figures_text, progress_bars


def demo(
    out: Annotated[Path, Option(help="A new folder, or an earlier demo's to replace.")] = Path("demo"),
    steps: Annotated[int, Option(help="Updates.")] = DEMO_STEPS,
    device: Device = None,
) -> None:
    """Make soundscapes, train a detector on them and draw what it finds."""
    from ..training.demo import run_demo

    with progress_bars() as progress:
        result = run_demo(out, steps, device, progress)
    held_out, events = len(result.predictions.filenames), len(result.predictions.events)
    print(f"On {held_out} held-out soundscapes: {events} events, {figures_text(result.training.metrics)}")
    print(f"Detections: {result.picture}")
    print(f"Run: {result.training.run}")
    point_to_report(result.training.run)
