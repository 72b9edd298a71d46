"""Shards in memory: many as one array for the batch kernel, or one recording as a user's own."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

_MAP_FIXED = 0x10  # on Linux and macOS
_HUGE_PAGE = 2 << 20
# Reading across a gap this small is faster than seeking past it.
_GAP_BYTES = 128 << 10
# Linux cuts one request down to the disk's read-ahead limit, which is this by default.
_REQUEST_BYTES = 128 << 10

# Python's own mmap takes no address, keeps a file descriptor for each map, and advises with the GIL held.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

# Linux gives a process 65,530 maps.
_MOST_PRIVATE_MAPS = 16384
_private_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _map_at(address: int, path: Path, offset: int, size: int, protection: int, flags: int) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if _libc.mmap(address, size, protection, flags | _MAP_FIXED, descriptor, offset) != address:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code), str(path))
    finally:
        os.close(descriptor)


def private_map(path: Path, start: int, size: int) -> np.ndarray | None:
    """These bytes of a file, read when used. Edits reach nothing else. None if too many are in use."""
    if len(_private_maps) >= _MOST_PRIVATE_MAPS:
        return None
    before = start % mmap.PAGESIZE
    reserved = mmap.mmap(-1, before + size, mmap.MAP_PRIVATE)
    memory, protection = np.frombuffer(reserved, np.uint8), mmap.PROT_READ | mmap.PROT_WRITE
    _map_at(memory.ctypes.data, path, start - before, before + size, protection, mmap.MAP_PRIVATE)
    _private_maps.add(reserved)
    return memory[before:]


class ShardMap:
    """Shard i is `memory[starts[i] : starts[i] + sizes[i]]`, read-only. The maps last as long as any view."""

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int], spare: int) -> None:
        """At least `spare` bytes follow the last shard."""
        slots = -(-np.array(sizes, np.int64) // _HUGE_PAGE) * _HUGE_PAGE
        slots[-1] += spare
        self.starts = slots.cumsum() - slots
        # Addresses that cannot be written cost no memory, and count against no limit on it.
        reserved = mmap.mmap(-1, int(slots.sum()) + _HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
        addresses = np.frombuffer(reserved, np.uint8)
        self.memory = addresses[-addresses.ctypes.data % _HUGE_PAGE :][: slots.sum()]
        self._address = self.memory.ctypes.data
        for path, start, size in zip(paths, self.starts.tolist(), sizes, strict=True):
            _map_at(self._address + start, path, 0, size, mmap.PROT_READ, mmap.MAP_SHARED)

    def read_ahead(self, begins: np.ndarray, ends: np.ndarray) -> None:
        """Starts reading these ranges of `memory` into the page cache, in the order of the disk."""
        order = np.argsort(begins)
        begins, ends = begins[order] // mmap.PAGESIZE * mmap.PAGESIZE, np.maximum.accumulate(ends[order])
        is_apart = begins[1:] > ends[:-1] + _GAP_BYTES
        for begin, end in zip(
            begins[np.r_[True, is_apart]].tolist(), ends[np.r_[is_apart, True]].tolist(), strict=True
        ):
            for start in range(begin, end, _REQUEST_BYTES):
                _libc.madvise(self._address + start, min(_REQUEST_BYTES, end - start), mmap.MADV_WILLNEED)

    def let_go(self) -> None:
        """Leaves what has been read to the page cache. Page tables would grow to 2 GB for each terabyte."""
        _libc.madvise(self._address, len(self.memory), mmap.MADV_DONTNEED)
