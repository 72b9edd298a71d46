"""The options that say how to read labels."""

import functools
import inspect
from typing import Annotated, Any

from typer import Option

from .flags import Command
from .options import parse_pairs

LABELS_HELP = (
    "A sheet or workbook, a Raven, Audacity or TextGrid file, a folder of those, or a folder with a folder "
    "for each class."
)
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=TITLE",
        help="The labels' column for file, label, onset, offset, duration, verdict, fold or group, or none. "
        "A TextGrid's tier is its label. It can be repeated.",
    ),
]
GroupBy = Annotated[
    str | None,
    Option(help=r"What stays in one fold: a column's title, folder, a pattern such as 'site(\d+)', or none."),
]
Blank = Annotated[
    str | None,
    Option(metavar="negative|unlabelled", help="What an empty label means in a sheet without times."),
]
Unlisted = Annotated[
    str | None,
    Option(
        metavar="negative|unlabelled", help="What a recording is that the labels omit.  [default: unlabelled]"
    ),
]
Unreviewed = Annotated[
    str | None,
    Option(
        metavar="negative|unlabelled",
        help="What the rest of a recording is, around its rows with verdicts.  [default: unlabelled]",
    ),
]
Encoding = Annotated[str, Option(help="The label files' encoding, such as cp1252 or utf-16.")]
Worksheet = Annotated[str | None, Option(help="The worksheet with the labels, in a workbook of several.")]
AcceptGuesses = Annotated[
    bool, Option("--accept-guesses", help="Take a model's output as true labels, though nobody reviewed it.")
]
# Each keyword of `read_labels`, with its flag and default.
_FLAGS = {
    "columns": (Columns, None),
    "group_by": (GroupBy, None),
    "blank_labels": (Blank, None),
    "unlisted": (Unlisted, None),
    "unreviewed": (Unreviewed, None),
    "encoding": (Encoding, "utf-8"),
    "worksheet": (Worksheet, None),
    "accept_guesses": (AcceptGuesses, False),
}


def parse_columns(texts: list[str] | None) -> dict[str, str]:
    return parse_pairs(texts or (), "--column ROLE=TITLE")


def with_label_flags(command: Command) -> Command:
    """Puts the flags in place of the command's parameter `label_options`, which gets those that are given."""

    @functools.wraps(command)
    def with_flags(**values: Any) -> None:
        flags = {name: values.pop(name) for name in _FLAGS}
        flags["columns"] = parse_columns(flags["columns"]) or None
        given = {name: value for name, value in flags.items() if value != _FLAGS[name][1]}
        command(**values, label_options=given)

    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.name == "label_options":
            parameters += [
                parameter.replace(name=name, annotation=annotation, default=default)
                for name, (annotation, default) in _FLAGS.items()
            ]
        else:
            parameters.append(parameter)
    vars(with_flags)["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags
