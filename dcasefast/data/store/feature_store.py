"""Reading the feature store: memory-mapped shards of (frames, channels, mels) features."""

import functools
import math
import os
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..._core.files import PathLike
from ..._core.formats import interpreting
from ...errors import DamagedFile, InputError
from .catalog import MANIFEST, NO_CHECKSUM, Catalog, read_manifest
from .shard_map import ShardMap, private_map

if TYPE_CHECKING:
    from ...features import LogMelSettings

SHARD_FOLDER = "shards"
FEATURE_TYPE = np.dtype("<f4")
# A larger bank is mapped from a nameless file, so that the system can page it out.
_BANK_MEMORY_LIMIT = 1 << 30
_MAPPED_SHARDS_LIMIT = 256
# Copying a recording up to this size is quicker than mapping it.
_LARGEST_COPY = 1 << 16


class Joined(NamedTuple):
    """Clip i is features[starts[i] : starts[i] + lengths[i]]."""

    features: np.ndarray  # float32 (frames, channels, mels), contiguous
    starts: np.ndarray
    lengths: np.ndarray


class Mapped(NamedTuple):
    """Clip i is `lengths[i]` frames of `frame_shape`, from byte `starts[i]` of `shards.memory`."""

    shards: ShardMap
    starts: np.ndarray
    lengths: np.ndarray
    frame_shape: tuple[int, int]


def shard_path(folder: Path, shard: str) -> Path:
    return folder / SHARD_FOLDER / f"{shard}.f32"


@functools.lru_cache(_MAPPED_SHARDS_LIMIT)
def _map_shard(path: Path, size: int) -> np.ndarray:
    return np.memmap(path, np.uint8, "r", shape=size).view(np.ndarray)


