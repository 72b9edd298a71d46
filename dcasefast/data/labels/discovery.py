"""Finds the label files in a folder, tells their formats apart, and says which recording each is about."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ...errors import InputError
from ..audio.recordings import AUDIO_SUFFIXES, NameMatcher, find_files
from ..problems import LineError, Problem
from ..sheets import (
    Sheet,
    find_first_row,
    find_header,
    first_line_header,
    missing_header,
    parse_sheet,
    read_text,
    with_stray_quotes_escaped,
)
from ..splits import TEST_FOLDS, TRAINING_FOLDS
from .audacity import audacity_labels, find_track
from .cells import labels_in
from .clip_sheet import dcase_titles, sheet_labels
from .names import LabelNames
from .raven import RAVEN_TITLES, is_raven, raven_labels
from .rows import SHEET_TITLES, LabelFile, LabelOptions, Row

_SUFFIXES = tuple(f".{kind}{gz}" for kind in ("txt", "csv", "tsv", "ann", "lab") for gz in ("", ".gz"))
_DOCUMENTS = re.compile(r"(.*/)?(read_?me|licen[cs]e|copying|attribution|citation)s?\.\w+", re.IGNORECASE)
_RUN_FILE, _PREDICTED_TABLES = "training.json", {"scores.csv", "failed.csv"}
_SPLIT_FOLDERS = (*TRAINING_FOLDS, *TEST_FOLDS, "val", "valid", "validation", "dev")


class NotLabels(InputError):
    """A file that is in none of the formats."""


def parse_label_file(
    path: Path,
    options: LabelOptions,
    problems: list[Problem],
    is_alone: bool = True,
    other_file_titles: tuple[str, ...] = (),
    other_titles: Iterable[str] = (),
) -> Sheet | LabelFile:
    """A sheet that names its recordings is left as one: it may hold a system's scores, not labels."""
    text = read_text(path, options.encoding)
    track = find_track(text)
    files, onsets = options.names("file"), options.names("onset")
    if not options.title("file"):
        files += other_file_titles
    header = None
    if text and (not track or track[0]):
        given = (*onsets, *options.names("offset"), *options.names("label"))
        known = (*SHEET_TITLES, *RAVEN_TITLES, *files, *given, *other_titles)
        header = first_line_header(text, known) or find_header(path, text, (*files, *onsets), known)
    if header:
        above, separator = header
        if '"' in text and separator == "\t" and is_raven(_titles_only(path, text, above)):
            text = with_stray_quotes_escaped(text)
        sheet = parse_sheet(path, text, above, separator, problems=problems)
        if is_raven(sheet):
            return raven_labels(sheet, options, problems)
        if sheet.has(files) and (sheet.rows or is_alone):
            return sheet
        if sheet.has(files) or sheet.has(onsets):
            found = sheet_labels(sheet, options, problems)
            return found if sheet.rows else found._replace(rows=[Row(path, None, "")])
    elif (
        is_alone and not (track and not track[0]) and (first_row := find_first_row(path, text, dcase_titles))
    ):
        return parse_sheet(path, text, *first_row, problems=problems)
    elif track or (not text.strip() and (path.suffix.lower() == ".txt" or not is_alone)):
        return audacity_labels(path, text, *(track or (0, "\t")), problems)
    wanted = options.title("file") or "filename"
    raise NotLabels(f"{missing_header(path, text, wanted)}. Name the column with --column file=TITLE")


def _titles_only(path: Path, text: str, above: int) -> Sheet:
    return Sheet(path, text.split("\n", above + 1)[above].split("\t"), [])


def read_label_file(
    path: Path, options: LabelOptions, problems: list[Problem], is_alone: bool = True
) -> LabelFile:
    found = parse_label_file(path, options, problems, is_alone)
    return sheet_labels(found, options, problems) if isinstance(found, Sheet) else found


