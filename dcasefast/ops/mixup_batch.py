"""A training batch in one pass over the feature bank: crop, alter, mix inputs and targets, scale, mask."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from .backend import has_kernels, launcher
from .operator import operator

MASKS = 2
KNOTS = 6
TICKS_PER_FRAME = 1 << 16

# One row of a plan, laid out as `Example` in csrc/common/mixup_batch.h.
EXAMPLE = np.dtype(
    [
        ("clips", np.int64, 2),  # the two clips to mix
        ("offsets", np.int64, 2),  # each crop's first frame; a crop starts over at its clip's end
        ("weight", np.float32),  # of the first clip
        ("level", np.float32),  # added after scaling
        ("time_masks", np.int32, (MASKS, 2)),  # [begin, end) ranges that become zero
        ("mel_masks", np.int32, (MASKS, 2)),
    ]
)
# What is done to one crop before it is mixed. Zeros change nothing.
ALTERATION = np.dtype(
    [
        ("speed", np.int32),  # ticks, beyond one frame, that the crop advances by in a frame
        ("shift", np.float32),  # bands upwards; the edge bands repeat
        ("equaliser", np.float32, KNOTS),  # added to the features: straight lines between evenly spaced bands
    ]
)
# A row of a plan with further augmentation: `Example`, then `Augmentation`.
AUGMENTED_EXAMPLE = np.dtype(
    [
        *EXAMPLE.descr,
        ("background_clip", np.int64),
        ("background_offset", np.int64),
        ("background_weight", np.float32),  # of its power; it has no targets
        ("log2_per_unit", np.float32),  # a feature x stands for the power 2 ** (x * this)
        ("most_matching", np.float32),  # the other crops are moved by up to this, to peak as the first does
        ("mixes_powers", np.int16),  # the two crops' powers are mixed, not their features
        ("unites_targets", np.int16),  # each target is the larger of the two, not their mixture
        ("alterations", ALTERATION, 3),  # of the two crops and the background
    ]
)
_EXAMPLE_WORDS = EXAMPLE.itemsize // 8


class Bank(NamedTuple):
    """What batches are cut from: contiguous float32 or int64 tensors on one device.

    Its rows are the frames of all clips, end to end. The last three fields let a bank take no memory for
    each row: its features can stay where a store has them, and its frame targets can be runs.
    """

    features: Tensor  # (rows, channels, mels)
    spans: Tensor  # (clips, 2) int64: each clip's first row and length
    scaler: Tensor  # (2, channels, mels): the mean, and one over the standard deviation
    clip_targets: Tensor  # (clips, classes)
    frame_targets: Tensor | None = None  # (rows, classes), or (runs, classes)
    run_starts: Tensor | None = None  # (runs,) int64, rising from 0: the row at which each run begins
    places: Tensor | None = None  # (clips, 2) int64: each clip's first value in `features`, and its frames
    padding: Tensor | None = None  # (channels, mels): fills a span that is longer than its place

    def to(self, device: torch.device) -> "Bank":
        return Bank._make(None if tensor is None else tensor.to(device) for tensor in self)

    @property
    def frame_bytes(self) -> int:
        return self.features[0].nbytes

    @property
    def rows(self) -> int:
        return int(self.spans.sum(1).max())

    def locations(self) -> Tensor:
        """`places`, also for a bank whose features are its rows."""
        if self.places is not None:
            return self.places
        return torch.stack([self.spans[:, 0] * self.features[0].numel(), self.spans[:, 1]], 1)

    def frames_at(self, clips: Tensor, positions: Tensor) -> Tensor:
        """The (..., channels, mels) features at these positions in these clips."""
        if self.places is None:
            return self.features[self.spans[clips, 0] + positions]
        first, stored = self.places[clips].unbind(-1)
        width, is_stored = self.features[0].numel(), positions < stored
        values = first + positions * is_stored * width
        frames = self.features.flatten().unfold(0, width, 1).index_select(0, values.flatten())
        frames = frames.view(*values.shape, *self.features.shape[1:])
        return frames if self.padding is None else frames.where(is_stored[..., None, None], self.padding)

    def features_of(self, rows: Tensor) -> Tensor:
        """The features of these rows, if the spans are in order."""
        starts = self.spans[:, 0].contiguous()
        clips = torch.searchsorted(starts, rows, right=True) - 1
        return self.frames_at(clips, rows - starts[clips])


class Batch(NamedTuple):
    inputs: Tensor  # (batch, channels, frames, mels)
    clip_targets: Tensor  # (batch, classes)
    frame_targets: Tensor  # (batch, frames, classes), with no frames if the bank has no frame targets


def plan_tensor(examples: np.ndarray) -> Tensor:
    """An array of `EXAMPLE` or `AUGMENTED_EXAMPLE` records as the tensor that `mixup_batch` takes.

    They share memory.
    """
    return torch.from_numpy(examples.view(np.int64).reshape(len(examples), examples.itemsize // 8))


def mixup_batch(bank: Bank, plan: Tensor, frames: int) -> Batch:
    """The batch that `plan` describes, `frames` long. An example that points outside the bank gets NaN."""
    if not has_kernels(plan.device):
        return mixup_batch_plain(bank, plan, frames)
    return Batch(*_operator(*bank, plan, frames))


def pinned_mixup_batch(bank: Bank, plan: Tensor, frames: int) -> Batch:
    """`mixup_batch` from a bank in host memory, into memory that a GPU can fetch by itself."""
    return Batch(*_fill(_allocate(*bank, plan, frames, pin_memory=True), bank, plan))


def mixup_batch_plain(bank: Bank, plan: Tensor, frames: int) -> Batch:
    """`mixup_batch` in plain PyTorch, for plans that stay inside the bank."""
    clips, offsets = plan[:, :2], plan[:, 2:4]
    weight, level = plan.view(torch.float32)[:, 8:10].unbind(1)
    time_masks, mel_masks = plan.view(torch.int32)[:, 10:18].unflatten(1, (2, MASKS, 2)).unbind(1)
    spans, steps = bank.spans[clips], torch.arange(frames, device=plan.device)
    if plan.shape[1] == _EXAMPLE_WORDS:
        positions = (offsets[..., None] + steps) % spans[..., 1:]
        mixed = _mix(bank.frames_at(clips[..., None], positions), weight)
        unites = torch.zeros_like(weight, dtype=torch.bool)
    else:
        extra = _Augmentation.of(plan)
        ticks = steps * (TICKS_PER_FRAME + extra.speeds[..., None].long())
        nearest = (ticks[:, :2] + TICKS_PER_FRAME // 2) // TICKS_PER_FRAME
        positions = (offsets[..., None] + nearest) % spans[..., 1:]
        mixed = _mix_augmented(_altered_crops(bank, extra, ticks), weight, extra)
        unites = extra.unites_targets

    def mix_targets(pairs: Tensor) -> Tensor:
        return torch.where(_by_example(unites, pairs[:, 0]), pairs.amax(1), _mix(pairs, weight))

    def covered(masks: Tensor, size: int) -> Tensor:
        index = torch.arange(size, device=plan.device)
        return ((masks[..., :1] <= index) & (index < masks[..., 1:])).any(1)

    mean, scale = bank.scaler
    inputs = (mixed - mean) * scale + level[:, None, None, None]
    inputs.masked_fill_(covered(time_masks, frames)[:, :, None, None], 0)
    inputs.masked_fill_(covered(mel_masks, inputs.shape[-1])[:, None, None, :], 0)
    clip_targets = mix_targets(bank.clip_targets[clips])
    if bank.frame_targets is None:
        frame_targets = clip_targets.new_empty(len(plan), 0, clip_targets.shape[1])
    else:
        rows = spans[..., :1] + positions
        if bank.run_starts is not None:
            rows = torch.searchsorted(bank.run_starts, rows, right=True) - 1
        frame_targets = mix_targets(bank.frame_targets[rows])
    return Batch(inputs.transpose(1, 2).contiguous(), clip_targets, frame_targets)


class _Augmentation(NamedTuple):
    """The columns of a plan of `AUGMENTED_EXAMPLE`. The first five have an axis for the three crops."""

    clips: Tensor
    offsets: Tensor
    speeds: Tensor
    shifts: Tensor
    equalisers: Tensor
    background_weight: Tensor
    log2_per_unit: Tensor
    most_matching: Tensor
    mixes_powers: Tensor
    unites_targets: Tensor

    @classmethod
    def of(cls, plan: Tensor) -> "_Augmentation":
        words = plan[:, _EXAMPLE_WORDS:]
        whole, real = words.view(torch.int32), words.view(torch.float32)
        alterations = real[:, 8:].unflatten(1, (3, -1))
        return cls(
            clips=torch.cat([plan[:, :2], words[:, :1]], 1),
            offsets=torch.cat([plan[:, 2:4], words[:, 1:2]], 1),
            speeds=whole[:, 8:].unflatten(1, (3, -1))[..., 0],
            shifts=alterations[..., 1],
            equalisers=alterations[..., 2:],
            background_weight=real[:, 4],
            log2_per_unit=real[:, 5],
            most_matching=real[:, 6],
            mixes_powers=words.view(torch.int16)[:, 14] != 0,
            unites_targets=words.view(torch.int16)[:, 15] != 0,
        )


def _by_example(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def _mix(crops: Tensor, weight: Tensor) -> Tensor:
    return torch.lerp(crops[:, 1], crops[:, 0], _by_example(weight.to(crops.dtype), crops[:, 0]))


def _altered_crops(bank: Bank, extra: _Augmentation, ticks: Tensor) -> Tensor:
    """(batch, 3, frames, channels, mels): each crop stretched, shifted and equalised."""
    dtype, mels = bank.features.dtype, bank.features.shape[2]
    before, lengths = extra.offsets[..., None] + ticks // TICKS_PER_FRAME, bank.spans[extra.clips][..., 1:]
    earlier, later = (bank.frames_at(extra.clips[..., None], (before + step) % lengths) for step in (0, 1))
    crops = torch.lerp(earlier, later, (ticks % TICKS_PER_FRAME).to(dtype)[..., None, None] / TICKS_PER_FRAME)

    down = -extra.shifts.to(dtype)[..., None, None, None]
    below = torch.arange(mels, device=ticks.device) + down.floor().long()
    lower, upper = (crops.take_along_dim((below + step).clamp(0, mels - 1), -1) for step in (0, 1))
    curves = F.interpolate(extra.equalisers.to(dtype), mels, mode="linear", align_corners=True)
    gains = curves + _matching_gains(bank, extra, ticks.shape[2])[..., None]
    return torch.lerp(lower, upper, down - down.floor()) + gains[:, :, None, None]


def _matching_gains(bank: Bank, extra: _Augmentation, frames: int) -> Tensor:
    """(batch, 3): from each crop's largest feature, before any alteration, to the first crop's."""
    positions = extra.offsets[..., None] + torch.arange(frames, device=extra.clips.device)
    crops = bank.frames_at(extra.clips[..., None], positions % bank.spans[extra.clips][..., 1:])
    peaks, most = crops.amax((2, 3, 4)), extra.most_matching[:, None].to(crops.dtype)
    return (peaks[:, :1] - peaks).clamp(-most, most)


def _mix_augmented(crops: Tensor, weight: Tensor, extra: _Augmentation) -> Tensor:
    first, second, background = crops.unbind(1)
    weight, background_weight, nats = (
        _by_example(values.to(crops.dtype), first)
        for values in (weight, extra.background_weight, extra.log2_per_unit * math.log(2))
    )
    powers = torch.logaddexp(first * nats + weight.log(), second * nats + (1 - weight).log()) / nats
    mixed = torch.where(_by_example(extra.mixes_powers, first), powers, torch.lerp(second, first, weight))
    with_background = torch.logaddexp(mixed * nats, background * nats + background_weight.log()) / nats
    return torch.where(background_weight > 0, with_background, mixed)


def _allocate(*arguments: Any, pin_memory: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    features, _, _, clip_targets, frame_targets, *_, plan, frames = arguments
    (_, channels, mels), batch, classes = features.shape, plan.shape[0], clip_targets.shape[-1]
    empty = functools.partial(
        torch.empty, dtype=features.dtype, device=features.device, pin_memory=pin_memory
    )
    return (
        empty((batch, channels, frames, mels)),
        empty((batch, classes)),
        empty((batch, 0 if frame_targets is None else frames, classes)),
    )


def _fill(batch: tuple[Tensor, Tensor, Tensor], bank: Bank, plan: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    device = plan.device
    for tensor in bank:
        if tensor is not None and tensor.device != device:
            raise InputError(f"mixup_batch: the plan is on {device}, but the bank is on {tensor.device}")
    kernels, queue = launcher(plan)
    kernels.mixup_batch(queue, *bank, plan, *batch)
    return batch


def _mixup_batch(
    features: Tensor,
    spans: Tensor,
    scaler: Tensor,
    clip_targets: Tensor,
    frame_targets: Tensor | None,
    run_starts: Tensor | None,
    places: Tensor | None,
    padding: Tensor | None,
    plan: Tensor,
    frames: int,
) -> tuple[Tensor, Tensor, Tensor]:
    bank = Bank(features, spans, scaler, clip_targets, frame_targets, run_starts, places, padding)
    return _fill(_allocate(*bank, plan, frames), bank, plan)


_operator = operator(_mixup_batch, _allocate)
