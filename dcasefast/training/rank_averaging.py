"""Keeps the ranks' models equal: one all-reduce a step averages gradients, batch statistics and the loss."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .. import distributed
from ..errors import InputError


class Averaging:
    """`pack`, `exchange`, `unpack`. A CUDA graph can replay the first and the last.

    DistributedDataParallel would overlap the exchange with the backward pass, but only by putting
    communication inside the graph, and it would keep rank 0's batch statistics alone.
    """

    def __init__(self, parameters: Sequence[Tensor], statistics: Sequence[Tensor]) -> None:
        self._parameters, self._statistics = parameters, list(statistics)
        tensors, device = [*parameters, *statistics], parameters[0].device
        if device.type == "cuda":
            _refuse_a_shared_gpu(device)
        self._group = distributed.tensor_group(device.type)
        # Fused optimisers take their fast path on aligned gradients.
        sizes = [-(-tensor.numel() // 4) * 4 for tensor in tensors]
        self._flat = torch.zeros(sum(sizes) + 1, device=device)
        *parts, loss = self._flat.split([*sizes, 1])
        views = [
            part.as_strided(like.shape, like.stride()) for part, like in zip(parts, tensors, strict=True)
        ]
        self._gradients, self._shared = views[: len(parameters)], views[len(parameters) :]
        self._loss = loss[0]

    def pack(self, loss: Tensor) -> Tensor:
        """Moves the gradients into the buffer. Returns what will be the ranks' mean loss."""
        targets, sources = [self._loss, *self._shared], [loss, *self._statistics]
        for parameter, view in zip(self._parameters, self._gradients, strict=True):
            if parameter.grad is not None:
                targets.append(view)
                sources.append(parameter.grad)
                parameter.grad = view
        torch._foreach_copy_(targets, sources)
        return self._loss

    def exchange(self) -> None:
        with distributed.exchange():
            dist.all_reduce(self._flat, group=self._group)

    def unpack(self) -> None:
        self._flat.div_(dist.get_world_size(self._group))
        if self._statistics:
            torch._foreach_copy_(self._statistics, self._shared)


def _refuse_a_shared_gpu(device: torch.device) -> None:
    """NCCL would fail at the first step. Indices do not tell: each rank may see only its own GPU."""
    gpus = distributed.gather(str(torch.cuda.get_device_properties(device).uuid))
    if len(set(gpus)) < len(gpus):
        raise InputError("several ranks would train on one GPU; with the device 'cuda', each takes its own")
