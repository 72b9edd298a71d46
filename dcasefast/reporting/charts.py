"""Where the page's lines, ticks and bars go, in percent of their plot from its top left corner."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..features import LogMelSettings
from ..features.filters import hz_to_mel

if TYPE_CHECKING:  # they import torch, which the review page does without
    from ..inference.curves import Curves
    from .findings import Example

_SMOOTHED_POINTS = 50
_ROUND_HERTZ = np.outer(10.0 ** np.arange(7), [1, 2, 5]).ravel()
_LEAST_TICK_GAP = 17

Ticks = list[tuple[float, str]]


class Stretch(Protocol):
    """The part of a recording that a plot shows, in seconds."""

    @property
    def start(self) -> float: ...

    @property
    def stop(self) -> float: ...


class Line(NamedTuple):
    name: str  # empty for one that is only background
    points: list[tuple[float, float]]
    last: float


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    across: Ticks
    up: Ticks


class Mark(NamedTuple):
    place: tuple[float, float]
    threshold: float
    precision: float
    recall: float


def precision_recall_marks(curves: "Curves", labels: list[int]) -> dict[int, list[Mark]]:
    """For each class, a mark at each threshold at which both figures are defined."""
    precision, recall, marks = curves.precision, curves.recall, {}
    for label in labels:
        is_defined = np.isfinite(precision[label] + recall[label])
        own = [values[label, is_defined].tolist() for values in (curves.thresholds, precision, recall)]
        places = _points(own[2], own[1])
        marks[label] = [Mark(*fields) for fields in zip(places, *own, strict=True)]
    return marks


def training_charts(record: Mapping[str, Any], prefix: str) -> list[Chart]:
    """The loss and the validation figures of a training record."""
    loss = np.array([record["curve"]["step"], record["curve"]["loss"]], np.float64).T
    parts = np.array_split(loss, min(_SMOOTHED_POINTS, len(loss)))
    smooth = np.array([(part[-1, 0], part[:, 1].mean()) for part in parts])
    charts = [_chart(prefix + "Training loss", {"": loss, "loss": smooth}, loss[-1, 0], 1e-6)]
    rows = record["validations"]
    figures = {
        words(name): np.array([(row["step"], row[name]) for row in rows if name in row], np.float64)
        for name in (rows[-1] if rows else ())
        if name != "step"
    }
    if figures:
        charts.append(_chart(prefix + "Validation", figures, loss[-1, 0], 1))
    return charts


def words(name: str) -> str:
    return name.replace("_", " ").replace("f1", "F1")


def _chart(title: str, curves: dict[str, np.ndarray], steps: float, least_top: float) -> Chart:
    curves = {name: curve[np.isfinite(curve[:, 1])] for name, curve in curves.items()}
    levels = _round_values(0, max(curve[:, 1].max(initial=least_top) for curve in curves.values()))
    top = levels[-1]
    lines = [
        Line(name, _points(curve[:, 0] / steps, curve[:, 1] / top), curve[-1, 1])
        for name, curve in curves.items()
        if len(curve)
    ]
    across = [(100 * step / steps, f"{step:,.0f}") for step in _round_values(0, steps, True) if step <= steps]
    return Chart(title, lines, across, [(100 - 100 * level / top, f"{level:g}") for level in levels])


def _round_values(low: float, high: float, whole: bool = False) -> np.ndarray:
    from matplotlib.ticker import MaxNLocator

    return np.asarray(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=whole).tick_values(low, high))


def _points(across: ArrayLike, up: ArrayLike) -> list[tuple[float, float]]:
    return [(x, y) for x, y in (100 * np.stack([across, 1 - np.asarray(up)], 1)).round(2).tolist()]


def clock(seconds: float) -> str:
    """As an audio editor shows a time, to the millisecond: 7.5 s, 12:07.5 or 3:12:07.5."""
    minutes, rest = divmod(round(float(seconds), 3), 60)
    hours, minutes = divmod(int(minutes), 60)
    if not (hours or minutes):
        return f"{rest:g} s"
    lead = f"{hours}:{minutes:02d}" if hours else minutes
    return f"{lead}:" + f"{rest:06.3f}".rstrip("0").rstrip(".")


def _shares(example: Stretch, times: ArrayLike) -> np.ndarray:
    return ((np.asarray(times) - example.start) / (example.stop - example.start)).clip(0, 1)


def time_ticks(example: Stretch) -> Ticks:
    times = _round_values(example.start, example.stop)
    times = times[(times >= example.start) & (times <= example.stop)]
    return list(zip(100 * _shares(example, times), map(clock, times), strict=True))


def bars(example: Stretch, spans: ArrayLike) -> list[tuple[float, float]]:
    """Each span's left edge and width."""
    return [(left, right - left) for left, right in (100 * _shares(example, spans)).round(2).tolist()]


def score_line(example: "Example", scores: np.ndarray) -> list[tuple[float, float]]:
    """Each step's score, held for the length of the step. The last holds to the excerpt's end."""
    edges = (example.first_step + np.arange(len(scores) + 1)) * example.step_seconds
    edges[-1] = example.stop
    return _points(_shares(example, edges).repeat(2)[1:-1], scores.astype(np.float64).repeat(2))


def frequency_ticks(front_end: LogMelSettings) -> Ticks:
    scale, bands = front_end.mel_scale, front_end.n_mels
    low, high = hz_to_mel(np.array([front_end.fmin, front_end.highest_frequency]), scale)
    # The bands' centres leave one spacing free at each end of the range, and a row is one spacing high.
    heights = 100 * ((hz_to_mel(_ROUND_HERTZ, scale) - low) / (high - low) * (bands + 1) - 0.5) / bands
    ticks: Ticks = []
    for hertz, height in zip(_ROUND_HERTZ[::-1], heights[::-1], strict=True):
        if 5 < height < 96 and (not ticks or 100 - height - ticks[-1][0] > _LEAST_TICK_GAP):
            ticks.append((100 - height, f"{hertz / 1000:g} kHz" if hertz >= 1000 else f"{hertz:g} Hz"))
    return ticks
