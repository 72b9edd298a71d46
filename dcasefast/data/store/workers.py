"""The workers of `extract`. Each turns batches of recordings into features, through a writer of its own."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ... import _native
from ..._core import pool
from ..._core.files import sampled_digest
from ...features import LogMelSettings
from ..audio import AudioError, AudioReader
from .catalog import Entry
from .file_features import feature_blocks
from .samples import sample_blocks
from .writers import WRITERS


class Task(NamedTuple):
    root: str
    folder: Path
    layout: str
    generation: int
    settings: LogMelSettings
    mono: bool
    intensity: bool
    channel: int | None


Batch = list[tuple[str, bool]]  # file names, and whether the folder has older features for each
Outcome = tuple[Entry | None, str]  # what was stored and any remark, or None and the cause


def stamp(path: str) -> tuple[int, int, int]:
    """What changes when a file does. A file that cannot be looked at is reported when it is opened."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return -1, -1, -1
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest(path: str) -> int:
    try:
        return sampled_digest(path)
    except (OSError, ValueError):
        return -1


class Worker(pool.Worker):
    """Works on the calling thread. Decoding, resampling, the kernel and writing all release the GIL."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._writer = WRITERS[task.layout](task.folder, task.root, task.generation)
        # Once it has freed a block this large, glibc keeps smaller ones for reuse. Until then it hands
        # each recording's buffers back to the system, and the page faults add a third to the time.
        np.empty(16 << 20, np.uint8)

    def run(self, batch: Batch) -> list[Outcome]:
        _native.set_num_threads(1)
        return super().run(batch)

    def close(self) -> None:
        self._writer.close()

    def work(self, item: tuple[str, bool]) -> Outcome:
        (filename, is_stale), task = item, self._task
        path = os.path.join(task.root, filename)
        # Taken before reading, so that a file that is still being recorded counts as changed next time.
        before = *stamp(path), digest(path)
        try:
            with AudioReader(path, task.settings.sample_rate, task.mono, task.channel) as reader:
                stored = self._writer.write(filename, self._blocks(reader))
        except AudioError as error:
            # Features outlive a recording that is merely gone, as when its disk is not mounted.
            if is_stale and os.path.exists(path):
                self._writer.withdraw(filename)
            return None, error.cause
        finally:
            self.fraction_done = 0.0
        source = reader.source_samples_read, reader.source_rate, reader.source_channels
        outcome = Entry(stored.offset, *stored.shape, *source, *before, stored.checksum), reader.remark or ""
        self._writer.record(filename, *outcome)
        return outcome

    def _blocks(self, reader: AudioReader) -> Iterator[np.ndarray]:
        task = self._task
        if task.layout == "samples":
            blocks = sample_blocks(reader, task.settings.hop_length)
        else:
            blocks = feature_blocks(reader, task.settings, task.intensity)
        for block in blocks:
            self.check_stop()
            self.fraction_done = reader.fraction_read
            self._writer.commit_if_due()
            yield block
