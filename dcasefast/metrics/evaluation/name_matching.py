"""Which of the reference's classes and recordings a system's names mean."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..._core.files import PathLike
from ...data.audio.recordings import NameMatcher, Recordings, folder_depth
from ...data.labels.cells import label_key
from ...data.labels.names import without_ending
from ...errors import InputError
from ..figures import some_of


def class_name(text: str) -> str:
    return " ".join(text.split())


def _spelling(name: str) -> str:
    return re.sub(r"\b-\b", " ", label_key(name))


def class_positions(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Where each of a system's class names is in `classes`, whatever its case or hyphens; -1 if it is not."""
    names = [class_name(name) for name in names]
    exact, used = {name: index for index, name in enumerate(classes)}, set(names)
    similar = {_spelling(name): index for name, index in exact.items() if name not in used}
    return np.array([exact.get(name, similar.get(_spelling(name), -1)) for name in names], np.int64)


def with_classes(classes: Sequence[str], others: Sequence[str]) -> list[str]:
    """`classes`, and after them those of `others` that are new."""
    new = (others[index] for index in np.flatnonzero(class_positions(others, classes) < 0).tolist())
    return [*classes, *dict.fromkeys(map(class_name, new))]


def clip_rows(names: Sequence[str], reference: Sequence[str], path: PathLike) -> np.ndarray:
    """The reference's row for each distinct name, or -1. Case, suffix and leading folders may differ."""
    rows = _matching_rows(names, reference, path)
    if (left := np.flatnonzero(rows < 0)).size:
        # Either side may be label files with names such as a_labels.txt.
        free = np.setdiff1d(np.arange(len(reference)), rows)
        own = [without_ending(names[row]) for row in left.tolist()]
        found = _matching_rows(own, [without_ending(reference[row]) for row in free.tolist()], path)
        rows[left[found >= 0]] = free[found[found >= 0]]
    if names and rows.max() < 0:
        cause = f"it has {names[0]!r}, not {reference[0]!r}"
        raise InputError(f"{path} has none of the reference's recordings: {cause}")
    return rows


def _matching_rows(names: Sequence[str], reference: Sequence[str], path: PathLike) -> np.ndarray:
    """The closest matches are made first, so that namesakes in other folders cannot claim them."""
    row_of = {name: row for row, name in enumerate(reference)}
    name_of = {name: name for name in names if name in row_of}
    # A name that starts at the root may also have more leading folders than its match.
    for find in (NameMatcher.at_same_path, NameMatcher.candidates):
        matcher = NameMatcher(Recordings(Path("/"), [name for name in reference if name not in name_of]))
        matched = set(name_of.values())
        for name in (name for name in names if name not in matched):
            found = find(matcher, f"/{name}")
            if len(found) > 1:
                cause = f"{name!r} may be the reference's {some_of(found)}"
                raise InputError(f"{path}: {cause}; give its full path")
            if found and name_of.setdefault(found[0], name) != name:
                cause = f"the reference's {found[0]!r} may be {name_of[found[0]]!r} or {name!r}"
                raise InputError(f"{path}: {cause}; give its full path")
    rows = {name: row_of[match] for match, name in name_of.items()}
    return np.array([rows.get(name, -1) for name in names], np.int64)


def refuse_namesakes(
    names: Sequence[str], rows: np.ndarray, reference: Sequence[str], path: PathLike
) -> None:
    """For a table that lists only some recordings, where a namesake could take an absent one's place.

    Pairs with folders on both sides show how many the two tables differ by. Any other difference is suspect.
    """
    pairs = [
        (name, reference[row], folder_depth(name), folder_depth(reference[row]))
        for name, row in zip(names, rows.tolist(), strict=True)
        if row >= 0
    ]
    if differences := {own - other for *_, own, other in pairs if own and other}:
        for name, match, own, other in pairs:
            if own != other and own - other not in differences:
                raise InputError(
                    f"{path}: {name!r} may be the reference's {match!r} or a namesake in another folder; "
                    "give both tables the same paths, or pass predict's whole folder"
                )
