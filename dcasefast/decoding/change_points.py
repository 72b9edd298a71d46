"""Events between the points where scores change most, so that a threshold keeps or drops whole events.

These are the sound event bounding boxes of Ebbers, Germain, Wichern and Le Roux (arXiv 2406.04212). The
change at a moment is the mean score over the next half window minus the mean over the one before. Its local
maxima are onsets and its local minima offsets, so a step is in an event if the change falls across it.
"""

from typing import NamedTuple

import numpy as np

from ..data.clips import Events
from .levels import LEVELS, from_levels, to_levels
from .settings import Decoding
from .thresholding import STRETCH, StretchList, timed_events

# Whether the change falls, stays or rises.
_EVENT, _FLAT, _GAP = -1, 0, 1
# Added to a gap's lowest score, which keeps ratios of scores near zero in bounds.
_FLOOR = 0.001 * LEVELS
_BLOCK_SCORES = 1 << 17


class Pieces(NamedTuple):
    """Runs of steps of one kind, by track and then by time."""

    track: np.ndarray
    begin: np.ndarray
    length: np.ndarray
    kind: np.ndarray
    total: np.ndarray  # of the levels
    highest: np.ndarray
    lowest: np.ndarray

    def select(self, rows: np.ndarray) -> "Pieces":
        return Pieces(*(column[rows] for column in self))

    def joined(self, firsts: np.ndarray) -> "Pieces":
        """Each of the rows `firsts` takes in those up to the next."""
        if len(firsts) == len(self.track):
            return self
        sizes = np.diff(firsts, append=len(self.track))
        highest, lowest = self.highest[firsts], self.lowest[firsts]
        # Few pieces are joined, and reduceat costs as much for each of the others.
        owners, rows = np.repeat(np.arange(len(firsts)), sizes - 1), np.ones(len(self.track), bool)
        rows[firsts] = False
        length, total = self.length[firsts], self.total[firsts]
        np.add.at(length, owners, self.length[rows])
        np.add.at(total, owners, self.total[rows])
        np.maximum.at(highest, owners, self.highest[rows])
        np.minimum.at(lowest, owners, self.lowest[rows])
        track, begin, kind = self.track[firsts], self.begin[firsts], self.kind[firsts]
        return Pieces(track, begin, length, kind, total, highest, lowest)

    def follows(self) -> np.ndarray:
        """Whether each piece but the first has the track of the one before."""
        return self.track[1:] == self.track[:-1]


def half_window(change_seconds: np.ndarray, step_seconds: float) -> np.ndarray:
    return np.maximum(np.rint(change_seconds / step_seconds / 2), 1).astype(np.int64)


def step_kinds(levels: np.ndarray, half: int, first: int, count: int) -> np.ndarray:
    """The kind of `count` steps from `first` of int32 levels, which must reach `half` further each way."""
    before, own, after = (levels[..., first + shift :][..., :count] for shift in (-half, 0, half))
    around, twice = before + after, own + own
    return (around > twice).view(np.int8) - (around < twice).view(np.int8)


def find_pieces(levels: np.ndarray, kinds: np.ndarray, firsts: np.ndarray) -> Pieces:
    """The tracks lie end to end in `levels` and `kinds`, and begin at `firsts`. None is empty."""
    is_start = np.ones(len(kinds), bool)
    np.not_equal(kinds[1:], kinds[:-1], out=is_start[1:])
    is_start[firsts] = True
    starts = np.flatnonzero(is_start)
    track = np.repeat(np.arange(len(firsts)), np.diff(np.searchsorted(starts, firsts), append=len(starts)))
    lengths = np.diff(starts, append=len(kinds))
    totals = np.diff(np.cumsum(levels, dtype=np.int64)[starts + lengths - 1], prepend=0)
    highest, lowest = np.maximum.reduceat(levels, starts), np.minimum.reduceat(levels, starts)
    return Pieces(track, starts - firsts[track], lengths, kinds[starts], totals, highest, lowest)


def alternating(pieces: Pieces, is_final: bool) -> Pieces:
    """Events and gaps in turn. A flat piece is in an event only between two, which keeps short ones short.

    One that ends an unfinished track stays flat.
    """
    pieces = _alike_joined(pieces)
    if not (is_flat := pieces.kind == _FLAT).any():
        return pieces
    follows, is_event = pieces.follows(), pieces.kind == _EVENT
    is_within = np.r_[False, follows & is_event[:-1]] & np.r_[follows & is_event[1:], False]
    is_settled = is_flat & np.r_[follows | is_final, is_final]
    kind = np.where(is_settled, np.where(is_within, np.int8(_EVENT), np.int8(_GAP)), pieces.kind)
    return _alike_joined(pieces._replace(kind=kind))


