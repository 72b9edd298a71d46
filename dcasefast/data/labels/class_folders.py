"""Recordings that are sorted into a folder for each class."""

import os
from pathlib import Path

from ...errors import option
from ..problems import FileError, Problem
from ..splits import TEST_FOLDS, TRAINING_FOLDS
from .cells import labels_in
from .rows import LabelFile, LabelOptions, Row

_SPLIT_FOLDERS = (*TRAINING_FOLDS, *TEST_FOLDS, "val", "valid", "validation", "dev")


def read_class_folders(
    folder: Path, recordings: list[str], options: LabelOptions, problems: list[Problem]
) -> LabelFile:
    """The first folder is the class, or the second where the first are train, validation and test."""
    paths = [name.split("/") for name in recordings]
    has_folds = all(steps[0].casefold() in _SPLIT_FOLDERS for steps in paths if len(steps) > 1)
    has_groups = options.group_by == "folder"
    rows, nested = [], []
    for name, steps in zip(recordings, paths, strict=True):
        fold = steps.pop(0) if has_folds else ""
        if len(steps) > 1:
            group = steps[1] if len(steps) > 2 and has_groups else ""
            labels = labels_in(steps[0], several=False)
            rows.append(Row(folder / os.path.dirname(name), None, name, labels, fold=fold, group=group))
        if len(steps) > 2:
            nested.append((name, steps[0]))
    if nested and not has_groups:
        name, label = nested[0]
        cause = f"is taken to be of the class {label!r}; the folders below that one are not classes"
        problems.append(Problem("nested classes", folder / name, None, cause, is_error=False))
    if has_groups and not nested:
        raise FileError(folder, f"{option('group_by', 'folder')} needs folders within those of the classes")
    return LabelFile(folder, "class folders", False, rows, has_folds, has_groups)
