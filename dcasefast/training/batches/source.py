"""What a training step expects of whatever gives it batches."""

from typing import Protocol

import torch
from torch import Tensor

from ...ops.mixup_batch import Batch


class BatchSource(Protocol):
    """`prepare(step)` is the host's part of a batch. `make()` is the rest, and a CUDA graph can replay it."""

    device: torch.device

    @property
    def lengths(self) -> Tensor | None: ...

    def prepare(self, step: int) -> None: ...

    def make(self) -> Batch: ...
