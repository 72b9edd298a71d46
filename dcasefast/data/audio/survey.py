"""Decodes recordings from end to end, on every core, to learn their length, format and level."""

import concurrent.futures
import contextlib
import math
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..._core.pool import ChildProcess
from .reader import AudioError, AudioReader
from .recordings import Recordings

_FEWEST_FOR_PROCESSES = 500
_LARGEST_BATCH = 32
_PROGRESS_SECONDS = 0.1


class Survey(NamedTuple):
    failure: str = ""  # why the recording cannot be read
    remark: str = ""  # what is wrong with it, if it can
    seconds: float = 0.0
    sample_rate: int = 0
    channels: int = 0
    amplitude: float = 0.0  # half the range of the channels' mean, so a constant offset does not count


def survey_file(path: str, stopping: Callable[[], bool]) -> Survey:
    lowest, highest = math.inf, -math.inf
    try:
        with AudioReader(path) as reader:
            for block in reader.blocks():
                if stopping():
                    raise concurrent.futures.CancelledError
                lowest, highest = min(lowest, float(block.min())), max(highest, float(block.max()))
    except AudioError as error:
        return Survey(error.cause)
    seconds = reader.source_samples_read / reader.source_rate
    return Survey(
        "", reader.remark or "", seconds, reader.source_rate, reader.source_channels, (highest - lowest) / 2
    )


def serve() -> None:
    parent = os.getppid()
    with (
        contextlib.suppress(EOFError, BrokenPipeError, concurrent.futures.CancelledError),
        open(1, "wb") as replies,
    ):
        while True:
            paths = pickle.load(sys.stdin.buffer)
            pickle.dump([survey_file(path, lambda: os.getppid() != parent) for path in paths or ()], replies)
            replies.flush()
            if paths is None:
                return


def survey(recordings: Recordings, workers: int, progress: Callable[[float, int], None]) -> list[Survey]:
    """One worker is a thread of this process. So are the others, unless there are many recordings."""
    paths = [os.path.join(recordings.root, filename) for filename in recordings.filenames]
    found: dict[str, Survey] = {}
    waiting, lock, stopping = paths[::-1], threading.Lock(), threading.Event()
    workers = min(workers, len(paths))

    def next_batch(largest: int) -> list[str]:
        with lock:
            # Batches shrink towards the end, so that the workers finish together.
            return [waiting.pop() for _ in range(min(largest, math.ceil(len(waiting) / (4 * workers))))]

    def work_here() -> None:
        while batch := next_batch(1):
            found[batch[0]] = survey_file(batch[0], stopping.is_set)

    def feed(child: ChildProcess) -> None:
        with contextlib.closing(child):
            child.run([])  # it takes no files until it has started
            while batch := next_batch(_LARGEST_BATCH):
                found.update(zip(batch, child.run(batch), strict=True))

    children = [ChildProcess(serve) for _ in range(workers - 1) if len(paths) >= _FEWEST_FOR_PROCESSES]
    with concurrent.futures.ThreadPoolExecutor(workers, "check") as pool:
        running = {pool.submit(feed, child) for child in children}
        running |= {pool.submit(work_here) for _ in range(workers - len(children))}
        try:
            while running:
                progress(len(found), len(paths))
                finished, running = concurrent.futures.wait(running, _PROGRESS_SECONDS, "FIRST_EXCEPTION")
                for future in finished:
                    future.result()
        finally:
            stopping.set()
            for child in children:
                child.stop()
    progress(len(paths), len(paths))
    return [found[path] for path in paths]
