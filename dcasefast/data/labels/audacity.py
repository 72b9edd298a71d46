"""Audacity's label tracks: a start, an end and a text on a line, and frequencies after a backslash."""

import csv
import re

from ..problems import FileError
from ..sheets import Header, Sheet, with_stray_quotes_escaped
from .cells import labels_in
from .clip_sheet import labelled_rows
from .guesses import Guesses, Verdicts, sign_of_origin
from .rows import UNNAMED, LabelFile, LabelOptions, Row
from .source import LabelSource
from .times import TimeColumns

_TITLES = ["onset", "offset", "label", "score", "low freq", "high freq"]
# Detectors put it after the text, where Audacity passes over it.
_SCORE = re.compile(r"-?\d[.,]\d+(e-\d+)?")
_SCORED_TEXT = re.compile(r"(.+?) *(?:[;,] *[01]\.\d{2,}|\([01]\.\d{2,}\))")
_TIME = r"[-+]?[.,]?\d[\d.,:'\u2019\u066b\u066c\xa0\u202f\uff0e]*(?:e[-+]?\d+)?(?: ?s)?"
_QUOTED_TIME = rf' *"? *{_TIME} *"? *'
# Audacity writes tabs. The others come from a spreadsheet or a keyboard.
_FIRST_LABELS = {
    "\t": rf"{_QUOTED_TIME}\t{_QUOTED_TIME}(\t|$)",
    ";": rf"{_QUOTED_TIME};{_QUOTED_TIME}(;|$)",
    "|": rf"{_QUOTED_TIME}\|{_QUOTED_TIME}(\||$)",
    " ": rf" *{_TIME}(?<!,) +{_TIME}( |$)",
    ",": rf"{_QUOTED_TIME},{_QUOTED_TIME}(,|$)",
}
_PATTERNS = {separator: re.compile(pattern, re.IGNORECASE) for separator, pattern in _FIRST_LABELS.items()}
_MAX_TITLE_LINES = 5
_NO_OPTIONS = LabelOptions()


def recognises(source: LabelSource) -> bool:
    track = _find_track(source.text)
    if track and not track.above:
        return True
    is_empty = not source.text.strip() and (source.path.suffix.lower() == ".txt" or not source.is_alone)
    return (track is not None or is_empty) and source.header is None


def _find_track(text: str) -> Header | None:
    """How many lines lie above the first label, and its separator. A line with a time in it is no title."""
    for above, line in enumerate(text.split("\n", _MAX_TITLE_LINES + 1)[: _MAX_TITLE_LINES + 1]):
        for separator, pattern in _PATTERNS.items():
            if pattern.match(line):
                return Header(above, separator)
        if re.match(rf"{_QUOTED_TIME}[\t;|]|.*\t{_QUOTED_TIME}\t", line):
            # A label with a bad time, unless the file starts with a sheet's row.
            return Header(above, "\t") if above or re.match(rf"{_QUOTED_TIME}\t.*\t", line) else None
    return None


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split(None, 2)
    if '"' not in line:
        return list(map(str.strip, line.split(separator)))
    cells = next(csv.reader([with_stray_quotes_escaped(line)], delimiter=separator, skipinitialspace=True))
    return list(map(str.strip, cells))


def read(source: LabelSource) -> LabelFile:
    sheet = _as_sheet(source)
    texts, scores = sheet.cells(_TITLES.index("label")), sheet.cells(_TITLES.index("score"))
    has_scores = any(scores)
    if texts and all(map(_SCORED_TEXT.fullmatch, texts)):
        texts, has_scores = [_SCORED_TEXT.sub(r"\1", text) for text in texts], True
    sign = "each label has a score" if has_scores else sign_of_origin(source.path)
    if sign and not source.options.accept_guesses:
        raise Guesses(source.path, sign)
    labels = [labels_in(text, several=False) or (UNNAMED,) for text in texts]
    names = [""] * len(labels)
    rows = labelled_rows(
        sheet, names, labels, TimeColumns(0, 1), Verdicts(), _NO_OPTIONS, source.problems
    ).rows
    return LabelFile(source.path, "Audacity", True, rows or [Row(source.path, None, "")])


def _as_sheet(source: LabelSource) -> Sheet:
    above, separator, _ = _find_track(source.text) or Header(0, "\t")
    labels: list[tuple[int, list[str]]] = []
    bands: dict[int, list[str]] = {}
    for line, content in enumerate(source.text.split("\n")[above:], above + 1):
        if not content.strip(f' \t"{separator}`'):
            continue
        if len(content) > csv.field_size_limit():
            raise FileError(source.path, "the line is too long for a label", line)
        start, end, text, score, *others = (*_cells(content, separator), "", "", "")
        if start == "\\":
            # Audacity keeps further lines of this kind for later versions.
            bands.setdefault(len(labels) - 1, [end, text])
        elif any(others) or (score and not (_SCORE.fullmatch(score) and re.fullmatch(_TIME, end))):
            cause = "there is more than a start, an end and a text; give the columns a header"
            source.problems.append(FileError(source.path, cause, line).problem)
        else:
            labels.append((line, [start, end, text, score]))
    rows = [(line, cells + bands.get(row, ["", ""])) for row, (line, cells) in enumerate(labels)]
    return Sheet(source.path, _TITLES, list(rows), separator)
