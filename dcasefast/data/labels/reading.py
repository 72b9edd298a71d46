"""Reads labels in any format into the clip table."""

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._core.files import PathLike
from ..._core.tables import path_from_cell
from ...errors import InputError, option
from ..audio.recordings import NameMatcher, Recordings, find_recordings, in_other_folders
from ..clips import ClipTable, Events, fold_name
from ..problems import FileError, Problem, raise_or_warn
from ..splits import groups_from_names
from .cells import group_name, is_spreadsheet_error, label_key, why_no_class
from .discovery import read_label_folder
from .formats import read_label_file
from .names import LabelNames
from .reviews import ANNOTATION_STANDS
from .rows import BlankLabels, LabelFile, LabelOptions, Row
from .source import LabelSource

MAX_TARGET_CELLS = 1 << 31


class Labels(NamedTuple):
    """A clip table, and where each thing in it was written."""

    table: ClipTable
    clip_rows: list[Row]  # each clip's first
    class_rows: list[Row]  # each class's first
    event_rows: list[Row]
    files: list[LabelFile]


def read_labels(
    sheet_path: PathLike,
    audio_folder: PathLike | None = None,
    blank_labels: BlankLabels | None = None,
    **options: Any,
) -> ClipTable:
    """Reads labels in any format into a table with a row for each recording.

    Args:
        sheet_path: A sheet or workbook, a Raven, Audacity or TextGrid file, a folder of such files, or a
            folder that has a folder of recordings for each class.
        audio_folder: Where the recordings are. Each name in the labels is then replaced by the path of its
            recording there, and a name that fits none is an error.
        blank_labels: Whether an empty label in a sheet without times is `"negative"` (the clip has none of
            the classes) or `"unlabelled"`. In a sheet with times it is a clip without events.
        **options: `columns` gives the title of the column that has a role, as in `{"label": "Art"}`.
            `group_by` says what stays in one fold: a column's title, `"folder"`, a regular expression or
            `"none"`. `unlisted="negative"` says that recordings without labels have none of the classes.
            `encoding` is that of the files, if it is not UTF-8, and `worksheet` names one of a workbook's.
            `accept_guesses=True` takes a model's output as true, though nobody has reviewed it.
            `unreviewed="negative"` says that a sheet with verdicts lists every event of its recordings.

    Returns:
        The clip table: `filenames`, `classes` and `targets`, and `events`, `folds` and `groups` where the
            labels have them. Recordings with reviewed detections are `reviewed` and not `annotated`, and
            also have `rejected` stretches.

    Raises:
        InputError: If a file or a row cannot be read. The message names the file, the line and the cause.

    Example:
        ```python
        table = read_labels("events.tsv", audio_folder="recordings")
        print(table.classes, table.events.onset)
        ```
    """
    recordings = None if audio_folder is None else find_recordings(audio_folder)
    problems: list[Problem] = []
    label_options = LabelOptions(blank_labels, **options)
    table = collect_labels(Path(sheet_path), recordings, label_options, problems).table
    raise_or_warn(problems)
    if not len(table):
        raise InputError(f"{sheet_path} has a header but no rows")
    return table


def collect_labels(
    path: Path, recordings: Recordings | None, options: LabelOptions, problems: list[Problem]
) -> Labels:
    """All that can be read. What is wrong with a row, or with a file in a folder, is added to `problems`."""
    matcher = None if recordings is None else NameMatcher(recordings)
    if path.is_dir():
        files = read_label_folder(path, matcher, options, problems)
    else:
        files = {path.name: read_label_file(LabelSource(path, options, problems))}
    return assemble(path, files, options, problems, matcher)


