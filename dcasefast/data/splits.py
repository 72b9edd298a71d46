"""Folds that keep each recording or site on one side."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Sequence

import numpy as np

from ..errors import InputError, option
from .clips import ClipTable, fold_name

DEFAULT_FOLDS = 5
MAX_FOLDS = 1000
TUNING_FOLDS = 10
TRAINING_FOLDS = ("train", "training")
TEST_FOLDS = ("test", "testing", "eval", "evaluate", "evaluation")


def groups_from_names(filenames: Sequence[str], group_by: str | None) -> np.ndarray | None:
    """Each path's first folder, or what a pattern's parentheses capture in it ("" where it does not fit).

    None if `group_by` is neither "folder" nor such a pattern.
    """
    if group_by == "folder":
        return np.array(
            [name.partition("/")[0].casefold() if "/" in name else "." for name in filenames], str
        )
    if group_by is None or "(" not in group_by:
        return None
    try:
        pattern = re.compile(group_by)
    except re.error as error:
        raise InputError(f"{option('group_by', group_by)} is not a regular expression: {error}") from error
    matches = map(pattern.search, filenames)
    return np.array([" ".join(filter(None, m.groups())).casefold() if m else "" for m in matches], str)


def _group_names(table: ClipTable) -> list[str]:
    """A clip without a group is one of its own."""
    groups = [""] * len(table) if table.groups is None else table.groups.tolist()
    return [group or f"\0{filename}" for group, filename in zip(groups, table.filenames, strict=True)]


def count_groups(table: ClipTable) -> int:
    """The most folds that the annotated clips can fill."""
    return len(set(_group_names(table.select(table.annotated))))


def assign_folds(table: ClipTable, count: int = DEFAULT_FOLDS) -> np.ndarray:
    """A fold from "1" to `count` for each clip. A group shares one, and each class is spread evenly.

    The result depends on the names, groups and labels, but not on their order.
    """
    if not 2 <= count <= MAX_FOLDS:
        raise InputError(f"the number of folds must be from 2 to {MAX_FOLDS}, got {count}")
    if (available := count_groups(table)) < count:
        kind = "recordings" if table.groups is None else "groups"
        hint = f"; pass {option('folds', available)}" if available > 1 else ""
        raise InputError(f"{count} folds need as many annotated {kind}, but there are {available}" + hint)
    names = _group_names(table)
    # Names often follow the date or the place, which a fold should not.
    shuffled = sorted(set(names), key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
    number = {name: index for index, name in enumerate(shuffled)}
    group_of_clip = np.array([number[name] for name in names], np.int64)
    fold_of_group = _deal(*_contents(table, group_of_clip), len(shuffled), count)
    return np.arange(1, count + 1).astype(f"U{len(str(count))}")[fold_of_group[group_of_clip]]


def _contents(table: ClipTable, group_of_clip: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sorted (group, kind, share of that kind's clips). The kinds are the classes, then "none" and "any"."""
    classes = len(table.classes)
    clips, kinds = np.nonzero(table.targets)
    negative = np.flatnonzero(table.annotated & ~table.targets.any(1))
    annotated = np.flatnonzero(table.annotated)
    clips = np.concatenate([clips, negative, annotated])
    kinds = np.concatenate([kinds, np.full(len(negative), classes), np.full(len(annotated), classes + 1)])
    pairs, counts = np.unique(group_of_clip[clips] * (classes + 2) + kinds, return_counts=True)
    groups, kinds = np.divmod(pairs, classes + 2)
    return groups, kinds, counts / np.bincount(kinds, counts)[kinds]


