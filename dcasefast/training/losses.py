"""One loss for each kind of label. Targets may be soft, as mixup makes them.

A batch's targets are those of its first rows: the rest have no labels of that kind.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models import DirectionOutputs, Outputs


class Examples(NamedTuple):
    """The batch kernel's `Batch`, and where padding must be left out, each example's frames before it."""

    inputs: Tensor
    clip_targets: Tensor
    frame_targets: Tensor
    lengths: Tensor | None = None


Loss = Callable[[Any, Examples], Tensor]
_ANGLE_WEIGHT = 0.01


def class_loss(outputs: Outputs, batch: Examples) -> Tensor:
    return F.cross_entropy(outputs.clip_logits[: len(batch.clip_targets)].float(), batch.clip_targets)


def tag_loss(outputs: Outputs, batch: Examples) -> Tensor:
    logits = outputs.clip_logits[: len(batch.clip_targets)].float()
    return F.binary_cross_entropy_with_logits(logits, batch.clip_targets)


def event_loss(outputs: Outputs, batch: Examples) -> Tensor:
    logits = outputs.frame_logits[: len(batch.frame_targets)].float()
    if batch.lengths is None:
        return F.binary_cross_entropy_with_logits(logits, batch.frame_targets)
    is_audio = torch.arange(logits.shape[1], device=logits.device) < batch.lengths[: len(logits), None]
    errors = F.binary_cross_entropy_with_logits(logits, batch.frame_targets, reduction="none")
    return (errors * is_audio[..., None]).mean()


def event_and_tag_loss(outputs: Outputs, batch: Examples) -> Tensor:
    return event_loss(outputs, batch) + tag_loss(outputs, batch)


def doa_loss(outputs: DirectionOutputs, batch: Examples) -> Tensor:
    """Detection, plus each angle's mean absolute error where a class is active. Azimuth does not wrap."""
    active, angles = batch.frame_targets.unflatten(2, (3, -1)).split([1, 2], 2)
    error = ((outputs.frame_directions - angles).abs() * active).sum() / active.sum().clamp(min=1)
    return F.binary_cross_entropy_with_logits(outputs.frame_logits, active[:, :, 0]) + _ANGLE_WEIGHT * error


def accdoa_loss(outputs: DirectionOutputs, batch: Examples) -> Tensor:
    return F.mse_loss(outputs.frame_directions.flatten(2), batch.frame_targets)


LOSSES: dict[str, Loss] = {
    "class": class_loss,
    "tag": tag_loss,
    "event": event_loss,
    "doa": doa_loss,
    "accdoa": accdoa_loss,
}
