"""Work on many files: in threads, and in child processes where threads would queue for the GIL.

multiprocessing would either fork a parent that may hold torch's threads, or run its script again.
"""

import collections
import concurrent.futures
import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from .. import _native
from ..errors import InputError, option
from .progress import Progress

_MAX_WORKERS = 1024
_PROGRESS_SECONDS = 0.1
_LARGEST_BATCH = 16  # of a child process


def worker_count(asked: int | None) -> int:
    """By default, one for each core."""
    count = _native.get_num_threads() if asked is None else asked
    if not 1 <= count <= _MAX_WORKERS:
        raise InputError(f"{option('workers')} must be between 1 and {_MAX_WORKERS}, got {count}")
    return count


class Worker:
    """One thread's or process's share of a job. Subclasses give `work`, and call `check_stop` within it."""

    fraction_done = 0.0  # of the item in hand
    _stopping = False
    _parent: int | None = None  # set in a child process

    def work(self, item: Any) -> Any:
        raise NotImplementedError

    def run(self, batch: list[Any]) -> list[Any]:
        return [self.work(item) for item in batch]

    def stop(self) -> None:
        """For other threads to call."""
        self._stopping = True

    def check_stop(self) -> None:
        if self._stopping or (self._parent is not None and os.getppid() != self._parent):
            raise concurrent.futures.CancelledError

    def close(self) -> None:
        """Called at the end, also of a job that was stopped."""


def run_workers(
    new_worker: Callable[[], Worker],
    items: Sequence[Any],
    take: Callable[[Any, Any], None],
    workers: int,
    processes: int,
    progress: Progress,
) -> None:
    """Calls `take(item, outcome)` for each item, one call at a time and in any order.

    Of the `workers`, `processes` are child processes, which get `new_worker` and their items by pickle.
    """
    waiting, lock, done = collections.deque(items), threading.Lock(), 0

    def feed(worker: Worker, largest_batch: int) -> None:
        nonlocal done
        with contextlib.closing(worker):
            worker.run([])  # a process takes no items until it has started
            while True:
                with lock:
                    # Batches shrink towards the end, so that the workers finish together.
                    size = min(largest_batch, math.ceil(len(waiting) / (4 * workers)))
                    batch = [waiting.popleft() for _ in range(size)]
                if not batch:
                    return
                outcomes = worker.run(batch)
                with lock:
                    for item, outcome in zip(batch, outcomes, strict=True):
                        take(item, outcome)
                    done += len(batch)

    started: list[Worker] = []
    running = set()
    with concurrent.futures.ThreadPoolExecutor(max(workers, 1), "worker") as pool:
        try:
            for index in range(workers):
                if index < processes:
                    started.append(ChildProcess(new_worker))
                    running.add(pool.submit(feed, started[-1], _LARGEST_BATCH))
                else:
                    started.append(new_worker())
                    running.add(pool.submit(feed, started[-1], 1))
            while running:
                progress(done + sum(worker.fraction_done for worker in started), len(items))
                finished, running = concurrent.futures.wait(running, _PROGRESS_SECONDS, "FIRST_EXCEPTION")
                for future in finished:
                    future.result()
        finally:
            with lock:
                waiting.clear()
            for worker in started:
                worker.stop()


class ChildProcess(Worker):
    """Stands for a worker in another process, which answers each batch. The last message is None."""

    def __init__(self, new_worker: Callable[[], Worker]) -> None:
        # An ordinary exit would take as long as twenty short recordings do.
        script = (
            f"import os, sys; sys.path[:] = {list(map(str, sys.path))!a};"
            f"from {__name__} import serve; serve({os.getpid()}); os._exit(0)"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C reaches the parent alone, which stops its workers
        )
        self._send(new_worker)

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the reply tells what became of the child
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def run(self, batch: list[Any] | None) -> Any:
        assert self._process.stdout
        self._send(batch)
        try:
            reply = pickle.load(self._process.stdout)
        except EOFError:
            raise ChildProcessError(0, f"a worker ended with status {self._process.wait()}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def stop(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self.run(None)


def serve(parent: int) -> None:
    """The child's side. Its worker is closed after None, and also when the parent has died."""
    with contextlib.suppress(EOFError, BrokenPipeError), open(1, "wb") as replies:
        worker = pickle.load(sys.stdin.buffer)()
        worker._parent = parent
        signal.signal(signal.SIGTERM, lambda *_: worker.stop())
        with contextlib.closing(worker):
            while True:
                batch = pickle.load(sys.stdin.buffer)
                try:
                    reply = worker.close() if batch is None else worker.run(batch)
                except Exception as error:
                    reply = error
                pickle.dump(reply, replies)
                replies.flush()
