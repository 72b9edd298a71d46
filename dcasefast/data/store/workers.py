"""The workers of `extract`. Each turns batches of recordings into features, through a writer of its own."""

import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ... import _native
from ..._core.files import sampled_digest
from ..._core.pool import ChildProcess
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


class Worker:
    """Works on the calling thread. Decoding, resampling, the kernel and writing all release the GIL."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._writer = WRITERS[task.layout](task.folder, task.root, task.generation)
        self._stopping = False
        # Once it has freed a block this large, glibc keeps smaller ones for reuse. Until then it hands
        # each recording's buffers back to the system, and the page faults add a third to the time.
        np.empty(16 << 20, np.uint8)
        self.fraction_done = 0.0  # of the recording in hand

    def run(self, batch: Batch) -> list[Outcome]:
        _native.set_num_threads(1)
        return [self._extract(*item) for item in batch]

    def stop(self) -> None:
        """Makes `run` raise CancelledError soon. For other threads to call."""
        self._stopping = True

    def close(self) -> None:
        self._writer.close()

    def _extract(self, filename: str, is_stale: bool) -> Outcome:
        path = os.path.join(self._task.root, filename)
        # Taken before reading, so that a file that is still being recorded counts as changed next time.
        before = *stamp(path), digest(path)
        try:
            with AudioReader(path, self._task.settings.sample_rate, self._task.mono) as reader:
                stored = self._writer.write(filename, self._blocks(reader))
        except AudioError as error:
            # Features outlive a recording that is merely gone, as when its disk is not mounted.
            if is_stale and os.path.exists(path):
                self._writer.withdraw(filename)
            return None, error.cause
        finally:
            self.fraction_done = 0.0
        source = reader.source_samples_read, reader.source_rate, reader.source_channels
        outcome = Entry(stored.offset, *stored.shape, *source, *before), reader.remark or ""
        self._writer.record(filename, *outcome)
        return outcome

    def _blocks(self, reader: AudioReader) -> Iterator[np.ndarray]:
        task = self._task
        if task.layout == "samples":
            blocks = sample_blocks(reader, task.settings.hop_length)
        else:
            blocks = feature_blocks(reader, task.settings, task.intensity)
        for block in blocks:
            if self._is_cancelled():
                raise CancelledError
            self.fraction_done = reader.fraction_read
            self._writer.commit_if_due()
            yield block

    def _is_cancelled(self) -> bool:
        return self._stopping


class ProcessWorker(ChildProcess):
    """A Worker in a child process."""

    fraction_done = 0.0

    def __init__(self, task: Task) -> None:
        super().__init__(serve)
        self.send((task, os.getpid()))


class _ChildWorker(Worker):
    def __init__(self, task: Task, parent: int) -> None:
        super().__init__(task)
        self._parent = parent
        signal.signal(signal.SIGTERM, lambda *_: self.stop())

    def _is_cancelled(self) -> bool:
        return self._stopping or os.getppid() != self._parent


def serve() -> None:
    """A ProcessWorker's child: answers each batch, and publishes its work after None or when orphaned."""
    with contextlib.suppress(EOFError, BrokenPipeError), open(1, "wb") as replies:
        worker = _ChildWorker(*pickle.load(sys.stdin.buffer))
        with contextlib.closing(worker):
            while True:
                batch = pickle.load(sys.stdin.buffer)
                try:
                    reply: object = worker.run(batch or [])
                    if batch is None:
                        worker.close()
                except Exception as error:
                    reply = error
                pickle.dump(reply, replies)
                replies.flush()
