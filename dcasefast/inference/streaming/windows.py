"""Cutting a stream of frames into pieces for a model, and joining the scores of its windows again.

Scores over time are (steps, 1, classes) arrays, or (steps, 3, classes) with azimuth and elevation.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...data.store.file_features import silent_frame
from ...models.run import Run


def segment_starts(length: int, frames: int, hop: int) -> list[int]:
    """Where segments of `frames` begin: `hop` apart, and then one that ends with the recording."""
    last = max(length - frames, 0)
    return [*range(0, last, hop), last]


def window_steps(run: Run) -> tuple[int, int]:
    """The length of a run's windows, and the distance between their starts."""
    length = run.window_frames // run.model.frames_per_step
    return length, max(length // 2, 1)


class Tape:
    """The rows of a stream that are still needed, under their positions in the whole stream."""

    def __init__(self, join: Callable[[list[Any]], Any] = np.concatenate) -> None:
        self.end = 0
        self._join, self._begin = join, 0
        self._blocks: list[Any] = []

    def append(self, block: Any) -> None:
        self._blocks.append(block)
        self.end += len(block)

    def read(self, begin: int, end: int) -> Any:
        """The rows before `begin` are forgotten."""
        rows = self._blocks[0] if len(self._blocks) == 1 else self._join(self._blocks)
        self._blocks, self._begin = [rows[begin - self._begin :]], begin
        return self._blocks[0][: end - begin]


class Segmenter:
    """The segments at `segment_starts`, of a growing tape. The last starts at a multiple of `unit`."""

    def __init__(self, tape: Tape, size: int, hop: int, unit: int = 1) -> None:
        self._tape, self._size, self._hop, self._unit = tape, size, hop, unit
        self._next = 0

    def take(self, is_last: bool) -> Iterator[tuple[int, Any]]:
        last = max(self._tape.end // self._unit * self._unit - self._size, 0)
        while self._next < last:
            yield self._next, self._tape.read(self._next, self._next + self._size)
            self._next += self._hop
        if is_last:
            yield last, self._tape.read(last, last + self._size)


class Piece(NamedTuple):
    """What goes through the model as one row of a batch."""

    features: Any  # (frames, channels, mels): an array, or a tensor on the model's device
    first_step: int  # in the recording
    steps: int  # at most this many are the recording's; the rest are filling, or context
    # Set for a stretch of a long recording: it opens with this many steps of context, and has no windows.
    context_steps: int | None = None


class Cutter:
    """Cuts one recording into pieces of about `limit` frames at most, however its frames arrive."""

    def __init__(self, run: Run, limit: int) -> None:
        self._run, self._frames = run, Tape()
        stride, context = run.model.frames_per_step, run.model.context_frames
        self._segmenter, self._next = None, 0
        self._longest_whole = run.min_frames + stride - 1
        if run.segment_hop_frames:
            self._segmenter = Segmenter(self._frames, run.window_frames, run.segment_hop_frames)
            self._longest_whole = run.window_frames
        elif context is None:
            size, hop = (steps * stride for steps in window_steps(run))
            self._segmenter = Segmenter(self._frames, size, hop, stride)
            self._longest_whole = max(self._longest_whole, size + stride - 1)
        else:
            self._longest_whole = max(self._longest_whole, limit)
            self._context = context or stride
            self._stretch = max(limit // self._context - 2, 2) * self._context

    def push(self, features: np.ndarray) -> Iterator[Piece]:
        self._frames.append(features)
        return self._cut(is_last=False)

    def finish(self) -> Iterator[Piece]:
        return self._cut(is_last=True)

    def _cut(self, is_last: bool) -> Iterator[Piece]:
        run, frames, stride = self._run, self._frames, self._run.model.frames_per_step
        if frames.end <= self._longest_whole:
            if is_last:
                yield Piece(_filled(run, frames.read(0, frames.end)), 0, math.ceil(frames.end / stride))
        elif self._segmenter:
            for start, segment in self._segmenter.take(is_last):
                features = _filled(run, segment) if run.segment_hop_frames else segment
                yield Piece(features, start // stride, math.ceil(len(segment) / stride))
        else:
            # Each stretch brings along all the frames that its steps depend on.
            while self._next + (stride if is_last else self._stretch + self._context) <= frames.end:
                before = min(self._next, self._context)
                features = frames.read(self._next - before, self._next + self._stretch + self._context)
                yield Piece(features, self._next // stride, self._stretch // stride, before // stride)
                self._next += self._stretch


def _filled(run: Run, features: np.ndarray | torch.Tensor) -> np.ndarray | torch.Tensor:
    """At least `min_frames`, made as in training."""
    if isinstance(features, torch.Tensor):
        return _filled_tensor(run, features)
    if run.pad_with_silence and len(features) < run.min_frames + run.model.frames_per_step:
        filled = np.empty((run.min_frames, *features.shape[1:]), np.float32)
        filled[: len(features)] = features[: run.min_frames]
        if len(features) < run.min_frames:
            filled[len(features) :] = silent_frame(run.front_end, run.audio_channels, run.intensity)
        return filled
    if len(features) < run.min_frames:
        return np.resize(features, (run.min_frames, *features.shape[1:]))
    return features


def _filled_tensor(run: Run, features: torch.Tensor) -> torch.Tensor:
    missing = run.min_frames - len(features)
    if missing <= 0:
        is_cut = run.pad_with_silence and -missing < run.model.frames_per_step
        return features[: run.min_frames] if is_cut else features
    if not run.pad_with_silence:
        return features.repeat(math.ceil(run.min_frames / len(features)), 1, 1)[: run.min_frames]
    silence = torch.from_numpy(silent_frame(run.front_end, run.audio_channels, run.intensity))
    return torch.cat([features, silence.to(features.device, non_blocking=True).expand(missing, -1, -1)])


class Window(NamedTuple):
    first_step: int
    clip: np.ndarray  # (classes,)
    steps: np.ndarray


class Stitcher:
    """Joins a recording's windows, which come in order, into one score for each step and one for the clip."""

    def __init__(self, run: Run) -> None:
        self._blends = not run.segment_hop_frames  # else a step comes from the last window that holds it
        self._averages = run.single_label or not self._blends
        self._count = 0

    @property
    def is_empty(self) -> bool:
        return not self._count

    def add(self, window: Window) -> np.ndarray:
        """The steps before this window, which no later one can change."""
        steps, weights = window.steps.copy(), _weights(len(window.steps))
        ceiling = np.tile(window.clip, (len(steps), 1))
        if not self._count:
            done, self._clip = steps[:0], window.clip.astype(np.float64)
        else:
            shift = window.first_step - self._first_step
            done = self._capped(np.minimum(np.arange(shift), len(self._steps) - 1))
            self._clip = self._clip + window.clip if self._averages else np.maximum(self._clip, window.clip)
            if self._blends:
                shared = len(self._steps) - shift
                weights[:shared] += self._weights[shift:]
                share = self._weights[shift:] / weights[:shared]
                steps[:shared, 0] += share * (self._steps[shift:, 0] - steps[:shared, 0])
                np.maximum(ceiling[:shared], self._ceiling[shift:], out=ceiling[:shared])
        self._first_step: int = window.first_step
        self._steps: np.ndarray = steps
        self._weights: np.ndarray = weights
        self._ceiling: np.ndarray = ceiling
        self._count += 1
        return done

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """The remaining steps, and the clip scores."""
        clip = self._clip / self._count if self._averages else self._clip
        return self._capped(np.arange(len(self._steps))), clip.astype(np.float32)

    def _capped(self, places: np.ndarray) -> np.ndarray:
        return capped(self._steps[places], self._ceiling[places])


def capped(steps: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
    """In place. No step scores higher than its window, since the model may have learnt from tags alone."""
    np.minimum(steps[:, 0], ceiling, out=steps[:, 0])
    return steps


def _weights(length: int) -> np.ndarray:
    """A window counts least at its edges, where it has context on only one side."""
    places = np.arange(length, dtype=np.float32)[:, None]
    return np.minimum(places + 1, length - places)
