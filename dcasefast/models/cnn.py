"""CNN5, CNN9 and CNN13 of Kong et al. (arXiv 1904.03476), with the state dict keys of their code."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..nn import conv_chain

Unit = tuple[nn.Conv2d, nn.BatchNorm2d, str]


class Outputs(NamedTuple):
    clip_logits: Tensor  # (batch, classes)
    frame_logits: Tensor  # (batch, frames, classes); frames that pooling drops at the end are missing


class CNN(nn.Module):
    """Blocks of conv-BN-ReLU units with 2x2 pooling between them, and one linear layer for both heads."""

    def __init__(
        self,
        num_classes: int,
        *,
        widths: Sequence[int],
        kernel_size: int,
        units_per_block: int,
        pool: str,
        in_channels: int,
        head: str,
        mel_pool: str,
        fused: bool,
    ) -> None:
        super().__init__()
        self.head, self.mel_pool, self.fused = head, mel_pool, fused
        self.frames_per_step = 2 ** (len(widths) - 1)
        # How far to each side of a step its input frames reach, rounded up to whole steps.
        reach = units_per_block * (kernel_size // 2) * (2 ** len(widths) - 1)
        self.context_frames = math.ceil(reach / self.frames_per_step) * self.frames_per_step

        # Names rather than modules, so that layers replaced later (SyncBatchNorm, say) are the ones that run.
        self._layout: list[tuple[str, str, str, str]] = []
        for block, width in enumerate(widths, 1):
            parent = f"conv_block{block}" if units_per_block > 1 else ""
            if parent:
                self.add_module(parent, nn.Module())
            numbers = range(1, units_per_block + 1) if parent else [block]
            for number in numbers:
                conv = nn.Conv2d(in_channels, width, kernel_size, padding=kernel_size // 2, bias=False)
                self.get_submodule(parent).add_module(f"conv{number}", conv)
                pools = number == numbers[-1] and block < len(widths)
                self._layout.append((parent, f"conv{number}", f"bn{number}", pool if pools else "none"))
                in_channels = width
            for number in numbers:
                self.get_submodule(parent).add_module(f"bn{number}", nn.BatchNorm2d(width))
        self.add_heads(widths[-1], num_classes)

        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_uniform_(layer.weight)  # within +-sqrt(6 / fan_in)
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)

    def add_heads(self, width: int, num_classes: int) -> None:
        self.fc = nn.Linear(width, num_classes)

    def units(self) -> list[Unit]:
        """Each convolution with its batch norm and the pooling after them."""
        units = []
        for parent, conv, bn, pool in self._layout:
            block = getattr(self, parent) if parent else self
            units.append((getattr(block, conv), getattr(block, bn), pool))
        return units

    def embed(self, features: Tensor) -> Tensor:
        """(batch, channels, frames, mels) -> (batch, frames // frames_per_step, width)."""
        if features.ndim != 4 or min(features.shape[2], features.shape[3]) < self.frames_per_step:
            raise InputError(
                f"the model takes (batch, channels, frames, mels) with at least {self.frames_per_step} "
                f"frames and mels, got {tuple(features.shape)}"
            )
        maps = (conv_chain if self.fused else _stock_chain)(features, self.units()).permute(0, 2, 3, 1)
        return maps.mean(2) if self.mel_pool == "avg" else maps.amax(2)

    def step_logits(self, steps: Tensor) -> Tensor:
        """(..., steps, width) -> (..., steps, classes)."""
        return self.fc(steps)

    def clip_logits(self, steps: Tensor) -> Tensor:
        """(..., steps, width) -> (..., classes)."""
        return self.fc(steps.amax(-2)) if self.head == "clip" else self.step_logits(steps).amax(-2)

    def forward(self, features: Tensor) -> Outputs:
        steps = self.embed(features)
        frame_logits = self.to_frames(self.step_logits(steps))
        return Outputs(self.clip_logits(steps), frame_logits)

    def to_frames(self, of_steps: Tensor) -> Tensor:
        """(batch, steps, ...) -> (batch, frames, ...), by repeating each step."""
        return of_steps.unsqueeze(2).expand(-1, -1, self.frames_per_step, *of_steps.shape[2:]).flatten(1, 2)


def _stock_chain(x: Tensor, units: Sequence[Unit]) -> Tensor:
    for conv, bn, pool in units:
        x = F.relu_(bn(conv(x)))
        if pool != "none":
            x = F.avg_pool2d(x, 2) if pool == "avg" else F.max_pool2d(x, 2)
    return x
