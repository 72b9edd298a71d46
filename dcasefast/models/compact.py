"""The default models: narrow CNNs that pool early, and that keep high sounds apart from low ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import ConvBNReLUPool
from .base import Model
from .cnn import run_units

_LAYOUTS: dict[str, dict[str, Any]] = {
    "compact": {"blocks": ((16,), (32,), (64,), (128,), (256,)), "hidden": 256},
    "compact-fine": {"blocks": ((32,), (32,), (64,), (128, 128)), "hidden": 256},
}
PAIR, TRIO = "-pair", "-trio"  # end the names of committees of two and three
COMPACT_MODELS: dict[str, dict[str, Any]] = {
    **_LAYOUTS,
    **{name + TRIO: layout | {"members": 3} for name, layout in _LAYOUTS.items()},
    "compact" + PAIR: _LAYOUTS["compact"] | {"members": 2},
}
_DROPOUT = 0.2
_DILATIONS, _FIRST_ACROSS_SCALE = (1, 2), 0.1


def _dense_unit(inputs: int, outputs: int) -> ConvBNReLUPool:
    """As a 1x1 convolution, a dense layer runs on our kernels."""
    return ConvBNReLUPool(inputs, outputs, kernel_size=1, pool="none")


class CompactCNN(Model):
    """3x3 units, a dense layer on each output frame, and that layer's maximum plus its mean over time."""

    context_frames: int

    def __init__(
        self,
        num_classes: int,
        *,
        blocks: Sequence[Sequence[int]],
        hidden: int,
        in_channels: int,
        head: str,
        mel_pool: str,
        fused: bool,
    ) -> None:
        """`blocks` has the width of each unit. Between blocks, time and the mel axis are halved."""
        super().__init__(head=head, mel_pool=mel_pool, fused=fused)
        self.frames_per_step = 2 ** (len(blocks) - 1)
        reach = sum(len(widths) * 2**depth for depth, widths in enumerate(blocks))
        # A detector must tell a sound's edges from its pauses. Clip labels gain nothing from the longer view.
        self.dilations = _DILATIONS if head == "frame" else ()
        self.context_frames = (
            math.ceil(reach / self.frames_per_step) + sum(self.dilations)
        ) * self.frames_per_step
        self.units = nn.ModuleList()
        for depth, widths in enumerate(blocks, 1):
            for number, width in enumerate(widths, 1):
                pools = number == len(widths) and depth < len(blocks)
                self.units.append(ConvBNReLUPool(in_channels, width, pool="max" if pools else "none"))
                in_channels = width
        self.hidden = _dense_unit(2 * in_channels, hidden)
        across = [_dense_unit(3 * hidden, hidden) for _ in self.dilations]
        for unit in across:  # they must not drown the features of a classifier that training starts from
            nn.init.constant_(unit.bn.weight, _FIRST_ACROSS_SCALE)
        self.across = nn.ModuleList(across)
        self.dropout = nn.Dropout(_DROPOUT)
        self.fc = nn.Linear(hidden, num_classes)

    def _embed(self, features: Tensor) -> Tensor:
        chain: list[Any] = [(unit.conv, unit.bn, unit.pool) for unit in self.units]
        maps = run_units(features, chain, self.fused)
        steps = self._dense(self.hidden, self._pool_halves(maps))
        for unit, dilation in zip(self.across, self.dilations, strict=True):
            padded = F.pad(steps, (0, 0, dilation, dilation))
            before, after = padded[:, : -2 * dilation], padded[:, 2 * dilation :]
            steps = steps + self._dense(unit, torch.cat([before, steps, after], 2))
        return steps

    def _pool_halves(self, maps: Tensor) -> Tensor:
        """(batch, width, steps, mels) -> (batch, steps, 2 * width): the lower mels, then the upper."""
        rows = maps.shape[3]
        if rows % 2:  # they share the middle row
            maps = torch.cat([maps[..., : rows // 2 + 1], maps[..., rows // 2 :]], 3)
        # The halves pass for steps, since the gradients of two slices would each be as large as the maps.
        halves = maps.unflatten(3, (2, -1)).flatten(2, 3)
        return self.pool_mels(halves).unflatten(1, (-1, 2)).flatten(2)

    def _dense(self, unit: Any, steps: Tensor) -> Tensor:
        """Applies a 1x1 unit to each of (batch, steps, width)."""
        maps = run_units(steps.transpose(1, 2).unsqueeze(3), [(unit.conv, unit.bn, unit.pool)], self.fused)
        return maps.squeeze(3).transpose(1, 2)

    def step_logits(self, steps: Tensor) -> Tensor:
        # A clip that is like this output frame throughout has twice its values as maximum plus mean.
        return self.fc(2 * steps if self.head == "clip" else steps)

    def pool_clip(self, steps: Tensor, padding: Tensor | None) -> Tensor:
        return self.fc(self.dropout(self.clip_embedding(steps, padding)))
