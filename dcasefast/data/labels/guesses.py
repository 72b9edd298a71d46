"""Keeps a model's guesses, and the rows that a reviewer rejected, from becoming ground truth."""

import dataclasses
import enum
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ...errors import option
from ..problems import FileError, Problem
from ..sheets import Sheet, title_key
from .cells import labels_in
from .rows import COLUMNS, CORRECTED_COLUMNS, PREDICTED_COLUMNS, RAVEN_TITLES, LabelOptions

_TOOL_FILE = re.compile(
    r"\.(birdnet|perch)\.|^birdnet_(selectiontable|audacitylabels|combinedtable|kaleidoscope|rtable)",
    re.IGNORECASE,
)
_PREDICTED_PART = re.compile(
    r"/(?:(raven|audacity)(?=/)|(?:events\.tsv|scores\.csv|failed\.csv|remarks\.csv)$)"
)
_SCORE_TITLE = re.compile(
    r"(?!.*(quality|snr|agreement|annotator|observer))"
    r".*(score|confidence|conf|probability|prob|proba|logit|likelihood)(s|value|level|percent|max|mean|\d)?"
)
# People rate their certainty in words, or on a short scale.
_RATING = re.compile(r"(\d|10)([.,]0)?|\D*")

# Titles whose "no" says that the row is right, and those whose "no" says only that nobody has looked.
_NEGATED_TITLES = (
    *("rejected", "reject", "isrejected", "falsepositive", "isfalsepositive", "incorrect", "wrong"),
    *("exclude", "excluded", "discard", "discarded", "delete", "deleted", "ignore", "absent"),
)
_PROGRESS_TITLES = ("reviewed", "checked", "manuallyverified")
# A model says this of its own detections too, so a "yes" accepts nothing.
_PRESENCE_TITLES = ("present", "presence", "detected")
_VERDICT_TITLES = {*COLUMNS["verdict"], *_NEGATED_TITLES, *_PROGRESS_TITLES, *_PRESENCE_TITLES}
# Without a sign of a model, these are a second person's check of people's labels.
_OWN_LABEL_TITLES = {
    *("verified", "isverified", "validated", "confirmed", "approved", "keep", *_PROGRESS_TITLES),
    *("exclude", "excluded", "discard", "discarded", "delete", "deleted", "ignore"),
}
_OTHER_ROLES = {
    *(key for role, keys in COLUMNS.items() if role not in ("verdict", "label") for key in keys),
    *(*RAVEN_TITLES, "view", "channel"),
}
# These may as well hold a split, or anything else.
_VAGUE_TITLE = re.compile(
    r".*(status|valid|verif|review|decision|correct|confirm|accept|approv|check|true).*"
    r"|result|qc|ok|good|right|use|include|detection"
)
_VAGUE_NEGATED_TITLE = re.compile(r".*(reject|exclu|false|wrong|incorrect|misid).*|fp|error|bad")
_SURE_NO = {
    *("rejected", "reject", "incorrect", "wrong", "falsepositive", "falsealarm", "misidentified"),
    *("notpresent", "absent", "invalid", "discarded", "renamed"),
}
_NO = {*_SURE_NO, "no", "n", "false", "f", "0", "-1", "fp", "neg", "negative", "bad", "✗", "✘"}
_TICKS = {"yes", "y", "true", "t", "1", "✓", "✔"}
_YES = {
    *("accepted", "accept", "correct", "right", "truepositive", "confirmed", "verified", "validated"),
    *("valid", "approved", "present", "tp", "pos", "positive", "ok", "good", *_TICKS),
}
_OPEN = {"", "unreviewed", "unverified", "pending", "unsure", "uncertain", "unknown", "maybe", "?", "na"}


class Verdict(enum.IntEnum):
    """Of several on one row, the lowest holds."""

    REJECTED = 0
    OPEN = 1
    ACCEPTED = 2
    NONE = 3


class Guesses(FileError):
    """A file of a model's output, where people's labels are wanted."""

    def __init__(self, path: Path, sign: str) -> None:
        super().__init__(
            path,
            f"holds a model's guesses ({sign}), and not labels; add a 'verdict' column that says yes or no "
            f"on each row, or pass {option('accept_guesses', True)} to take them as true",
        )
        self.args = (path, sign)
        self.problem = self.problem._replace(kind="model's guesses")


