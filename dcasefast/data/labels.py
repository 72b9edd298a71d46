"""Reads a label sheet into the clip table."""

import ast
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np

from ..errors import InputError
from .clips import ClipTable, Events, fold_name
from .files import PathLike
from .recordings import NameMatcher, find_recordings, in_other_folders
from .sheets import FILE_COLUMNS, Sheet, read_sheet, title_key


def _in_seconds(*names: str) -> tuple[str, ...]:
    return tuple(name + unit for name in names for unit in ("", "s", "sec", "secs", "seconds"))


# Of several titles in one sheet, the earliest here is used.
LABEL_COLUMNS = (
    *("label", "labels", "eventlabel", "eventlabels", "scenelabel", "class", "classes", "classname"),
    *("category", "tags", "tag", "species", "event", "target", "classid"),
)
ONSET_COLUMNS = _in_seconds("onset", "onsettime", "start", "starttime", "begin", "begintime")
OFFSET_COLUMNS = _in_seconds("offset", "offsettime", "end", "endtime", "stop", "stoptime")
_FOLD_COLUMNS = ("fold", "split")
_GROUP_COLUMNS = ("group", "site", "identifier", "srcfile", "fsid")
SHEET_TITLES = (*LABEL_COLUMNS, *ONSET_COLUMNS, *OFFSET_COLUMNS, *_FOLD_COLUMNS)
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?s?", re.IGNORECASE)
# pandas writes a list, a set, a tuple or an array as Python prints it: ['dog', 'cat'] or ['dog' 'cat'].
_QUOTED = r"""'(?:[^'\\\n\0]|\\['"\\]|\\u[0-9a-f]{4})*'|"(?:[^"\\\n\0]|\\['"\\]|\\u[0-9a-f]{4})*\""""
_QUOTED_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED})[,\s]*)*[\])}}]")
MAX_TARGET_CELLS = 1 << 31

BlankLabels = Literal["negative", "unlabelled"]


def read_labels(
    sheet_path: PathLike, audio_folder: PathLike | None = None, blank_labels: BlankLabels | None = None
) -> ClipTable:
    """The clips that a CSV or TSV sheet lists, in its order, with their labels and any events.

    With `audio_folder`, each name is replaced by that of its recording there. `blank_labels` says what an
    empty label means in a sheet without times. In a sheet with times it means a clip without events.
    """
    table = clip_table(read_sheet(sheet_path, SHEET_TITLES), audio_folder, blank_labels)
    if not len(table):
        raise InputError(f"{sheet_path} has a header but no rows")
    return table


def clip_table(
    sheet: Sheet, audio_folder: PathLike | None = None, blank_labels: BlankLabels | None = None
) -> ClipTable:
    """`read_labels` for a sheet that has been read. It may have no rows, as when nothing was detected."""
    if blank_labels not in (None, "negative", "unlabelled"):
        raise InputError(f"blank_labels must be 'negative' or 'unlabelled', got {blank_labels!r}")
    label_column = sheet.column(LABEL_COLUMNS)
    if label_column is None:
        raise InputError(
            f"{sheet.path} needs a 'label' column; it has {', '.join(map(repr, sheet.titles)):.200}"
        )
    file_column = sheet.column(FILE_COLUMNS) or 0
    filenames, clip_of_row = _clips(sheet, file_column, audio_folder)
    time_columns = _time_columns(sheet, file_column)

    labels_of_row = [_labels(cells[label_column], several=not time_columns) for _, cells in sheet.rows]
    classes = _classes(sheet, labels_of_row)
    if len(filenames) * len(classes) > MAX_TARGET_CELLS:
        raise InputError(f"{sheet.path}: {len(filenames)} clips of {len(classes)} classes are too many")
    position = {name: index for index, name in enumerate(classes)}
    clip = np.repeat(clip_of_row, np.fromiter(map(len, labels_of_row), np.int64))
    label = np.array([position[name] for labels in labels_of_row for name in labels], np.int64)
    targets = np.zeros((len(filenames), len(classes)), np.float32)
    targets[clip, label] = 1

    annotated = np.ones(len(filenames), bool)
    events = None
    if time_columns:
        events = Events(clip, *event_times(sheet, time_columns, labels_of_row), label)
    elif blank_labels != "negative":
        annotated = np.isin(np.arange(len(filenames)), clip)
        if blank_labels is None and not annotated.all():
            raise sheet.error(
                sheet.rows[int(annotated[clip_of_row].argmin())][0],
                "the label is empty; say what that means with --blank-labels negative (the clip has none of "
                "the classes) or --blank-labels unlabelled",
            )
    folds = _per_clip(sheet, _FOLD_COLUMNS, clip_of_row, fold_name)
    groups = _per_clip(sheet, _GROUP_COLUMNS, clip_of_row, str.casefold)
    return ClipTable(filenames, classes, targets, annotated, events, folds, groups)


def _clips(sheet: Sheet, column: int, audio_folder: PathLike | None) -> tuple[list[str], np.ndarray]:
    """The distinct recordings, and the one on each row."""
    matcher = None if audio_folder is None else NameMatcher(find_recordings(audio_folder))
    clips: dict[str, int] = {}
    clip_of_row = []
    missing: dict[str, int] = {}
    longest_names: dict[str, str] = {}
    for line, cells in sheet.rows:
        if not (name := cells[column]):
            raise sheet.error(line, "the file name is empty")
        found = matcher.candidates(name) if matcher else [name.replace("\\", "/")]
        if len(found) > 1:
            raise sheet.error(line, f"{name!r} may be {found[0]!r} or {found[1]!r}; give its full path")
        if found:
            other = longest_names.setdefault(found[0], name)
            if other != name and in_other_folders(name, other):
                raise sheet.error(line, f"{name!r} and {other!r} differ, but both fit only {found[0]!r}")
            longest_names[found[0]] = max(other, name, key=len)
            clip_of_row.append(clips.setdefault(found[0], len(clips)))
        else:
            missing.setdefault(name, line)
    for name, line in missing.items():
        others = f" (nor are {len(missing) - 1} more of the sheet's files)" if len(missing) > 1 else ""
        raise sheet.error(line, f"{name!r} is not in {audio_folder}{others}")
    return list(clips), np.array(clip_of_row, np.int64)


