"""The confusion matrix and the worst errors of any number of recordings, gathered one recording at a time."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from ..data.clips import ClipTable, Events
from ..inference.curves import Curves, precision_recall
from ..inference.predictor import Predictor
from ..inference.scores import RecordingScores
from ..metrics.events import DetectionScores
from .excerpts import longest_excerpt
from .mistakes import MISTIMED, NOTHING, Mistake, compare_events, compare_tags, compare_verdicts

_MOST_LANES = 6
# So many errors of one kind are shown before those of other kinds get their turn.
_ALIKE = 2
# An excerpt around an event is this many times as long as the event, and has at least so many frames.
_SURROUNDINGS, _FEWEST_FRAMES = 4, 320
# Recordings wait for the curves until they hold so many scores.
_WAITING_SCORES = 1 << 24


class Lane(NamedTuple):
    """One class within an excerpt."""

    label: int
    true: np.ndarray  # (events, 2) seconds; a tag lasts as long as its recording
    detected: np.ndarray
    scores: np.ndarray  # of the steps from the excerpt's `first_step` on


class Example(NamedTuple):
    filename: str
    duration: float
    mistake: Mistake
    start: float  # of the excerpt, in seconds
    stop: float
    first_step: int
    step_seconds: float
    lanes: list[Lane]


class Findings:
    """`confusion` counts each pair of a true class, or NOTHING, and an outcome. Few of the pairs occur."""

    def __init__(self, predictor: Predictor, table: ClipTable, collar: float, examples: int) -> None:
        self.predictor, self.table, self.collar, self._wanted = predictor, table, collar, examples
        self.single_label = predictor.runs[0].single_label
        self.timed = table.events is not None and (not self.single_label or table.rejected is not None)
        self.confusion: collections.Counter[tuple[int, int]] = collections.Counter()
        self.recordings, self.seconds = 0, 0.0
        self._examples: list[Example] = []
        self._waiting: list[RecordingScores] = []
        self._waiting_scores, self._curves = 0, list[Curves]()
        self._rows = {filename: row for row, filename in enumerate(table.filenames)}
        self._events = table.events and table.events.select(np.argsort(table.events.clip))

    def add(self, scored: RecordingScores) -> None:
        row, step_seconds = self._rows[scored.filename], scored.step_seconds
        true = self._true_events(row, scored.duration)
        if self.table.rejected is not None and not self.table.annotated[row]:
            rejected = self.table.rejected.select(self.table.rejected.clip == row)
            rejected = rejected._replace(clip=np.zeros_like(rejected.clip))
            hits, mistakes = compare_verdicts(
                true, rejected, self.predictor.detect(scored), scored.steps, step_seconds
            )
        elif self.timed:
            hits, mistakes = compare_events(
                true, self.predictor.detect(scored), scored.steps, step_seconds, self.collar
            )
        else:
            found = scored.clip >= self.predictor.decoding.thresholds
            if self.single_label:
                found = np.arange(len(found)) == scored.clip.argmax()
            hits, mistakes = compare_tags(self.table.targets[row] > 0, found, scored.clip)
        self.confusion.update((label, label) for label in hits.tolist())
        for mistake in mistakes:
            self.confusion[mistake.true, mistake.found] += 1
        self.recordings, self.seconds = self.recordings + 1, self.seconds + scored.duration
        if mistakes and self._wanted:
            self._keep_the_worst(scored, true, mistakes)
        self._waiting.append(scored if self.timed else dataclasses.replace(scored, steps=scored.clip[None]))
        self._waiting_scores += self._waiting[-1].steps.size
        if self._waiting_scores > _WAITING_SCORES:
            self._count_curves()

    @property
    def curves(self) -> Curves:
        """Each class's precision and recall at each threshold."""
        self._count_curves()
        return self._curves[0]

    def _count_curves(self) -> None:
        if not self._waiting:
            return
        table = self.table.select([self._rows[one.filename] for one in self._waiting])
        if not self.timed:
            table = dataclasses.replace(table, events=None)
        more = precision_recall(self.predictor.decoding, table, self._waiting, self.collar)
        self._curves, self._waiting, self._waiting_scores = [sum(self._curves, more)], [], 0

    @property
    def scores(self) -> DetectionScores:
        hits, references, detections = np.zeros((3, len(self.table.classes)), np.int64)
        for (true, found), count in self.confusion.items():
            if true == found:
                hits[true] += count
            if true != NOTHING:
                references[true] += count
            if found != NOTHING:
                detections[true if found == MISTIMED else found] += count
        return DetectionScores(hits, references, detections)

    @property
    def examples(self) -> list[Example]:
        return sorted(self._examples, key=lambda example: -example.mistake.severity)

    def _true_events(self, row: int, duration: float) -> Events:
        if self._events is not None:
            first, end = np.searchsorted(self._events.clip, [row, row + 1])
            own = self._events.select(np.arange(first, end))
            return own._replace(clip=np.zeros_like(own.clip))
        labels = np.flatnonzero(self.table.targets[row])
        return Events(np.zeros_like(labels), np.zeros(len(labels)), np.full(len(labels), duration), labels)

    def _keep_the_worst(self, scored: RecordingScores, true: Events, mistakes: list[Mistake]) -> None:
        """Only a recording's events can give several examples, and these show different stretches of it."""
        mistakes.sort(key=lambda mistake: -mistake.severity)
        found, shown, step_seconds = None, np.empty((0, 2)), scored.step_seconds
        for mistake in mistakes if self.timed else mistakes[:1]:
            if not self._would_show(mistake):
                continue
            start, stop = self._stretch(scored, mistake)
            if ((shown[:, 0] < stop) & (start < shown[:, 1])).any():
                continue
            found, shown = found or self.predictor.detect(scored), np.vstack([shown, [start, stop]])
            first = min(int(start / step_seconds), len(scored.steps) - 1)
            steps = scored.steps[first : int(stop / step_seconds) + 1]
            lanes = _lanes(mistake, true, found, start, stop, steps)
            self._examples.append(
                Example(scored.filename, scored.duration, mistake, start, stop, first, step_seconds, lanes)
            )
            if len(self._examples) > self._wanted:
                del self._examples[_least_telling([example.mistake for example in self._examples])]

    def _would_show(self, mistake: Mistake) -> bool:
        rivals = [example.mistake for example in self._examples]
        return len(rivals) < self._wanted or _least_telling([*rivals, mistake]) < len(rivals)

    def _stretch(self, scored: RecordingScores, mistake: Mistake) -> tuple[float, float]:
        """The part of the recording to show: around the event, or where the class at fault scores highest."""
        front_end = self.predictor.front_end
        length = min(longest_excerpt(front_end), scored.duration)
        if mistake.span:
            onset, offset = mistake.span
            length = min(length, max(_SURROUNDINGS * (offset - onset), _FEWEST_FRAMES / front_end.frame_rate))
            # An event that does not fit is shown from its onset.
            start = min((onset + offset - length) / 2, onset - length / 10)
        else:
            label = mistake.true if mistake.found == NOTHING else mistake.found
            start = (int(scored.steps[:, label].argmax()) + 0.5) * scored.step_seconds - length / 2
        start = max(0.0, min(start, scored.duration - length))
        return start, start + length


def _least_telling(mistakes: list[Mistake]) -> int:
    """The place of the mildest among those that repeat a kind too often, or else among all."""
    seen: collections.Counter[tuple[int, int]] = collections.Counter()
    ranks = []
    for negated, place in sorted((-mistake.severity, place) for place, mistake in enumerate(mistakes)):
        kind = mistakes[place].true, mistakes[place].found
        seen[kind] += 1
        ranks.append((seen[kind] > _ALIKE, negated, place))
    return max(ranks)[2]


def _lanes(
    mistake: Mistake, true: Events, found: Events, start: float, stop: float, steps: np.ndarray
) -> list[Lane]:
    """The classes at fault, then the others that are true or detected from `start` to `stop`."""
    near = [each.select((each.onset <= stop) & (each.offset >= start)) for each in (true, found)]
    labels = dict.fromkeys([mistake.true, mistake.found, *near[0].label.tolist(), *near[1].label.tolist()])
    lanes = []
    for label in [label for label in labels if label >= 0][:_MOST_LANES]:
        spans = [np.stack([each.onset, each.offset], 1)[each.label == label] for each in near]
        lanes.append(Lane(label, spans[0], spans[1], steps[:, label].copy()))
    return lanes
