"""The mean scores of several runs, whose steps and front ends may differ."""

import functools
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ...data.directions import to_angles
from ...features import LogMelSettings
from ...models.run import Run
from ..scores import Sink, direction_vectors
from .scoring import Batcher, Lanes, ScoreStream
from .windows import Tape


class FrontEnd(NamedTuple):
    settings: LogMelSettings
    intensity: bool


def front_ends(runs: Sequence[Run]) -> list[FrontEnd]:
    """Each that the runs use, once."""
    used = [FrontEnd(run.front_end, run.intensity) for run in runs]
    return [one for index, one in enumerate(used) if one not in used[:index]]


def step_length(run: Run) -> Fraction:
    """In seconds, exactly, so that two runs' steps do not drift apart in a long recording."""
    return run.model.frames_per_step * run.front_end.hop_length / Fraction(run.front_end.sample_rate)


class Ensemble:
    """Takes recordings through all the runs. Their sinks have the mean scores after `drain`."""

    def __init__(self, runs: Sequence[Run], lanes: Lanes | None = None) -> None:
        self.front_ends, self.audio_channels = front_ends(runs), runs[0].audio_channels
        self._uses = [self.front_ends.index(FrontEnd(run.front_end, run.intensity)) for run in runs]
        self._batchers = [Batcher(run, run.precision, lanes) for run in runs]
        self._step_lengths = [step_length(run) for run in runs]

    def add(self, blocks: Iterable[tuple[int, np.ndarray]], sink: Sink) -> None:
        """One recording, as blocks of features, each with the index of its front end."""
        streams = list(map(ScoreStream, self._batchers, mean_into(sink, self._step_lengths)))
        for front_end, features in blocks:
            for stream, uses in zip(streams, self._uses, strict=True):
                if uses == front_end:
                    stream.push(features)
        for stream in streams:
            stream.finish()

    def drain(self) -> None:
        for batcher in self._batchers:
            batcher.flush()
        for batcher in self._batchers:
            batcher.drain()


def mean_into(sink: Sink, step_lengths: Sequence[Fraction]) -> list[Sink]:
    """A sink for each run. `sink` gets their mean, in the shortest of the steps."""
    if len(step_lengths) == 1:
        return [sink]
    finest = min(step_lengths)
    mean = _Mean(sink, step_lengths.index(finest))
    return [_Member(mean, finest / length) for length in step_lengths]


class _Steps:
    """A run's scores, seen in the mean's steps. Each of those takes the run's step that holds its middle."""

    def __init__(self, ratio: Fraction) -> None:
        self.tape, self._over, self._under = Tape(), ratio.numerator, ratio.denominator
        self.clip: np.ndarray | None = None  # set at the end

    @property
    def covered(self) -> int:
        return -((self._over - 2 * self._under * self.tape.end) // (2 * self._over))

    def at(self, steps: np.ndarray) -> np.ndarray:
        own = np.minimum((2 * steps + 1) * self._over // (2 * self._under), self.tape.end - 1)
        return self.tape.read(own[0], own[-1] + 1)[own - own[0]]


class _Mean:
    def __init__(self, sink: Sink, finest: int) -> None:
        self.members: list[_Steps] = []
        self._sink, self._finest, self._done = sink, finest, 0

    def advance(self) -> None:
        waiting = [member.covered for member in self.members if member.clip is None]
        ready = min([self.members[self._finest].tape.end, *waiting])
        if ready > self._done:
            steps, self._done = np.arange(self._done, ready), ready
            self._sink.push(_mean([member.at(steps) for member in self.members]))
        if not waiting:
            self._sink.finish(np.mean([member.clip for member in self.members if member.clip is not None], 0))


class _Member(Sink):
    def __init__(self, mean: _Mean, ratio: Fraction) -> None:
        self._mean, self._steps = mean, _Steps(ratio)
        mean.members.append(self._steps)

    def push(self, steps: np.ndarray) -> None:
        self._steps.tape.append(steps)
        self._mean.advance()

    def finish(self, clip: np.ndarray) -> None:
        self._steps.clip = clip
        self._mean.advance()


def _mean(members: list[np.ndarray]) -> np.ndarray:
    scores = np.mean([steps[:, :1] for steps in members], 0)
    if any(steps.shape[1] == 1 for steps in members):
        return scores
    angles = to_angles(functools.reduce(np.add, map(direction_vectors, members)), 1)
    return np.concatenate([scores, angles], 1)
