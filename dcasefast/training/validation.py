"""How well a run scores clips that it does not train on, in memory that does not grow with their length."""

import contextlib
from collections.abc import Iterator

import numpy as np

from ..data.clips import ClipTable, Events
from ..data.store import FeatureStore
from ..inference.streaming.event_finder import EventFinder, found_events
from ..inference.streaming.scoring import frame_groups, score_into
from ..metrics.events import COLLAR, DetectionScores
from ..metrics.tagging import average_precision
from ..metrics.verdicts import table_scores
from ..models.run import Run
from .batches.targets import event_frames

# Frames times classes that are compared at once.
_CELLS_AT_ONCE = 1 << 22


@contextlib.contextmanager
def evaluating(run: Run) -> Iterator[None]:
    """For scoring with a model that is being trained."""
    run.model.eval()
    try:
        yield
    finally:
        run.model.train()


def validate(
    run: Run, table: ClipTable, store: FeatureStore, precision: str, collar: float = COLLAR
) -> dict[str, float]:
    """Accuracy for one class per clip; otherwise mean average precision, and for events two F1s too.

    Reviewed clips have only the F1 of their verdicts.
    """
    clip_scores = []
    # Hits, references and detections.
    of_frames, of_events = np.zeros((2, 3, len(table.classes)))
    for rows in frame_groups(store.lengths(table.filenames)):
        part = table.select(rows)
        sinks = _sinks(run, part, store, of_frames)
        with evaluating(run):
            score_into(sinks, run, [store.verified(name) for name in part.filenames], precision)
        clip_scores += [sink.clip for sink in sinks]
        if part.events is not None:
            found = table_scores(part, found_events(sinks), collar)
            of_events += found.hits, found.references, found.detections

    if table.rejected is not None and not table.annotated.any():
        return {"verdict_f1": DetectionScores(*of_events).macro_f1} if of_events.any() else {}
    predicted, present = np.stack(clip_scores), table.targets > 0
    if run.single_label:
        return {"accuracy": float(present[np.arange(len(table)), predicted.argmax(1)].mean())}
    metrics = {}
    if (occurs := present.any(0)).any():
        metrics["mean_average_precision"] = float(average_precision(present, predicted)[occurs].mean())
    for name, counts in (("frame_f1", of_frames), ("event_f1", of_events)):
        if counts.any():
            metrics[name] = DetectionScores(*counts).macro_f1
    return metrics


def _sinks(run: Run, table: ClipTable, store: FeatureStore, counts: np.ndarray) -> list[EventFinder]:
    if (events := table.events) is None:
        return [
            EventFinder(None, run.model.frames_per_step, run.front_end.frame_rate) for _ in table.filenames
        ]
    lengths = store.lengths(table.filenames)
    in_frames = Events(events.clip, *event_frames(events, lengths, run.front_end.frame_rate), events.label)
    order = np.argsort(events.clip, kind="stable")
    bounds = np.searchsorted(events.clip[order], np.arange(len(table) + 1))
    sinks: list[EventFinder] = []
    for clip, duration in enumerate(store.durations(table.filenames).tolist()):
        own = in_frames.select(order[bounds[clip] : bounds[clip + 1]])
        sinks.append(_FrameCounter(run, own, int(lengths[clip]), counts))
        sinks[-1].duration = duration
    return sinks


class _FrameCounter(EventFinder):
    """Also adds a recording's frames to `counts`. The times of `events` are frames."""

    def __init__(self, run: Run, events: Events, length: int, counts: np.ndarray) -> None:
        super().__init__(run.decoding, run.model.frames_per_step, run.front_end.frame_rate)
        self._thresholds, self._true, self._length, self._counts = (
            run.decoding.thresholds,
            events,
            length,
            counts,
        )
        self._counted = 0

    def push(self, steps: np.ndarray) -> None:
        super().push(steps)
        size = max(1, _CELLS_AT_ONCE // (steps.shape[2] * self._frames_per_step))
        for first in range(0, len(steps), size):
            active = steps[first : first + size, 0] >= self._thresholds
            self._count(active.repeat(self._frames_per_step, 0))
            self._last_active = active[-1:]

    def finish(self, clip: np.ndarray) -> None:
        super().finish(clip)
        self._count(
            self._last_active.repeat(self._length - self._counted, 0)
        )  # the last step holds to the end

    def _count(self, detected: np.ndarray) -> None:
        first, detected = self._counted, detected[: self._length - self._counted]
        self._counted += len(detected)
        near = self._true.select((self._true.onset < self._counted) & (self._true.offset > first))
        true = np.zeros_like(detected)
        for _, begin, end, label in zip(*near, strict=True):
            true[max(begin - first, 0) : end - first, label] = True
        self._counts += (true & detected).sum(0), true.sum(0), detected.sum(0)
