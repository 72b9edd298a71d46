"""Localisation and detection scores of DCASE 2019 task 3."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..data.clips import Events
from ..errors import InputError
from .events import segment_scores, segments_covered
from .figures import Report, by_class, ratio, rules_name
from .intervals import expand_ranges

SELD_CLASSES = (
    *("knock", "drawer", "clearthroat", "phone", "keysDrop", "speech"),
    *("keyboard", "pageturn", "cough", "doorslam", "laughter"),
)
FRAME_RATE, OFFICIAL_FRAMES = 50, 3000
# The columns of an array of sources, as in a submission file.
FRAME, CLASS, AZIMUTH, ELEVATION = range(4)


class SeldEvents(NamedTuple):
    """One recording's events. Times are seconds and angles are degrees."""

    label: np.ndarray
    onset: np.ndarray
    offset: np.ndarray
    azimuth: np.ndarray
    elevation: np.ndarray


def _true_sources(events: SeldEvents, official: bool) -> np.ndarray:
    label, onset, offset, azimuth, elevation = (np.asarray(column, np.float64) for column in events)
    if official:
        start, stop = (
            np.floor(onset * FRAME_RATE),
            np.minimum(np.ceil(offset * FRAME_RATE) + 1, OFFICIAL_FRAMES),
        )
    else:
        start, stop = segments_covered(onset, offset, 1 / FRAME_RATE)
    event, frame = expand_ranges(start, stop)
    return np.column_stack([frame, label[event], azimuth[event], elevation[event]])


def _distinct(rows: ArrayLike, official: bool) -> np.ndarray:
    """The sources that count, in order of frame and class."""
    sources = np.array(rows, np.float64) if np.size(rows) else np.empty((0, 4))
    if sources.shape[1:] != (4,) or not np.isfinite(sources).all():
        raise InputError("sources must be finite rows of frame, class, azimuth and elevation")
    if official:
        sources = sources[sources[:, FRAME] < OFFICIAL_FRAMES]
        sources[:, AZIMUTH:] = np.clip(sources[:, AZIMUTH:], (-180, -40), (170, 40)) // 10 * 10
    else:
        sources[:, AZIMUTH] = (sources[:, AZIMUTH] + 180) % 360 - 180
    sources = sources[np.lexsort(sources.T[::-1])]
    return sources[np.diff(sources, axis=0, prepend=np.nan).any(1)]


def _blocks(recordings: list[np.ndarray], official: bool) -> Events:
    """A one-second event for each block and class with a source in it."""
    parts = []
    for clip, sources in enumerate(recordings):
        if official:  # the organisers' scorer misses the last frame of each second
            sources = sources[sources[:, FRAME] % FRAME_RATE != FRAME_RATE - 1]
        second, label = np.unique(sources[:, FRAME] // FRAME_RATE + 1j * sources[:, CLASS]).view((float, 2)).T
        parts.append((np.full(len(second), clip), second, second + 1, label))
    return Events(*map(np.concatenate, zip(*parts, strict=True)))


def _angles(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Great-circle angles in degrees, by the haversine formula, which is exact for equal directions."""
    (azimuth, elevation), (other_azimuth, other_elevation) = (
        np.radians(sources[:, AZIMUTH:].T) for sources in (one, other)
    )
    across = np.cos(elevation) * np.cos(other_elevation) * np.sin((azimuth - other_azimuth) / 2) ** 2
    haversine = np.sin((elevation - other_elevation) / 2) ** 2 + across
    return np.degrees(2 * np.arcsin(np.sqrt(np.clip(haversine, 0, 1))))


def _paired_error(true: np.ndarray, found: np.ndarray, same_class: bool) -> tuple[float, int]:
    """Pairs each frame's sources at the least total angle. Returns that total and the number of pairs."""
    from scipy.optimize import linear_sum_assignment

    true_key, key = (sources[:, FRAME] + 1j * same_class * sources[:, CLASS] for sources in (true, found))
    row, column = expand_ranges(np.searchsorted(key, true_key), np.searchsorted(key, true_key, "right"))
    angles = _angles(true[row], found[column])
    _, first, size = np.unique(true_key[row], return_index=True, return_counts=True)
    height = row[first + size - 1] - row[first] + 1
    pairs = np.minimum(height, size // height)
    totals = np.minimum.reduceat(angles, first)
    for group in np.flatnonzero(pairs > 1):
        costs = angles[first[group] : first[group] + size[group]].reshape(height[group], -1)
        totals[group] = costs[linear_sum_assignment(costs)].sum()
    return float(totals.sum()), int(pairs.sum())


def _miscounted_frames(true: np.ndarray, found: np.ndarray) -> int:
    _, frame = np.unique(np.concatenate([true[:, FRAME], found[:, FRAME]]), return_inverse=True)
    return int(np.count_nonzero(np.bincount(frame, np.repeat([1, -1], [len(true), len(found)]))))


def seld_report(
    references: Sequence[SeldEvents],
    outputs: Sequence[ArrayLike],
    official: bool = True,
    classes: Sequence[str] = SELD_CLASSES,
) -> Report:
    """Localisation and detection figures over several recordings, as in DCASE 2019 task 3.

    Args:
        references: Each recording's true events.
        outputs: Each recording's rows of frame (50 a second), class, azimuth and elevation in degrees.
        official: Copies the organisers' scorer, with its 10 degree grid and its 60 s recordings.
        classes: The classes' names.

    Returns:
        The error rate, F1, DOA error, frame recall and SELD score.

    Example:
        ```python
        seld_report([read_seld_events("true.csv")], [read_seld_output("found.csv")]).metrics
        ```
    """
    if len(references) != len(outputs) or not references:
        raise InputError(f"there are {len(references)} references and {len(outputs)} outputs; each needs one")
    true = [_distinct(_true_sources(events, official), official) for events in references]
    found = [_distinct(rows, official) for rows in outputs]
    blocks = segment_scores(_blocks(true, official), _blocks(found, official), len(classes))

    degrees, directions, miscounted, frames = 0.0, 0, 0, 0.0
    for true_sources, sources in zip(true, found, strict=True):
        total, pairs = _paired_error(true_sources, sources, same_class=not official)
        degrees += total
        directions += len(sources) if official else pairs
        miscounted += _miscounted_frames(true_sources, sources)
        last = max(each[:, FRAME].max(initial=-1) for each in (true_sources, sources))
        frames += OFFICIAL_FRAMES if official else last + 1

    doa_error, frame_recall = float(ratio(degrees, directions)), 1 - float(ratio(miscounted, frames))
    error_rate, f1 = blocks.micro_error_rate, blocks.micro_f1
    return Report(
        rules_name(official),
        {
            "error_rate": error_rate,
            "f1": f1,
            "doa_error": doa_error,
            "frame_recall": frame_recall,
            "seld_score": (error_rate + 1 - f1 + doa_error / 180 + 1 - frame_recall) / 4,
        },
        by_class(classes, f1=blocks.f1, error_rate=blocks.error_rate),
        {"challenge_year": 2019, "recordings": len(references)},
        [] if directions else ["The DOA error and the SELD score are undefined, as no direction was paired"],
    )
