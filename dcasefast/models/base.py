"""What training, scoring and export expect of every model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InputError
from .unfolding import Unfolding


class Outputs(NamedTuple):
    clip_logits: Tensor  # (batch, classes)
    frame_logits: Tensor  # (batch, frames, classes); frames that pooling drops at the end are missing


class Model(nn.Module):
    """Turns frames into one vector per step, and those into logits for each step and for the whole clip."""

    fc: nn.Linear  # the layer that scores the classes
    frames_per_step: int
    # How far to each side of a step its input frames reach, in whole steps' frames. None is without bound.
    context_frames: int | None = None
    # Whether the silence that fills a short clip stays out of the clip logits.
    masks_padding = True
    # The fewest mel bands that it takes. None is as many as the frames that it pools.
    min_mels: int | None = None

    def __init__(self, *, head: str, mel_pool: str, fused: bool) -> None:
        super().__init__()
        self.head, self.mel_pool, self.fused = head, mel_pool, fused
        self.unfolding: Unfolding | None = None

    def learners(self) -> list["Model"]:
        """The networks that each get a loss of their own in training."""
        return [self]

    @property
    def step_width(self) -> int:
        """The values in one step's vector."""
        return self.fc.in_features

    @property
    def pooled_frames(self) -> int:
        """The frames that the trunk pools into one step, before any unfolding."""
        return self.frames_per_step * (self.unfolding.parts if self.unfolding else 1)

    def unfold(self, frames_per_step: int) -> None:
        """Makes the steps this short."""
        if frames_per_step < 1 or self.frames_per_step % frames_per_step:
            raise InputError(
                f"frames_per_step must divide the {self.frames_per_step} frames that the model pools, "
                f"got {frames_per_step}"
            )
        if frames_per_step < self.frames_per_step:
            self.unfolding = Unfolding(self.step_width, self.frames_per_step // frames_per_step)
            self.frames_per_step = frames_per_step

    def embed(self, features: Tensor) -> Tensor:
        """(batch, channels, frames, mels) -> (batch, frames // frames_per_step, width)."""
        min_mels = self.min_mels or self.pooled_frames
        if features.ndim != 4 or features.shape[2] < self.frames_per_step or features.shape[3] < min_mels:
            raise InputError(
                f"the model takes (batch, channels, frames, mels) with at least {self.frames_per_step} "
                f"frames and {min_mels} mels, got {tuple(features.shape)}"
            )
        if self.unfolding is None:
            return self._embed(features)
        frames, pooled = features.shape[2], self.pooled_frames
        # The last pooled step is filled with a mirror image: a jump to zeros would sound like an event's end.
        places = torch.arange((frames + pooled - 1) // pooled * pooled, device=features.device)
        filled = features.index_select(2, places.minimum(2 * frames - 1 - places).clamp(min=0))
        return self.unfolding(self._embed(filled)).narrow(1, 0, frames // self.frames_per_step)

    def _embed(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def step_logits(self, steps: Tensor) -> Tensor:
        """(..., steps, width) -> (..., steps, classes)."""
        raise NotImplementedError

    def pool_clip(self, steps: Tensor, padding: Tensor | None) -> Tensor:
        """`clip_logits` for the "clip" head."""
        raise NotImplementedError

    def clip_logits(self, steps: Tensor, padding: Tensor | None = None) -> Tensor:
        """(..., steps, width) -> (..., classes). `padding` (..., steps, 1) marks steps to leave out."""
        if self.head == "clip":
            return self.pool_clip(steps, padding)
        return without_padding(self.step_logits(steps), padding).amax(-2)

    def clip_embedding(self, steps: Tensor, padding: Tensor | None = None) -> Tensor:
        """(..., steps, width) -> (..., width): each feature's maximum plus its mean over time."""
        count = steps.shape[-2] if padding is None else (~padding).sum(-2)
        return without_padding(steps, padding).amax(-2) + without_padding(steps, padding, 0).sum(-2) / count

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> Outputs:
        """`lengths` (batch,) says how many frames of each clip are audio rather than padding."""
        steps = self.embed(features)
        return self.outputs(steps, self.padding_of(steps, lengths))

    def padding_of(self, steps: Tensor, lengths: Tensor | None) -> Tensor | None:
        """(batch, steps, 1): the steps that stay out of the clip logits."""
        if lengths is None or not self.masks_padding:
            return None
        first_frames = torch.arange(steps.shape[1], device=steps.device) * self.frames_per_step
        return (first_frames >= lengths.clamp(min=1)[:, None]).unsqueeze(2)

    def outputs(self, steps: Tensor, padding: Tensor | None) -> Outputs:
        frame_logits = self.to_frames(self.step_logits(steps))
        return Outputs(self.clip_logits(steps, padding), frame_logits)

    def to_frames(self, of_steps: Tensor) -> Tensor:
        """(batch, steps, ...) -> (batch, frames, ...), by repeating each step."""
        return of_steps.unsqueeze(2).expand(-1, -1, self.frames_per_step, *of_steps.shape[2:]).flatten(1, 2)

    def pool_mels(self, maps: Tensor) -> Tensor:
        """(batch, width, steps, mels) -> (batch, steps, width)."""
        maps = maps.permute(0, 2, 3, 1)
        return maps.mean(2) if self.mel_pool == "avg" else maps.amax(2)


def without_padding(values: Tensor, padding: Tensor | None, fill: float = -torch.inf) -> Tensor:
    return values if padding is None else values.masked_fill(padding, fill)
