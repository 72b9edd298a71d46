"""One loss for each kind of label. Targets may be soft, as mixup makes them."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ..models import Outputs
from ..ops.mixup_batch import Batch

Loss = Callable[[Outputs, Batch], Tensor]


def class_loss(outputs: Outputs, batch: Batch) -> Tensor:
    return F.cross_entropy(outputs.clip_logits.float(), batch.clip_targets)


def tag_loss(outputs: Outputs, batch: Batch) -> Tensor:
    return F.binary_cross_entropy_with_logits(outputs.clip_logits.float(), batch.clip_targets)


def event_loss(outputs: Outputs, batch: Batch) -> Tensor:
    return F.binary_cross_entropy_with_logits(outputs.frame_logits.float(), batch.frame_targets)
