"""The manifest and index of a folder of features: which recordings are done, and where their features lie.

Each writer keeps an index file of its own and replaces it atomically, so writers need no lock.
docs/reference/files.md describes the format.
"""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._core.files import atomic_write
from ..._core.formats import Format
from ...errors import DamagedFile, InputError

MANIFEST = "store.json"
INDEX_FOLDER = "index"
LAYOUTS = "store", "npy", "samples"
NO_CHECKSUM = -1  # version 0.2.1 wrote none
_FORMAT = Format("dcasefast-features", 1, fields={"layout": str, "mono": bool, "settings": dict})


class Entry(NamedTuple):
    offset: int = 0  # bytes into the shard
    frames: int = -1  # -1 withdraws the recording's earlier entries
    channels: int = 0
    bands: int = 0
    source_samples: int = 0
    source_rate: int = 0
    source_channels: int = 0
    source_bytes: int = 0
    source_mtime_ns: int = 0
    source_ctime_ns: int = 0
    source_digest: int = 0
    checksum: int = NO_CHECKSUM  # the CRC-32 of the features

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.frames, self.channels, self.bands


_ENTRY_TYPE = np.dtype([(field, "<i8") for field in Entry._fields])
# The checksums are an array of their own, so that programs written for the older index still read it.
_STORED_TYPE = np.dtype(_ENTRY_TYPE.descr[:-1])


def write_manifest(folder: Path, description: dict[str, Any]) -> None:
    _FORMAT.write(folder / MANIFEST, description)


def is_own_manifest(folder: Path) -> bool:
    """For one that cannot be read: whether it is what is left of ours."""
    return bool(index_files(folder)) or _FORMAT.kind.encode() in (folder / MANIFEST).read_bytes()


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = _FORMAT.read(folder / MANIFEST)
    except OSError as error:
        raise InputError(f"{folder} is not a feature store: {MANIFEST}: {error.strerror}") from error
    if manifest["layout"] not in LAYOUTS:
        raise DamagedFile(f"{folder / MANIFEST} has the unknown layout {manifest['layout']!r:.40}")
    del manifest["format"], manifest["version"]
    return manifest


def _pack(texts: list[str]) -> np.ndarray:
    return np.frombuffer("\0".join(texts).encode("utf-8", "surrogateescape"), np.uint8)


def _unpack(packed: np.ndarray) -> list[str]:
    return packed.tobytes().decode("utf-8", "surrogateescape").split("\0")


def write_index(folder: Path, shard: str, root: str, rows: list[tuple[str, Entry, str]]) -> None:
    """Publishes a shard's (filename, entry, remark) rows, for recordings under `root`."""
    filenames, entries, remarks = (list(column) for column in zip(*rows, strict=True))
    with atomic_write(folder / INDEX_FOLDER / f"{shard}.npz") as file:
        table = np.array(entries, np.int64)
        np.savez(
            file,
            root=_pack([root]),
            filenames=_pack(filenames),
            entries=table[:, :-1].copy().view(_STORED_TYPE)[:, 0],
            remarks=_pack(remarks),
            checksums=table[:, -1],
        )


def _entries(index: Mapping[str, np.ndarray]) -> np.ndarray:
    stored = index["entries"].astype(_STORED_TYPE, casting="no", copy=False)
    table = np.empty((len(stored), len(Entry._fields)), "<i8")
    table[:, :-1] = stored.view("<i8").reshape(len(stored), -1)
    table[:, -1] = index.get("checksums", NO_CHECKSUM)
    return table.view(_ENTRY_TYPE)[:, 0]


def index_files(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((folder / INDEX_FOLDER).glob("[0-9]*-*.npz"))


def new_shard_name(generation: int) -> str:
    return f"{generation:08d}-{os.urandom(8).hex()}"


class Catalog:
    """All the index files of a folder as one table. A recording's latest entry is the one that counts."""

    def __init__(self, folder: Path) -> None:
        self.shards: list[str] = []
        self.roots: list[str] = []
        self.remarks: list[str] = []
        filenames: list[str] = []
        tables = []
        for path in index_files(folder):
            try:
                with np.load(path) as index:
                    tables.append(_entries(index))
                    filenames += _unpack(index["filenames"])
                    self.remarks += _unpack(index["remarks"])
                    self.roots += _unpack(index["root"])
            except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
                raise DamagedFile(f"{path} is damaged; delete it and extract again") from error
            self.shards.append(path.stem)
        self.entries = np.concatenate([np.empty(0, _ENTRY_TYPE), *tables])
        self.shard_of_row = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        self.row_of = dict(zip(filenames, range(len(filenames)), strict=True))
        for row in np.flatnonzero(self.entries["frames"] < 0).tolist():
            if self.row_of.get(filenames[row]) == row:
                del self.row_of[filenames[row]]

    @property
    def next_generation(self) -> int:
        """The number that makes a new shard's entries replace all of these."""
        return int(self.shards[-1].partition("-")[0]) + 1 if self.shards else 0

    def entry(self, row: int) -> Entry:
        return Entry(*self.entries[row].item())
