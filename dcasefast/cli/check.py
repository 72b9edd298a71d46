"""`dcasefast check`."""

import functools
import itertools
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ..features import FRONT_END_SETTINGS
from .flags import with_setting_flags
from .label_options import LABELS_HELP, with_label_flags
from .options import Channel
from .show import formats_text, print_table, progress_bars

if TYPE_CHECKING:
    from ..data.checking import CheckReport

_MOST_OF_A_KIND = 10


@with_setting_flags(FRONT_END_SETTINGS[name] for name in ("preset", "sample_rate", "fmin", "fmax"))
@with_label_flags
def check(
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A folder of recordings, or a list of them.")],
    labels: Annotated[list[Path] | None, Option(help=f"{LABELS_HELP} It can be repeated.")] = None,
    channel: Channel = None,
    *,
    label_options: dict[str, Any],
    workers: Annotated[int | None, Option(help="Recordings read at once.  [default: one per core]")] = None,
    show_all: Annotated[
        bool, Option("--all", help=f"List more than {_MOST_OF_A_KIND} problems of a kind.")
    ] = False,
    strict: Annotated[bool, Option("--strict", help="Exit with status 1 after warnings too.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every problem.")] = False,
    **front_end: Any,
) -> None:
    """Report what is wrong with recordings and their labels. The exit status is 1 if there are errors."""
    from ..data import checking

    with progress_bars() as progress:
        report = checking.check(
            audio,
            labels or (),
            front_end=front_end,
            channel=channel,
            workers=workers,
            progress=functools.partial(progress, "Reading"),
            **label_options,
        )
    if as_json:
        print(json.dumps(report.as_dict(), indent=2))
    else:
        _print_counts(report)
        _print_problems(report, None if show_all else _MOST_OF_A_KIND)
    if report.problems if strict else report.errors:
        raise Exit(1)


def _printable(text: object) -> str:
    """File and class names may hold control characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], str(text))


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _print_counts(report: "CheckReport") -> None:
    print(f"Audio: {_counted(report.recordings, 'recording')}, {report.seconds / 60:.1f} minutes", end="")
    print(f": {formats_text(report.formats)}" if report.formats else "")
    if report.label_files:
        print("Labels:", ", ".join(f"{name} ({count})" for name, count in report.label_files.items()))
        print(
            f"Recordings: {report.labelled} with labels, {report.negative} annotated as having none, "
            f"{report.not_annotated} not annotated"
        )
    if report.reviewed:
        print(f"Verdicts on detections: in {report.reviewed} of the recordings that are not annotated")
    if report.folds:
        print("Folds:", _printable(", ".join(f"{fold} ({count})" for fold, count in report.folds.items())))
    if report.classes:
        print()
        columns = 4 if any(count.events for count in report.classes.values()) else 2
        rows = (
            [_printable(name), str(recordings), str(events), f"{seconds:.1f}"][:columns]
            for name, (recordings, events, seconds) in report.classes.items()
        )
        print_table(["class", "recordings", "events", "seconds"][:columns], rows)


def _print_problems(report: "CheckReport", most: int | None) -> None:
    for (is_error, kind), alike in itertools.groupby(
        report.problems, lambda found: (found.is_error, found.kind)
    ):
        problems = list(alike)
        print(f"\n{'Error' if is_error else 'Warning'}: {kind} ({len(problems)})")
        for problem in problems[:most]:
            print(f"  {_printable(problem)}")
        if most and len(problems) > most:
            print(f"  and {len(problems) - most} more; --all lists them")
    print(f"\n{_counted(len(report.errors), 'error')}, {_counted(len(report.warnings), 'warning')}")
