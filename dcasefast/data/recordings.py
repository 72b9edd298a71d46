"""Finding the recordings in a folder or a list, and telling which one a name in a sheet means."""

import collections
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from .files import PathLike
from .sheets import read_file_list

AUDIO_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in (
        *("wav", "wave", "bwf", "rf64", "w64", "flac", "ogg", "oga", "opus", "mp3", "mp2"),
        *("aif", "aiff", "aifc", "au", "snd", "caf", "sph"),
        # libsndfile decodes none of these. They are found so that they are reported, and not passed over.
        *("m4a", "aac", "wma", "amr", "wv", "ape"),
    )
)
_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")
_LITTER = {
    "__macosx",
    "$recycle.bin",
    "recycler",
    "system volume information",
    "lost+found",
    "@eadir",
    "#recycle",
}


class Recordings(NamedTuple):
    root: Path
    filenames: list[str]  # relative to the root, with forward slashes; sorted, unless they were listed


def find_recordings(source: PathLike | Iterable[PathLike]) -> Recordings:
    """The recordings in and below a folder, in one file, in a text file of paths, or in a list."""
    if not isinstance(source, str | os.PathLike):
        paths = list(source)
        if others := [path for path in paths if not isinstance(path, str | os.PathLike)]:
            raise InputError(f"a list of recordings must hold paths, got {type(others[0]).__name__}")
        return _under_common_root(paths, "the list of recordings")
    path = Path(source)
    if path.is_dir():
        if filenames := sorted(_walk(os.fspath(path), "", {os.path.realpath(path)})):
            return Recordings(path, filenames)
        raise InputError(f"{path} holds no recordings (WAV, FLAC, Ogg, MP3, AIFF, ...)")
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.suffix.lower() in _LIST_SUFFIXES:
        return _under_common_root((path.parent / name for name in read_file_list(path)), str(path))
    return Recordings(path.parent, [path.name])


def _walk(folder: str, prefix: str, ancestors: set[str]) -> Iterator[str]:
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _LITTER:
            continue
        if not entry.is_dir():
            if entry.name.lower().endswith(AUDIO_SUFFIXES):
                yield prefix + entry.name
        elif (real := os.path.realpath(entry)) not in ancestors:
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})


def _under_common_root(paths: Iterable[PathLike], origin: str) -> Recordings:
    absolute = dict.fromkeys(os.path.abspath(path) for path in paths)
    if not absolute:
        raise InputError(f"{origin} names no recordings")
    root = os.path.commonpath({os.path.dirname(path) for path in absolute})
    names = (path[len(root) :].lstrip(os.sep).replace(os.sep, "/") for path in absolute)
    return Recordings(Path(root), list(names))


def _parts(name: str) -> list[str]:
    """The steps of a path, in a form that is the same on every operating system."""
    steps = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").split("/")
    return [step for step in steps if step not in ("", ".", "..")] or [""]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.endswith(AUDIO_SUFFIXES) else name


class NameMatcher:
    """Finds recordings by names that differ in case, slashes, suffix or leading folders."""

    def __init__(self, recordings: Recordings) -> None:
        self._exact = set(recordings.filenames)
        self._root = _parts(os.path.abspath(recordings.root))
        self._by_stem: dict[str, list[tuple[str, list[str]]]] = collections.defaultdict(list)

    def candidates(self, name: str) -> list[str]:
        """The recordings that `name` may mean."""
        if name in self._exact:
            return [name]
        if not self._by_stem:
            for filename in sorted(self._exact):
                parts = _parts(filename)
                self._by_stem[_stem(parts[-1])].append((filename, parts))
        *folders, last = _parts(name)
        from_elsewhere = re.match(r"[/\\]|[A-Za-z]:", name)
        found = [
            (filename, parts[-1])
            for filename, parts in self._by_stem.get(_stem(last), ())
            if _ends_with(self._root + parts[:-1], folders)
            or (from_elsewhere and _ends_with(folders, parts[:-1]))
        ]
        return [filename for filename, own in found if own == last] or [filename for filename, _ in found]


def in_other_folders(first: str, second: str) -> bool:
    """Whether two paths name different folders, and are not a longer and a shorter way to say one."""
    shorter, longer = sorted((_parts(first)[:-1], _parts(second)[:-1]), key=len)
    return not _ends_with(longer, shorter)


def _ends_with(steps: list[str], end: list[str]) -> bool:
    return not end or steps[-len(end) :] == end