def assemble(
    path: Path,
    files: Mapping[str, LabelFile],
    options: LabelOptions,
    problems: list[Problem],
    matcher: NameMatcher | None = None,
) -> Labels:
    """One table from label files, by their paths within `path`."""
    has_times = _has_times(path, files)
    filenames, clip_rows, rows, clip_of_row = _clips(path, files, matcher, problems)
    listed = len(filenames)
    annotated = np.ones(listed, bool)
    if reviews := {file.path for file in files.values() if file.is_reviewed}:
        annotated, rows, clip_of_row = _apart_from_reviews(reviews, rows, clip_of_row, listed, problems)
    if options.unlisted == "negative":
        if matcher is None:
            raise InputError("unlisted recordings can only be negatives where the audio folder is given")
        unlisted = sorted({*matcher.recordings.filenames} - {*filenames})
        clip_rows += (Row(matcher.recordings.root / name, None, name) for name in unlisted)
        filenames += unlisted

    rejections = [row._replace(labels=(row.rejected,)) for row in rows if row.rejected]
    first_rows = _classes(rows + rejections, problems)
    classes = sorted(first_rows)
    if len(filenames) * len(classes) > MAX_TARGET_CELLS:
        raise FileError(path, f"{len(filenames)} clips of {len(classes)} classes are too many")
    position = {name: index for index, name in enumerate(classes)}
    clip = np.repeat(clip_of_row, np.array([len(row.labels) for row in rows], np.int64))
    label = np.array([position[name] for row in rows for name in row.labels], np.int64)
    targets = np.zeros((len(filenames), len(classes)), np.float32)
    targets[clip, label] = 1

    annotated = np.r_[annotated, np.ones(len(filenames) - listed, bool)]
    if not has_times:
        blank = np.flatnonzero(~targets[:listed].any(1))
        annotated[blank] = options.blank_labels == "negative"
        if options.blank_labels is None:
            problems += (_unexplained_blank(clip_rows[clip]) for clip in blank.tolist())
    folds, groups, is_guessed = None, None, False
    if any(file.has_folds for file in files.values()):
        folds = _per_clip("fold", rows, clip_of_row, len(filenames), problems)
    if any(file.has_groups for file in files.values()):
        is_guessed = options.title("group") is None
        groups = _per_clip("group", rows, clip_of_row, len(filenames), problems)
    else:
        groups = _named_groups(path, filenames, clip_rows, options, problems)
    table = ClipTable(
        filenames, classes, targets, annotated, None, folds, groups, groups_are_guessed=is_guessed
    )
    event_rows: list[Row] = []
    if has_times:
        event_rows = [row for row in rows if row.labels]
        table, event_rows = _with_events(table, clip, label, event_rows, len(files) > 1)
    if reviews and has_times:
        rejected = Events(
            clip_of_row[np.array([bool(row.rejected) for row in rows], bool)],
            np.array([row.onset for row in rejections]),
            np.array([row.offset for row in rejections]),
            np.array([position[row.rejected] for row in rejections], np.int64),
        )
        table = dataclasses.replace(table, rejected=rejected)
    return Labels(table, clip_rows, [first_rows[name] for name in classes], event_rows, list(files.values()))


def _apart_from_reviews(
    reviews: set[Path], rows: list[Row], clip_of_row: np.ndarray, clips: int, problems: list[Problem]
) -> tuple[np.ndarray, list[Row], np.ndarray]:
    """Which clips the other files annotate, and the rows and their clips without the verdicts on those."""
    is_verdict = np.array([row.path in reviews for row in rows], bool)
    annotated = np.isin(np.arange(clips), clip_of_row[~is_verdict])
    is_kept = ~(is_verdict & annotated[clip_of_row])
    for row in itertools.compress(rows, ~is_kept):
        if row.labels or row.rejected:
            problems.append(row.problem("unused verdict", ANNOTATION_STANDS, is_error=False))
    return annotated, list(itertools.compress(rows, is_kept)), clip_of_row[is_kept]


def _has_times(path: Path, files: Mapping[str, LabelFile]) -> bool:
    filled = (file for file in files.values() if any(row.line or row.labels for row in file.rows))
    examples = {file.has_times: file.path for file in filled}
    if len(examples) > 1:
        raise FileError(
            path, f"{examples[True]} has times and {examples[False]} has none; keep them in two folders"
        )
    return True in examples if examples else any(file.has_times for file in files.values())


class _Clips:
    """Numbers the distinct recordings that the rows of label files mean."""

    def __init__(self, path: Path, matcher: NameMatcher | None, problems: list[Problem]) -> None:
        self._path, self._matcher, self._problems = path, matcher, problems
        self.numbers: dict[str, int] = {}
        self.first_rows: list[Row] = []
        self._longest_names: list[str] = []

    def of_rows(self, relative: str, rows: list[Row]) -> list[int]:
        """Each row's clip, or -1. A folder of class folders has no path within itself."""
        names = LabelNames(relative, all(row.name == rows[0].name for row in rows)) if relative else None
        known: dict[str, int] = {}
        for row in rows:
            if row.name not in known:
                known[row.name] = self._clip_of(row, names)
        return [known[row.name] for row in rows]

    def _clip_of(self, row: Row, names: LabelNames | None) -> int:
        name, matcher = path_from_cell(row.name), self._matcher
        shown = names.best(name.replace("\\", "/")) if names else name
        found = [shown]
        if matcher:
            found = names.find(matcher, name) if names else _in_folder(matcher, self._path, name)
        if matcher and not found:
            hint = "" if name else "; labels without file names must be named after their recording"
            cause = f"{name or shown!r} is not in {matcher.recordings.root}{hint}"
            return self._refuse("missing audio", row, cause)
        if len(found) > 1:
            cause = f"{shown!r} may be {found[0]!r} or {found[1]!r}; give its full path"
            return self._refuse("unclear name", row, cause)
        if (clip := self.numbers.setdefault(found[0], len(self.numbers))) == len(self.first_rows):
            self.first_rows.append(row)
            self._longest_names.append(shown)
            return clip
        if in_other_folders(shown, other := self._longest_names[clip]):
            cause = f"{shown!r} and {other!r} differ, but both fit only {found[0]!r}"
            return self._refuse("unclear name", row, cause)
        self._longest_names[clip] = max(other, shown, key=len)
        if (first := self.first_rows[clip].path) != row.path:
            cause = f"{found[0]!r} is also labelled in {first}; the labels of both are used"
            self._problems.append(row.problem("labelled twice", cause, is_error=False))
        return clip

    def _refuse(self, kind: str, row: Row, cause: str) -> int:
        self._problems.append(Problem(kind, row.path, row.line if row.name else None, cause))
        return -1