def _alike_joined(pieces: Pieces) -> Pieces:
    is_alike = pieces.follows() & (pieces.kind[1:] == pieces.kind[:-1])
    return pieces.joined(np.flatnonzero(np.r_[True, ~is_alike]))


def close_gaps(
    pieces: Pieces, differences: np.ndarray, ratios: np.ndarray, is_final: bool
) -> tuple[np.ndarray, Pieces]:
    """The `STRETCH` of each event that can grow no more, and the pieces that later scores may still change.

    `pieces` alternate, and the two limits have an entry for each track.
    """
    is_whole = pieces.kind == _EVENT
    if not is_final:
        is_whole &= np.r_[pieces.follows() & (pieces.kind[1:] == _GAP), False]
    rows = np.flatnonzero(is_whole)
    track, highest = pieces.track[rows], pieces.highest[rows]
    is_last = np.ones(len(rows), bool)
    is_last[:-1] = track[1:] != track[:-1]
    higher, lowest = np.maximum(highest[1:], highest[:-1]), pieces.lowest[rows[:-1] + 1] + _FLOOR
    is_shallow = (higher - lowest < differences[track[1:]] * LEVELS) | (higher < ratios[track[1:]] * lowest)
    is_end = is_last.copy()
    is_end[:-1] |= ~is_shallow

    firsts, lasts = rows[np.roll(is_end, 1)], rows[is_end]
    begin, end = pieces.begin[firsts], pieces.begin[lasts] + pieces.length[lasts]
    sums = np.cumsum(pieces.total)
    totals = sums[lasts] - sums[firsts] + pieces.total[firsts]
    found = np.empty(len(firsts), STRETCH)
    found["track"], found["begin"], found["end"] = track[is_end], begin, end
    found["score"] = from_levels(totals / (end - begin))
    if is_final:
        return found, pieces.select(rows[:0])

    # A track's last event waits as one piece, with the highest score of its last part alone.
    waits = is_last[is_end]
    waiting, first_kept = lasts[waits], np.zeros(len(differences), np.int64)
    first_kept[pieces.track[waiting]] = waiting
    kept = np.flatnonzero(np.arange(len(pieces.track)) >= first_kept[pieces.track])
    rest, places = pieces.select(kept), np.searchsorted(kept, waiting)
    rest.begin[places], rest.length[places] = begin[waits], (end - begin)[waits]
    rest.total[places] = totals[waits]
    return found[~waits], rest


class ChangePointDecoder:
    """Takes a recording's scores in pieces of any size. It keeps one window, and four pieces for a class."""

    def __init__(self, decoding: Decoding, step_seconds: float) -> None:
        assert decoding.change_points is not None
        self._decoding, self._settings, self._step_seconds = decoding, decoding.change_points, step_seconds
        self._halves = half_window(self._settings.window_seconds, step_seconds)
        self._margin = int(self._halves.max())
        self._outside = np.zeros((len(self._halves), self._margin), np.int32)
        self._kept, self._decided = self._outside, 0
        self._open: Pieces | None = None
        self._found = StretchList(len(self._halves))

    def push(self, scores: np.ndarray) -> None:
        """The next (steps, classes) scores."""
        size = max(_BLOCK_SCORES // len(self._halves), 8 * self._margin)
        for start in range(0, len(scores), size):
            self._decide(to_levels(scores[start : start + size].T), is_final=False)

    def finish(self, duration: float) -> Events:
        """The events, in order of onset and all of clip 0. The last step lasts until `duration`."""
        self._decide(self._outside, is_final=True)
        return self._found.events(timed_events, self._decoding, self._decided, self._step_seconds, duration)

    def _decide(self, levels: np.ndarray, is_final: bool) -> None:
        kept, margin = np.concatenate([self._kept, levels], 1), self._margin
        ready = max(kept.shape[1] - 2 * margin, 0)
        self._kept = kept[:, ready:]
        if not ready:
            return
        kinds = np.empty((len(kept), ready), np.int8)
        for half in set(self._halves.tolist()):
            alike = self._halves == half
            kinds[alike] = step_kinds(kept[alike], half, margin, ready)
        pieces = find_pieces(kept[:, margin:-margin].ravel(), kinds.ravel(), np.arange(len(kept)) * ready)
        pieces.begin[:] += self._decided
        self._decided += ready
        if self._open is not None:
            pieces = Pieces._make(map(np.concatenate, zip(self._open, pieces, strict=True)))
            pieces = pieces.select(np.argsort(pieces.track, kind="stable"))
        limits = self._settings.merge_difference, self._settings.merge_ratio
        found, self._open = close_gaps(alternating(pieces, is_final), *limits, is_final)
        self._found.add(found[found["score"] >= self._decoding.thresholds[found["track"]]])
