"""Writes features into a folder, as shards of the store or as one .npy file per recording."""

import abc
import functools
import io
import math
import os
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from ..._core.files import PathLike, atomic_write, file_checksum
from .catalog import (
    NO_CHECKSUM,
    Entry,
    new_shard_name,
    write_index,
)
from .feature_store import FEATURE_TYPE, shard_path

# A killed writer loses about this much work.
_COMMIT_SECONDS = 1.0
# Each commit rewrites the shard's index, so its length is bounded.
_SHARD_ROWS = 16384


class Writer(abc.ABC):
    """Adds recordings to a folder. Any number of writers, in any threads or processes, can work at once."""

    def __init__(self, folder: Path, root: str, generation: int) -> None:
        self.folder, self._root, self._generation = folder, root, generation
        self._begin_shard()

    def _begin_shard(self) -> None:
        self._shard = new_shard_name(self._generation)
        self._rows: list[tuple[str, Entry, str]] = []
        self._committed_rows = 0
        self._commit_time = time.monotonic()

    @abc.abstractmethod
    def write(self, filename: str, blocks: Iterable[np.ndarray]) -> Entry:
        """Stores a recording's (frames, channels, mels) blocks. Readers see them after `record`."""

    def record(self, filename: str, entry: Entry, remark: str = "") -> None:
        self._rows.append((filename, entry, remark))
        if len(self._rows) == _SHARD_ROWS:
            self.close()
            self._begin_shard()

    def withdraw(self, filename: str) -> None:
        """Hides the features of a recording that has changed and can no longer be read."""
        self.record(filename, Entry())

    def commit_if_due(self) -> None:
        if time.monotonic() > self._commit_time + _COMMIT_SECONDS:
            self._commit()

    def _commit(self) -> None:
        if len(self._rows) > self._committed_rows:
            self._sync_features()
            write_index(self.folder, self._shard, self._root, self._rows)
            self._committed_rows = len(self._rows)
        self._commit_time = time.monotonic()

    def _sync_features(self) -> None:  # noqa: B027
        """Puts the features on disk before the index points at them."""

    def close(self) -> None:
        self._commit()


def _write_blocks(file: IO[bytes], blocks: Iterable[np.ndarray]) -> Entry:
    offset, frames, checksum = file.tell(), 0, 0
    for block in blocks:
        content = np.ascontiguousarray(block, FEATURE_TYPE).data
        file.write(content)
        checksum = zlib.crc32(content, checksum)
        frames += len(block)
    _, channels, bands = block.shape
    return Entry(offset, frames, channels, bands, checksum=checksum)


def _holds(path: PathLike, entry: Entry) -> bool:
    try:
        return os.stat(path).st_size >= entry.offset + math.prod(entry.shape) * FEATURE_TYPE.itemsize
    except OSError:
        return False


@functools.lru_cache(1024)
def _shard_file(folder: Path, shard: str) -> str:
    """Making a Path takes longer than all the rest of checking a recording."""
    return os.fspath(shard_path(folder, shard))


def is_intact(layout: str, folder: Path, shard: str, filename: str, entry: Entry) -> bool:
    """Whether the features that `entry` describes are still there in full."""
    return _holds(npy_path(folder, filename) if layout == "npy" else _shard_file(folder, shard), entry)


class ShardWriter(Writer):
    _file: IO[bytes] | None = None

    def write(self, filename: str, blocks: Iterable[np.ndarray]) -> Entry:
        if self._file is None:
            path = shard_path(self.folder, self._shard)
            path.parent.mkdir(exist_ok=True)
            self._file = path.open("xb")
        start = self._file.tell()
        try:
            return _write_blocks(self._file, blocks)
        except BaseException:
            self._file.truncate(self._file.seek(start))
            raise

    def _sync_features(self) -> None:
        if self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._file:
                self._file.close()
                self._file = None
                if not self._committed_rows:
                    shard_path(self.folder, self._shard).unlink()


def npy_path(folder: Path, filename: str) -> Path:
    # The recording's own suffix stays, so that a.wav and a.flac do not collide.
    return folder / f"{filename}.npy"


def _npy_header(entry: Entry) -> bytes:
    """NumPy pads a header so that its length does not depend on the first axis."""
    shape = (entry.frames, entry.bands) if entry.channels == 1 else entry.shape
    header = io.BytesIO()
    description = {"descr": FEATURE_TYPE.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


class NpyWriter(Writer):
    _HEADER_BYTES = len(_npy_header(Entry(frames=0)))

    def write(self, filename: str, blocks: Iterable[np.ndarray]) -> Entry:
        # An fsync for each file would take longer than its features do; is_intact finds a lost write.
        with atomic_write(npy_path(self.folder, filename), durable=False, sole_writer=True) as file:
            file.seek(self._HEADER_BYTES)
            entry = _write_blocks(file, blocks)
            file.seek(0)
            file.write(_npy_header(entry))
        return entry

    @classmethod
    def wrote(cls, path: Path, entry: Entry) -> bool:
        """Whether the file is the array that `entry` describes, or what a lost write has left of that."""
        with path.open("rb") as file:
            header = file.read(cls._HEADER_BYTES)
        if entry.offset != cls._HEADER_BYTES or not _npy_header(entry).startswith(header):
            return False
        if entry.checksum == NO_CHECKSUM or not _holds(path, entry):
            return True
        return file_checksum(path, entry.offset) == entry.checksum

    def withdraw(self, filename: str) -> None:
        npy_path(self.folder, filename).unlink(missing_ok=True)
        super().withdraw(filename)


WRITERS: dict[str, type[Writer]] = {"store": ShardWriter, "npy": NpyWriter, "samples": ShardWriter}
