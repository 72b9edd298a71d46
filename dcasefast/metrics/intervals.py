"""Vectorised work on intervals that belong to many clips or classes at once."""

from typing import NamedTuple

import numpy as np

from ..data.clips import ROUNDING as ROUNDING
from ..data.clips import Events
from ..errors import InputError

MAX_PAIRS = 20_000_000


def sort_key(group: np.ndarray, time: np.ndarray) -> np.ndarray:
    """NumPy orders complex numbers by real part, then imaginary: by group, then time, with no rounding."""
    key = np.empty(len(group), np.complex128)
    key.real, key.imag = group, time
    return key


def expand_ranges(start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with start[i] <= j < stop[i], in order."""
    counts = np.maximum(stop - start, 0)
    if (total := counts.sum()) > MAX_PAIRS:
        raise InputError(
            f"scoring needs {total:,.0f} comparisons, and the limit is {MAX_PAIRS:,}; "
            "are times in seconds, and is each event listed once?"
        )
    counts = counts.astype(np.int64)
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) + (start.astype(np.int64) - np.cumsum(counts) + counts)[rows]


def checked_events(events: Events, num_classes: int, name: str) -> Events:
    """The events as int64 and float64 arrays."""
    clip, label = (np.asarray(column, np.int64) for column in (events.clip, events.label))
    onset, offset = (np.asarray(column, np.float64) for column in (events.onset, events.offset))
    if not (clip.ndim == 1 and clip.shape == label.shape == onset.shape == offset.shape):
        raise InputError(f"{name}: clip, onset, offset and label must be arrays of one length")
    if (outside := (label < 0) | (label >= num_classes)).any():
        raise InputError(f"{name}: label {label[outside][0]} is not one of the {num_classes} classes")
    if (bad := ~((onset >= 0) & (onset <= offset) & np.isfinite(offset))).any():
        raise InputError(f"{name}: an event cannot last from {onset[bad][0]:g} to {offset[bad][0]:g} s")
    return Events(clip, onset, offset, label)


def tracks(events: Events, num_classes: int) -> np.ndarray:
    """A number for each pair of clip and class."""
    return events.clip * num_classes + events.label


def merge_overlaps(events: Events, num_classes: int) -> Events:
    """The events by clip, class and onset, with those of one class that overlap or touch joined."""
    events = events.select(np.argsort(sort_key(tracks(events, num_classes), events.onset)))
    track = tracks(events, num_classes)
    reach = np.maximum.accumulate(sort_key(track, events.offset))
    first = np.ones(len(track), bool)
    first[1:] = sort_key(track, events.onset)[1:] > reach[:-1]
    return events.select(first)._replace(offset=reach.imag[np.roll(first, -1)])


class Pieces(NamedTuple):
    group: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    first: np.ndarray  # how many intervals of the first kind cover the piece
    second: np.ndarray


def cut_at_ends(group: np.ndarray, start: np.ndarray, stop: np.ndarray, is_first: np.ndarray) -> Pieces:
    """Cuts what two kinds of interval cover into pieces in which none begins or ends."""
    ends = sort_key(np.tile(group, 2), np.concatenate([start, stop]))
    order = np.argsort(ends, kind="stable")
    ends, step = ends[order], np.where(order < len(group), 1, -1)
    both, first = np.cumsum(step), np.cumsum(step * np.tile(is_first, 2)[order])
    at = np.flatnonzero((both[:-1] > 0) & (ends.imag[1:] > ends.imag[:-1]))
    return Pieces(
        ends.real[at].astype(np.int64), ends.imag[at], ends.imag[at + 1], first[at], (both - first)[at]
    )
