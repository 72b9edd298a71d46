"""What the readers of all label formats are told, and what they give back."""

import dataclasses
import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from ...errors import InputError, option
from ..problems import FileError, Problem
from ..sheets import FILE_COLUMNS, Sheet, title_key
from ..splits import groups_from_names


def in_seconds(*names: str) -> tuple[str, ...]:
    return tuple(name + unit for name in names for unit in ("", "s", "sec", "secs", "seconds"))


def _in_hertz(*names: str) -> tuple[str, ...]:
    return tuple(name + unit for name in names for unit in ("freqhz", "freq", "frequencyhz", "frequency"))


# What a person wrote beside a model's label, and that label.
CORRECTED_COLUMNS = tuple(
    who + what
    for who in ("manual", "corrected", "correct", "true", "verified", "expert", "human")
    for what in ("id", "label", "labels", "species", "class")
)
PREDICTED_COLUMNS = ("prediction", "predicted", "predictedlabel", "predictedclass", "pred", "ypred", "autoid")
# Of several titles in one sheet, the earliest here is used.
LABEL_COLUMNS = (
    *("label", "labels", "eventlabel", "eventlabels", "scenelabel", "class", "classes", "classname"),
    *("category", "tags", "tag", "species", "event", "target", "classid"),
    *("primarylabel", "commonname", "speciescode", "annotation"),
    *CORRECTED_COLUMNS,
)
ONSET_COLUMNS = in_seconds("onset", "onsettime", "start", "starttime", "begin", "begintime")
OFFSET_COLUMNS = in_seconds("offset", "offsettime", "end", "endtime", "stop", "stoptime")
COLUMNS = {
    "file": FILE_COLUMNS,
    "label": LABEL_COLUMNS,
    "onset": ONSET_COLUMNS,
    "offset": OFFSET_COLUMNS,
    "duration": in_seconds("duration", "eventduration", "deltatime", "length", "dur"),
    "verdict": (
        *("verdict", "correct", "iscorrect", "accepted", "accept", "approved", "confirmed", "verified"),
        *("isverified", "validated", "truepositive", "tp", "tpfp", "keep"),
    ),
    "fold": ("fold", "split"),
    "group": ("group", "site", "identifier", "srcfile", "fsid"),
    "low": _in_hertz("low", "min"),
    "high": _in_hertz("high", "max"),
}
SHEET_TITLES = (*LABEL_COLUMNS, *ONSET_COLUMNS, *OFFSET_COLUMNS, *COLUMNS["duration"], *COLUMNS["fold"])
RAVEN_TITLES = ("selection", "beginfile", "beginpath", "fileoffsets")
EVENT_TITLES = ("filename", "onset", "offset", "event_label")
# The class of an Audacity label or a Raven selection that has no text.
UNNAMED = "event"

BlankLabels = Literal["negative", "unlabelled"]


@dataclasses.dataclass(frozen=True)
class LabelOptions:
    """How labels are read: the keywords of `read_labels`, which describes them, and of its callers."""

    blank_labels: BlankLabels | None = None
    unlisted: BlankLabels | None = None
    columns: Mapping[str, str] | None = None
    group_by: str | None = None
    encoding: str | None = "utf-8"  # None is UTF-8, for a file whose encoding no flag can name
    worksheet: str | None = None
    accept_guesses: bool = False
    unreviewed: BlankLabels | None = None

    def __post_init__(self) -> None:
        for name in ("blank_labels", "unlisted", "unreviewed"):
            if (value := getattr(self, name)) not in (None, "negative", "unlabelled"):
                raise InputError(f"{option(name)} must be 'negative' or 'unlabelled', got {value!r}")
        for role in self.columns or ():
            if role not in COLUMNS:
                raise InputError(f"{option('columns')}: the roles are {', '.join(COLUMNS)}, not {role!r}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"{self.encoding!r} is not a text encoding, as cp1252 or utf-16 are") from None
        if self.group_by is not None:
            title = self.group_by if groups_from_names([], self.group_by) is None else "none"
            object.__setattr__(self, "columns", {"group": title, **(self.columns or {})})

    def title(self, role: str) -> str | None:
        """The title that the user gave for a role; "none" if no column has it."""
        return self.columns.get(role) if self.columns else None

    def names(self, role: str) -> tuple[str, ...]:
        """The titles that a column of this role may have, as keys."""
        title = self.title(role)
        if title is None:
            return COLUMNS[role]
        return () if title == "none" else (title_key(title),)

    def column(self, sheet: Sheet, role: str) -> int | None:
        if (title := self.title(role)) not in (None, "none") and sheet.titles.count(title) == 1:
            return sheet.titles.index(title)
        column = sheet.column(self.names(role))
        if column is None and title not in (None, "none"):
            raise FileError(sheet.path, f"has no column {title!r}; it has {sheet.listed_titles}")
        # A column that the user gave one role has no other, but a group may also be a file or a fold.
        if column is not None and title is None and self.columns:
            taken = {title_key(title) for other, title in self.columns.items() if other != "group"}
            return sheet.column(name for name in COLUMNS[role] if name not in taken)
        return column


class Row(NamedTuple):
    """An event, or some of a recording's labels. Without labels it only lists the recording."""

    path: Path
    line: int | None
    name: str  # empty for the recording that the label file is named after
    labels: tuple[str, ...] = ()
    onset: float = math.nan
    offset: float = math.nan
    low: float = math.nan  # Hz
    high: float = math.nan
    fold: str = ""
    group: str = ""
    rejected: str = ""  # in a file of reviewed detections, a class that does not sound at these times

    def problem(self, kind: str, cause: str, is_error: bool = True) -> Problem:
        return Problem(kind, self.path, self.line, cause, is_error)

    def place(self, seen_from: "Row") -> str:
        """Where this row is, for a message about another."""
        line = [f"on line {self.line}"] if self.line else []
        return " ".join(line if self.path == seen_from.path else [*line, f"in {self.path}"])


class LabelFile(NamedTuple):
    path: Path
    format: str
    has_times: bool
    rows: list[Row]
    has_folds: bool = False
    has_groups: bool = False
    is_reviewed: bool = False  # it judges some detections, and says nothing of the rest of their recordings
