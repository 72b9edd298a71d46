"""Events where filtered scores reach a threshold. Step `i` lasts from `i` to `i + 1` times `step_seconds`."""

from collections.abc import Callable

import numpy as np

from ..data.clips import ROUNDING, Events
from .settings import Decoding

# Steps that are decoded at once, which bounds the temporary arrays.
_BLOCK_STEPS = 1 << 14
STRETCH = np.dtype([("track", np.int64), ("begin", np.int64), ("end", np.int64), ("score", np.float32)])


class StretchList:
    """The stretches of one recording, in which a track is a class."""

    def __init__(self, classes: int) -> None:
        self._latest = np.full(classes, -1)  # the row of each class's last stretch
        self._stretches, self._count = np.empty(0, STRETCH), 0

    def add(self, found: np.ndarray) -> None:
        found = self._without_continued(found)
        first, self._count = self._count, self._count + len(found)
        if self._count > len(self._stretches):
            self._stretches = np.resize(self._stretches, 2 * self._count)
        self._stretches[first : self._count] = found
        np.maximum.at(self._latest, found["track"], np.arange(first, self._count))

    def _without_continued(self, found: np.ndarray) -> np.ndarray:
        """Lengthens the stretches that go on from the piece before, so that a long one takes one row."""
        rows = self._latest[found["track"]]
        goes_on = rows >= 0
        goes_on[goes_on] = self._stretches["end"][rows[goes_on]] == found["begin"][goes_on]
        rows, rest = rows[goes_on], found[goes_on]
        self._stretches["end"][rows] = rest["end"]
        self._stretches["score"][rows] = np.maximum(self._stretches["score"][rows], rest["score"])
        return found[~goes_on]

    def events(
        self,
        make: Callable[..., Events],
        decoding: Decoding,
        steps: int,
        step_seconds: float,
        duration: float,
    ) -> Events:
        """In order of onset, and all of clip 0. `make` is `join_stretches` or `timed_events`."""
        if not self._count:
            return Events.join([])._replace(score=np.empty(0, np.float32))
        stretches = self._stretches[: self._count]
        stretches = stretches[np.argsort(stretches["track"], kind="stable")]
        each = np.ones(len(decoding.thresholds), np.int64)
        found = make(stretches, decoding, steps * each, step_seconds * each, duration * each)
        found = found._replace(clip=found.label, label=found.clip)
        return found.select(np.lexsort((found.label, found.offset, found.onset)))


class ThresholdDecoder:
    """Takes a recording's scores in pieces of any size, and keeps only what a median filter still needs."""

    def __init__(self, decoding: Decoding, step_seconds: float) -> None:
        self._decoding, self._step_seconds = decoding, step_seconds
        self._reaches = filter_reach(decoding.median_seconds, step_seconds)
        self._margin = int(self._reaches.max())
        self._outside = np.full((len(self._reaches), self._margin), np.nan, np.float32)
        self._kept, self._decided = self._outside, 0
        self._found = StretchList(len(self._reaches))

    def push(self, scores: np.ndarray) -> None:
        """The next (steps, classes) scores."""
        for start in range(0, len(scores), _BLOCK_STEPS):
            self._decide(scores[start : start + _BLOCK_STEPS].T)

    def finish(self, duration: float) -> Events:
        """The events, in order of onset and all of clip 0. The last step lasts until `duration`."""
        self._decide(self._outside)
        return self._found.events(join_stretches, self._decoding, self._decided, self._step_seconds, duration)

    def _decide(self, scores: np.ndarray) -> None:
        kept, margin = np.concatenate([self._kept, scores], 1), self._margin
        ready = max(kept.shape[1] - 2 * margin, 0)
        # Of many classes, few sound at a time.
        labels = np.flatnonzero(np.fmax.reduce(kept, 1, initial=-np.inf) >= self._decoding.thresholds)
        if ready and len(labels):
            own = kept[labels]
            found = find_stretches(self._active(own, labels, ready), own[:, margin : margin + ready])
            found["track"] = labels[found["track"]]
            for edge in ("begin", "end"):
                found[edge] += self._decided
            self._found.add(found)
        self._kept, self._decided = kept[:, ready:], self._decided + ready

    def _active(self, scores: np.ndarray, labels: np.ndarray, ready: int) -> np.ndarray:
        votes, reaches = count_votes(scores, self._decoding.thresholds[labels, None]), self._reaches[labels]
        active = np.empty((len(scores), ready), bool)
        for reach in set(reaches.tolist()):
            alike = reaches == reach
            active[alike] = majority(votes[alike], reach, self._margin, ready)
        return active


