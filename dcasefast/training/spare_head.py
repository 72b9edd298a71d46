"""A second layer that scores the classes, for a teacher's labels alone (Chen et al., arXiv 2202.07136).

The trunk gains from those labels through it. The model's own head is spared the teacher's mistakes, and its
guesses at sounds of no known class.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models import Model, Outputs
from ..models.base import without_padding

_DROPOUT = 0.2


class SpareHead(nn.Module):
    """It starts at zero, so it is the same on every rank. A run does not keep it."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(classes, width))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, model: Model, steps: Tensor, padding: Tensor | None) -> Outputs:
        if model.head == "clip":
            of_clips = self._logits(F.dropout(model.clip_embedding(steps, padding), _DROPOUT))
            of_steps = self._logits(2 * steps)  # a step's maximum plus mean
        else:
            of_steps = self._logits(steps)
            of_clips = without_padding(of_steps, padding).amax(1)
        return Outputs(of_clips, model.to_frames(of_steps))

    def _logits(self, values: Tensor) -> Tensor:
        return F.linear(values, self.weight, self.bias)
