"""A training batch in one pass over the feature bank: crop, scale, mix inputs and targets, mask."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .backend import has_kernels, launcher
from .operator import operator

MASKS = 2

# One row of a plan, laid out as `Example` in csrc/common/mixup_batch.h.
EXAMPLE = np.dtype(
    [
        ("clips", np.int64, 2),  # the two clips to mix
        ("offsets", np.int64, 2),  # each crop's first frame; a crop starts over at its clip's end
        ("weight", np.float32),  # of the first clip
        ("level", np.float32),  # added after scaling
        ("time_masks", np.int32, (MASKS, 2)),  # [begin, end) ranges that become zero
        ("mel_masks", np.int32, (MASKS, 2)),
    ]
)


class Bank(NamedTuple):
    """What batches are cut from: contiguous tensors on one device, float32 except for the spans."""

    features: Tensor  # (rows, channels, mels): the frames of all clips
    spans: Tensor  # (clips, 2) int64: each clip's first row and length
    scaler: Tensor  # (2, channels, mels): the mean, and one over the standard deviation
    clip_targets: Tensor  # (clips, classes)
    frame_targets: Tensor | None = None  # (rows, classes)

    def to(self, device: torch.device) -> "Bank":
        return Bank._make(None if tensor is None else tensor.to(device) for tensor in self)


class Batch(NamedTuple):
    inputs: Tensor  # (batch, channels, frames, mels)
    clip_targets: Tensor  # (batch, classes)
    frame_targets: Tensor  # (batch, frames, classes), with no frames if the bank has no frame targets


def plan_tensor(examples: np.ndarray) -> Tensor:
    """An array of `EXAMPLE` records as the int64 tensor that `mixup_batch` takes. They share memory."""
    return torch.from_numpy(examples.view(np.int64).reshape(len(examples), EXAMPLE.itemsize // 8))


def mixup_batch(bank: Bank, plan: Tensor, frames: int) -> Batch:
    """The batch that `plan` describes, `frames` long. An example that points outside the bank gets NaN."""
    if not has_kernels(plan.device):
        return mixup_batch_plain(bank, plan, frames)
    return Batch(*_operator(*bank, plan, frames))


def mixup_batch_plain(bank: Bank, plan: Tensor, frames: int) -> Batch:
    """`mixup_batch` in plain PyTorch, for plans that stay inside the bank."""
    clips, offsets = plan[:, :2], plan[:, 2:4]
    weight, level = plan.view(torch.float32)[:, 8:10].unbind(1)
    time_masks, mel_masks = plan.view(torch.int32)[:, 10:].unflatten(1, (2, MASKS, 2)).unbind(1)

    def mix(pairs: Tensor) -> Tensor:
        share = weight.to(pairs.dtype).view(-1, *[1] * (pairs.ndim - 2))
        return torch.lerp(pairs[:, 1], pairs[:, 0], share)

    def covered(masks: Tensor, size: int) -> Tensor:
        index = torch.arange(size, device=plan.device)
        return ((masks[..., :1] <= index) & (index < masks[..., 1:])).any(1)

    spans = bank.spans[clips]
    rows = spans[..., :1] + (offsets[..., None] + torch.arange(frames, device=plan.device)) % spans[..., 1:]
    mean, scale = bank.scaler
    inputs = (mix(bank.features[rows]) - mean) * scale + level[:, None, None, None]
    inputs.masked_fill_(covered(time_masks, frames)[:, :, None, None], 0)
    inputs.masked_fill_(covered(mel_masks, inputs.shape[-1])[:, None, None, :], 0)
    clip_targets = mix(bank.clip_targets[clips])
    if bank.frame_targets is None:
        frame_targets = clip_targets.new_empty(len(plan), 0, clip_targets.shape[1])
    else:
        frame_targets = mix(bank.frame_targets[rows])
    return Batch(inputs.transpose(1, 2).contiguous(), clip_targets, frame_targets)


def _allocate(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    features, _, _, clip_targets, frame_targets, plan, frames = arguments
    (_, channels, mels), batch, classes = features.shape, plan.shape[0], clip_targets.shape[-1]
    return (
        features.new_empty((batch, channels, frames, mels)),
        features.new_empty((batch, classes)),
        features.new_empty((batch, 0 if frame_targets is None else frames, classes)),
    )


def _mixup_batch(
    features: Tensor,
    spans: Tensor,
    scaler: Tensor,
    clip_targets: Tensor,
    frame_targets: Tensor | None,
    plan: Tensor,
    frames: int,
) -> tuple[Tensor, Tensor, Tensor]:
    bank = features, spans, scaler, clip_targets, frame_targets
    device = plan.device
    for tensor in bank:
        if tensor is not None and tensor.device != device:
            raise InputError(f"mixup_batch: the plan is on {device}, but the bank is on {tensor.device}")
    batch = _allocate(*bank, plan, frames)
    kernels, queue = launcher(plan)
    kernels.mixup_batch(queue, *bank, plan, *batch)
    return batch


_operator = operator(_mixup_batch, _allocate)
