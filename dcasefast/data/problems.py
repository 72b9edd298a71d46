"""What is wrong with a data set, each thing with its place. `check` lists all; readers raise the first."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from .._core.files import PathLike
from ..errors import InputError, warn


class Problem(NamedTuple):
    kind: str  # such as "missing audio"
    path: PathLike
    line: int | None
    cause: str
    is_error: bool = True  # otherwise the data can be used as it is

    def __str__(self) -> str:
        return f"{self.path}{f', line {self.line}' if self.line else ''}: {self.cause}"


class FileError(InputError):
    """What keeps a whole file from being read."""

    def __init__(self, path: PathLike, cause: str, line: int | None = None) -> None:
        super().__init__(path, cause, line)
        self.problem = Problem("unreadable labels", path, line, cause)

    def __str__(self) -> str:
        return str(self.problem)


def summaries(problems: Sequence[Problem]) -> list[str]:
    """The first problem of each kind, with the number of the others."""
    counts = collections.Counter(problem.kind for problem in problems)
    firsts = {problem.kind: problem for problem in reversed(problems)}
    return [
        f"{firsts[kind]}" + (f" (and {count - 1} more like it)" if count > 1 else "")
        for kind, count in counts.items()
    ]


def raise_errors(problems: Sequence[Problem]) -> None:
    if errors := [problem for problem in problems if problem.is_error]:
        others = f" (1 of {len(errors)} errors; `dcasefast check` lists them all)" if len(errors) > 1 else ""
        raise InputError(f"{errors[0]}{others}")


def raise_or_warn(problems: Sequence[Problem]) -> None:
    raise_errors(problems)
    for summary in summaries(problems):
        warn(summary)
