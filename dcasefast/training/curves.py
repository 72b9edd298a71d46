"""A run's training loss and validation figures as a picture."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from .._core.files import atomic_path

_MOST_POINTS = 1000
_SMOOTHED_POINTS = 50


def loss_curve(losses: np.ndarray, points: int = _MOST_POINTS) -> dict[str, list[Any]]:
    """At most `points` means of consecutive losses, each with the number of the last step in it."""
    starts = np.arange(0, len(losses), math.ceil(len(losses) / points))
    ends = np.append(starts[1:], len(losses))
    means = np.add.reduceat(losses.astype(np.float64), starts) / (ends - starts)
    return {"step": ends.tolist(), "loss": means.tolist()}


def draw_curves(path: Path, losses: np.ndarray, validations: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    names = [name for name in validations[-1] if name != "step"] if validations else []
    figure = Figure(figsize=(10 if names else 6, 3.8), layout="constrained")
    panels = figure.subplots(1, 2 if names else 1, squeeze=False, sharex=True)[0]
    for points, opacity in ((_MOST_POINTS, 0.25), (_SMOOTHED_POINTS, 1)):
        panels[0].plot("step", "loss", data=loss_curve(losses, points), color="C0", alpha=opacity)
    panels[0].set(title="Training loss", ylim=(0, None))
    for name in names:
        steps, values = zip(*((row["step"], row[name]) for row in validations if name in row), strict=True)
        panels[1].plot(
            steps, values, "o-", clip_on=False, label=f"{name.replace('_', ' ')}: {values[-1]:.3f}"
        )
    if names:
        panels[1].set(title="Validation", ylim=(0, 1))
        panels[1].legend(loc="best")
    for panel in panels:
        panel.set_xlabel("Step")
        panel.grid(alpha=0.3)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=110)
