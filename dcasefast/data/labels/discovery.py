"""Finds the label files in a folder."""

import re
from pathlib import Path

from ..audio.recordings import AUDIO_SUFFIXES, NameMatcher, find_files
from ..problems import FileError, Problem
from .class_folders import read_class_folders
from .formats import LABEL_SUFFIXES, NotLabels, read_label_file
from .names import LabelNames
from .rows import LabelFile, LabelOptions, Row
from .source import LabelSource

_DOCUMENTS = re.compile(r"(.*/)?(read_?me|licen[cs]e|copying|attribution|citation)s?\.\w+", re.IGNORECASE)
_RUN_FILE, _PREDICTED_TABLES = "training.json", {"scores.csv", "failed.csv"}


def read_label_folder(
    folder: Path, matcher: NameMatcher | None, options: LabelOptions, problems: list[Problem]
) -> dict[str, LabelFile]:
    """The label files by their paths within `folder`. Without any, its sub-folders are the classes."""
    names = find_files(folder, (*LABEL_SUFFIXES, *AUDIO_SUFFIXES, _RUN_FILE))
    recordings = [name for name in names if name.lower().endswith(AUDIO_SUFFIXES)]
    if options.title("label") == "folder" and recordings:
        return {"": read_class_folders(folder, recordings, options, problems)}
    # Beside its events, the folder that `predict` wrote has two other tables.
    other_tables = _PREDICTED_TABLES if {*names} >= _PREDICTED_TABLES else set()
    outputs = _output_folders(names)
    cause = "was skipped: it holds a run or predictions, and not labels"
    problems += (Problem("skipped file", folder / name, None, cause, is_error=False) for name in outputs)
    files, has_unreadable = {}, False
    for name in names:
        if not name.lower().endswith(LABEL_SUFFIXES) or name in other_tables or name.startswith(outputs):
            continue
        if _DOCUMENTS.fullmatch(name) and not _has_recording(matcher, name):
            continue
        path = folder / name
        try:
            found = read_label_file(LabelSource(path, options, problems, is_alone=False))
            if matcher and found.rows == [Row(path, None, "")] and not _has_recording(matcher, name):
                raise NotLabels(path, "has no labels")
            files[name] = found
        except FileError as error:
            if isinstance(error, NotLabels) and not _has_recording(matcher, name):
                cause = "was skipped: it holds no labels that can be read, and is named after no recording"
                problems.append(Problem("skipped file", path, None, cause, is_error=False))
            else:
                problems.append(error.problem)
                has_unreadable = True
    if files or has_unreadable:
        return files
    if not any("/" in name for name in recordings):
        raise FileError(folder, "holds neither label files nor a folder of recordings for each class")
    return {"": read_class_folders(folder, recordings, options, problems)}


def _output_folders(names: list[str]) -> tuple[str, ...]:
    """Those that `train` and `predict` wrote below a folder. Their tables would pass for its labels."""
    runs, *tables = (
        {name.removesuffix(file) for name in names if name.endswith(f"/{file}")}
        for file in (_RUN_FILE, *_PREDICTED_TABLES)
    )
    return tuple(sorted(runs | set.intersection(*tables)))


def _has_recording(matcher: NameMatcher | None, relative: str) -> bool:
    return bool(matcher and LabelNames(relative).find(matcher, ""))
