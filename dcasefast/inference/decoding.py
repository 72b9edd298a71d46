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
    peak_threshold: float = 0.0,
    min_event_seconds: float = 0.0,
) -> list[Detection]:
    """Each run of (steps, classes) scores at or above its class's threshold, in order of onset.

    A run counts if a score in it is above `peak_threshold`. Runs of one class at most `max_gap_seconds` apart
    are one event, which must be longer than `min_event_seconds`. The last step lasts until `duration`.
    """
    active = scores >= thresholds
    if peak_threshold:
        runs = (~active.T).cumsum(1) + np.arange(active.shape[1])[:, None] * (len(active) + 1)
        active &= np.isin(runs, runs[(active & (scores > peak_threshold)).T]).T
    events = []
    for label in np.flatnonzero(active.any(0)).tolist():
        on = np.flatnonzero(active[:, label])
        breaks = np.flatnonzero((np.diff(on) - 1) * step_seconds > max_gap_seconds + 1e-9)
        for begin, last in zip(
            on[np.r_[0, breaks + 1]].tolist(), on[np.r_[breaks, -1]].tolist(), strict=True
        ):
            offset = duration if last + 1 == len(scores) else min((last + 1) * step_seconds, duration)
            if offset - begin * step_seconds > min_event_seconds + 1e-9:
                events.append(Detection(begin * step_seconds, offset, label))
    return sorted(events)