def written_by_predict(path: Path) -> bool:
    """Whether the file is one of those that `predict` puts in its folder."""
    absolute = os.path.abspath(path).replace(os.sep, "/")
    for part in _PREDICTED_PART.finditer(absolute):
        folder = absolute[: part.start()]
        if os.path.isdir(f"{folder}/.journal"):
            if not part[1] or os.path.exists(f"{folder}/.journal/{part[1]}.json"):
                return True
        elif os.path.exists(f"{folder}/scores.csv") and os.path.exists(f"{folder}/failed.csv"):
            return True
    return False


def sign_of_origin(path: Path) -> str:
    """What shows by its place or name that a model wrote the file. Empty if nothing does."""
    if written_by_predict(path):
        return "predict wrote it"
    return "it is named as a detector names its output" if _TOOL_FILE.search(path.name) else ""


def sign_of_model(sheet: Sheet, label: int | None) -> str:
    """What shows that a model wrote the labels in the column `label`. Empty if nothing does."""
    label_key = "" if label is None else title_key(sheet.titles[label])
    if label_key in CORRECTED_COLUMNS:
        return ""
    if sign := sign_of_origin(sheet.path):
        return sign
    for column, title in enumerate(sheet.titles):
        key = title_key(title)
        is_score = column != label and _SCORE_TITLE.fullmatch(key)
        if is_score and not (sheet.rows and all(map(_RATING.fullmatch, set(sheet.cells(column))))):
            return f"it has scores under {title!r}"
        if key == "sourcemodel" or (column == label and key in PREDICTED_COLUMNS):
            return f"it has the column {title!r}"
    return ""


@dataclasses.dataclass(frozen=True)
class Verdicts:
    """What a reviewer made of a sheet's rows, by their positions."""

    rejected: set[int] = dataclasses.field(default_factory=set)
    on_detections: bool = False  # the rest of their recordings is then unknown, and so are the `open` rows
    open: set[int] = dataclasses.field(default_factory=set)
    renamed: dict[int, tuple[str, ...]] = dataclasses.field(default_factory=dict)  # rejected rows' new labels


class Review:
    """A sheet's columns of verdicts and corrections. A model's output that has none is refused."""

    def __init__(self, sheet: Sheet, label: int | None, options: LabelOptions) -> None:
        self._sheet, self._label, self._options = sheet, label, options
        self._columns = _verdict_columns(sheet, label, options)
        self._correction = _correction_column(sheet, label, options)
        self._sign = "" if options.accept_guesses else sign_of_model(sheet, label)
        if not self._columns:
            self._refuse_correction()
            if self._sign:
                raise Guesses(sheet.path, self._sign)

    def verdicts(self, has_times: bool, problems: list[Problem]) -> Verdicts:
        sheet, found = self._sheet, Verdicts(on_detections=has_times and self._judges_detections())
        if not has_times:
            self._refuse_correction()
        for row, (line, cells) in enumerate(sheet.rows if self._columns else ()):
            if self._label is not None and not any(cells[column] for column in (self._label, *self._columns)):
                continue  # it only lists a recording
            verdict = min(_verdict(sheet, line, column, cells[column]) for column in self._columns)
            is_open = verdict is Verdict.OPEN or (verdict is Verdict.NONE and bool(self._sign))
            if new_labels := self._new_labels(line, cells):
                found.rejected.add(row)
                found.renamed[row] = new_labels
            elif verdict is Verdict.REJECTED:
                found.rejected.add(row)
            elif is_open and not self._options.accept_guesses:
                found.open.add(row)
                if not found.on_detections:
                    problems.append(self._not_reviewed(line))
        if found.rejected and not found.on_detections:
            count = f"{len(found.rejected)} of its {len(sheet.rows)} rows"
            cause = f"a reviewer rejected {count}, which give no labels"
            problems.append(Problem("rejected rows", sheet.path, None, cause, is_error=False))
        return found

    def _judges_detections(self) -> bool:
        """People also tick off their own labels, which then still cover the whole recording."""
        sheet, options = self._sheet, self._options
        if not self._columns and (self._label is None or not _is_correction(sheet, self._label)):
            return False
        if options.unreviewed is not None:
            return options.unreviewed == "unlabelled"
        titles = {title_key(sheet.titles[column]) for column in self._columns}
        return bool(sign_of_model(sheet, None) or titles - _OWN_LABEL_TITLES)

    def _new_labels(self, line: int, cells: Sequence[str]) -> tuple[str, ...]:
        new = () if self._correction is None else labels_in(cells[self._correction], several=False)
        if not new and any(_word(cells[column]) == "renamed" for column in self._columns):
            raise self._sheet.error(line, "the row is renamed, but has no name under 'corrected_label'")
        is_same = self._label is not None and new == labels_in(cells[self._label], several=False)
        return () if is_same else new

    def _not_reviewed(self, line: int) -> Problem:
        cause = (
            f"nobody has accepted or rejected this row under {self._sheet.titles[self._columns[0]]!r}; give "
            f"it a verdict, or pass {option('accept_guesses', True)} to take such rows as true"
        )
        return Problem("not reviewed", self._sheet.path, line, cause)

    def _refuse_correction(self) -> None:
        if self._correction is not None:
            title = self._sheet.titles[self._correction]
            raise FileError(
                self._sheet.path,
                f"has labels, and others under {title!r}; say which are true, as in "
                f"{option('columns', {'label': title})}",
            )


