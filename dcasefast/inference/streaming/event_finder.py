"""Events from scores as they stream past, in memory that does not grow with the recording."""

import collections
import os
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

from ...data.clips import Events
from ...data.directions import to_angles
from ...decoding.decoders import Decoder, new_decoder
from ...decoding.kept_scores import KeptRecording, KeptSteps
from ...decoding.settings import Decoding
from ..scores import Sink, direction_vectors

_SPOOLED_BYTES = 1 << 20
_HELD_SCORES = 1 << 13


class EventFinder(Sink):
    """The sink that keeps a recording's clip scores and, given a decoding, its events."""

    def __init__(self, decoding: Decoding | None, frames_per_step: int, frame_rate: float) -> None:
        self.decoding, self.step_seconds = decoding, frames_per_step / frame_rate
        self._frames_per_step, self._frame_rate = frames_per_step, frame_rate
        self._decoder: Decoder | None = None
        self._directions: _DirectionSums | None = None
        self.held: np.ndarray | None = None  # a short recording's scores, to be decoded with others

    def push(self, steps: np.ndarray) -> None:
        if not self.decoding or not len(steps):
            return
        size = (len(steps) + self.decoding.window_seconds.max() / self.step_seconds) * steps.shape[2]
        if not self._decoder and self.held is None and steps.shape[1] == 1 and size <= _HELD_SCORES:
            self.held = steps[:, 0]
            return
        self._decoder = self._decoder or new_decoder(self.decoding, self.step_seconds)
        if self.held is not None:
            self._decoder.push(self.held)
            self.held = None
        self._decoder.push(steps[:, 0])
        if steps.shape[1] > 1:
            self._directions = self._directions or _DirectionSums(steps.shape[2])
            self._directions.push(direction_vectors(steps))

    def _events(self) -> Events:
        if not self._decoder:
            return Events.join([])
        events = self._decoder.finish(self.duration)
        if not self._directions:
            return events
        vectors = np.empty((len(events.label), 3))
        for vector, _, onset, offset, label in zip(vectors, *events, strict=True):
            begin, end = (round(time * self._frame_rate) for time in (onset, offset))
            steps = len(range(begin, max(end, begin + 1), self._frames_per_step))
            vector[:] = self._directions.total(begin // self._frames_per_step, steps)[:, label]
        return events._replace(direction=to_angles(vectors))


class ScoreKeeper(EventFinder):
    """Also writes the scores over time to a file."""

    def __init__(
        self, steps: KeptSteps, decoding: Decoding | None, frames_per_step: int, frame_rate: float
    ) -> None:
        super().__init__(decoding, frames_per_step, frame_rate)
        self._steps = steps

    def push(self, steps: np.ndarray) -> None:
        super().push(steps)
        self._steps.push(steps[:, 0])

    def finish(self, clip: np.ndarray) -> None:
        super().finish(clip)
        self._steps.flush()

    def kept(self) -> KeptRecording:
        return KeptRecording(
            self.filename, self.clip, self._steps, self.step_seconds, self.duration, self.remark
        )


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


def found_events(finders: Sequence[EventFinder]) -> Events:
    """The events of finished recordings, by recording and onset. A clip is a position in `finders`.

    Short recordings of one length are decoded as the classes of one, since each call has a fixed cost.
    """
    parts = []
    alike: dict[tuple[float, int], dict[int, np.ndarray]] = collections.defaultdict(dict)
    for clip, finder in enumerate(finders):
        if finder.held is not None:
            alike[finder.duration, len(finder.held)][clip] = finder.held
        elif finder.decoding:
            own = finder._events()
            parts.append(own._replace(clip=own.clip + clip))
    for (duration, _), held in alike.items():
        finder = finders[next(iter(held))]
        assert finder.decoding
        repeated = finder.decoding.of_classes(np.tile(np.arange(len(finder.clip)), len(held)))
        decoder = new_decoder(repeated, finder.step_seconds)
        decoder.push(np.concatenate(list(held.values()), 1))
        together = decoder.finish(duration)
        owners, labels = np.divmod(together.label, len(finder.clip))
        parts.append(together._replace(clip=np.array(list(held))[owners], label=labels))
    events = Events.join(parts)
    return events.select(np.argsort(events.clip, kind="stable"))
