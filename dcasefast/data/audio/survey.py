"""Decodes recordings from end to end, on every core, to learn their length, format and level."""

import functools
import math
import os
from collections.abc import Callable
from typing import NamedTuple

from ..._core.pool import Worker, run_workers
from ..._core.progress import Progress
from .reader import AudioError, AudioReader, check_channel
from .recordings import Recordings

_FEWEST_FOR_PROCESSES = 500


class Survey(NamedTuple):
    failure: str = ""  # why the recording cannot be read
    remark: str = ""  # what is wrong with it, if it can
    seconds: float = 0.0
    sample_rate: int = 0
    channels: int = 0
    amplitude: float = 0.0  # half the range of the channels' mean, so a constant offset does not count
    peak: float = 0.0  # the largest magnitude


def survey_file(path: str, check_stop: Callable[[], None], channel: int | None = None) -> Survey:
    lowest, highest = math.inf, -math.inf
    try:
        with AudioReader(path, channel=channel) as reader:
            for block in reader.blocks():
                check_stop()
                lowest, highest = min(lowest, float(block.min())), max(highest, float(block.max()))
    except AudioError as error:
        return Survey(error.cause)
    seconds = reader.source_samples_read / reader.source_rate
    levels = (highest - lowest) / 2, max(highest, -lowest)
    return Survey("", reader.remark or "", seconds, reader.source_rate, reader.source_channels, *levels)


class _Surveyor(Worker):
    def __init__(self, channel: int | None) -> None:
        self._channel = channel

    def work(self, path: str) -> Survey:
        return survey_file(path, self.check_stop, self._channel)


def survey(
    recordings: Recordings, workers: int, progress: Progress, channel: int | None = None
) -> list[Survey]:
    """One worker is a thread of this process. So are the others, unless there are many recordings."""
    check_channel(channel)
    paths = [os.path.join(recordings.root, filename) for filename in recordings.filenames]
    found: dict[str, Survey] = {}
    workers = min(workers, len(paths))
    processes = workers - 1 if len(paths) >= _FEWEST_FOR_PROCESSES else 0
    run_workers(functools.partial(_Surveyor, channel), paths, found.__setitem__, workers, processes, progress)
    progress(len(paths), len(paths))
    return [found[path] for path in paths]