def _deal(groups: np.ndarray, kinds: np.ndarray, shares: np.ndarray, size: int, count: int) -> np.ndarray:
    """Gives each group, the weightiest first, to the fold that has least of what it holds."""
    bounds = np.searchsorted(groups, np.arange(size + 1)).tolist()
    held = np.zeros((kinds.max() + 1, count))
    fold_of_group = np.arange(size) % count
    weights = np.bincount(groups, shares**2, size).astype(np.float32)
    for group in np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)].tolist():
        own = slice(bounds[group], bounds[group + 1])
        fold_of_group[group] = fold = (shares[own] @ held[kinds[own]]).astype(np.float32).argmin()
        held[kinds[own], fold] += shares[own]
    return fold_of_group


def tenths(table: ClipTable) -> list[np.ndarray]:
    """Masks of ten folds, or of one for each group if there are fewer: the candidates for a tuning set."""
    count = min(TUNING_FOLDS, count_groups(table))
    if count < 2:
        return []
    folds = assign_folds(table, count)
    return [folds == str(fold) for fold in range(1, count + 1)]


def top_folders(filenames: Sequence[str]) -> np.ndarray:
    """Each path's first folder below those that all of them share."""
    shared = os.path.commonprefix(list(filenames)).rfind("/") + 1  # noqa: RUF071  (cut back to a slash)
    return np.array([name[shared:].rpartition("/")[0].partition("/")[0] + "/" for name in filenames], str)


def _with_sites(table: ClipTable) -> ClipTable:
    """Folders are taken for sites if most classes are in several. Otherwise they sort by class."""
    folders = top_folders(table.filenames)
    numbers, (clips, labels) = np.unique(folders, return_inverse=True)[1], np.nonzero(table.targets)
    _, folder_counts = np.unique(
        np.unique(labels * len(table) + numbers[clips]) // len(table), return_counts=True
    )
    are_sites = 2 * np.count_nonzero(folder_counts > 1) > len(folder_counts)
    return dataclasses.replace(table, groups=folders) if are_sites else table


def hold_out(
    table: ClipTable, valid_fold: int | str | None, count: int | None = None, group_by: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the clips in `valid_fold` and in any test fold.

    Labels that have no folds, or only a training and a test part, are first dealt into `count` folds.
    Without groups or a `group_by`, folders that look like sites stay whole.
    """
    folds = np.full(len(table), "") if table.folds is None else table.folds
    is_test = np.isin(folds, TEST_FOLDS)
    is_number = fold_name(str(valid_fold)).isdecimal()
    if not is_number or not (is_test | np.isin(folds, ("", *TRAINING_FOLDS))).all():
        if count is not None:
            raise InputError(
                f"{option('folds')} needs a fold that is a number, and labels without folds of their own"
            )
        return np.zeros(len(table), bool) if valid_fold is None else table.fold_mask(valid_fold), is_test
    dealt, usual_count = table.select(~is_test), DEFAULT_FOLDS
    if dealt.groups is None and group_by is None and (dealt := _with_sites(dealt)).groups is not None:
        usual_count = min(usual_count, count_groups(dealt))
    count, fold = usual_count if count is None else count, fold_name(str(valid_fold))
    held_out = np.zeros(len(table), bool)
    held_out[~is_test] = assign_folds(dealt, count) == fold
    if not held_out.any():
        raise InputError(f"there is no fold {fold}: labels without folds are dealt into folds 1 to {count}")
    return held_out, is_test


def was_dealt(validation: ClipTable) -> bool:
    """Whether `hold_out` chose these clips, and not the labels' own folds."""
    has_own_fold = validation.folds is not None and not np.isin(validation.folds, ("", *TRAINING_FOLDS)).all()
    return bool(len(validation)) and not has_own_fold


def refuse_leaks(training: ClipTable, validation: ClipTable, origin: object) -> None:
    """Raises if a group has clips on both sides. `origin` is the labels' path."""
    trained = dict(zip(_group_names(training), training.filenames, strict=True))
    for group, filename in zip(_group_names(validation), validation.filenames, strict=True):
        if group in trained:
            raise InputError(
                f"{origin}: the group {group!r} would be both trained on ({trained[group]}) and held out "
                f"({filename}); keep each group in one fold, or pass {option('group_by', 'none')}"
            )
