"""Folds that keep each recording or site on one side."""

import dataclasses
import hashlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError, option, warn
from .clips import ClipTable, fold_name

DEFAULT_FOLDS = 5
MAX_FOLDS = 1000
TUNING_FOLDS = 10
_GROUPS_NAMED = 5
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
    """Splits clips into folds. A group shares one, and each class is spread as evenly as the groups allow.

    The result depends on the names, groups and labels, but not on their order.

    Args:
        table: The clips, from `read_labels`.
        count: The number of folds.

    Returns:
        Each clip's fold, as text from "1" to `count`.

    Example:
        >>> validation = table.select(assign_folds(table, 3) == "1")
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
    fold_of_group = _balance(*_contents(table, group_of_clip), len(shuffled), count)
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


def _balance(groups: np.ndarray, kinds: np.ndarray, shares: np.ndarray, size: int, count: int) -> np.ndarray:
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


class Split(NamedTuple):
    """Masks over a table's clips."""

    validation: np.ndarray
    test: np.ndarray
    reason: str = ""  # how the validation clips were chosen


class EarlierSplit(NamedTuple):
    """Masks of the clips that the starting run held out, and of those that it trained on."""

    held_out: np.ndarray
    trained: np.ndarray


def hold_out(
    table: ClipTable,
    valid_fold: int | str | None,
    count: int | None = None,
    group_by: str | None = None,
    earlier: EarlierSplit | None = None,
    balances: bool = True,
) -> Split:
    """The clips of `valid_fold`, and those of any test fold. The labels' own folds stand.

    Labels that have no folds, or only a training and a test part, are first split into `count` folds. Without
    groups or a `group_by`, folders that look like sites stay whole. Unless `balances` is off, groups that
    nobody asked for never put most of the clips into the validation fold.
    """
    folds = np.full(len(table), "") if table.folds is None else table.folds
    is_test, fold = np.isin(folds, TEST_FOLDS), fold_name(str(valid_fold))
    if not fold.isdecimal() or _own_folds(table):
        if count is not None:
            raise InputError(
                f"{option('folds')} needs a fold that is a number, and labels without folds of their own"
            )
        if valid_fold is None:
            return Split(np.zeros(len(table), bool), is_test)
        return Split(table.fold_mask(valid_fold), is_test, f"fold {valid_fold} of the labels")
    if earlier is not None:
        kept = _keeping_earlier(table, is_test, earlier, int(fold), count or DEFAULT_FOLDS, group_by)
        if kept.validation.any():
            return kept
    validation = np.zeros(len(table), bool)
    validation[~is_test], reason = _new_fold(table.select(~is_test), int(fold), count, group_by, balances)
    return Split(validation, is_test, reason)


def _named_folds(table: ClipTable) -> set[str]:
    """The labels' folds, but for a training part, which `hold_out` may split further."""
    return set() if table.folds is None else set(table.folds.tolist()) - {"", *TRAINING_FOLDS}


def _own_folds(table: ClipTable) -> list[str]:
    """The labels' folds, but for a training and a test part. Numbers come first, in their order."""
    names = _named_folds(table) - set(TEST_FOLDS)
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else math.inf, name))


def every_fold(table: ClipTable, count: int | None, group_by: str | None) -> list[str]:
    """The folds that `hold_out` can give, for a cross-validation."""
    if own := _own_folds(table):
        return own
    if table.folds is not None:
        table = table.select(~np.isin(table.folds, TEST_FOLDS))
    table, count, _ = _grouping(table, count, group_by, balances=True)
    assign_folds(table, count)  # it refuses a count that cannot be filled
    return [str(fold) for fold in range(1, count + 1)]


def _grouping(
    table: ClipTable, count: int | None, group_by: str | None, balances: bool
) -> tuple[ClipTable, int, str]:
    """The table with the groups that new folds keep whole, the number of folds, and how they are made."""
    if table.groups is None and group_by is None and (sites := _sites(table, balances)) is not None:
        table = dataclasses.replace(table, groups=sites)
        count = min(DEFAULT_FOLDS, count_groups(table)) if count is None else count
        return table, count, "keeping whole the folders, which look like sites"
    manner = "file by file" if table.groups is None else "keeping each group whole"
    return table, DEFAULT_FOLDS if count is None else count, manner


