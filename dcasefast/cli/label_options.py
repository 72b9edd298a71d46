"""The options that say how to read labels."""

from typing import Annotated, Any

from typer import Option

from .options import parse_pairs

LABELS_HELP = (
    "A sheet, a Raven or Audacity file, a folder of those, or a folder with a folder for each class."
)
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=TITLE",
        help="The labels' column for file, label, onset, offset, fold or group, or none. It can be repeated.",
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
Encoding = Annotated[str, Option(help="The label files' encoding, such as cp1252 or utf-16.")]


def parse_columns(texts: list[str] | None) -> dict[str, str]:
    return parse_pairs(texts or (), "--column ROLE=TITLE")


def label_keywords(parameters: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `read_labels` that were given, from a command's parameters."""
    given = {name: parameters[name] for name in ("blank_labels", "unlisted", "group_by")}
    given["columns"] = parse_columns(parameters["columns"]) or None
    given["encoding"] = None if parameters["encoding"] == "utf-8" else parameters["encoding"]
    return {name: value for name, value in given.items() if value is not None}
