"""Reuses large blocks of host memory: malloc gives them back, and faulting them in again is slow."""

import bisect
import dataclasses
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

SMALLEST = 1 << 18  # bytes; malloc keeps smaller blocks itself
SLACK = 1.25  # how much larger a block may be than a lasting use, and the pool than its busiest moment
SPARE = 32 << 20  # bytes that the pool may hold beyond that
ALIGNMENT = 64


@dataclasses.dataclass(eq=False)
class _Block:
    memory: np.ndarray
    user: Callable[[], Any]  # a weak reference to the array that a tensor's storage holds
    lent: int = 0  # when it was last lent


_size_of = operator.attrgetter("memory.size")


class Pool:
    """Lends blocks as tensors. A block is free again once its tensor and all views of it are gone."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []  # by size, and of equals the most recently lent first
        self._clock = itertools.count()
        self._busiest = 0
        self._lock = threading.Lock()

    def take(self, shape: Sequence[int], channels_last: bool = False, brief: bool = False) -> Tensor:
        """An uninitialised float32 tensor. A `brief` one may take up a block of any size."""
        size = 4 * math.prod(shape)
        _, *inner = shape
        strides = (4 * math.prod(inner), 4, 4 * inner[0] * inner[2], 4 * inner[0]) if channels_last else None
        with self._lock:
            block = self._free_block(size, math.inf if brief else size * SLACK)
            array = np.ndarray(shape, np.float32, block.memory, strides=strides)
            block.user, block.lent = weakref.ref(array), next(self._clock)
            bisect.insort_left(self._blocks, block, key=_size_of)
        return torch.from_numpy(array)

    def size(self) -> int:
        """The bytes held, lent or not."""
        return sum(block.memory.size for block in self._blocks)

    def release(self) -> None:
        """Returns the free blocks to the system."""
        with self._lock:
            self._blocks = [block for block in self._blocks if block.user() is not None]
            self._busiest = 0

    def _free_block(self, size: int, largest: float) -> _Block:
        for index in range(bisect.bisect_left(self._blocks, size, key=_size_of), len(self._blocks)):
            if self._blocks[index].memory.size > largest:
                break
            if self._blocks[index].user() is None:
                return self._blocks.pop(index)
        free = sorted((block for block in self._blocks if block.user() is None), key=lambda block: block.lent)
        held = self.size() + size
        self._busiest = max(self._busiest, held - sum(block.memory.size for block in free))
        while held > self._busiest * SLACK + SPARE:
            held -= free[0].memory.size
            self._blocks.remove(free.pop(0))
        memory = np.empty(size + ALIGNMENT, np.uint8)  # NumPy also asks Linux for huge pages
        return _Block(memory[-memory.ctypes.data % ALIGNMENT :][:size], lambda: None)


_pool = Pool()
release = _pool.release


def empty(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False, brief: bool = False
) -> Tensor:
    """An uninitialised tensor on `like`'s device, from the pool where that helps."""
    if like.is_cpu and type(like) is Tensor and dtype == torch.float32 and 4 * math.prod(shape) >= SMALLEST:
        return _pool.take(shape, channels_last, brief)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)
