"""One class's scores in many recordings, laid end to end so that they are decoded at once."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol

import numpy as np

from ..data.clips import Events
from ..errors import InputError
from .change_points import Pieces, alternating, close_gaps, find_pieces, half_window, step_kinds
from .levels import to_levels
from .settings import Decoding
from .thresholding import count_votes, filter_reach, find_stretches, join_stretches, majority, timed_events

# The steps of one line, unless a recording alone has more, and the scores that are read at once.
_LINE_STEPS, _HELD_SCORES = 1 << 18, 1 << 22


class Steps(Protocol):
    """(steps, classes) scores in memory or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: tuple[slice, slice], /) -> np.ndarray: ...


class Scored(Protocol):
    """A recording's scores."""

    @property
    def clip(self) -> np.ndarray: ...
    @property
    def steps(self) -> Steps: ...
    @property
    def step_seconds(self) -> float: ...
    @property
    def duration(self) -> float: ...


def step_times(recording: Scored) -> np.ndarray:
    """The start of every step, and the end of the last, which lasts until the recording's."""
    starts = np.arange(len(recording.steps)) * recording.step_seconds
    return np.r_[np.minimum(starts, recording.duration), recording.duration]


def line_groups(recordings: Sequence[Scored]) -> list[np.ndarray]:
    """The rows of the recordings, in groups that each make a line."""
    lengths = np.array([len(one.steps) for one in recordings])
    firsts = np.flatnonzero(np.diff(lengths.cumsum() // _LINE_STEPS, prepend=-1))
    return np.split(np.arange(len(lengths)), firsts)[1:]


def lines(recordings: Sequence[Scored], labels: Sequence[int]) -> Iterator["Line"]:
    """A line for each of the rising `labels`. Only a few classes are in memory at a time."""
    lengths = np.array([len(one.steps) for one in recordings])
    durations = np.array([one.duration for one in recordings])
    if np.ptp([one.step_seconds for one in recordings]) > 1e-9:
        raise InputError("scores that are decoded together must all have the same step")
    first, held = 0, np.empty((0, 0))
    for label in labels:
        if label >= first + len(held):
            first, end = label, label + max(_HELD_SCORES // int(lengths.sum()), 1)
            held = np.concatenate([one.steps[:, first:end].T for one in recordings], 1)
        yield Line(held[label - first], lengths, recordings[0].step_seconds, durations)


class Line:
    """Its events are of class 0, and their clips are positions among its recordings.

    A `decoding` here is that of the one class.
    """

    def __init__(
        self, scores: np.ndarray, lengths: np.ndarray, step_seconds: float, durations: np.ndarray
    ) -> None:
        self.scores, self.lengths, self.firsts = scores, lengths, lengths.cumsum() - lengths
        self._step_seconds, self._durations = step_seconds, durations
        self._pieces: dict[int, Pieces] = {}  # for the latest half window

    def events(self, decoding: Decoding, thresholds: np.ndarray) -> Iterator[Events]:
        """The events at each of `thresholds`, in place of the decoding's own."""
        ends = self.lengths, np.full(len(self.lengths), self._step_seconds), self._durations
        if decoding.change_points is not None:
            found = timed_events(self._candidates(decoding), decoding, *ends)
            assert found.score is not None
            yield from (found.select(found.score >= threshold) for threshold in thresholds)
            return
        reach = int(filter_reach(decoding.median_seconds, self._step_seconds)[0])
        spaced, places = self._spaced(self.scores, reach + 1, np.nan)
        middle, firsts = spaced[None, reach + 1 : -reach - 1], places[self.firsts] - reach - 1
        is_inside, highest = ~np.isnan(middle), self.scores.max()
        for threshold in thresholds:
            if threshold > highest:
                yield Events.join([])
                continue
            active = majority(count_votes(spaced, threshold), reach, reach + 1, middle.size) & is_inside
            stretches = find_stretches(active, middle)
            stretches["track"] = np.searchsorted(firsts, stretches["begin"], "right") - 1
            for edge in ("begin", "end"):
                stretches[edge] -= firsts[stretches["track"]]
            yield join_stretches(stretches, decoding, *ends)

    def effect_of(self, decoding: Decoding) -> Hashable:
        """Equal for decodings that differ only in filters which come to the same number of steps."""
        if decoding.change_points is None:
            return filter_reach(decoding.median_seconds, self._step_seconds).item()
        window, *limits = decoding.change_points
        return half_window(window, self._step_seconds).item(), *(limit.item() for limit in limits)

    def filtered(self, decoding: Decoding) -> np.ndarray:
        """For each step, the highest threshold at which it is active."""
        if decoding.change_points is None:
            return self._medians(int(filter_reach(decoding.median_seconds, self._step_seconds)[0]))
        found = self._candidates(decoding)
        edges = np.c_[found["begin"], found["end"]] + self.firsts[found["track"], None]
        values = np.r_[np.c_[np.zeros_like(found["score"]), found["score"]].ravel(), np.float32(0)]
        return np.repeat(values, np.diff(edges.ravel(), prepend=0, append=len(self.scores)))

    def _spaced(self, values: np.ndarray, margin: int, filler: float) -> tuple[np.ndarray, np.ndarray]:
        """The values with a margin around each recording, and the place of each there."""
        places = np.arange(len(values)) + margin * np.repeat(
            np.arange(1, len(self.lengths) + 1), self.lengths
        )
        spaced = np.full(len(values) + margin * (len(self.lengths) + 1), filler, values.dtype)
        spaced[places] = values
        return spaced, places

    def _medians(self, reach: int) -> np.ndarray:
        """Where a recording's end leaves an even number of scores, the lower of the middle two."""
        import scipy.ndimage  # slow to import, and not needed to decode

        if not reach:
            return self.scores
        # Low and high values in turn leave a median where it is, or one place lower if a low is left over.
        outward = np.resize(np.array([-np.inf, np.inf], self.scores.dtype), reach)
        medians = np.empty_like(self.scores)
        spaced, places = self._spaced(self.scores, 2 * reach, 0)
        spaced[places[self.firsts, None] - 1 - np.arange(reach)] = outward
        spaced[places[self.firsts + self.lengths - 1, None] + 1 + np.arange(reach)] = outward
        medians[:] = scipy.ndimage.median_filter(spaced, 2 * reach + 1)[places]
        for first, length in zip(self.firsts.tolist(), self.lengths.tolist(), strict=True):
            if length < 2 * reach:  # these steps' filters reach past both ends, and so see the same scores
                own = self.scores[first : first + length]
                both = slice(max(length - reach, 0), reach)
                medians[first : first + length][both] = np.sort(own)[(length - 1) // 2]
        return medians

    def _candidates(self, decoding: Decoding) -> np.ndarray:
        settings = decoding.change_points
        assert settings is not None
        half = int(half_window(settings.window_seconds, self._step_seconds)[0])
        if half not in self._pieces:
            levels = to_levels(self.scores).astype(np.int32)
            spaced, places = self._spaced(levels, half, 0)
            kinds = step_kinds(spaced, half, half, len(spaced) - 2 * half)[places - half]
            self._pieces = {half: alternating(find_pieces(levels, kinds, self.firsts), is_final=True)}
        differences, ratios = (
            np.repeat(limit, len(self.lengths)) for limit in (settings.merge_difference, settings.merge_ratio)
        )
        return close_gaps(self._pieces[half], differences, ratios, is_final=True)[0]