def _is_correction(sheet: Sheet, column: int) -> bool:
    return title_key(sheet.titles[column]) in CORRECTED_COLUMNS


def _correction_column(sheet: Sheet, label: int | None, options: LabelOptions) -> int | None:
    """A person's labels beside those in the column `label`, unless the user has chosen between them."""
    named_keys = set(map(title_key, (options.columns or {}).values()))
    for column, title in enumerate(() if options.title("label") else sheet.titles):
        is_free = column != label and title_key(title) not in named_keys
        if is_free and _is_correction(sheet, column) and any(sheet.cells(column)):
            return column
    return None


@functools.lru_cache(1024)
def _word(cell: str) -> str:
    return re.sub(r"[\s_/]|(?<=\D)-|(?<=\d)[.,]0$", "", cell.casefold())


def _verdict(sheet: Sheet, line: int, column: int, cell: str) -> Verdict:
    word, title = _word(cell), sheet.titles[column]
    if title_key(title) in _NEGATED_TITLES:
        if word in _TICKS or word in _SURE_NO or word == "x":
            return Verdict.REJECTED
        if word in ("no", "n", "false", "f", "0", ""):
            return Verdict.ACCEPTED if word else Verdict.NONE
    elif word in _OPEN:
        return Verdict.OPEN
    elif word in _YES:
        return Verdict.NONE if title_key(title) in _PRESENCE_TITLES else Verdict.ACCEPTED
    elif word in _NO:
        is_unseen = title_key(title) in _PROGRESS_TITLES and word not in _SURE_NO
        return Verdict.OPEN if is_unseen else Verdict.REJECTED
    remedy = (
        f"write yes or no, or pass {option('columns', {'verdict': 'none'})} if it does not judge the rows"
    )
    raise sheet.error(line, f"{title} is {cell!r:.40}; {remedy}")


def _verdict_columns(sheet: Sheet, label: int | None, options: LabelOptions) -> list[int]:
    """A column that may hold verdicts, but need not, is refused."""
    if options.title("verdict"):
        named = options.column(sheet, "verdict")
        return [] if named is None else [named]
    named_keys = set(map(title_key, (options.columns or {}).values()))
    columns = []
    for column, title in enumerate(sheet.titles):
        key = title_key(title)
        if column == label or key in named_keys or key in _OTHER_ROLES:
            continue
        cells = set(sheet.cells(column))
        words = {_word(cell) for cell in cells if len(cell) < 4 or (cell[0].isalpha() and cell[-1].isalpha())}
        is_vague = _VAGUE_TITLE.fullmatch(key)
        is_sure = bool(words & _SURE_NO) or words >= {"tp", "fp"}
        if key in _VERDICT_TITLES or (is_vague and is_sure):
            if any(cells) or not sheet.rows:
                columns.append(column)
        elif _VAGUE_NEGATED_TITLE.fullmatch(key) and not words.isdisjoint({*_TICKS, "x"}):
            cause = f"the column {title!r} may say which rows are wrong; call it 'rejected' if it does"
            raise FileError(sheet.path, f"{cause}, or pass {option('columns', {'verdict': 'none'})}")
        elif is_sure or (is_vague and words & _NO) or any("falsepositive" in word for word in words):
            use, ignore = (option("columns", {"verdict": name}) for name in (title, "none"))
            cause = f"the column {title!r} may say which rows are wrong"
            raise FileError(sheet.path, f"{cause}; pass {use} to leave those out, or {ignore}")
    return columns
