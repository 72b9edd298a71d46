"""Log-mel features of audio that arrives in chunks."""

import math
from typing import Any

import numpy as np

from ..errors import InputError
from .arrays import check_layout, finish
from .plan import Plan, as_waveform
from .settings import LogMelSettings


class ArrayOperations:
    """What a stream does with its chunks. ops.logmel_stream has the same for tensors."""

    @staticmethod
    def as_samples(chunk: Any) -> Any:
        samples = as_waveform(chunk)
        return samples * np.float32(1 / 32768) if samples.dtype == np.int16 else samples

    @staticmethod
    def empty(like: Any, shape: tuple[int, ...]) -> Any:
        return np.empty(shape, np.float32)

    def result(self, features: Any) -> Any:
        return features

    join: Any = staticmethod(np.concatenate)
    copy: Any = staticmethod(np.copy)
    fill: Any = staticmethod(Plan.fill)
    finish: Any = staticmethod(finish)


class LogMelStream:
    """The results of `push` and `finish`, joined along the frame axis, equal the whole recording's features.

    Chunks are (..., samples) of any length. They are copied, so the caller may reuse its buffer.
    """

    def __init__(self, settings: LogMelSettings) -> None:
        if settings.top_db is not None:
            raise InputError(
                "top_db needs the whole recording's peak, so a stream cannot use it: set top_db=None"
            )
        if settings.center and settings.pad_mode == "wrap":
            raise InputError("pad_mode 'wrap' needs the recording's end first, so a stream cannot use it")
        self.settings = settings
        self._reset()

    def _reset(self) -> None:
        self._operations = ArrayOperations()
        self._samples: Any = None  # the last of those received
        self._received = 0
        self._frames_done = 0
        self._levels: Any = None  # frames whose deltas are not final, after `_context` that are
        self._context = 0

    def _operations_for(self, chunk: Any) -> ArrayOperations:
        return ArrayOperations()

    def push(self, chunk: Any) -> Any:
        """Takes the next samples.

        Args:
            chunk: (..., samples), with the same leading axes each time.

        Returns:
            The frames that this chunk completes, which may be none.
        """
        operations = self._operations_for(chunk) if self._samples is None else self._operations
        plan, samples = self.settings.plan, operations.as_samples(chunk)
        if self._samples is None:
            check_layout(samples.shape)
            self._operations, self._samples = operations, operations.copy(samples)
        elif samples.shape[:-1] == self._samples.shape[:-1]:
            self._samples = operations.join((self._samples, samples), -1)
        else:
            given, expected = tuple(samples.shape[:-1]), tuple(self._samples.shape[:-1])
            raise InputError(f"a chunk has {given} channels, but the stream has {expected}")
        self._received += samples.shape[-1]
        left, right = plan.padding
        # Whole frames only, and none that the end of the recording could still drop.
        ready = plan.frame_count(self._received - max(right, 0)) if self._received > left else 0
        features = self._advance(ready, is_last=False)
        # The next frame's samples, and those that the padding at the end would mirror.
        keep = max(self._received - (ready * plan.hop_length - left), max(left, right) + 1)
        self._samples = self._samples[..., -keep:]
        return features

    def finish(self) -> Any:
        """The remaining frames. The stream is then ready for another recording."""
        if self._samples is None:
            self._samples = np.empty(0, np.float32)
        features = self._advance(self.settings.frame_count(self._received), is_last=True)
        self._reset()
        return features

    def _advance(self, frames: int, is_last: bool) -> Any:
        plan, samples = self.settings.plan, self._samples
        start = self._frames_done * plan.hop_length - plan.padding[0] - (self._received - samples.shape[-1])
        levels = self._compute(start, frames - self._frames_done)
        self._frames_done = frames
        return self._operations.result(self._with_deltas(levels, is_last) if self.settings.deltas else levels)

    def _compute(self, start: int, frames: int) -> Any:
        plan, samples = self.settings.plan, self._samples
        levels = self._operations.empty(samples, (*samples.shape[:-1], frames, plan.width))
        self._operations.fill(plan, levels, samples, start)
        return levels

    def _with_deltas(self, fresh: Any, is_last: bool) -> Any:
        levels = fresh if self._levels is None else self._operations.join((self._levels, fresh), -2)
        *batch, frames, mels = levels.shape
        maps = self._operations.empty(levels, (*batch, 3, frames, mels))
        maps[..., 0, :, :] = levels
        self._operations.finish(maps.reshape(math.prod(batch), 3, frames, mels), self.settings)
        reach = 2 * self.settings.delta_reach  # of the second delta
        begin, end = self._context, frames if is_last else max(frames - reach, self._context)
        self._context = min(end, reach)
        self._levels = self._operations.copy(levels[..., end - self._context :, :])
        return maps[..., begin:end, :]