def _time_columns(sheet: Sheet, file_column: int) -> tuple[int, int] | None:
    # UrbanSound8K's times say where a slice was cut from its source, not where its events are.
    if title_key(sheet.titles[file_column]) == "slicefilename":
        return None
    onset, offset = sheet.column(ONSET_COLUMNS), sheet.column(OFFSET_COLUMNS)
    if onset is not None and offset is not None:
        return onset, offset
    for title in sheet.titles:
        if re.match(r"(on|off)set|(start|begin|end)(time|ms|sample|$)", title_key(title)):
            raise InputError(
                f"{sheet.path} has a column {title!r}, but events need 'onset' and 'offset', both in seconds"
            )
    return None


def _labels(cell: str, several: bool) -> list[str]:
    cell = unicodedata.normalize("NFC", cell)
    names = [cell]
    if several and _QUOTED_LIST.fullmatch(cell):
        names = [ast.literal_eval(name) for name in re.findall(_QUOTED, cell)]
    elif several:
        names = re.split("[,;|]", cell[1:-1] if cell.startswith("[") and cell.endswith("]") else cell)
    return [" ".join(name.split()) for name in names if name.strip()]


def label_key(name: str) -> str:
    """What the spellings of one class share. Single letters name birdsong syllables, where a and A differ."""
    key = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(".")
    return key if len(name) > 1 else name


def _classes(sheet: Sheet, labels_of_row: list[list[str]]) -> list[str]:
    first_lines: dict[str, int] = {}
    for (line, _), labels in zip(sheet.rows, labels_of_row, strict=True):
        for name in labels:
            first_lines.setdefault(name, line)
    spellings: dict[str, tuple[str, int]] = {}
    for name, line in first_lines.items():
        if re.search(r"[\x00-\x1f]", name):
            raise sheet.error(line, f"the label {name!r} holds a control character")
        other, other_line = spellings.setdefault(label_key(name), (name, line))
        if other != name:
            raise sheet.error(line, f"{name!r} is spelled {other!r} on line {other_line}; use one spelling")
    return sorted(first_lines)


def event_times(
    sheet: Sheet, columns: tuple[int, int], labels_of_row: list[list[str]]
) -> tuple[np.ndarray, np.ndarray]:
    texts = [unicodedata.normalize("NFKC", cells[column]) for _, cells in sheet.rows for column in columns]
    decimal_commas = _has_decimal_commas(texts)
    onsets, offsets = [], []
    for (line, cells), labels in zip(sheet.rows, labels_of_row, strict=True):
        if not labels:
            if any(cells[column] for column in columns):
                raise sheet.error(line, "the event has times but no label")
            continue
        onset, offset = (_seconds(sheet, line, cells[column], decimal_commas) for column in columns)
        if offset < onset:
            raise sheet.error(line, f"the event ends at {offset:g} s, before it starts at {onset:g} s")
        onsets.append(onset)
        offsets.append(offset)
    return np.array(onsets), np.array(offsets)


def _has_decimal_commas(texts: list[str]) -> bool:
    """In 1,234.5 and 1.234,5 the later mark is the decimal one. Otherwise any point rules commas out."""
    both = next((text for text in texts if "," in text and "." in text), None)
    return both.rfind(",") > both.rfind(".") if both else not any("." in text for text in texts)


def _seconds(sheet: Sheet, line: int, text: str, decimal_commas: bool) -> float:
    number = unicodedata.normalize("NFKC", text)
    if decimal_commas:
        number = number.translate({ord(","): ".", ord("."): ","})
    if re.fullmatch(r"[1-9]\d{0,2}([,'\s]\d{3})+\.\d*", number):
        number = re.sub(r"[,'\s]", "", number)
    if match := _TIME.fullmatch(number):
        hours, minutes, seconds = (float(part or 0) for part in match.groups())
        if math.isfinite(total := 3600 * hours + 60 * minutes + seconds):
            return total
    if "," in number and _TIME.fullmatch(number.replace(",", ".")):
        raise sheet.error(line, f"{text!r} is ambiguous, as the sheet mixes decimal commas and points")
    raise sheet.error(line, f"{text!r} is not a time; write seconds from the start of the file, such as 1.5")


def _per_clip(
    sheet: Sheet, titles: Iterable[str], clip_of_row: np.ndarray, spelling: Callable[[str], str]
) -> np.ndarray | None:
    """A column whose value belongs to the clip. It is enough to give it on one of the clip's rows."""
    if (column := sheet.column(titles)) is None:
        return None
    values = [""] * (int(clip_of_row.max(initial=-1)) + 1)
    for (line, cells), clip in zip(sheet.rows, clip_of_row.tolist(), strict=True):
        value = spelling(cells[column]) or values[clip]
        if values[clip] not in ("", value):
            title = sheet.titles[column]
            raise sheet.error(line, f"the file has {title} {value!r} here, but {values[clip]!r} further up")
        values[clip] = value
    return np.array(values)
