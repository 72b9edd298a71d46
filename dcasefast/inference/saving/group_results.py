"""The clip scores and events of a group of recordings, in arrays, and as the bytes that a journal keeps."""

import dataclasses
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import safetensors
import safetensors.numpy

from ...data.clips import Events
from ..results import Event, Predictions
from ..streaming.event_finder import EventFinder, found_events

_EVENTS_AT_ONCE = 10_000


def _checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    return np.array([zlib.crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))], np.int64)


@dataclasses.dataclass
class GroupResults:
    filenames: list[str]  # of the recordings that were scored
    failed: dict[str, str]
    remarks: dict[str, str]
    scores: np.ndarray  # (recordings, classes)
    events: Events  # by recording
    durations: np.ndarray  # (recordings,) seconds, which are NaN in what version 0.2.1 wrote

    @classmethod
    def of(cls, finders: Sequence[EventFinder], failed: dict[str, str]) -> Self:
        return cls(
            [one.filename for one in finders],
            failed,
            {one.filename: one.remark for one in finders if one.remark},
            np.array([one.clip for one in finders], np.float32),
            found_events(finders),
            np.array([one.duration for one in finders], np.float64),
        )

    def to_bytes(self) -> bytes:
        text = np.frombuffer(json.dumps([self.filenames, self.failed, self.remarks]).encode(), np.uint8)
        clip, *columns = self.events
        if self.events.direction is not None:
            columns.append(self.events.direction)
        rows, counts = np.column_stack(columns), np.bincount(clip, minlength=len(self.filenames))
        arrays = {"text": text, "scores": self.scores, "events": rows, "counts": counts}
        arrays["durations"] = self.durations
        if self.events.score is not None:
            arrays["event_scores"] = self.events.score
        return safetensors.numpy.save(arrays | {"checksum": _checksum(arrays)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self | None:
        """None if they are damaged."""
        try:
            arrays = safetensors.numpy.load(content)
            if "checksum" in arrays and arrays.pop("checksum") != _checksum(arrays):
                return None
            filenames, failed, remarks = json.loads(arrays["text"].tobytes())
            rows, clip = arrays["events"], np.repeat(np.arange(len(filenames)), arrays["counts"])
            direction = rows[:, 3:] if rows.shape[1] > 3 else None
            events = Events(
                clip,
                rows[:, 0],
                rows[:, 1],
                rows[:, 2].astype(np.int64),
                arrays.get("event_scores"),
                direction,
            )
            durations = arrays.get("durations", np.full(len(filenames), np.nan))
            return cls(filenames, failed, remarks, arrays["scores"], events, durations)
        except (safetensors.SafetensorError, KeyError, ValueError):
            return None

    def predictions(self, classes: list[str]) -> Iterator[Predictions]:
        """The recordings first, and then their events, a few thousand at a time."""
        scores = self.scores.reshape(-1, len(classes))
        yield Predictions(
            classes, self.filenames, scores, [], self.failed, self.remarks, durations=self.durations.tolist()
        )
        for first in range(0, len(self.events.clip), _EVENTS_AT_ONCE):
            part = self.events.select(slice(first, first + _EVENTS_AT_ONCE))
            own = [math.nan] * len(part.clip) if part.score is None else part.score.tolist()
            rows = zip(*(column.tolist() for column in part), own, strict=True)
            events = [
                Event(self.filenames[clip], onset, offset, classes[label], score)
                for clip, onset, offset, label, score in rows
            ]
            directions = None if part.direction is None else list(map(tuple, part.direction.tolist()))
            yield Predictions(classes, [], scores[:0], events, {}, {}, directions)
