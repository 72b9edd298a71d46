"""A child process that answers messages, for jobs of so many files that threads would queue for the GIL.

multiprocessing would either fork a parent that may hold torch's threads, or run its script again.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any


class ChildProcess:
    """Runs `serve`, a module's function, which reads pickles from standard input and writes its replies."""

    def __init__(self, serve: Callable[[], None]) -> None:
        # An ordinary exit would take as long as twenty short recordings do.
        script = (
            f"import os, sys; sys.path[:] = {list(map(str, sys.path))!a};"
            f"from {serve.__module__} import {serve.__name__} as serve; serve(); os._exit(0)"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C reaches the parent alone, which stops its workers
        )

    def send(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the reply tells what became of the child
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def run(self, message: object) -> Any:
        assert self._process.stdout
        self.send(message)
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
        """The child's last message is None."""
        with contextlib.suppress(BrokenPipeError), self._process:
            self.run(None)
