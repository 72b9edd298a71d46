"""CNN5, CNN9 and CNN13 of Kong et al. (arXiv 1904.03476), with the state dict keys of their code."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import conv_chain
from ..ops.conv.convolution import Unit
from .base import Model, without_padding


class CNN(Model):
    """Blocks of conv-BN-ReLU units with 2x2 pooling between them, and one linear layer for both heads."""

    context_frames: int
    masks_padding = False  # Kong's code pools the silence too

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
        pools_last: bool = False,
    ) -> None:
        super().__init__(head=head, mel_pool=mel_pool, fused=fused)
        self.frames_per_step = 2 ** (len(widths) - 1 + pools_last)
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
                pools = number == numbers[-1] and (block < len(widths) or pools_last)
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
        units: list[Any] = []
        for parent, conv, bn, pool in self._layout:
            block: Any = self._modules[parent] if parent else self  # getattr takes ten times as long
            units.append((block._modules[conv], block._modules[bn], pool))
        return units

    def maps(self, features: Tensor) -> Tensor:
        """(batch, channels, frames, mels) -> (batch, width, steps, pooled mels)."""
        return run_units(features, self.units(), self.fused)

    def _embed(self, features: Tensor) -> Tensor:
        return self.pool_mels(self.maps(features))

    def step_logits(self, steps: Tensor) -> Tensor:
        return self.fc(steps)

    def pool_clip(self, steps: Tensor, padding: Tensor | None) -> Tensor:
        return self.fc(without_padding(steps, padding).amax(-2))


def run_units(x: Tensor, units: Sequence[Unit], fused: bool) -> Tensor:
    """Conv, BN, ReLU and pooling for each unit, on our operators or on stock layers."""
    if fused:
        return conv_chain(x, units)
    for conv, bn, pool in units:
        x = F.relu_(bn(conv(x)))
        if pool != "none":
            x = F.avg_pool2d(x, 2) if pool == "avg" else F.max_pool2d(x, 2)
    return x
