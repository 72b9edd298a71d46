"""Counts, for --report, the calls that ran on our kernels and those that went to the peer.

Each process keeps a file of its own up to date, since workers are often ended without notice.
"""

import atexit
import collections
import functools
import os
import shutil
import sys
import threading
from pathlib import Path

from ..errors import InputError

FOLDER_VARIABLE = "DCASEFAST_COMPAT_REPORT"
_COUNT_WIDTH = 16
_REASONS_SHOWN = 3


def is_compiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()


class Tally:
    """A file of lines that hold a count, a function and the reason why the peer ran, if it did."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._file: int | None = None
        self._size = 0
        self._offsets: dict[str, int] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def add(self, function: str, problem: Exception | None) -> None:
        if is_compiling():
            return  # a compiled graph cannot write to a file
        entry = f"{function}\t{_reason(problem)}"
        with self._lock:
            if self._file is None:
                if not os.path.isdir(self._folder):  # this process has outlived the program
                    return
                path = os.path.join(self._folder, os.urandom(8).hex())
                self._file = os.open(path, os.O_WRONLY | os.O_CREAT)
            self._counts[entry] += 1
            line = f"{self._counts[entry]:{_COUNT_WIDTH}}\t{entry}\n".encode(errors="replace")
            if entry not in self._offsets:
                self._offsets[entry] = self._size
                self._size += len(line)
            os.pwrite(self._file, line, self._offsets[entry])


def _reason(problem: Exception | None) -> str:
    if problem is None:
        return ""
    text = str(problem) if isinstance(problem, InputError) else f"{type(problem).__name__}: {problem}"
    return " ".join(text.split())


@functools.cache
def tally() -> Tally | None:
    """This process's tally, if the program runs with --report."""
    folder = os.environ.get(FOLDER_VARIABLE)
    return Tally(folder) if folder else None


def report(folder: str) -> str:
    """The counts of all processes, as a table."""
    calls: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for path in Path(folder).iterdir():
        for line in path.read_text("utf-8").splitlines():
            count, function, reason = line.split("\t")
            calls[function][reason] += int(count)
    if not calls:
        return "dcasefast: the program called no function that dcasefast replaces"
    width = max(map(len, calls))
    lines = [f"{'Calls':{width}}  {'dcasefast':>9}  {'original':>9}"]
    for function, reasons in sorted(calls.items()):
        ours = reasons.pop("", 0)
        lines.append(f"{function:{width}}  {ours:9}  {reasons.total():9}")
        lines += [f"    {count} x {reason}" for reason, count in reasons.most_common(_REASONS_SHOWN)]
        if len(reasons) > _REASONS_SHOWN:
            lines.append(f"    and {len(reasons) - _REASONS_SHOWN} more reasons")
    return "\n".join(lines)


def folder_prefix() -> str:
    """How the name of the folder starts if this process is the one that reports."""
    return f"dcasefast-report-{os.getpid()}-"


def report_at_exit() -> None:
    """Has the program's first process print the report as it ends."""

    def finish() -> None:
        folder = os.environ.get(FOLDER_VARIABLE, "")
        if os.path.basename(folder).startswith(folder_prefix()):
            print(report(folder), file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(finish)
