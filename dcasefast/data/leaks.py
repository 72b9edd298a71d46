"""The clips that people labelled for a run and those that it held out, told again under any name or root."""

import collections
import dataclasses
import filecmp
import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from .._core.files import whole_digest
from .._core.formats import Format, interpreting
from ..errors import InputError
from .audio import AudioError, AudioReader
from .audio.recordings import Recordings
from .clips import ClipTable, fold_name
from .splits import EarlierSplit, Split, groups_from_names, hold_out
from .store import FeatureStore
from .store.workers import digest

FORMAT = Format("dcasefast-clips", 2)
CLIPS_FILE = "clips.json"
HELD_OUT, LABELLED = "held out", "labelled"
_OUTLINE_RATE, _OUTLINE_BLOCK, _OUTLINE_BLOCKS = 8000, 200, 400
_LEAST_LIKENESS = 0.9


class Groups(NamedTuple):
    """Held-out groups that `group_by` finds in the names of recordings under `folder`."""

    folder: str
    group_by: str
    names: list[str]

    def hold(self, recordings: Recordings) -> np.ndarray:
        root, own = os.path.realpath(recordings.root), os.path.join(self.folder, "")
        paths = [os.path.join(root, filename) for filename in recordings.filenames]
        names = [
            path.removeprefix(own) if path.startswith(own) else filename
            for path, filename in zip(paths, recordings.filenames, strict=True)
        ]
        found = groups_from_names(names, self.group_by)
        held = np.zeros(len(names), bool) if found is None else np.isin(found, self.names)
        if self.group_by == "folder":  # under another root, a group's folder may be at any depth
            groups = set(self.names)
            for row, path in enumerate(paths):
                if not path.startswith(own):
                    held[row] = not groups.isdisjoint(path.casefold().split("/")[:-1])
        return held


@dataclasses.dataclass(frozen=True)
class KnownClips:
    root: str
    held_out: dict[str, int]  # each file's digest, by its path from the root
    labelled: dict[str, int]
    groups: Groups | None = None
    fold: str | None = None  # the number of the automatic fold that was held out

    @classmethod
    def of(
        cls, root: Path, held_out: Iterable[str], labelled: Iterable[str] = (), groups: Groups | None = None
    ) -> Self:
        folder = os.path.realpath(root)
        digests = (
            {name: digest(os.path.join(folder, name)) for name in part} for part in (held_out, labelled)
        )
        return cls(folder, next(digests), next(digests), groups)

    def trained_on(self, recordings: Recordings) -> list[str]:
        """Those of `recordings` that are labelled clips or their copies, and were not held out."""
        held_out = set(self.held_out.values())
        labelled = {name: content for name, content in self.labelled.items() if content not in held_out}
        return self._copies_of(labelled, recordings)

    def held_out_among(self, recordings: Recordings) -> list[str]:
        """Those of `recordings` that are held-out clips or their copies."""
        return self._copies_of(self.held_out, recordings)

    def _copies_of(self, digests: dict[str, int], recordings: Recordings) -> list[str]:
        """A file that was given new metadata, or converted to another format, is known by its place."""
        originals, places = collections.defaultdict(list), set()
        for name, content in digests.items():
            if content != -1:
                path = os.path.join(self.root, name)
                originals[content].append(path)
                places.add(path if os.path.exists(path) else os.path.splitext(path)[0])
        root = os.path.realpath(recordings.root)
        paths = {filename: os.path.join(root, filename) for filename in recordings.filenames}
        return [
            filename
            for filename, path in paths.items()
            if not places.isdisjoint((path, os.path.splitext(path)[0]))
            or any(_is_copy(path, original) for original in originals.get(digest(path), ()))
        ]

    def copies_of_held_out(self) -> list[str]:
        """The labelled clips that have the bytes of a held-out one. Only a shared digest costs a read."""
        shared = {*self.held_out.values()} & {*self.labelled.values()} - {-1}
        held_out, labelled = (
            {name: whole_digest(Path(self.root, name)) for name in part if part[name] in shared}
            for part in (self.held_out, self.labelled)
        )
        contents = set(held_out.values())
        return [name for name, content in labelled.items() if content in contents]

    def to_dict(self) -> dict[str, Any]:
        content = vars(self) | {"groups": self.groups and self.groups._asdict()}
        if self.fold is None:  # a sheet of pseudo-labels is known by a digest of this
            del content["fold"]
        return content

    def save(self, run: Path) -> None:
        FORMAT.write(run / CLIPS_FILE, self.to_dict())

    @classmethod
    def load(cls, run: Path) -> Self:
        path = run / CLIPS_FILE
        return cls.from_dict(FORMAT.read(path), path)

    @classmethod
    def from_dict(cls, content: dict[str, Any], path: Path) -> Self:
        with interpreting(path):
            groups = content["groups"] and Groups(**content["groups"])
            held_out, labelled = dict(content["held_out"]), dict(content["labelled"])
            return cls(content["root"], held_out, labelled, groups, content.get("fold"))


def clips_of_runs(runs: Iterable[Path]) -> list[KnownClips]:
    """A run that was imported, or trained by version 0.1.0, has no list."""
    return [KnownClips.load(run) for run in runs if (run / CLIPS_FILE).exists()]


