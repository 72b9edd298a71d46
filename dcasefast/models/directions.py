"""The CNNs with heads that also say where each class is heard from. Angles are in degrees."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .cnn import CNN

_LOGIT_MARGIN = 1e-6
# Short first vectors keep tanh in its linear range.
_ACCDOA_INITIAL_GAIN = 0.1


class DirectionOutputs(NamedTuple):
    clip_logits: Tensor
    frame_logits: Tensor
    frame_directions: Tensor  # (batch, frames, 2 or 3, classes), as `step_directions` gives them


class DirectionCNN(CNN):
    def step_directions(self, steps: Tensor) -> Tensor:
        """(..., steps, width) -> (..., steps, coordinates, classes), in the form that is trained."""
        raise NotImplementedError

    def step_angles(self, steps: Tensor) -> Tensor:
        """(..., steps, width) -> (..., steps, 2, classes): azimuth and elevation."""
        return self.step_directions(steps)

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> DirectionOutputs:  # type: ignore[override]
        steps = self.embed(features)
        # bf16 holds a large angle only to the nearest degree.
        with torch.autocast(steps.device.type, enabled=False):
            steps = steps.to(next(self.parameters()).dtype)
            logits, directions = self.step_logits(steps), self.step_directions(steps)
        return DirectionOutputs(logits.amax(1), self.to_frames(logits), self.to_frames(directions))


class AngleCNN(DirectionCNN):
    """Kong's task 3 model: a linear layer each for activity, azimuth and elevation."""

    def add_heads(self, width: int, num_classes: int) -> None:
        self.event_fc = nn.Linear(width, num_classes)
        self.elevation_fc = nn.Linear(width, num_classes)
        self.azimuth_fc = nn.Linear(width, num_classes)

    def step_logits(self, steps: Tensor) -> Tensor:
        return self.event_fc(steps)

    def step_directions(self, steps: Tensor) -> Tensor:
        return torch.stack([self.azimuth_fc(steps), self.elevation_fc(steps)], -2)


class AccdoaCNN(DirectionCNN):
    """One vector for each class. It points at the sound, and its length is the class's score."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fc.weight.data *= _ACCDOA_INITIAL_GAIN

    def add_heads(self, width: int, num_classes: int) -> None:
        self.fc = nn.Linear(width, 3 * num_classes)

    def step_directions(self, steps: Tensor) -> Tensor:
        return self.fc(steps).tanh().unflatten(-1, (3, -1))

    def step_logits(self, steps: Tensor) -> Tensor:
        return torch.linalg.vector_norm(self.step_directions(steps), dim=-2).logit(_LOGIT_MARGIN)

    def step_angles(self, steps: Tensor) -> Tensor:
        x, y, z = self.step_directions(steps).unbind(-2)
        # ONNX has no hypot or rad2deg.
        return torch.stack([y.atan2(x), z.atan2((x * x + y * y).sqrt())], -2) * math.degrees(1)