def _new_fold(
    table: ClipTable, fold: int, count: int | None, group_by: str | None, balances: bool
) -> tuple[np.ndarray, str]:
    """A mask of the fold, and how it was made."""
    is_guess = group_by is None and (table.groups is None or table.groups_are_guessed)
    table, count, manner = _grouping(table, count, group_by, balances)
    folds = assign_folds(table, count).astype(int)
    if not 1 <= fold <= count:
        raise InputError(f"there is no fold {fold}: labels without folds are split into folds 1 to {count}")
    sizes = np.bincount(folds[table.annotated])
    if balances and is_guess and table.groups is not None and 2 * sizes.max() > sizes.sum():
        # The fold with most of the clips comes last, so that fold 1 can always be held out.
        folds = (folds - sizes.argmax() - 1) % count + 1
        if fold == count:
            raise InputError(
                f"fold {fold} would hold out {sizes.max()} of the {sizes.sum()} clips, by {manner}; choose "
                f"another fold, name the groups with {option('group_by')}, or pass "
                f"{option('group_by', 'none')}"
            )
    reason = f"fold {fold} of {count}, made {manner}"
    if table.groups is not None:
        names = sorted(set(table.groups[folds == fold].tolist()) - {""})
        reason += f": {', '.join(names[:_GROUPS_NAMED])}"
        if len(names) > _GROUPS_NAMED:
            reason += f" and {len(names) - _GROUPS_NAMED} more"
    return folds == fold, reason


def _sites(table: ClipTable, balances: bool) -> np.ndarray | None:
    """Each clip's folder, if most classes are in several. Otherwise the folders sort by class.

    With `balances`, a few files beside one large folder are no second site: they could not fill a fold.
    """
    folders = top_folders(table.filenames)
    numbers, (clips, labels) = np.unique(folders, return_inverse=True)[1], np.nonzero(table.targets)
    _, folder_counts = np.unique(
        np.unique(labels * len(table) + numbers[clips]) // len(table), return_counts=True
    )
    if 2 * np.count_nonzero(folder_counts > 1) <= len(folder_counts):
        return None
    sizes = np.bincount(numbers[table.annotated])
    if balances and (sizes.sum() - sizes.max()) * DEFAULT_FOLDS < sizes.sum():
        return None
    return folders


def _keeping_earlier(
    table: ClipTable, is_test: np.ndarray, earlier: EarlierSplit, fold: int, count: int, group_by: str | None
) -> Split:
    """What was held out stays so, with its groups. Clips of new groups are split among themselves."""
    has_no_groups = table.groups is None and group_by is None
    sites = _sites(table, balances=True) if has_no_groups and earlier.held_out.any() else None
    if sites is not None and set(sites[earlier.held_out]).isdisjoint(sites[earlier.trained]):
        table = dataclasses.replace(table, groups=sites, groups_are_guessed=True)  # it kept them whole
    groups = np.array(_group_names(table), object)

    def with_groups(mask: np.ndarray) -> np.ndarray:
        own = set(groups[mask])
        return np.array([group in own for group in groups])

    trained = with_groups(earlier.trained)
    validation = with_groups(earlier.held_out) & ~earlier.trained & ~is_test
    if not (validation.any() or trained.any()):
        return Split(validation, is_test)
    reason = "those that the starting run held out"
    is_new = ~(validation | trained | is_test)
    new = table.select(is_new)
    if len(new) and new.groups is None and group_by is None:
        new = dataclasses.replace(new, groups=_sites(new, balances=True), groups_are_guessed=True)
    if count_groups(new) >= count:
        validation[is_new], _ = _new_fold(new, fold, count, group_by, balances=True)
        reason += f", and fold {fold} of {count} of the new clips"
    return Split(validation, is_test, reason)


def is_automatic_fold(validation: ClipTable) -> bool:
    """Whether `hold_out` chose these clips, and not the labels' own folds."""
    return bool(len(validation)) and not _named_folds(validation)


def groups_across(groups: Sequence[str], sides: Sequence[object]) -> Iterator[tuple[int, int]]:
    """For each further side that a group appears on, the group's first clip and its first on that side."""
    firsts: dict[str, int] = {}
    seen = set()
    for clip, (group, side) in enumerate(zip(groups, sides, strict=True)):
        first = firsts.setdefault(group, clip)
        if group and sides[first] != side and (group, side) not in seen:
            seen.add((group, side))
            yield first, clip


def check_groups_apart(training: ClipTable, held_out: ClipTable, origin: object) -> None:
    """Refuses a group with clips on both sides, or only warns if the groups' column was guessed."""
    groups, names = _group_names(training) + _group_names(held_out), training.filenames + held_out.filenames
    if not (shared := list(groups_across(groups, [False] * len(training) + [True] * len(held_out)))):
        return
    trained, held = shared[0]
    sides = f"trained on ({names[trained]}) and held out ({names[held]})"
    cause = f"{origin}: the group {groups[held]!r} would be both {sides}"
    if not training.groups_are_guessed:
        raise InputError(f"{cause}; keep each group in one fold, or pass {option('group_by', 'none')}")
    others = f", as would {len(shared) - 1} more" if len(shared) > 1 else ""
    warn(f"{cause}{others}; the labels' folds stand, but the validation figures may be too good")