def earlier_split(recordings: Recordings, runs: Sequence[KnownClips]) -> EarlierSplit:
    held_out = {name for known in runs for name in known.held_out_among(recordings)}
    trained = {name for known in runs for name in known.trained_on(recordings)}
    return EarlierSplit(
        *(np.array([name in own for name in recordings.filenames]) for own in (held_out, trained))
    )


def split_as_trained(
    table: ClipTable,
    audio: Path,
    runs: Iterable[Path],
    fold: int | str | None,
    count: int | None,
    group_by: str | None,
) -> Split:
    """`hold_out`, where the fold that one of `runs` was validated on holds the clips that it held then.

    They differ from a new split if it started from another run, or if labels have been added since.
    """
    own = [known for known in clips_of_runs(runs) if known.fold == fold_name(str(fold))]
    earlier = earlier_split(Recordings(audio, table.filenames), own) if own else None
    return hold_out(table, fold, count, group_by, earlier)


def refuse_trained_on(validation: Recordings, known: Iterable[KnownClips], model: object) -> None:
    """What a model has learnt from a clip reaches all that is built on it, through weights or labels."""
    if seen := sorted({filename for clips in known for filename in clips.trained_on(validation)}):
        raise InputError(
            f"{model} was trained on {len(seen)} of the validation clips, such as {seen[0]}: "
            "validate on clips that it has not seen, or on none"
        )


def same_audio(store: FeatureStore, filenames: Sequence[str], held_out: Sequence[str]) -> list[str]:
    """Those of `filenames` with the features of a held-out clip: its samples, under other tags or as FLAC."""

    def glance(name: str) -> tuple[int, bytes]:
        features = store[name]
        return len(features), features[len(features) // 2].tobytes()

    @functools.cache
    def whole(name: str) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(store[name]).data).digest()

    alike = collections.defaultdict(list)
    for name in held_out:
        alike[glance(name)].append(name)
    wholes = functools.cache(lambda key: set(map(whole, alike[key])))
    has_their_length = np.isin(store.lengths(filenames), [length for length, _ in alike])
    candidates = ((name, glance(name)) for name in itertools.compress(filenames, has_their_length))
    return [name for name, key in candidates if key in alike and whole(name) in wholes(key)]


def _is_copy(path: str, original: str) -> bool:
    """Of two files with one digest. Among tens of thousands, some have that by chance."""
    if os.path.exists(original):
        return os.path.samefile(path, original) or filecmp.cmp(path, original, shallow=False)
    return _stem(path) == _stem(original)


def screen(recordings: Recordings, known: Sequence[KnownClips]) -> dict[str, str]:
    """HELD_OUT or LABELLED for each of `recordings` that a model must not label, by file name.

    Those are the known files, their copies, the files of a held-out group, and files that have the name of a
    held-out one, whatever the suffix, and sound like it.
    """
    by_identity: dict[str | int, str] = {}
    namesakes = collections.defaultdict(set)
    for reason in (LABELLED, HELD_OUT):
        for clips in known:
            for name, content in (clips.held_out if reason == HELD_OUT else clips.labelled).items():
                by_identity[os.path.normpath(os.path.join(clips.root, name))] = by_identity[content] = reason
                if reason == HELD_OUT:
                    namesakes[_stem(name)].add((clips.root, name))
    by_identity.pop(-1, None)  # the digest of every unreadable file
    in_group = np.zeros(len(recordings.filenames), bool)
    for clips in known:
        in_group |= clips.groups.hold(recordings) if clips.groups else False

    root, outline_of = os.path.realpath(recordings.root), functools.cache(_outline)
    reasons = {}
    for filename, is_in_group in zip(recordings.filenames, in_group.tolist(), strict=True):
        path = os.path.join(root, filename)
        if found := HELD_OUT if is_in_group else by_identity.get(path) or by_identity.get(digest(path)):
            reasons[filename] = found
        elif (others := namesakes.get(_stem(filename))) and (own := _outline(path)) is not None:
            for folder, name in others:
                theirs = outline_of(os.path.join(folder, name))
                # Where the original is gone, its folders are all there is to go by.
                if _ends_alike(path, name) if theirs is None else _sound_alike(own, theirs):
                    reasons[filename] = HELD_OUT
    return reasons


def _stem(filename: str) -> str:
    return filename.rpartition("/")[2].rpartition(".")[0].casefold()


def _ends_alike(path: str, name: str) -> bool:
    return path.casefold().rpartition(".")[0].endswith("/" + name.casefold().rpartition(".")[0].lstrip("/"))


def _outline(path: str) -> np.ndarray | None:
    """The amplitude over the first ten seconds, which survives another rate, level or codec."""
    blocks, wanted = [], _OUTLINE_BLOCK * _OUTLINE_BLOCKS
    try:
        with AudioReader(path, _OUTLINE_RATE) as reader:
            for block in reader.blocks():
                blocks.append(block[:wanted])
                if not (wanted := wanted - len(blocks[-1])):
                    break
    except AudioError:
        return None
    wave = np.concatenate(blocks).astype(np.float64)
    return wave[: len(wave) // _OUTLINE_BLOCK * _OUTLINE_BLOCK].reshape(-1, _OUTLINE_BLOCK).std(1)


def _sound_alike(first: np.ndarray, second: np.ndarray) -> bool:
    if not (count := min(len(first), len(second))):
        return len(first) == len(second)
    first, second = (outline[:count] - outline[:count].mean() for outline in (first, second))
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return bool(first @ second > _LEAST_LIKENESS * scale or not (first.any() or second.any()))
