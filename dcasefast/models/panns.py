"""Cnn6, Cnn10, Cnn14 and Cnn14_DecisionLevelMax of PANNs (Kong et al., arXiv 1912.10211).

Their `bn0` is a run's scaler here, and they have no dropout.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .base import without_padding
from .cnn import CNN


class Panns(CNN):
    """Two linear layers follow the maximum plus the mean over time.

    At the `decision_level`, and with the frame head, that is over three steps, and the clip is their peak.
    """

    masks_padding = True

    def __init__(self, num_classes: int, *, decision_level: bool, **options: Any) -> None:
        super().__init__(num_classes, **options)
        self._by_step = decision_level or self.head == "frame"
        self.context_frames += self.frames_per_step * self._by_step

    def add_heads(self, width: int, num_classes: int) -> None:
        self.fc1, self.fc = nn.Linear(width, width), nn.Linear(width, num_classes)

    def _embed(self, features: Tensor) -> Tensor:
        steps = super()._embed(features)
        if not self._by_step:
            return steps
        # The zeros count in the mean. They never win the maximum, since the steps come from a ReLU.
        padded = F.pad(steps, (0, 0, 1, 1))
        before, after = padded[:, :-2], padded[:, 2:]
        return self.fc1(before.maximum(steps).maximum(after) + (before + steps + after) / 3).relu()

    def step_logits(self, steps: Tensor) -> Tensor:
        """A model of whole clips takes each step for one, whose maximum plus mean is twice the step."""
        return self.fc(steps if self._by_step else self.fc1(2 * steps).relu())

    def clip_embedding(self, steps: Tensor, padding: Tensor | None = None) -> Tensor:
        pooled = super().clip_embedding(steps, padding)
        return pooled if self._by_step else self.fc1(pooled).relu()

    def pool_clip(self, steps: Tensor, padding: Tensor | None) -> Tensor:
        if self._by_step:
            return without_padding(self.fc(steps), padding).amax(-2)
        return self.fc(self.clip_embedding(steps, padding))
