"""Writes features into a folder, as shards of the store or as one .npy file per recording."""

import abc
import contextlib
import fcntl
import functools
import io
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..._core.files import PathLike, atomic_write
from ..._core.outputs import OutputExists
from ...errors import InputError, option
from .catalog import (
    INDEX_FOLDER,
    MANIFEST,
    Catalog,
    Entry,
    index_files,
    new_shard_name,
    read_manifest,
    write_index,
    write_manifest,
)
from .feature_store import FEATURE_TYPE, SHARD_FOLDER, shard_path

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

    @staticmethod
    @abc.abstractmethod
    def is_intact(folder: Path, shard: str, filename: str, entry: Entry) -> bool:
        """Whether the features that `entry` describes are still there in full."""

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
    offset, frames = file.tell(), 0
    for block in blocks:
        file.write(np.ascontiguousarray(block, FEATURE_TYPE).data)
        frames += len(block)
    return Entry(offset, frames, *block.shape[1:])


def _holds(path: PathLike, entry: Entry) -> bool:
    try:
        return os.stat(path).st_size >= entry.offset + math.prod(entry.shape) * FEATURE_TYPE.itemsize
    except OSError:
        return False


@functools.lru_cache(1024)
def _shard_file(folder: Path, shard: str) -> str:
    """Making a Path takes longer than all the rest of checking a recording."""
    return os.fspath(shard_path(folder, shard))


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

    @staticmethod
    def is_intact(folder: Path, shard: str, filename: str, entry: Entry) -> bool:
        return _holds(_shard_file(folder, shard), entry)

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


def _npy_path(folder: Path, filename: str) -> Path:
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
        with atomic_write(_npy_path(self.folder, filename), durable=False, sole_writer=True) as file:
            file.seek(self._HEADER_BYTES)
            entry = _write_blocks(file, blocks)
            file.seek(0)
            file.write(_npy_header(entry))
        return entry

    @staticmethod
    def is_intact(folder: Path, shard: str, filename: str, entry: Entry) -> bool:
        return _holds(_npy_path(folder, filename), entry)

    def withdraw(self, filename: str) -> None:
        _npy_path(self.folder, filename).unlink(missing_ok=True)
        super().withdraw(filename)


WRITERS: dict[str, type[Writer]] = {"store": ShardWriter, "npy": NpyWriter, "samples": ShardWriter}


@contextlib.contextmanager
def prepared_folder(
    folder: Path, description: dict[str, Any], filenames: list[str], overwrite: bool
) -> Iterator[None]:
    """Makes `folder` one that holds features as described. Only `overwrite` lets that destroy anything.

    Inside the block, no other job takes the folder for unused, although nothing may be in it yet.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but the output must be a folder")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # The lock is exclusive only while a job that is alone prepares the folder.
        is_alone = _lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not is_alone:
            _lock(descriptor, fcntl.LOCK_SH)
        _prepare(folder, description, filenames, overwrite, is_alone)
        _lock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def _lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except OSError:  # taken, or a file system without locks
        return False
    return True


def _prepare(
    folder: Path, description: dict[str, Any], filenames: list[str], overwrite: bool, is_alone: bool
) -> None:
    own_folders = [folder / INDEX_FOLDER, folder / SHARD_FOLDER]
    arrays = [] if overwrite or description["layout"] != "npy" else filenames
    taken = (_npy_path(folder, filename) for filename in arrays)
    if (folder / MANIFEST).exists():
        earlier = read_manifest(folder)
        if earlier == description and not overwrite:
            return
        # A job that read nothing has no claim on the folder's settings.
        if not overwrite and (index_files(folder) or not is_alone):
            old, new = ({**manifest, **manifest["settings"]} for manifest in (earlier, description))
            name = next(
                name for name in [*new, *old] if name != "settings" and old.get(name) != new.get(name)
            )
            cause = f"{folder} holds features with {name} {old.get(name)!r:.40}, not {new.get(name)!r:.40}"
            raise OutputExists(cause, discard_remedy())
        _refuse_if_there(taken)
        _discard_features(folder, earlier["layout"])
    else:
        try:
            _refuse_if_there([*own_folders, *taken])
        except InputError:
            if not (folder / MANIFEST).exists():  # else another job has just begun here
                raise
    write_manifest(folder, description)


def discard_remedy() -> str:
    return f"choose another folder, or discard them with extract's {option('overwrite', True)}"


def _refuse_if_there(paths: Iterable[Path]) -> None:
    for path in filter(Path.exists, paths):
        raise InputError(f"{path} is in the way, and dcasefast did not write it; choose another folder")


def _discard_features(folder: Path, layout: str) -> None:
    if layout == "npy":
        for filename in Catalog(folder).row_of:
            if ".." not in Path(filename).parts and not Path(filename).is_absolute():
                _npy_path(folder, filename).unlink(missing_ok=True)
    # The index goes first, so that an interruption leaves no entry without its features.
    for path in (*index_files(folder), *(folder / SHARD_FOLDER).glob("[0-9]*-*.f32")):
        path.unlink()
