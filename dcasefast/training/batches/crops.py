"""Where in its clip each crop starts."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ...ops.mixup_batch import Bank
from ..settings import BatchSettings

# Called with the first bytes and the ends of ranges of a bank's features.
ReadAhead = Callable[[np.ndarray, np.ndarray], None]

# Fixed sizes, not the machine's memory: a run must get the same batches wherever it is resumed.
_LARGE_BANK_BYTES, _LARGE_BANK_ROWS = 8 << 30, 1 << 25
_ROWS_AT_ONCE = 1 << 20
# In a large bank, a crop's loud frame is found within a stretch this many crops long.
_CROPS_PER_STRETCH = 16
# A crop holds nearly all of a clip that is only this much longer, wherever it starts.
_SLACK = 1 + 1 / 16
_SILENT_POWER = 1e-10


def is_large(bank: Bank, settings: BatchSettings) -> bool:
    """A large bank may not fit in memory. It is never read through, and nothing is kept for each frame."""
    most_rows = min(_LARGE_BANK_ROWS, _LARGE_BANK_BYTES // bank.frame_bytes)
    return settings.neighbours is not None or bank.rows > most_rows


class Crops:
    """Crops placed at random around a random frame. A short clip is repeated from any of its frames."""

    def __init__(self, bank: Bank, settings: BatchSettings, frames: int) -> None:
        self._settings, self._frames = settings, frames
        self._values, self._shape = bank.features.numpy().reshape(-1), tuple(bank.features.shape[1:])
        self._width, self._frame_bytes = self._shape[0] * self._shape[1], bank.frame_bytes
        self._lengths = bank.spans.numpy()[:, 1]
        self._firsts, self._stored = bank.locations().numpy().T
        self.is_large = is_large(bank, settings)
        # Frame targets say where the sounds are, and the quiet between them has to be learnt too.
        self._by_loudness = (
            settings.crops == "random" and settings.crop_loudness > 0 and bank.frame_targets is None
        )
        if self._by_loudness and not self.is_large:
            self._loud = self._loud_frames(self._firsts, self._lengths)

    def bytes_per_clip(self) -> float:
        """About how much is read of each clip that is drawn, for its crop and for its partner's."""
        reach = self._frames * (2 * _CROPS_PER_STRETCH if self._by_loudness else 2)
        return float(self._lengths.clip(max=reach).mean() * self._frame_bytes)

    def offsets(
        self, rng: np.random.Generator, clips: np.ndarray, wanted: np.ndarray, read_ahead: ReadAhead | None
    ) -> np.ndarray:
        """The offsets of `clips[wanted]`. What is drawn from `rng` does not depend on `wanted`."""
        lengths, frames = self._lengths[clips], self._frames
        if self._settings.crops != "random":  # any start, where a span is longer than its crop at all
            offsets = rng.integers(np.maximum(lengths - frames, 0) + 1)
        else:
            if self._by_loudness and not self.is_large:
                loud, bounds = self._loud
                anchors = loud[rng.integers(bounds[clips], bounds[clips + 1])]
            else:
                anchors = rng.integers(lengths)
            if self._by_loudness and self.is_large:
                is_moved = np.zeros(clips.shape, bool)
                is_moved[wanted] = lengths[wanted] > _SLACK * frames
                luck = rng.random(clips.shape)[is_moved]
                anchors[is_moved] = self._loud_near(clips[is_moved], anchors[is_moved], luck, read_ahead)
            offsets = self.around(rng, clips, anchors)
        self.announce(clips[wanted], offsets[wanted], read_ahead)
        return offsets[wanted]

    def around(self, rng: np.random.Generator, clips: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """The offsets of crops that hold these frames, at any place."""
        lengths, frames = self._lengths[clips], self._frames
        offsets = anchors - rng.integers(frames, size=clips.shape)
        return np.where(lengths < frames, offsets % lengths, offsets.clip(0, lengths - frames))

    def announce(self, clips: np.ndarray, offsets: np.ndarray, read_ahead: ReadAhead | None) -> None:
        if read_ahead:
            clips, margin = clips.ravel(), math.ceil(self._settings.time_stretch * self._frames)
            begins = np.where(self._lengths[clips] < self._frames, 0, (offsets.ravel() - margin).clip(min=0))
            counts = (self._stored[clips] - begins).clip(0, self._frames + 2 * margin)
            self._announce(self._firsts[clips] + begins * self._width, counts, read_ahead)

    def _announce(self, firsts: np.ndarray, frames: np.ndarray, read_ahead: ReadAhead) -> None:
        begins = firsts * self._values.itemsize
        read_ahead(begins, begins + frames * self._frame_bytes)

    def _loud_near(
        self, clips: np.ndarray, anchors: np.ndarray, luck: np.ndarray, read_ahead: ReadAhead | None
    ) -> np.ndarray:
        """A loud frame from the stretch of each clip that holds its anchor."""
        if not len(clips):
            return anchors
        lengths, longest = self._lengths[clips], _CROPS_PER_STRETCH * self._frames
        begins = np.minimum(anchors // longest * longest, np.maximum(lengths - longest, 0))
        firsts, one, stretches = np.unique(self._firsts[clips] + begins * self._width, True, True)
        lengths = lengths[one].clip(max=longest)
        if read_ahead:
            self._announce(firsts, lengths, read_ahead)
        loud, bounds = self._loud_frames(firsts, lengths)
        return begins + loud[bounds[stretches] + (luck * np.diff(bounds)[stretches]).astype(np.int64)]

    def _loud_frames(self, firsts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The frames at least `crop_loudness` of the way from their stretch's lowest level to its highest.

        Those of stretch i are `frames[bounds[i] : bounds[i + 1]]`, counted from its start.
        """
        cuts = np.flatnonzero(np.diff(lengths.cumsum() // _ROWS_AT_ONCE)) + 1
        parts = map(self._loud_in, np.split(firsts, cuts), np.split(lengths, cuts))
        frames, counts = map(np.concatenate, zip(*parts, strict=True))
        return frames, np.r_[0, counts.cumsum()]

    def _loud_in(self, firsts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        edges = np.r_[0, lengths.cumsum()]
        starts, level = edges[:-1], np.empty(edges[-1], np.float32)
        # A large bank is summed again for every block, and einsum takes a third of the time.
        add_bands: Callable[..., object] = (
            functools.partial(np.einsum, "fb->f")
            if self.is_large
            else functools.partial(np.add.reduce, axis=1)
        )
        for first, start, length in zip(firsts.tolist(), starts.tolist(), lengths.tolist(), strict=True):
            features = self._values[first : first + length * self._width].reshape(length, *self._shape)
            if self._settings.mixup_on == "waveforms":
                features = np.log(features.var(2, keepdims=True) + _SILENT_POWER)
            add_bands(features[:, 0], out=level[start : start + length])
        level /= self._shape[1]
        lowest, highest = (extreme.reduceat(level, starts) for extreme in (np.minimum, np.maximum))
        threshold = np.minimum(lowest + self._settings.crop_loudness * (highest - lowest), highest)
        rows = np.flatnonzero(level >= np.repeat(threshold, lengths))
        counts = np.diff(rows.searchsorted(edges))
        return (rows - np.repeat(starts, counts)).astype(np.int32), counts
