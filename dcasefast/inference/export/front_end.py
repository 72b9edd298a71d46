"""A run's features in standard operators."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...features import LogMelSettings, Plan
from ...ops.foa import intensity_plain
from ...ops.logmel_plain import delta_plain, limit_range_plain, log_plain, padded_index, prepare_plain
from .graph import RowByRow, ceil_divide, pick, positions, size

# The spectra of so many frames stay in the L2 cache.
_CHUNK_FRAMES = 32


class FrontEnd(nn.Module):
    """(batch, channels, samples) -> (batch, maps, frames, mels), as `waveform_features` gives them."""

    def __init__(self, settings: LogMelSettings, channels: int, intensity: bool) -> None:
        super().__init__()
        self.settings, self.plan = settings, settings.plan
        self.hops = _CHUNK_FRAMES + _hops_in_frame(self.plan) - 1
        chunk = torch.zeros(channels, self.hops, settings.hop_length)
        self.levels = RowByRow(_ChunkLevels(self.plan, intensity), chunk)

    def forward(self, waveform: Tensor) -> Tensor:
        plan, (batch, channels) = self.plan, waveform.shape[:2]
        # What is too short for a frame gets zeros. An error would be a division by zero, which can crash.
        missing = (max(1, plan.fewest_samples) - size(waveform, 2)).clamp(min=0)
        waveform = torch.cat([waveform, waveform.new_zeros(batch, channels, missing)], 2)  # type: ignore[call-overload]
        frames = (size(waveform, 2) - plan.fewest_samples) // plan.hop_length + 1
        levels = self.levels(self._chunks(waveform, ceil_divide(frames, _CHUNK_FRAMES)).flatten(0, 1))
        maps, _, mels = levels.shape[1:]
        levels = levels.reshape(batch, -1, maps, _CHUNK_FRAMES, mels).transpose(1, 2)
        levels = levels.reshape(batch, maps, -1, mels)[:, :, :frames]
        if self.settings.top_db is not None:
            levels = limit_range_plain(levels, self.settings.value_range)
        if not self.settings.deltas:
            return levels
        first = delta_plain(levels, self.settings.delta_reach)
        return torch.stack([levels, first, delta_plain(first, self.settings.delta_reach)], 2).flatten(1, 2)

    def _chunks(self, waveform: Tensor, count: Tensor) -> Tensor:
        """(batch, chunks, channels, hops, hop_length): the padded samples of each chunk's frames."""
        plan, samples, (batch, channels) = self.plan, size(waveform, 2), waveform.shape[:2]
        hops = self.hops

        def margin(at: Tensor) -> Tensor:
            index = padded_index(at, samples, plan.pad_mode)
            return pick(waveform, 2, index) * (index >= 0)

        before = [margin(torch.arange(-plan.padding[0], 0))] if plan.padding[0] else []
        after = [margin(samples + torch.arange(plan.padding[1]))] if plan.padding[1] > 0 else []
        filler = waveform.new_zeros(batch, channels, hops * plan.hop_length)
        length = ((count - 1) * _CHUNK_FRAMES + hops) * plan.hop_length
        rows = torch.cat([*before, waveform, *after, filler], 2)[:, :, :length]
        index = positions(count)[:, None] * _CHUNK_FRAMES + torch.arange(hops)
        return pick(rows.reshape(batch, channels, -1, plan.hop_length), 2, index).transpose(1, 2)


def _hops_in_frame(plan: Plan) -> int:
    return math.ceil(plan.frame_length / plan.hop_length)


class _ChunkLevels(nn.Module):
    """(channels, hops, hop_length) -> (maps, frames, mels).

    The Fourier transform is two matrix products, for n_fft = rows x columns (Cooley and Tukey). That takes a
    tenth of one product's arithmetic, and runs much faster than ONNX Runtime's own STFT and DFT.
    """

    def __init__(self, plan: Plan, intensity: bool) -> None:
        super().__init__()
        self.plan, self.intensity, n_fft = plan, intensity, plan.n_fft
        self.columns = max(factor for factor in range(1, math.isqrt(n_fft) + 1) if n_fft % factor == 0)
        self.rows = n_fft // self.columns
        # Samples are real, so these bins of the first transform and their mirror images are all of them.
        low, column = np.arange(self.rows // 2 + 1), np.arange(self.columns)
        first = np.exp(-2j * np.pi * np.outer(low, np.arange(self.rows)) / self.rows)
        bins = low[:, None] + self.rows * column
        second = np.exp(-2j * np.pi * bins[..., None] * column / n_fft)
        assert plan.filters is not None
        filters = np.zeros((plan.width, bins.size))
        filters[:, np.unique(np.minimum(bins, n_fft - bins), return_index=True)[1]] = plan.filters
        self.window, self.first, self.second, self.filters = (
            torch.tensor(table, dtype=torch.float32)
            for table in (
                plan.window[:, None],
                np.stack([first.real, first.imag], 1).reshape(-1, self.rows),
                np.block([[second.real, -second.imag], [second.imag, second.real]]),
                filters,
            )
        )

    def forward(self, hops: Tensor) -> Tensor:
        plan, channels, columns = self.plan, len(hops), self.columns
        index = torch.arange(_CHUNK_FRAMES)[:, None] + torch.arange(_hops_in_frame(plan))
        frames = prepare_plain(pick(hops, 1, index).flatten(2)[:, :, : plan.frame_length], plan)
        frames = frames.transpose(1, 2) * self.window
        halfway = self.first @ frames.reshape(channels, self.rows, -1)
        bins = self.second @ halfway.reshape(channels, -1, 2 * columns, _CHUNK_FRAMES)
        squares = bins * bins
        powers = (squares[:, :, :columns] + squares[:, :, columns:]).flatten(1, 2)
        if plan.power != 2:
            powers = powers.sqrt() if plan.power == 1 else powers ** (plan.power / 2)  # type: ignore[operator]
        levels = log_plain(self.filters @ powers, plan).transpose(1, 2)
        if not self.intensity:
            return levels
        parts = bins.reshape(channels, -1, 2, columns, _CHUNK_FRAMES).permute(0, 4, 1, 3, 2).flatten(2, 3)
        return torch.cat([levels, F.linear(intensity_plain(parts), self.filters)])
