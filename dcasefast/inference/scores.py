"""One recording's scores: whole, or as they become final."""

import dataclasses
from typing import TypeVar

import numpy as np

from ..data.directions import to_vectors


@dataclasses.dataclass(eq=False)
class RecordingScores:
    """Step `i` lasts from `i` to `i + 1` times `step_seconds`, and the last one until `duration`."""

    clip: np.ndarray  # (classes,)
    steps: np.ndarray  # (steps, classes)
    step_seconds: float
    duration: float
    angles: np.ndarray | None = None  # (steps, 2, classes): azimuth and elevation in degrees
    filename: str = ""
    remark: str | None = None  # a fault of the file, which was scored all the same


class Sink:
    """Takes a recording's scores in pieces. Whoever reads its audio fills in what is known of that."""

    filename = ""
    duration = 0.0
    remark: str | None = None

    def push(self, steps: np.ndarray) -> None:
        """(steps, 1, classes) scores, or (steps, 3, classes) with azimuth and elevation."""
        raise NotImplementedError

    def finish(self, clip: np.ndarray) -> None:
        self.clip = clip


S = TypeVar("S", bound=Sink)


class Collector(Sink):
    """The sink that keeps everything."""

    def __init__(self) -> None:
        self.pieces: list[np.ndarray] = []

    def push(self, steps: np.ndarray) -> None:
        self.pieces.append(steps)

    def scores(self, step_seconds: float) -> RecordingScores:
        if len(self.pieces) > 1:
            self.pieces = [np.concatenate(self.pieces)]
        (steps,) = self.pieces
        angles = steps[:, 1:] if steps.shape[1] > 1 else None
        return RecordingScores(
            self.clip, steps[:, 0], step_seconds, self.duration, angles, self.filename, self.remark
        )


def direction_vectors(steps: np.ndarray) -> np.ndarray:
    """(steps, 3, classes): each direction, as long as its score."""
    return to_vectors(steps[:, 1:], 1) * steps[:, :1]