def filter_reach(median_seconds: np.ndarray, step_seconds: float) -> np.ndarray:
    """Steps to each side, for the odd number of steps that is nearest to each length."""
    return np.floor(median_seconds / step_seconds / 2 + ROUNDING).astype(np.int64)


def count_votes(scores: np.ndarray, thresholds: np.ndarray | float) -> np.ndarray:
    """How many more steps are active than not, before each step. NaN is outside the recording: no vote."""
    votes = np.zeros((*scores.shape[:-1], scores.shape[-1] + 1), np.int32)
    each = (scores >= thresholds).view(np.int8) - (scores < thresholds).view(np.int8)
    np.cumsum(each, -1, dtype=np.int32, out=votes[..., 1:])
    return votes


def majority(votes: np.ndarray, reach: int, first: int, count: int) -> np.ndarray:
    """Whether most steps within `reach` are active, which is whether their median is, from step `first`."""
    return votes[..., first + reach + 1 :][..., :count] > votes[..., first - reach :][..., :count]


def find_stretches(active: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The `STRETCH` of each run of active steps in (tracks, steps), by track and then by time."""
    edges = np.flatnonzero(np.diff(active, axis=1, prepend=False, append=False))
    tracks, steps = np.divmod(edges, active.shape[1] + 1)
    found = np.empty(len(edges) // 2, STRETCH)
    found["track"], found["begin"], found["end"] = tracks[::2], steps[::2], steps[1::2]
    lengths = found["end"] - found["begin"]
    found["score"] = np.maximum.reduceat(scores[active], lengths.cumsum() - lengths)
    return found


def join_stretches(
    stretches: np.ndarray,
    decoding: Decoding,
    steps: np.ndarray,
    step_seconds: np.ndarray,
    durations: np.ndarray,
) -> Events:
    """Events of class 0, whose clip is their track. The last three arguments have an entry per track."""
    if decoding.peak_threshold:
        stretches = stretches[stretches["score"] > decoding.peak_threshold]
    joined = _joined(stretches, decoding.max_gap_seconds, step_seconds)
    return timed_events(joined, decoding, steps, step_seconds, durations)


def timed_events(
    events: np.ndarray, decoding: Decoding, steps: np.ndarray, step_seconds: np.ndarray, durations: np.ndarray
) -> Events:
    """As `join_stretches`, for stretches that are whole events."""
    track = events["track"]
    onset, offset = events["begin"] * step_seconds[track], events["end"] * step_seconds[track]
    offset = np.where(events["end"] == steps[track], durations[track], np.minimum(offset, durations[track]))
    lasts = offset - onset > decoding.min_event_seconds + ROUNDING
    return Events(track, onset, offset, np.zeros_like(track), events["score"]).select(lasts)


def _joined(stretches: np.ndarray, max_gap_seconds: float, step_seconds: np.ndarray) -> np.ndarray:
    track = stretches["track"]
    gaps = (stretches["begin"][1:] - stretches["end"][:-1]) * step_seconds[track[1:]]
    is_first = np.ones(len(track), bool)
    is_first[1:] = (track[1:] != track[:-1]) | (gaps > max_gap_seconds + ROUNDING)
    if is_first.all():
        return stretches
    joined = stretches[is_first]
    joined["end"] = stretches["end"][np.roll(is_first, -1)]
    joined["score"] = np.maximum.reduceat(stretches["score"], np.flatnonzero(is_first))
    return joined