class FeatureStore:
    """The features that `extract` had written to a folder when this was made, by file name.

    Args:
        folder: The `out` of `extract`.

    Example:
        >>> store = FeatureStore("features")
        >>> frames, channels, mels = store[store.filenames[0]].shape
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).absolute()
        self._manifest = read_manifest(self.folder)
        if self._manifest["layout"] == "npy":
            raise InputError(f"{folder} holds one .npy file per recording; read those with numpy.load")
        self.holds_samples: bool = self._manifest["layout"] == "samples"
        self.mono: bool = self._manifest["mono"]
        self.channel: int | None = self._manifest.get("channel")
        self._catalog = Catalog(self.folder)
        self._shards = [shard_path(self.folder, shard) for shard in self._catalog.shards]
        self._sizes = [path.stat().st_size if path.exists() else 0 for path in self._shards]
        self._is_verified = np.zeros(len(self._catalog.entries), bool)

    @functools.cached_property
    def settings(self) -> "LogMelSettings":
        from ...features import LogMelSettings

        with interpreting(self.folder / MANIFEST):
            return LogMelSettings.from_dict(self._manifest["settings"])

    @functools.cached_property
    def filenames(self) -> list[str]:
        return sorted(self._catalog.row_of)

    def __len__(self) -> int:
        return len(self._catalog.row_of)

    def __contains__(self, filename: str) -> bool:
        return filename in self._catalog.row_of

    def __getitem__(self, key: str | int) -> np.ndarray:
        """A (frames, channels, mels) array that is read from disk as it is used, by name or by number.

        It is the caller's own: editing it changes neither the store nor what a later call returns.
        """
        filename = self.filenames[key] if isinstance(key, int | np.integer) else key
        row = self._row(filename)
        view, path = self._view(row), self._shards[self._catalog.shard_of_row[row]]
        if view.nbytes > _LARGEST_COPY:
            own = private_map(path, self._catalog.entry(row).offset, view.nbytes)
            if own is not None:
                return own.view(FEATURE_TYPE).reshape(view.shape)
        return self.verified(filename).copy()

    def verified(self, filename: str) -> np.ndarray:
        """A read-only view, for a caller that reads all of it. The first call compares its checksum."""
        row = self._row(filename)
        view = self._view(row)
        if not self._is_verified[row]:
            checksum = self._catalog.entries["checksum"][row]
            is_sound = (
                np.isfinite(view).all() if checksum == NO_CHECKSUM else zlib.crc32(view.data) == checksum
            )
            if not is_sound:
                raise DamagedFile(
                    f"{self._shards[self._catalog.shard_of_row[row]]} is damaged where it holds "
                    f"{filename!r}; delete it, and extract or train again"
                )
            self._is_verified[row] = True
        return view

    def verify(self, filenames: Iterable[str] | None = None) -> None:
        """Reads features whole, and raises an InputError that names the shard if any are damaged.

        Args:
            filenames: The recordings to check. By default all.

        Example:
            >>> FeatureStore("features").verify()
        """
        for filename in self.filenames if filenames is None else filenames:
            self.verified(filename)

    def _view(self, row: int) -> np.ndarray:
        entry, shard = self._catalog.entry(row), self._catalog.shard_of_row[row]
        end = entry.offset + math.prod(entry.shape) * FEATURE_TYPE.itemsize
        if end > self._sizes[shard]:
            raise self._damage(shard)
        mapped = _map_shard(self._shards[shard], self._sizes[shard])
        return mapped[entry.offset : end].view(FEATURE_TYPE).reshape(entry.shape)

    def _row(self, filename: str) -> int:
        if (row := self._catalog.row_of.get(filename)) is None:
            raise InputError(f"{self.folder} has no features for {filename!r}")
        return row

    def _rows(self, filenames: Iterable[str]) -> np.ndarray:
        return np.fromiter(map(self._row, filenames), np.int64)

    def _damage(self, shard: int) -> InputError:
        return DamagedFile(f"{self._shards[shard]} is missing or cut short; extract again to repair it")

    def durations(self, filenames: Iterable[str]) -> np.ndarray:
        """The recordings' lengths in seconds."""
        entries, rows = self._catalog.entries, self._rows(filenames)
        return entries["source_samples"][rows] / entries["source_rate"][rows]

    def lengths(self, filenames: Iterable[str]) -> np.ndarray:
        """The recordings' lengths in frames."""
        return self._catalog.entries["frames"][self._rows(filenames)]

    def channels(self, filenames: Iterable[str]) -> np.ndarray:
        return self._catalog.entries["channels"][self._rows(filenames)]

    def _frame_shape(self, filenames: Sequence[str], rows: np.ndarray) -> tuple[int, int]:
        if not filenames:
            raise InputError("a bank needs at least one recording")
        channels = self._catalog.entries["channels"][rows]
        if odd := int((channels != channels[0]).argmax()):
            raise InputError(f"{filenames[0]!r} and {filenames[odd]!r} differ in their number of channels")
        return self._catalog.entry(rows[0]).shape[1:]

    def mapped(self, filenames: Sequence[str]) -> Mapped:
        """Where these recordings' features lie, in one map of their shards. Nothing is read or copied."""
        rows = self._rows(filenames)
        shape = self._frame_shape(filenames, rows)
        offsets, lengths = (self._catalog.entries[field][rows] for field in ("offset", "frames"))
        shards = self._catalog.shard_of_row[rows]
        frame_bytes, sizes = math.prod(shape) * FEATURE_TYPE.itemsize, np.array(self._sizes)
        is_cut = offsets + lengths * frame_bytes > sizes[shards]
        if is_cut.any():
            raise self._damage(shards[is_cut.argmax()])
        used = np.flatnonzero(np.bincount(shards))
        whole = ShardMap([self._shards[shard] for shard in used], sizes[used].tolist(), frame_bytes)
        return Mapped(whole, whole.starts[used.searchsorted(shards)] + offsets, lengths, shape)

    def bank(self, filenames: Iterable[str], frames: int | None = None, padding: ArrayLike = 0) -> Joined:
        """Copies recordings' features into one array, end to end.

        Args:
            filenames: The recordings, in the order wanted.
            frames: If given, each is cut or filled up to this length.
            padding: The frame, or the value, to fill up with.

        Returns:
            The array, with each recording's start and length in it.

        Example:
            >>> features, starts, lengths = store.bank(store.filenames, frames=640)
        """
        filenames = list(filenames)
        rows = self._rows(filenames)
        lengths = self._catalog.entries["frames"][rows] if frames is None else np.full(len(rows), frames)
        features = self._allocate((int(lengths.sum()), *self._frame_shape(filenames, rows)))
        starts = lengths.cumsum() - lengths
        for filename, start, length in zip(filenames, starts.tolist(), lengths.tolist(), strict=True):
            own = self._view(self._row(filename))[: length + 1]
            own = own[:length] if len(own) > length else self.verified(filename)
            features[start : start + len(own)] = own
            if len(own) < length:
                features[start + len(own) : start + length] = padding
        return Joined(features, starts, lengths)

    def _allocate(self, shape: tuple[int, int, int]) -> np.ndarray:
        size = math.prod(shape) * FEATURE_TYPE.itemsize
        if size <= _BANK_MEMORY_LIMIT:
            return np.empty(shape, FEATURE_TYPE)
        place = self.folder if os.access(self.folder, os.W_OK) else tempfile.gettempdir()
        with tempfile.TemporaryFile(dir=place) as file:
            if hasattr(os, "posix_fallocate"):
                # A full disk raises here; a write to the map would kill the process.
                try:
                    os.posix_fallocate(file.fileno(), 0, size)
                except OSError as error:
                    raise InputError(
                        f"no room for a bank of {size / 1e9:.1f} GB in {place}: {error.strerror}"
                    ) from error
            return np.memmap(file, FEATURE_TYPE, "w+", shape=shape).view(np.ndarray)
