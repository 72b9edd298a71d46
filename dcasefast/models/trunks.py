"""The convolutional parts of the CRNNs: (batch, channels, frames, mels) -> (batch, width, steps, mels)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import ConvBNReLUPool, conv_unit
from .cnn import CNN, run_units

_DESED_WIDTHS = (16, 32, 64, 128, 128, 128, 128)
_DESED_TIME_POOLS = 2
DESED_DROPOUT = 0.5


class Trunk(nn.Module):
    width: int
    frames_per_step: int


class CnnTrunk(CNN, Trunk):
    """One of Kong's CNNs without its head."""

    def __init__(self, in_channels: int, fused: bool, **layout: Any) -> None:
        super().__init__(0, **layout, in_channels=in_channels, head="none", mel_pool="none", fused=fused)

    def add_heads(self, width: int, num_classes: int) -> None:
        self.width = width

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        return self.maps(features)


class SmallTrunk(Trunk):
    """3x3 units with the mel axis halved between them. Time is halved once at most, after the first."""

    def __init__(self, in_channels: int, fused: bool, widths: Sequence[int], frames_per_step: int) -> None:
        super().__init__()
        self.width, self.frames_per_step, self.fused = widths[-1], frames_per_step, fused
        self.units = nn.ModuleList(
            ConvBNReLUPool(before, width, pool="avg" if index == 0 and frames_per_step == 2 else "none")
            for index, (before, width) in enumerate(zip((in_channels, *widths), widths, strict=False))
        )

    def forward(self, x: Tensor) -> Tensor:
        chain: list[Any] = []
        for unit in self.units:
            chain.append((unit.conv, unit.bn, unit.pool))
            if unit.pool == "none":
                x, chain = run_units(x, chain, self.fused), []
                x = x if unit is self.units[-1] else _pool(x, 1)
        return x


class DesedTrunk(Trunk):
    """The CNN of the DESED baseline (Turpault et al. 2019, in its 2021 size), with gates in place of ReLU."""

    def __init__(self, in_channels: int, fused: bool) -> None:
        super().__init__()
        self.width, self.frames_per_step = _DESED_WIDTHS[-1], 2**_DESED_TIME_POOLS
        self.blocks = nn.ModuleList(
            _GatedBlock(before, width, 2 if index < _DESED_TIME_POOLS else 1, fused)
            for index, (before, width) in enumerate(
                zip((in_channels, *_DESED_WIDTHS), _DESED_WIDTHS, strict=False)
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


class _GatedBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, time_pool: int, fused: bool) -> None:
        super().__init__()
        self.time_pool, self.fused = time_pool, fused
        self.conv = nn.Conv2d(in_channels, width, 3, padding=1)
        self.bn = nn.BatchNorm2d(width, eps=1e-3, momentum=0.99)
        self.linear = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = conv_unit(x, self.conv, self.bn, relu=False) if self.fused else self.bn(self.conv(x))
        x = x.permute(0, 2, 3, 1)
        x = self.linear(x) * x.sigmoid()
        if self.training:
            x = _drop_half(x) if self.fused and x.is_cpu else F.dropout(x, DESED_DROPOUT)
        return _pool(x.permute(0, 3, 1, 2), self.time_pool)


def _drop_half(x: Tensor) -> Tensor:
    """Dropout of 0.5 with eight values to a random number. torch's own takes half of a step on a CPU."""
    words = torch.empty(-(-x.numel() // 8), dtype=torch.int64).random_()
    return x * (words.view(torch.uint8)[: x.numel()].view(x.shape) & 2).to(x.dtype)


def _pool(x: Tensor, frames: int) -> Tensor:
    """Averages `frames` frames and two mels, or the one mel that is left."""
    return F.avg_pool2d(x, (frames, 2 if x.shape[3] > 1 else 1))
