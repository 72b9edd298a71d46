"""Progress bars, tables and warnings on the terminal. Users' names are never read as markup."""

import collections
import contextlib
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._core.tables import path_cell
from ..errors import InputWarning

_LOG_SECONDS = 15
_MOST_FILES_NAMED = 10
_MOST_FORMATS_NAMED = 6
_FORMS = {"clips_per_second": "{:,.1f} clips/s", "data_wait_share": "data wait {:.0%}"}


def figures_text(figures: Mapping[str, float]) -> str:
    return ", ".join(
        _FORMS[name].format(value) if name in _FORMS else f"{name.replace('_', ' ')} {value:.3f}"
        for name, value in figures.items()
    )


def counts_text(counts: Mapping[str, int]) -> str:
    """Those that are not zero, in brackets, to end a line with."""
    notes = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return f" ({notes})" if notes else ""


def formats_text(counts: collections.Counter[tuple[int, int]]) -> str:
    """How many recordings have each sample rate and number of channels."""
    common = counts.most_common(_MOST_FORMATS_NAMED)
    formats = [
        f"{count} at {rate} Hz with {channels} {'channels' if channels > 1 else 'channel'}"
        for (rate, channels), count in common
    ]
    if others := counts.total() - sum(count for _, count in common):
        formats.append(f"{others} others")
    return ", ".join(formats)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows a warning about the user's data as one line, without the place in the source."""
    with warnings.catch_warnings():
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: Any, **named: Any) -> None:
            if issubclass(category, InputWarning):
                print(f"warning: {message}", file=sys.stderr)
            else:
                show_others(message, category, *place, **named)

        warnings.showwarning = show
        yield


class _PlainLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage())


@contextlib.contextmanager
def shown_log() -> Iterator[None]:
    """Prints what the library logs, such as which clips it holds out."""
    logger, handler = logging.getLogger("dcasefast"), _PlainLog()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[..., None]]:
    """A function `(stage, done, total, figures)`. Without a terminal it prints a line now and then."""
    from rich import console, progress

    screen = console.Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description:<10}"),
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        progress.TextColumn("{task.fields[figures]}"),
    )
    bars = progress.Progress(*columns, console=screen, refresh_per_second=4, redirect_stdout=False)
    tasks: dict[str, progress.TaskID] = {}
    logged_at: dict[str, float] = {}

    def draw(stage: str, done: float, total: int, figures: Mapping[str, float] | None = None) -> None:
        if stage not in tasks:
            bars.start()
            tasks[stage] = bars.add_task(stage, total=total, completed=int(done), figures="")
        bars.update(tasks[stage], completed=done, figures=figures_text(figures or {}))

    def log(stage: str, done: float, total: int, figures: Mapping[str, float] | None = None) -> None:
        if stage not in logged_at or done == total or time.monotonic() - logged_at[stage] > _LOG_SECONDS:
            logged_at[stage] = time.monotonic()
            print(f"{stage} {int(done)}/{total} {figures_text(figures or {})}".rstrip(), file=sys.stderr)

    try:
        yield draw if screen.is_terminal else log
    finally:
        if tasks:
            bars.stop()


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is aligned left and the others right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="   ")


def warn_of_files(what: str, causes: Mapping[str, str], listed_in: Path | None = None) -> None:
    for filename, cause in list(causes.items())[:_MOST_FILES_NAMED]:
        print(f"{what}: {path_cell(filename)}: {cause}", file=sys.stderr)
    if (more := len(causes) - _MOST_FILES_NAMED) > 0:
        print(f"{what}: {more} more files" + (f"; see {listed_in}" if listed_in else ""), file=sys.stderr)
