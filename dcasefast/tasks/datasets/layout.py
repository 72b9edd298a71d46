"""Finding a data set's files under its root, and saying what is wrong with a root that lacks them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from ..._core.tables import path_cell
from ...data.audio.recordings import Recordings, find_recordings
from ...errors import InputError

_MOST_ENTRIES_NAMED = 8


def find_root(given: Path, task: str, layouts: Sequence[Sequence[str]]) -> tuple[Path, Sequence[str]]:
    """The folder that holds all the paths of one of `layouts`, and that layout. Folders end with a slash.

    It is `given`, or the only such folder in it: archives unpack into a folder of their own.
    """
    if not given.is_dir():
        raise InputError(f"{given}: no such folder; {task} expects one with {_listing(layouts[0])}")
    folders = [path for path in _entries(given) if path.is_dir()]
    for candidates in ([given], folders):
        found = {root: layout for layout in layouts[::-1] for root in candidates if not _lacks(root, layout)}
        if len(found) > 1:
            names = _listing([f"{root.name}/" for root in found])
            raise InputError(f"{given} holds several data sets that {task} could read; name one of {names}")
        if found:
            return next(iter(found.items()))
    nearest = min(layouts, key=lambda layout: len(_lacks(given, layout)) / len(layout))
    lacking = _lacks(given, nearest)
    entries = [f"{path.name}/" if path.is_dir() else path.name for path in _entries(given)]
    raise InputError(
        f"{given} is not a {task} data set: expected {_listing(nearest)}; "
        f"found {_listing(entries) or 'an empty folder'}"
        + (f"; missing {_listing(lacking)}" if len(lacking) < len(nearest) else "")
    )


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _lacks(root: Path, layout: Sequence[str]) -> list[str]:
    return [
        path for path in layout if not (os.path.isdir if path[-1] == "/" else os.path.isfile)(root / path)
    ]


def _listing(names: Sequence[str]) -> str:
    more = len(names) - _MOST_ENTRIES_NAMED
    return ", ".join(names[:_MOST_ENTRIES_NAMED]) + (f" and {more} more" if more > 0 else "")


def base_name(filename: str) -> str:
    """A recording's cell in a submission."""
    return path_cell(PurePosixPath(filename).name)


def require_audio(root: Path, filenames: Sequence[str], sheet: str) -> None:
    if missing := [name for name in filenames if not (root / name).is_file()]:
        raise InputError(
            f"{root} lacks {len(missing)} of the {len(filenames)} recordings in {sheet}, such as "
            f"{missing[0]}; is every archive unpacked?"
        )


def find_test_sets(root: Path, folders: Mapping[str, str]) -> dict[str, Recordings]:
    """The recordings in each of these folders that exists and is not empty, by the set's name."""
    return {
        name: find_recordings(root / folder)
        for name, folder in folders.items()
        if (root / folder).is_dir() and _entries(root / folder)
    }
