"""The processes that torchrun starts, as ranks of one job. docs/guides/scale.md describes its use.

Outside `joined()` a process is rank 0 of 1 and nothing here imports torch, so callers need no second path.
Every rank must call `gather`, `barrier` and `on_leader` in the same order, and from one thread.
"""

import contextlib
import datetime
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from . import _native
from .errors import InputError

T = TypeVar("T")

# A rank may wait for days while another extracts or scores. One that dies closes its sockets, which
# ends the others' wait at once.
_PATIENCE = datetime.timedelta(days=20)


class RankLostError(InputError):
    """Another rank has ended."""


class _Membership(NamedTuple):
    rank: int = 0
    world_size: int = 1
    group: Any = None  # gloo's


_ALONE = _current = _Membership()
_local_rank: int | None = None


def rank() -> int:
    return _current.rank


def world_size() -> int:
    return _current.world_size


def is_leader() -> bool:
    """Whether this is rank 0, which reports and writes what the ranks have in common.

    Returns:
        True on rank 0, and in any process outside `joined()`.

    Example:
        if dcasefast.distributed.is_leader():
            print("Finished")
    """
    return _current.rank == 0


def is_joined() -> bool:
    """Whether this process works as a rank, if only as the one rank of its job."""
    return _current.group is not None


def tensor_group(device_type: str) -> Any:
    """The group for tensors on such a device. NCCL's times out, so meet at a `barrier` before using it."""
    return _nccl_group() if device_type == "cuda" else _current.group


@functools.cache
def _nccl_group() -> Any:
    import torch.distributed as dist

    return dist.new_group(backend="nccl")


def local_rank() -> int | None:
    """This process's number on its machine, which is also its GPU's; None outside `joined()`."""
    return _local_rank


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Under torchrun, the ranks share the work of what is called in this block. Otherwise it does nothing.

    Example:
        with dcasefast.distributed.joined():
            dcasefast.train("recordings", "labels.csv", "run")
    """
    global _local_rank
    if _local_rank is not None or not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ):
        yield
        return
    import torch.distributed as dist

    if is_ours := not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_PATIENCE)
    ranks = dist.group.WORLD if is_ours else dist.new_group(backend="gloo", timeout=_PATIENCE)
    _local_rank = int(os.environ["LOCAL_RANK"])
    _share_cores()
    try:
        with _acting_as(_Membership(dist.get_rank(), dist.get_world_size(), ranks)):
            yield
            barrier()
    finally:
        _local_rank = None
    # Not after an error: the others would report the loss of this rank before it has given its reason.
    if is_ours:
        _nccl_group.cache_clear()
    dist.destroy_process_group(ranks)


@contextlib.contextmanager
def as_torch_ranks() -> Iterator[None]:
    """For a user's own distributed program, however it was launched: its processes are this block's ranks."""
    global _local_rank
    import torch.distributed as dist

    has_group = dist.is_available() and dist.is_initialized()
    if not has_group and "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("call torch.distributed.init_process_group first, or all ranks get the same batches")
    if is_joined() or not has_group:
        yield
        return
    ranks, before = dist.new_group(backend="gloo", timeout=_PATIENCE), _local_rank
    _local_rank = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
    try:
        with _acting_as(_Membership(dist.get_rank(), dist.get_world_size(), ranks)):
            yield
            barrier()
    finally:
        _local_rank = before
    dist.destroy_process_group(ranks)


def _share_cores() -> None:
    """torchrun gives each of several ranks one thread, however many cores there are."""
    import torch

    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if neighbours > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        for library in (torch, _native):
            library.set_num_threads(max(1, cores // neighbours))


@contextlib.contextmanager
def _acting_as(membership: _Membership) -> Iterator[None]:
    global _current
    before, _current = _current, membership
    try:
        yield
    finally:
        _current = before


def alone() -> contextlib.AbstractContextManager[None]:
    """In this block the process is rank 0 of 1, and keeps its device."""
    return _acting_as(_ALONE)


@contextlib.contextmanager
def exchange() -> Iterator[None]:
    """Around a collective call: names the cause when it fails."""
    try:
        yield
    except RuntimeError as error:
        raise RankLostError(
            f"another rank has stopped; finished work is kept, and the same command resumes ({error!s:.200})"
        ) from error


@contextlib.contextmanager
def orderly_stop() -> Iterator[None]:
    """When one rank dies, torchrun sends the others SIGTERM. In this block they clean up before they end.

    The block must not wait for other ranks: Python handles no signal during that.
    """
    if not is_joined() or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def gather(value: T) -> list[T]:
    """Every rank's `value`, in the order of the ranks, on every rank."""
    if _current.group is None:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * world_size()
    with exchange():
        dist.all_gather_object(values, value, _current.group)
    return values


def barrier() -> None:
    """Waits for all the ranks, however long they take."""
    gather(None)


def on_leader(work: Callable[[], T]) -> T:
    """Rank 0 does `work` alone while the others wait. All get its result, or its InputError or OSError."""
    if _current.group is None:
        return work()
    import torch.distributed as dist

    outcome: list[Any] = [None, None]
    if is_leader():
        try:
            with alone():
                outcome[0] = work()
        except (InputError, OSError) as error:
            outcome[1] = error
    received = outcome.copy()
    with exchange():
        dist.broadcast_object_list(received, 0, _current.group)
    result, failure = outcome if is_leader() else received
    if failure is not None:
        raise failure
    return result


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's part of `items`, which must be the same on every rank."""
    return items[rank() :: world_size()]
