"""Learning from reviewed detections, around which nothing is known.

Their targets are twice as wide as the classes. The second half is 1 where the first is unknown, and the batch
kernel crops, stretches and mixes it like any target. The true target of a mixture then lies between the first
half and the sum of both, and a score in that range is not corrected.
"""

import torch
from torch import Tensor

from ..models import Outputs
from .losses import Examples, Loss

# With a target of 0, no loss tells this logit from a perfect one.
_CERTAINLY_NOT = -100.0


def split_unknown(targets: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The least that each target can be, and how much more it may be."""
    least, unknown = targets.split(classes, -1)
    return least, unknown


def ignoring_unknown(loss: Loss) -> Loss:
    """`loss`, for targets with an unknown half. It sees a perfect, constant score where none is wrong."""

    def of_known(outputs: Outputs, batch: Examples) -> Tensor:
        clip_logits, clip_targets = _settled(outputs.clip_logits, batch.clip_targets)
        frame_logits, frame_targets = _settled(outputs.frame_logits, batch.frame_targets)
        return loss(
            outputs._replace(clip_logits=clip_logits, frame_logits=frame_logits),
            batch._replace(clip_targets=clip_targets, frame_targets=frame_targets),
        )

    return of_known


def _settled(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The targets are those of the first rows. A score outside its range is drawn to the nearer end."""
    least, unknown = split_unknown(targets, logits.shape[-1])
    own, others = logits.float().split([len(targets), len(logits) - len(targets)])
    scores = own.detach().sigmoid()
    nearest = scores.clamp(least, (least + unknown).clamp(max=1))
    is_free = (unknown > 0) & (nearest == scores)
    return torch.cat([own.masked_fill(is_free, _CERTAINLY_NOT), others]), nearest.masked_fill(is_free, 0)
