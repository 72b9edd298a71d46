"""From scores over time to events."""

from typing import NamedTuple

import numpy as np


class Detection(NamedTuple):
    onset: float  # seconds
    offset: float
    label: int


def decode_events(
    scores: np.ndarray,
    step_seconds: float,
    duration: float,
    thresholds: np.ndarray | float,
    max_gap_seconds: float,
) -> list[Detection]:
    """Each run of (steps, classes) scores at or above its class's threshold, in order of onset.

    Runs of one class at most `max_gap_seconds` apart are one event. The last step lasts until `duration`.
    """
    active = scores >= thresholds
    events = []
    for label in np.flatnonzero(active.any(0)).tolist():
        on = np.flatnonzero(active[:, label])
        breaks = np.flatnonzero((np.diff(on) - 1) * step_seconds > max_gap_seconds + 1e-9)
        for begin, last in zip(
            on[np.r_[0, breaks + 1]].tolist(), on[np.r_[breaks, -1]].tolist(), strict=True
        ):
            offset = duration if last + 1 == len(scores) else min((last + 1) * step_seconds, duration)
            if begin * step_seconds < offset:
                events.append(Detection(begin * step_seconds, offset, label))
    return sorted(events)
