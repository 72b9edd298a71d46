"""Augments a batch that is already on the device, by giving it to the batch kernel as a bank."""

import numpy as np
import torch
from torch import Tensor

from ... import distributed
from ...ops.mixup_batch import Bank, mixup_batch, plan_tensor
from ..losses import Examples
from ..settings import BatchSettings
from .augmentation import augment, blank_examples, mixup_weights, unite_targets

_REMIX_STREAM = 100


class Remix:
    """Alters and scales each example of a batch, shifts its level and masks it.

    `count` is this rank's examples. The last `mixed` are also rolled in time and mixed with each other, and
    so are their targets.
    `prepare(step)` is the host's part; a CUDA graph can replay the call.
    """

    def __init__(
        self,
        settings: BatchSettings,
        frames: int,
        scaler: Tensor,
        count: int,
        mixed: int = 0,
        single_label: bool = False,
    ) -> None:
        self._settings, self._frames, self._scaler, self._mels = settings, frames, scaler, scaler.shape[2]
        self._count, self._first_mixed, self._single_label = count, count - mixed, single_label
        starts = torch.arange(self._count, device=scaler.device) * self._frames
        self._spans = torch.stack([starts, torch.full_like(starts, self._frames)], 1)
        self._rank = distributed.rank()
        self._plan = plan_tensor(self.examples(0)).to(scaler.device)

    def examples(self, step: int) -> np.ndarray:
        settings, examples = self._settings, blank_examples(self._settings, self._count)
        rng = np.random.default_rng([settings.seed, _REMIX_STREAM, step, self._rank])
        examples["clips"], examples["weight"] = np.arange(self._count)[:, None], 1
        augment(rng, examples, settings, self._frames, self._mels)
        if settings.background_share:
            examples["background_clip"] = np.roll(np.arange(self._count), 2)
        mixed = examples[self._first_mixed :]
        mixed["clips"][:, 1] = np.roll(mixed["clips"][:, 0], 1)
        mixed["offsets"] = rng.integers(self._frames, size=(len(mixed), 2))
        mixed["weight"] = mixup_weights(rng, settings, len(mixed))
        unite_targets(mixed, settings, self._single_label)
        return examples

    def prepare(self, step: int) -> None:
        plan = plan_tensor(self.examples(step))
        self._plan.copy_(plan.pin_memory() if self._plan.is_cuda else plan, non_blocking=True)

    def __call__(self, batch: Examples) -> Examples:
        rows = batch.inputs.transpose(1, 2).contiguous().flatten(0, 1)
        of_rows = batch.frame_targets.contiguous().flatten(0, 1) if batch.frame_targets.shape[1] else None
        bank = Bank(rows, self._spans, self._scaler, batch.clip_targets.contiguous(), of_rows)
        lengths = batch.lengths
        if lengths is not None:  # a rolled example has its padding anywhere
            lengths = torch.cat([lengths[: self._first_mixed], self._spans[self._first_mixed :, 1]])
        return Examples(*mixup_batch(bank, self._plan, self._frames), lengths)


def identity_scaler(channels: int, mels: int) -> Tensor:
    return torch.stack([torch.zeros(channels, mels), torch.ones(channels, mels)])
