"""One loss for each kind of label. Targets may be soft, as mixup makes them."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..models import DirectionOutputs, Outputs
from ..ops.mixup_batch import Batch

Loss = Callable[[Any, Batch], Tensor]
_ANGLE_WEIGHT = 0.01


def class_loss(outputs: Outputs, batch: Batch) -> Tensor:
    return F.cross_entropy(outputs.clip_logits.float(), batch.clip_targets)


def tag_loss(outputs: Outputs, batch: Batch) -> Tensor:
    return F.binary_cross_entropy_with_logits(outputs.clip_logits.float(), batch.clip_targets)


def event_loss(outputs: Outputs, batch: Batch) -> Tensor:
    return F.binary_cross_entropy_with_logits(outputs.frame_logits.float(), batch.frame_targets)


def doa_loss(outputs: DirectionOutputs, batch: Batch) -> Tensor:
    """Detection, plus each angle's mean absolute error where a class is active. Azimuth does not wrap."""
    active, angles = batch.frame_targets.unflatten(2, (3, -1)).split([1, 2], 2)
    error = ((outputs.frame_directions - angles).abs() * active).sum() / active.sum().clamp(min=1)
    return F.binary_cross_entropy_with_logits(outputs.frame_logits, active[:, :, 0]) + _ANGLE_WEIGHT * error


def accdoa_loss(outputs: DirectionOutputs, batch: Batch) -> Tensor:
    return F.mse_loss(outputs.frame_directions.flatten(2), batch.frame_targets)


LOSSES: dict[str, Loss] = {
    "class": class_loss,
    "tag": tag_loss,
    "event": event_loss,
    "doa": doa_loss,
    "accdoa": accdoa_loss,
}