def _clips(
    path: Path, files: Mapping[str, LabelFile], matcher: NameMatcher | None, problems: list[Problem]
) -> tuple[list[str], list[Row], list[Row], np.ndarray]:
    """The distinct recordings and their first rows; the rows that have a recording, and which that is."""
    clips = _Clips(path, matcher, problems)
    numbers = itertools.chain.from_iterable(clips.of_rows(name, file.rows) for name, file in files.items())
    clip_of_row = np.fromiter(numbers, np.int64)
    rows = itertools.chain.from_iterable(file.rows for file in files.values())
    kept = list(itertools.compress(rows, (clip_of_row >= 0).tolist()))
    return list(clips.numbers), clips.first_rows, kept, clip_of_row[clip_of_row >= 0]


def _in_folder(matcher: NameMatcher, folder: Path, name: str) -> list[str]:
    """A recording in a class's folder, which may lie within the audio folder or be a copy of it."""
    within = os.path.relpath(folder / name, matcher.recordings.root)
    return matcher.candidates(f"/{name}" if within.startswith("../") else within)


def _classes(rows: list[Row], problems: list[Problem]) -> dict[str, Row]:
    """Each class's first row."""
    firsts = {row.labels: row for row in reversed(rows)}
    first_rows: dict[str, Row] = {}
    for labels in dict.fromkeys(row.labels for row in rows):
        for name in labels:
            first_rows.setdefault(name, firsts[labels])
    spellings: dict[str, str] = {}
    for name, row in first_rows.items():
        if cause := why_no_class(name, first_rows, was_split=bool(row.line) and math.isnan(row.onset)):
            problems.append(row.problem("class name", f"the label {name!r:.80} {cause}"))
        elif (other := spellings.setdefault(label_key(name), name)) != name:
            cause = f"{name!r} is spelled {other!r} {first_rows[other].place(row)}; use one spelling"
            problems.append(row.problem("class name", cause))
    return first_rows


def _unexplained_blank(row: Row) -> Problem:
    cause = (
        f"the label is empty; say what that means with {option('blank_labels', 'negative')} (the clip has "
        f"none of the classes) or {option('blank_labels', 'unlabelled')}"
    )
    return row.problem("empty label", cause)


def _per_clip(
    field: str, rows: list[Row], clip_of_row: np.ndarray, clips: int, problems: list[Problem]
) -> np.ndarray:
    """A column whose value belongs to the clip. It is enough to give it on one of the clip's rows."""
    spelling = fold_name if field == "fold" else group_name
    texts = [getattr(row, field) for row in rows]
    spelled = {text: spelling(text) for text in set(texts)}
    for text in filter(is_spreadsheet_error, spelled):
        cause = f"the {field} {text!r} is a spreadsheet's error"
        problems.append(rows[texts.index(text)].problem("unreadable labels", cause))
    values = [""] * clips
    for row, text, clip in zip(rows, texts, clip_of_row.tolist(), strict=True):
        if not values[clip]:
            values[clip] = spelled[text]
        elif text and spelled[text] != values[clip]:
            cause = f"the file has {field} {spelled[text]!r} here, but {values[clip]!r} further up"
            problems.append(row.problem(f"two {field}s", cause))
    return np.array(values, str)


def _named_groups(
    path: Path, filenames: list[str], clip_rows: list[Row], options: LabelOptions, problems: list[Problem]
) -> np.ndarray | None:
    groups = groups_from_names(filenames, options.group_by)
    if groups is None and options.title("group") not in (None, "none"):
        raise FileError(
            path,
            f"has no column {options.title('group')!r}; {option('group_by')} also takes 'folder', or a "
            r"pattern with the group in parentheses, such as 'site(\d+)'",
        )
    if groups is None:
        return None
    for clip in np.flatnonzero(groups == "").tolist():
        cause = f"{option('group_by', options.group_by)} finds no group in {filenames[clip]!r}"
        problems.append(clip_rows[clip].problem("no group", cause))
    return groups


def _with_events(
    table: ClipTable, clip: np.ndarray, label: np.ndarray, rows: list[Row], several_files: bool
) -> tuple[ClipTable, list[Row]]:
    """An event that two files give alike counts once."""
    if several_files:
        first_paths: dict[tuple[int, float, float, int], Path] = {}
        is_first = [
            first_paths.setdefault((number, row.onset, row.offset, index), row.path) is row.path
            for row, number, index in zip(rows, clip.tolist(), label.tolist(), strict=True)
        ]
        kept = np.array(is_first, bool)
        clip, label, rows = clip[kept], label[kept], list(itertools.compress(rows, is_first))
    onsets, offsets = np.array([row.onset for row in rows]), np.array([row.offset for row in rows])
    events = Events(clip, onsets, offsets, label)
    bands = np.stack([[row.low for row in rows], [row.high for row in rows]], 1)
    return dataclasses.replace(table, events=events, bands=None if np.isnan(bands).all() else bands), rows