def read_label_folder(
    folder: Path, matcher: NameMatcher | None, options: LabelOptions, problems: list[Problem]
) -> dict[str, LabelFile]:
    """The label files by their paths within `folder`. Without any, its sub-folders are the classes."""
    names = find_files(folder, (*_SUFFIXES, *AUDIO_SUFFIXES, _RUN_FILE))
    recordings = [name for name in names if name.lower().endswith(AUDIO_SUFFIXES)]
    if options.title("label") == "folder" and recordings:
        return {"": _class_folders(folder, recordings, options, problems)}
    # Beside its events, the folder that `predict` wrote has two other tables.
    other_tables = _PREDICTED_TABLES if {*names} >= _PREDICTED_TABLES else set()
    outputs = _output_folders(names)
    cause = "was skipped: it holds a run or predictions, and not labels"
    problems += (Problem("skipped file", folder / name, None, cause, is_error=False) for name in outputs)
    files, has_unreadable = {}, False
    for name in names:
        if not name.lower().endswith(_SUFFIXES) or name in other_tables or name.startswith(outputs):
            continue
        if _DOCUMENTS.fullmatch(name) and not _has_recording(matcher, name):
            continue
        path = folder / name
        try:
            found = read_label_file(path, options, problems, is_alone=False)
            if matcher and found.rows == [Row(path, None, "")] and not _has_recording(matcher, name):
                raise NotLabels(f"{path} has no labels")
            files[name] = found
        except InputError as error:
            if isinstance(error, NotLabels) and not _has_recording(matcher, name):
                cause = "was skipped: it holds no labels that can be read, and is named after no recording"
                problems.append(Problem("skipped file", path, None, cause, is_error=False))
            else:
                problems.append(unreadable(path, error))
                has_unreadable = True
    if files or has_unreadable:
        return files
    if not any("/" in name for name in recordings):
        raise InputError(f"{folder} holds neither label files nor a folder of recordings for each class")
    return {"": _class_folders(folder, recordings, options, problems)}


def _output_folders(names: list[str]) -> tuple[str, ...]:
    """Those that `train` and `predict` wrote below a folder. Their tables would pass for its labels."""
    runs, *tables = (
        {name.removesuffix(file) for name in names if name.endswith(f"/{file}")}
        for file in (_RUN_FILE, *_PREDICTED_TABLES)
    )
    return tuple(sorted(runs | set.intersection(*tables)))


def _has_recording(matcher: NameMatcher | None, relative: str) -> bool:
    return bool(matcher and LabelNames(relative).find(matcher, ""))


def unreadable(path: Path, error: InputError) -> Problem:
    if isinstance(error, LineError):
        return error.problem
    return Problem("unreadable labels", path, None, str(error).removeprefix(str(path)).lstrip(": "))


def _class_folders(
    folder: Path, recordings: list[str], options: LabelOptions, problems: list[Problem]
) -> LabelFile:
    """The first folder is the class, or the second where the first are train, validation and test."""
    paths = [name.split("/") for name in recordings]
    has_folds = all(steps[0].casefold() in _SPLIT_FOLDERS for steps in paths if len(steps) > 1)
    rows, nested = [], None
    for name, steps in zip(recordings, paths, strict=True):
        fold = steps.pop(0) if has_folds else ""
        if len(steps) > 1:
            nested = nested or (len(steps) > 2 and (name, steps[0]))
            group = steps[1] if len(steps) > 2 and options.group_by == "folder" else ""
            label = labels_in(steps[0], False)
            rows.append(Row(folder / os.path.dirname(name), None, name, label, fold=fold, group=group))
    if nested and options.group_by != "folder":
        cause = f"is taken to be of the class {nested[1]!r}; the folders below that one are not classes"
        problems.append(Problem("nested classes", folder / nested[0], None, cause, is_error=False))
    if options.group_by == "folder" and not nested:
        raise InputError(
            f"--group-by folder needs folders within those of the classes, and {folder} has none"
        )
    return LabelFile(folder, "class folders", False, rows, has_folds, options.group_by == "folder")
