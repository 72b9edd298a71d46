"""Batches on the model's device, made without waiting for it."""

import collections
import concurrent.futures

import numpy as np
import torch

from ... import distributed
from ...data.store.shard_map import ShardMap
from ...ops.mixup_batch import Bank, Batch, mixup_batch, pinned_mixup_batch, plan_tensor
from .sampling import Sampler

# The share of a GPU's free memory that the bank may take; the model needs the rest.
_BANK_MEMORY_SHARE = 0.4
_UPLOAD_BYTES = 64 << 20
_BATCHES_AHEAD = 4


def own_count(count: int) -> int:
    """How many of a batch's `count` examples each rank takes."""
    return -(-count // distributed.world_size())


class Batches:
    """`prepare(step)` is the host's part of a batch. `make()` is the rest, and a CUDA graph can replay it.

    Each rank gets its own rows of the batch. Where they do not divide evenly, a few rows are taken twice.
    """

    def __init__(
        self,
        bank: Bank,
        sampler: Sampler,
        device: torch.device,
        unpadded: torch.Tensor | None = None,
        shards: ShardMap | None = None,
    ) -> None:
        """`unpadded` is each clip's length before it was filled up with silence.

        `shards` holds the bank's features. Give it if they are too many to stay in memory.
        """
        self.device, self._sampler, self._shards = device, sampler, shards
        self._is_resident = device.type == "cuda" and _fits(bank, device)
        self._bank = _upload(bank, device) if self._is_resident else bank
        self._unpadded = None if unpadded is None else unpadded.to(self._bank.features.device)
        count = own_count(sampler.batch_size)
        self._rows = (distributed.rank() * count + np.arange(count)) % sampler.batch_size
        self.lengths = None if unpadded is None else torch.zeros(count, dtype=torch.int64, device=device)
        self.batch_size, self.clip_count = sampler.batch_size, len(bank.spans)
        self._clips: torch.Tensor | None = None
        self._planner = concurrent.futures.ThreadPoolExecutor(1, "batches")
        self._planned: dict[int, concurrent.futures.Future[torch.Tensor]] = {}
        self._block_index: int | None = None
        self._plan: torch.Tensor | None = None
        self._feed = _Feed(device) if device.type == "cuda" and not self._is_resident else None

    def crops_per_clip(self) -> torch.Tensor:
        return self._bank.spans[:, 1] / self._sampler.frames

    def track_clips(self) -> torch.Tensor:
        """A tensor that `prepare` fills, from now on, with the place in the bank of each example's clip."""
        if self._clips is None:
            self._clips = torch.zeros(len(self._rows), dtype=torch.int64, device=self.device)
        return self._clips

    def _plan_block(self, index: int) -> torch.Tensor:
        """Runs on the planner's thread, while the block before is trained on. It must not call CUDA."""
        if self._shards:
            self._shards.let_go()
        read_ahead = self._shards.read_ahead if self._shards and not self._is_resident else None
        plans = plan_tensor(self._sampler.block(index, self._rows, read_ahead))
        return plans.unflatten(0, (self._sampler.steps_per_block, -1))

    def _turn_to(self, index: int) -> None:
        self._planned = {
            at: self._planned.get(at) or self._planner.submit(self._plan_block, at)
            for at in (index, index + 1)
        }
        self._block_index, self._block = index, self._planned[index].result()
        if self._is_resident:
            self._block = self._block.pin_memory().to(self.device, non_blocking=True)

    def prepare(self, step: int) -> None:
        index, within = divmod(step, self._sampler.steps_per_block)
        if index != self._block_index:
            self._turn_to(index)
        plan = self._block[within]
        if self.lengths is not None and self._unpadded is not None:
            self._send(self._unpadded[plan[:, :2]].amax(1), self.lengths)
        if self._clips is not None:
            self._send(plan[:, 0].contiguous(), self._clips)
        if self._is_resident:
            self._plan = plan.clone() if self._plan is None else self._plan.copy_(plan)
        elif self._feed:
            self._batch = self._feed.send(pinned_mixup_batch(self._bank, plan, self._sampler.frames))
        else:
            self._batch = mixup_batch(self._bank, plan, self._sampler.frames)

    def _send(self, values: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(values.pin_memory() if self._feed else values, non_blocking=True)

    def make(self) -> Batch:
        return (
            self._batch if self._plan is None else mixup_batch(self._bank, self._plan, self._sampler.frames)
        )


class _Feed:
    """Copies pinned batches to a GPU on a stream of its own, while earlier steps still run there."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._arrivals: collections.deque[torch.cuda.Event] = collections.deque()
        self._batch: Batch | None = None

    def send(self, batch: Batch) -> Batch:
        """The same tensors every time, since a graph holds their addresses."""
        if len(self._arrivals) == _BATCHES_AHEAD:
            self._arrivals.popleft().synchronize()
        steps = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            # torch reuses pinned memory only once the copy from it has finished.
            parts = [part.to(self._device, non_blocking=True) for part in batch]
        steps.wait_stream(self._stream)
        if self._batch is None:
            self._batch = Batch._make(map(torch.empty_like, parts))
        for target, part in zip(self._batch, parts, strict=True):
            target.copy_(part)
            part.record_stream(steps)
        self._arrivals.append(steps.record_event())
        return self._batch


def _fits(bank: Bank, device: torch.device) -> bool:
    size = bank.rows * bank.frame_bytes + sum(tensor.nbytes for tensor in bank[1:] if tensor is not None)
    torch.cuda.empty_cache()  # what an earlier model of this process left there would count as taken
    return size < _BANK_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]


def _upload(bank: Bank, device: torch.device) -> Bank:
    """The bank with its clips end to end on `device`. The host never holds a copy."""
    if bank.places is None:
        return bank.to(device)
    features = torch.empty(bank.rows, *bank.features.shape[1:], device=device)
    first = 0
    for part in features.split(max(1, _UPLOAD_BYTES // bank.frame_bytes)):
        part.copy_(bank.features_of(torch.arange(first, first + len(part))))
        first += len(part)
    return bank._replace(features=features, places=None, padding=None).to(device)
