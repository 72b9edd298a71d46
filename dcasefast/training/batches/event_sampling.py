"""A detector's crops: around its events however rare they are, and from the background between them."""

import dataclasses

import numpy as np

from ...data.clips import ClipTable
from ...metrics.intervals import sort_key, tracks
from ...ops.mixup_batch import Bank
from ..settings import BatchSettings
from .crops import ReadAhead
from .sampling import Sampler

# At most this much of a bank is searched for other sounds, in stretches of this many crops.
_SEARCHED_BYTES, _CROPS_PER_STRETCH = 1 << 30, 16
_SMOOTHED_FRAMES = 4
# The other sound of rank r is drawn in proportion to 1 / (r + this).
_RANK_OFFSET = 20
_SEARCH_STREAM = 3


class EventSampler(Sampler):
    """`event_share` of the crops hold an event. The rest lie anywhere in time, or hold some other sound.

    Other sounds may be as rare as the events, and they are what false alarms are made of.
    """

    def __init__(self, bank: Bank, settings: BatchSettings, frames: int, table: ClipTable) -> None:
        super().__init__(bank, settings, frames, table.filenames)
        assert table.events is not None
        self._starts, lengths = bank.spans.numpy().T
        self._rows = int(lengths.sum())
        events = table.events.select(np.argsort(table.events.label, kind="stable"))
        rate, starts, last = (
            settings.front_end.frame_rate,
            self._starts[events.clip],
            lengths[events.clip] - 1,
        )
        self._begins = starts + np.minimum(events.onset * rate, last).astype(np.int64)
        self._ends = starts + np.minimum(events.offset * rate, last).astype(np.int64) + 1
        firsts = np.unique(events.label, return_index=True)[1] if settings.balanced else [0]
        self._class_bounds = np.r_[firsts, len(events.label)]
        self._others, self._other_share = np.empty(0, np.int64), 0.0
        if settings.crop_loudness:
            self._find_other_sounds(bank)

    def _find_other_sounds(self, bank: Bank) -> None:
        """Ranks the crops without an event by how far their spectrum rises above their surroundings'."""
        (firsts, lengths), (maps, bands) = bank.locations().numpy().T, bank.features.shape[1:]
        values, size = bank.features.numpy().reshape(-1), _CROPS_PER_STRETCH * self.frames
        counts = -(-lengths // size)
        clips = np.repeat(np.arange(len(lengths)), counts)
        begins = (np.arange(len(clips)) - np.repeat(counts.cumsum() - counts, counts)) * size
        sizes = np.minimum(lengths[clips] - begins, size)
        order = np.random.default_rng([self._settings.seed, _SEARCH_STREAM]).permutation(len(clips))
        searched = np.sort(order[sizes[order].cumsum() * bank.frame_bytes <= _SEARCHED_BYTES])
        rows, rises = [np.empty(0, np.int64)], [np.empty(0, np.float32)]
        for clip, begin, length in zip(clips[searched], begins[searched], sizes[searched], strict=True):
            stretch = values[firsts[clip] + begin * maps * bands :][: length * maps * bands]
            places, heights = _peaks(stretch.reshape(length, maps, bands)[:, 0], self.frames)
            rows.append(self._starts[clip] + begin + places)
            rises.append(heights)
        ranked = np.concatenate(rows)[np.argsort(-np.concatenate(rises), kind="stable")]
        margin = self.frames // 4
        begun = np.sort(self._begins).searchsorted(ranked + margin, "right")
        self._others = ranked[begun == np.sort(self._ends).searchsorted(ranked - margin, "right")]
        self._other_share = len(self._others) / max(len(ranked), 1) / 2

    def _backgrounds(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Rows of the bank for the crops that are not around an event."""
        rows = rng.integers(self._rows, size=count)
        is_other = rng.random(count) < self._other_share
        ranks = _RANK_OFFSET * ((1 + len(self._others) / _RANK_OFFSET) ** rng.random(is_other.sum()) - 1)
        rows[is_other] = self._others[np.minimum(ranks.astype(np.int64), len(self._others) - 1)]
        return rows

    def _place(
        self, index: int, rng: np.random.Generator, wanted: np.ndarray, read_ahead: ReadAhead | None
    ) -> tuple[np.ndarray, np.ndarray]:
        count = self.steps_per_block * self.batch_size
        rows = self._backgrounds(rng, count)

        turns = ((index * count + np.arange(count + 1)) * self._settings.event_share).astype(np.int64)
        is_event = np.diff(turns) > 0
        classes = turns[:-1][is_event] % (len(self._class_bounds) - 1)
        events = rng.integers(self._class_bounds[classes], self._class_bounds[classes + 1])
        rows[is_event] = rng.integers(self._begins[events], self._ends[events])

        # Evenly spaced turns would give one rank of several all the events.
        rows = rng.permuted(rows.reshape(-1, self.batch_size), axis=1).ravel()
        rows = self._with_partners(rng, rows)
        clips = self._starts.searchsorted(rows, "right") - 1
        offsets = self._crops.around(rng, clips, rows - self._starts[clips])[wanted]
        self._crops.announce(clips[wanted], offsets, read_ahead)
        return clips, offsets


def _peaks(features: np.ndarray, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """Where, and how far, each `frames` of (length, bands) features rise most above the bands' means."""
    step = min(_SMOOTHED_FRAMES, len(features))
    smoothed = features[: len(features) // step * step].reshape(-1, step, features.shape[1]).mean(1)
    rise, size = np.square((smoothed - smoothed.mean(0)).clip(min=0)).mean(1), max(frames // step, 1)
    cells = np.pad(rise, (0, -len(rise) % size)).reshape(-1, size)
    return (cells.argmax(1) + size * np.arange(len(cells))) * step, cells.max(1)


def with_gaps(table: ClipTable, gap: float) -> ClipTable:
    """Shortens events of one class that follow each other, until they are `gap` seconds apart.

    A model can then tell one from the next. Events that overlap by more stay as they are, and an event loses
    at most a quarter at each end.
    """
    if not gap or table.events is None:
        return table
    track, onset, offset = tracks(table.events, len(table.classes)), table.events.onset, table.events.offset
    order = np.argsort(sort_key(track, onset), kind="stable")
    first, second = order[:-1], order[1:]
    apart = onset[second] - offset[first]
    cut = np.where((track[first] == track[second]) & (np.abs(apart) < gap), (gap - apart) / 2, 0)
    most, onset, offset = (offset - onset) / 4, onset.copy(), offset.copy()
    offset[first] -= np.minimum(cut, most[first])
    onset[second] += np.minimum(cut, most[second])
    return dataclasses.replace(table, events=table.events._replace(onset=onset, offset=offset))
