"""Reading the feature store: memory-mapped shards of (frames, channels, mels) features."""

import functools
import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from .catalog import Catalog, read_manifest
from .files import PathLike

if TYPE_CHECKING:
    from ..features import LogMelSettings

SHARD_FOLDER = "shards"
FEATURE_TYPE = np.dtype("<f4")
# A larger bank is mapped from a nameless file, so that the system can page it out.
_BANK_MEMORY_LIMIT = 1 << 30
_MAPPED_SHARDS_LIMIT = 256


class Bank(NamedTuple):
    """Clip i is features[starts[i] : starts[i] + lengths[i]]."""

    features: np.ndarray  # float32 (frames, channels, mels), contiguous
    starts: np.ndarray
    lengths: np.ndarray


def shard_path(folder: Path, shard: str) -> Path:
    return folder / SHARD_FOLDER / f"{shard}.f32"


@functools.lru_cache(_MAPPED_SHARDS_LIMIT)
def _map_shard(path: Path, size: int) -> np.ndarray:
    return np.memmap(path, np.uint8, "r", shape=size).view(np.ndarray)


class FeatureStore:
    """The features that `extract` had written to `folder` when this was made, by file name."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).absolute()
        self._manifest = read_manifest(self.folder)
        if self._manifest["layout"] != "store":
            raise InputError(f"{folder} holds one .npy file per recording; read those with numpy.load")
        self.mono: bool = self._manifest["mono"]
        self._catalog = Catalog(self.folder)
        self._shards = [shard_path(self.folder, shard) for shard in self._catalog.shards]
        self._sizes = [path.stat().st_size if path.exists() else 0 for path in self._shards]

    @functools.cached_property
    def settings(self) -> "LogMelSettings":
        from ..features import LogMelSettings

        return LogMelSettings.from_dict(self._manifest["settings"])

    @functools.cached_property
    def filenames(self) -> list[str]:
        return sorted(self._catalog.row_of)

    def __len__(self) -> int:
        return len(self._catalog.row_of)

    def __contains__(self, filename: str) -> bool:
        return filename in self._catalog.row_of

    def __getitem__(self, filename: str) -> np.ndarray:
        """A read-only (frames, channels, mels) view. Nothing is read from disk until it is used."""
        row = self._row(filename)
        entry, shard = self._catalog.entry(row), self._catalog.shard_of_row[row]
        end = entry.offset + math.prod(entry.shape) * FEATURE_TYPE.itemsize
        if end > self._sizes[shard]:
            raise InputError(f"{self._shards[shard]} is missing or cut short; extract again to repair it")
        mapped = _map_shard(self._shards[shard], self._sizes[shard])
        return mapped[entry.offset : end].view(FEATURE_TYPE).reshape(entry.shape)

    def _row(self, filename: str) -> int:
        if (row := self._catalog.row_of.get(filename)) is None:
            raise InputError(f"{self.folder} has no features for {filename!r}")
        return row

    def _entries(self, filenames: Iterable[str]) -> np.ndarray:
        return self._catalog.entries[[self._row(filename) for filename in filenames]]

    def durations(self, filenames: Iterable[str]) -> np.ndarray:
        """The recordings' lengths in seconds."""
        entries = self._entries(filenames)
        return entries["source_samples"] / entries["source_rate"]

    def lengths(self, filenames: Iterable[str]) -> np.ndarray:
        """The recordings' lengths in frames."""
        return self._entries(filenames)["frames"]

    def bank(self, filenames: Iterable[str], frames: int | None = None, padding: ArrayLike = 0) -> Bank:
        """A copy of these recordings' features, end to end in the order given.

        With `frames`, each is cut to that length, or filled up to it with the frame `padding`.
        """
        filenames = list(filenames)
        if not filenames:
            raise InputError("a bank needs at least one recording")
        entries = self._entries(filenames)
        channels, lengths = entries["channels"], entries["frames"].copy()
        if frames is not None:
            lengths[:] = frames
        if odd := int((channels != channels[0]).argmax()):
            raise InputError(f"{filenames[0]!r} and {filenames[odd]!r} differ in their number of channels")
        features = self._allocate((int(lengths.sum()), int(channels[0]), int(entries["bands"][0])))
        starts = lengths.cumsum() - lengths
        for filename, start, length in zip(filenames, starts.tolist(), lengths.tolist(), strict=True):
            own = self[filename][:length]
            features[start : start + len(own)] = own
            if len(own) < length:
                features[start + len(own) : start + length] = padding
        return Bank(features, starts, lengths)

    def _allocate(self, shape: tuple[int, int, int]) -> np.ndarray:
        size = math.prod(shape) * FEATURE_TYPE.itemsize
        if size <= _BANK_MEMORY_LIMIT:
            return np.empty(shape, FEATURE_TYPE)
        with tempfile.TemporaryFile(dir=self.folder if os.access(self.folder, os.W_OK) else None) as file:
            if hasattr(os, "posix_fallocate"):
                # A full disk raises here; a write to the map would kill the process.
                os.posix_fallocate(file.fileno(), 0, size)
            return np.memmap(file, FEATURE_TYPE, "w+", shape=shape).view(np.ndarray)
