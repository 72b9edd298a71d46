"""The clip scores and events of a group of recordings, in arrays, and as the bytes that a journal keeps."""

import collections
import dataclasses
import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy

from ...data.directions import to_angles
from ...models.decoding import Decoding
from ..decoding import EventDecoder
from ..results import Event, Predictions
from ..streaming.ensemble import direction_vectors
from ..streaming.pipeline import Heard

_EVENTS_AT_ONCE = 10_000
_SPOOLED_BYTES = 1 << 20
_HELD_SCORES = 1 << 13


class Finder:
    """The sink that keeps a recording's clip scores and, given a decoding, its events."""

    def __init__(self, decoding: Decoding | None, frames_per_step: int, frame_rate: float) -> None:
        self.decoding, self.step_seconds = decoding, frames_per_step / frame_rate
        self._frames_per_step, self._frame_rate = frames_per_step, frame_rate
        self._decoder: EventDecoder | None = None
        self._directions: _DirectionSums | None = None
        self.held: np.ndarray | None = None  # a short recording's scores, to be decoded with others

    def push(self, steps: np.ndarray) -> None:
        if not self.decoding or not len(steps):
            return
        size = (len(steps) + self.decoding.median_seconds.max() / self.step_seconds) * steps.shape[2]
        if not self._decoder and self.held is None and steps.shape[1] == 1 and size <= _HELD_SCORES:
            self.held = steps[:, 0]
            return
        self._decoder = self._decoder or EventDecoder(self.decoding, self.step_seconds)
        if self.held is not None:
            self._decoder.push(self.held)
            self.held = None
        self._decoder.push(steps[:, 0])
        if steps.shape[1] > 1:
            self._directions = self._directions or _DirectionSums(steps.shape[2])
            self._directions.push(direction_vectors(steps))

    def finish(self, clip: np.ndarray) -> None:
        self.clip = clip

    def events(self, duration: float) -> np.ndarray:
        """Unless scores are `held`: rows of onset, offset and label, and any azimuth and elevation."""
        if not self._decoder:
            return np.empty((0, 3))
        events = np.stack(self._decoder.finish_as_arrays(duration), 1)
        if not self._directions:
            return events
        vectors = np.empty((len(events), 3))
        for vector, (onset, offset, label) in zip(vectors, events, strict=True):
            begin, end = (round(time * self._frame_rate) for time in (onset, offset))
            steps = len(range(begin, max(end, begin + 1), self._frames_per_step))
            vector[:] = self._directions.total(begin // self._frames_per_step, steps)[:, int(label)]
        return np.concatenate([events, to_angles(vectors)], 1)


class _DirectionSums:
    """Running sums of the steps' vectors. Events are known only at the end, so the sums spill to disk."""

    def __init__(self, classes: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOLED_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._latest, self._count = np.zeros((3, classes)), 0
        self._file.write(self._latest.tobytes())

    def push(self, vectors: np.ndarray) -> None:
        sums = self._latest + vectors.cumsum(0, np.float64)
        self._file.write(sums.tobytes())
        self._latest, self._count = sums[-1].copy(), self._count + len(sums)

    def total(self, first: int, steps: int) -> np.ndarray:
        """The last step holds to the end of the recording."""
        end = min(first + steps, self._count)
        inside = self._before(end) - self._before(first)
        return inside + (first + steps - end) * (self._latest - self._before(self._count - 1))

    def _before(self, step: int) -> np.ndarray:
        self._file.seek(step * self._latest.nbytes, os.SEEK_SET)
        return np.frombuffer(self._file.read(self._latest.nbytes)).reshape(self._latest.shape)


@dataclasses.dataclass
class Findings:
    filenames: list[str]  # of the recordings that were scored
    failed: dict[str, str]
    remarks: dict[str, str]
    scores: np.ndarray  # (recordings, classes)
    events: np.ndarray  # the rows of `Finder.events`, one recording after another
    event_counts: np.ndarray  # (recordings,)

    @classmethod
    def of(cls, heard: Sequence[Heard[Finder]], failed: dict[str, str]) -> Self:
        events = _events_of(heard)
        return cls(
            [one.filename for one in heard],
            failed,
            {one.filename: one.remark for one in heard if one.remark},
            np.array([one.sink.clip for one in heard], np.float32),
            np.concatenate(events or [np.empty((0, 3))]),
            np.array([len(own) for own in events], np.int64),
        )

    def to_bytes(self) -> bytes:
        text = np.frombuffer(json.dumps([self.filenames, self.failed, self.remarks]).encode(), np.uint8)
        arrays = {"text": text, "scores": self.scores, "events": self.events, "counts": self.event_counts}
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self | None:
        """None if they are damaged."""
        try:
            arrays = safetensors.numpy.load(content)
            filenames, failed, remarks = json.loads(arrays["text"].tobytes())
            return cls(filenames, failed, remarks, arrays["scores"], arrays["events"], arrays["counts"])
        except (safetensors.SafetensorError, KeyError, ValueError):
            return None

    def predictions(self, classes: list[str]) -> Iterator[Predictions]:
        """The recordings first, and then their events, a few thousand at a time."""
        scores = self.scores.reshape(-1, len(classes))
        yield Predictions(classes, self.filenames, scores, [], self.failed, self.remarks)
        ends = self.event_counts.cumsum()
        for first in range(0, len(self.events), _EVENTS_AT_ONCE):
            rows = self.events[first : first + _EVENTS_AT_ONCE]
            owners = np.searchsorted(ends, np.arange(first, first + len(rows)), "right").tolist()
            events = [
                Event(self.filenames[owner], onset, offset, classes[int(label)])
                for owner, (onset, offset, label) in zip(owners, rows[:, :3].tolist(), strict=True)
            ]
            directions = list(map(tuple, rows[:, 3:].tolist())) if rows.shape[1] > 3 else None
            yield Predictions(classes, [], scores[:0], events, {}, {}, directions)


def _events_of(heard: Sequence[Heard[Finder]]) -> list[np.ndarray]:
    """Short recordings of one length are decoded as the classes of one, since each call has a fixed cost."""
    events = {}
    alike: dict[tuple[float, int], dict[int, np.ndarray]] = collections.defaultdict(dict)
    for index, one in enumerate(heard):
        if one.sink.held is None:
            events[index] = one.sink.events(one.duration)
        else:
            alike[one.duration, len(one.sink.held)][index] = one.sink.held
    for (duration, _), held in alike.items():
        finder = heard[next(iter(held))].sink
        assert finder.decoding
        decoder = EventDecoder(_repeated(finder.decoding, len(held)), finder.step_seconds)
        decoder.push(np.concatenate(list(held.values()), 1))
        onsets, offsets, tracks = decoder.finish_as_arrays(duration)
        owners, labels = np.divmod(tracks, len(finder.clip))
        rows = np.stack([onsets, offsets, labels], 1)[np.argsort(owners, kind="stable")]
        events.update(
            zip(held, np.split(rows, np.bincount(owners, minlength=len(held)).cumsum()[:-1]), strict=True)
        )
    return [events[index] for index in range(len(heard))]


def _repeated(decoding: Decoding, times: int) -> Decoding:
    if times == 1:
        return decoding
    each: dict[str, Any] = {name: np.tile(own, times) for name, own in vars(decoding).items() if np.ndim(own)}
    return dataclasses.replace(decoding, **each)
