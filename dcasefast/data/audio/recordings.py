"""Finding the recordings in a folder or a list, and telling which one a name in a sheet means."""

import collections
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..._core.files import PathLike
from ...errors import InputError
from ..sheets import read_file_list

_SOUND = """
    wav wave bwf bw64 rf64 w64 amb flac ogg oga opus spx mp3 mp2 mp1 mpa mpga aif aiff aifc au snd caf sph
    nist voc m4a m4b m4r f4a qta aac adts alac 3ga amr awb wma weba mka wv ape tta tak shn mpc ac3 eac3
    ec3 dts dsf dss ra
"""
_VIDEO = """
    mp4 m4v f4v mov qt 3gp 3gpp 3g2 webm mkv avi divx wmv asf flv ogv ogm ogx mpg mpeg vob ts mts m2t m2ts
    mxf dv rm rmvb
"""
# No decoder here reads these. They are found so that they are reported, and not passed over.
_UNREADABLE = """
    w4v wac zc sud x3 x3a dtg ds2 dvf msv dff m4p aax oma ofr sd2 qcp silk raw pcm gsm vox ulaw alaw
"""
AUDIO_SUFFIXES = tuple(f".{suffix}" for suffix in f"{_SOUND} {_VIDEO} {_UNREADABLE}".split())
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
# Folders that say what kind of file they hold, and not which recordings.
_GENERIC_FOLDER = re.compile(
    r"((audio|wav|flac|sound|recording|clip|data|label|annotation|selection|table|raven|audacity|txt|meta|file)"
    r"s?[-_ ]?)+"
)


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
        if filenames := find_files(path, AUDIO_SUFFIXES):
            return Recordings(path, filenames)
        raise InputError(f"{path} holds no recordings (WAV, FLAC, Ogg, MP3, AIFF, ...)")
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.suffix.lower() in _LIST_SUFFIXES:
        return _under_common_root((path.parent / name for name in read_file_list(path)), str(path))
    return Recordings(path.parent, [path.name])


def find_files(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """The sorted paths, within `folder`, of the files in and below it that have one of these suffixes."""
    return sorted(_walk(os.fspath(folder), suffixes, "", {os.path.realpath(folder)}))


def _walk(folder: str, suffixes: tuple[str, ...], prefix: str, ancestors: set[str]) -> Iterator[str]:
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _LITTER:
            continue
        if not entry.is_dir():
            if entry.name.lower().endswith(suffixes):
                yield prefix + entry.name
        elif (real := os.path.realpath(entry)) not in ancestors:
            yield from _walk(entry.path, suffixes, f"{prefix}{entry.name}/", ancestors | {real})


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


def name_stem(name: str) -> str:
    """What the spellings of a recording's name share, without its folders."""
    return _stem(_parts(name)[-1])


def is_generic_folder(name: str) -> bool:
    return bool(_GENERIC_FOLDER.fullmatch(name.casefold()))


def _telling(folders: list[str]) -> list[str]:
    return [folder for folder in folders if not is_generic_folder(folder)]


def folder_depth(name: str) -> int:
    """How many of a path's folders tell recordings apart."""
    return len(_telling(_parts(name)[:-1]))


class NameMatcher:
    """Finds recordings by names that differ in case, slashes, suffix or leading folders."""

    def __init__(self, recordings: Recordings) -> None:
        self.recordings = recordings
        self._exact = set(recordings.filenames)
        self._root = _parts(os.path.abspath(recordings.root))

    def _index(self, variants: Callable[[list[str]], Iterable[list[str]]]) -> dict[str, list[str]]:
        """The recordings under their stems, each behind these variants of its folders."""
        index = collections.defaultdict(list)
        for filename in sorted(self._exact):
            *folders, last = _parts(filename)
            for variant in variants(folders):
                index["/".join([*variant, _stem(last)])].append(filename)
        return index

    @functools.cached_property
    def _by_path(self) -> dict[str, list[str]]:
        return self._index(lambda folders: [folders])

    @functools.cached_property
    def _by_end_of_path(self) -> dict[str, list[str]]:
        return self._index(lambda folders: (folders[first:] for first in range(1, len(folders) + 1)))

    @functools.cached_property
    def _by_telling_folders(self) -> dict[str, list[str]]:
        return self._index(lambda folders: [_telling(folders)])

    def at_same_path(self, name: str) -> list[str]:
        """The recordings with the folders and the stem of `name`, and its suffix if both have one."""
        *folders, last = _parts(name)
        found = self._by_path.get("/".join([*folders, _stem(last)]), [])
        return _same_suffix(found, last) or [
            other for other in found if not (_has_suffix(name) and _has_suffix(other))
        ]

    def candidates(self, name: str) -> list[str]:
        """The recordings that `name` may mean."""
        if name in self._exact:
            return [name]
        *folders, last = _parts(name)
        steps = [*folders, _stem(last)]
        from_elsewhere = re.match(r"[/\\]|[A-Za-z]:", name)
        found = self._by_path.get("/".join(steps), [])
        if not (found := _same_suffix(found, last) or ([] if _stem(last) != last else found)):
            found = self._by_end_of_path.get("/".join(steps), []) + [
                filename
                for first in range(len(steps))
                if from_elsewhere or _ends_with(self._root, folders[:first])
                for filename in self._by_path.get("/".join(steps[first:]), ())
            ]
        found = found or self._by_telling_folders.get("/".join([*_telling(folders), steps[-1]]), [])
        same_case = [filename for filename in found if filename.rpartition(".")[0] == name]
        return sorted(_same_suffix(found, last) or same_case or found)


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def _same_suffix(filenames: list[str], last: str) -> list[str]:
    return [filename for filename in filenames if _parts(filename)[-1] == last]


def in_other_folders(first: str, second: str) -> bool:
    """Whether two paths name different folders, and are not a longer and a shorter way to say one."""
    shorter, longer = sorted((_telling(_parts(first)[:-1]), _telling(_parts(second)[:-1])), key=len)
    return not _ends_with(longer, shorter)


def _ends_with(steps: list[str], end: list[str]) -> bool:
    return not end or steps[-len(end) :] == end
