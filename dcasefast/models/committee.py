"""Several networks that learn apart and score together."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from .base import Model


class Committee(Model):
    """Its steps are the members' side by side, and its logits are the mean of theirs.

    The members have one layout and differ in their initial weights, so they make different mistakes.
    """

    def __init__(self, members: Sequence[Model]) -> None:
        first = members[0]
        super().__init__(head=first.head, mel_pool=first.mel_pool, fused=first.fused)
        self.members = nn.ModuleList(members)
        self.frames_per_step, self.context_frames = first.frames_per_step, first.context_frames

    def learners(self) -> list[Model]:
        return cast(list[Model], list(self.members))

    @property
    def step_width(self) -> int:
        return sum(member.step_width for member in self.learners())

    @property
    def pooled_frames(self) -> int:
        return self.learners()[0].pooled_frames

    def unfold(self, frames_per_step: int) -> None:
        for member in self.learners():
            member.unfold(frames_per_step)
        self.frames_per_step = frames_per_step

    def embed(self, features: Tensor) -> Tensor:
        return torch.cat([member.embed(features) for member in self.learners()], 2)

    def step_logits(self, steps: Tensor) -> Tensor:
        logits = [member.step_logits(own) for member, own in self._divided(steps)]
        return torch.stack(logits).mean(0)

    def pool_clip(self, steps: Tensor, padding: Tensor | None) -> Tensor:
        logits = [member.pool_clip(own, padding) for member, own in self._divided(steps)]
        return torch.stack(logits).mean(0)

    def _divided(self, steps: Tensor) -> list[tuple[Model, Tensor]]:
        """Each member with its own part of the steps."""
        parts = steps.split(self.learners()[0].step_width, -1)
        return list(zip(self.learners(), parts, strict=True))
