"""Batches on the model's device, made without waiting for it."""

import torch

from ..ops.mixup_batch import Bank, Batch, mixup_batch, plan_tensor
from .sampling import Sampler

# The share of a GPU's free memory that the bank may take; the model needs the rest.
_BANK_MEMORY_SHARE = 0.4


class Batches:
    """`prepare(step)` is the host's part of a batch. `make()` is the rest, and a CUDA graph can replay it."""

    def __init__(
        self, bank: Bank, sampler: Sampler, device: torch.device, unpadded: torch.Tensor | None = None
    ) -> None:
        """`unpadded` is each clip's length before it was filled up with silence."""
        self.device, self._sampler = device, sampler
        self._bank = bank.to(device) if _fits(bank, device) else bank
        self._unpadded = None if unpadded is None else unpadded.to(self._bank.features.device)
        self._block_index = 0
        self._block = self._plans(0)
        self._plan = self._block[0].clone()
        self.lengths = None if unpadded is None else self._plan[:, 0].to(device, copy=True)
        # Where batches arrive when the bank has stayed in host memory.
        self._uploaded: Batch | None = None
        if self._plan.device.type != device.type:
            self._uploaded = Batch._make(part.to(device) for part in self._cut())

    def _plans(self, index: int) -> torch.Tensor:
        plans = plan_tensor(self._sampler.block(index)).unflatten(0, (self._sampler.steps_per_block, -1))
        home = self._bank.features.device
        return plans.pin_memory().to(home, non_blocking=True) if home.type == "cuda" else plans

    def _cut(self) -> Batch:
        return mixup_batch(self._bank, self._plan, self._sampler.frames)

    def prepare(self, step: int) -> None:
        index, within = divmod(step, self._sampler.steps_per_block)
        if index != self._block_index:
            self._block_index, self._block = index, self._plans(index)
        self._plan.copy_(self._block[within])
        if self.lengths is not None and self._unpadded is not None:
            self.lengths.copy_(self._unpadded[self._plan[:, :2]].amax(1), non_blocking=True)
        if self._uploaded is not None:
            for target, part in zip(self._uploaded, self._cut(), strict=True):
                # torch reuses pinned memory only once the copy from it has finished.
                target.copy_(part.pin_memory(), non_blocking=True)

    def make(self) -> Batch:
        return self._cut() if self._uploaded is None else self._uploaded


def _fits(bank: Bank, device: torch.device) -> bool:
    size = sum(tensor.nbytes for tensor in bank if tensor is not None)
    return device.type != "cuda" or size < _BANK_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]
