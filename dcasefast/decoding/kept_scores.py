"""Scores over time on disk, at two bytes each. docs/reference/files.md gives the layout."""

import contextlib
import dataclasses
import json
import os
import threading
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from .._core.formats import Format, interpreting
from ..errors import DamagedFile, InputError, option
from .levels import from_levels, to_levels
from .settings import Decoding

KEPT_FOLDER, PART_SUFFIX = "frame-scores", ".scores"
INDEX_FILE = f"{KEPT_FOLDER}/dcasefast.json"
_FORMAT = Format("dcasefast-frame-scores", 1, fields={"classes": list, "parts": list, "decoding": dict})
_PLAIN_FIELDS = "classes", "frames_per_step", "frame_rate", "collar", "audio", "band"
_BLOCK_SCORES = 1 << 19
_LEVEL, _CLIP, _TRAILER = np.dtype("<u2"), np.dtype("<f4"), np.dtype("<u8")


class ScoreFile:
    """An open file of blocks, which several threads may append to."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock, self._checksum = file, threading.Lock(), 0

    def append(self, content: bytes) -> int:
        """Returns where it begins."""
        with self._lock:
            self._checksum = zlib.crc32(content, self._checksum)
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(content)
        return offset

    def read(self, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
        with self._lock:
            self._file.seek(offset)
            return np.frombuffer(self._file.read(count * dtype.itemsize), dtype, count)

    def conclude(self, recordings: Sequence["KeptRecording"], failed: dict[str, str]) -> None:
        """Adds what makes the file a part of a folder: the clip scores, and a list of the blocks."""
        clips = self.append(np.array([one.clip for one in recordings], _CLIP).tobytes())
        rows = [[one.filename, one.duration, one.remark, one.steps.blocks] for one in recordings]
        listing = self.append(json.dumps({"recordings": rows, "clips": clips, "failed": failed}).encode())
        self.append(np.array([listing, self._checksum], _TRAILER).tobytes())


class KeptSteps:
    """A recording's (steps, classes) scores in a `ScoreFile`. `steps[:, a:b]` reads only those classes."""

    def __init__(self, file: ScoreFile, classes: int, blocks: Sequence[Sequence[int]] = ()) -> None:
        self._file, self._classes = file, classes
        self.blocks = list(blocks)  # the offset and the number of steps of each
        self._waiting: list[np.ndarray] = []

    def push(self, scores: np.ndarray) -> None:
        self._waiting.append(to_levels(scores))
        if sum(levels.size for levels in self._waiting) >= _BLOCK_SCORES:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            levels, self._waiting = np.concatenate(self._waiting, dtype=_LEVEL), []
            self.blocks.append((self._file.append(levels.T.tobytes()), len(levels)))

    def __len__(self) -> int:
        return sum(steps for _, steps in self.blocks)

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        return np.concatenate([piece.T for piece in self.pieces(index[1])], 1).T[index[0]]

    def pieces(self, classes: slice = slice(None)) -> Iterator[np.ndarray]:
        """The scores of neighbouring classes, a block at a time."""
        first, end, _ = classes.indices(self._classes)
        for offset, steps in self.blocks:
            levels = self._file.read(offset + first * steps * _LEVEL.itemsize, (end - first) * steps, _LEVEL)
            yield from_levels(levels).reshape(end - first, steps).T


class KeptRecording(NamedTuple):
    filename: str
    clip: np.ndarray
    steps: KeptSteps
    step_seconds: float
    duration: float
    remark: str | None


class Part(NamedTuple):
    recordings: list[KeptRecording]
    failed: dict[str, str]


@dataclasses.dataclass(frozen=True)
class KeptFolder:
    """The scores in a folder that `predict` wrote, and all that decoding them needs of the model."""

    path: Path
    classes: list[str]
    frames_per_step: int
    frame_rate: float
    decoding: Decoding
    collar: float | None
    audio: str  # the folder of recordings
    band: tuple[float, float]  # the model's frequency range in Hz
    part_names: list[str]

    @property
    def step_seconds(self) -> float:
        return self.frames_per_step / self.frame_rate

    def save(self) -> None:
        content = {name: vars(self)[name] for name in _PLAIN_FIELDS}
        _FORMAT.write(
            self.path / INDEX_FILE, content | {"decoding": self.decoding.to_dict(), "parts": self.part_names}
        )

    def parts(self) -> Iterator[Part]:
        """The recordings in order, a few at a time. A part can be read until the next is asked for."""
        for name in self.part_names:
            path = self.path / KEPT_FOLDER / os.path.basename(name)
            if (listing := read_listing(path)) is None:
                raise DamagedFile(f"{path} is missing or damaged; repeat the prediction to mend it")
            with path.open("rb") as opened:
                file, rows, count = ScoreFile(opened), listing["recordings"], len(self.classes)
                with interpreting(path):
                    clips = file.read(listing["clips"], len(rows) * count, _CLIP).reshape(-1, count)
                recordings = [
                    KeptRecording(name, clip, KeptSteps(file, count, blocks), self.step_seconds, *facts)
                    for (name, *facts, blocks), clip in zip(rows, clips, strict=True)
                ]
                yield Part(recordings, listing["failed"])


def read_listing(path: Path) -> dict[str, Any] | None:
    """What a part holds, or None if it is missing or fails its checksum."""
    with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        size = file.seek(max(path.stat().st_size - 2 * _TRAILER.itemsize, 0))
        offset, expected = np.frombuffer(file.read(), _TRAILER).tolist()
        checksum = file.seek(0)
        while content := file.read(min(size - file.tell(), 1 << 20)):
            checksum = zlib.crc32(content, checksum)
        if checksum == expected and offset < size:
            return json.loads(file.read(size - file.seek(offset)))
    return None


def has_kept_scores(folder: Path) -> bool:
    return (folder / INDEX_FILE).is_file()


def open_kept(folder: Path) -> KeptFolder:
    if not has_kept_scores(folder):
        raise InputError(
            f"{folder} has no scores over time; predict into it with {option('keep_scores', True)}"
        )
    content = _FORMAT.read(folder / INDEX_FILE)
    with interpreting(folder / INDEX_FILE):
        plain = {name: content[name] for name in _PLAIN_FIELDS}
        kept = KeptFolder(
            folder, **plain, decoding=Decoding.from_dict(content["decoding"]), part_names=content["parts"]
        )
        if (
            len(kept.decoding.thresholds) != len(kept.classes)
            or not kept.frames_per_step * kept.frame_rate > 0
        ):
            raise ValueError("its thresholds or its frame rate do not fit the scores")
    return kept
