"""The batch kernel against the same work in stock operations."""

import functools
import itertools

import numpy as np
import pytest
import torch
from comparison import OURS

from dcasefast.ops.mixup_batch import Bank, mixup_batch, mixup_batch_plain, plan_tensor
from dcasefast.training.batches.sampling import Sampler
from dcasefast.training.settings import BatchSettings

CLIPS, CLIP_FRAMES, CLASSES = 2000, 641, 10
SHAPES = [(32, 640, False), (32, 640, True), (16, 128, False), (256, 320, False)]


@functools.cache
def host_bank():
    """330 MB of features, so that no cache holds them."""
    spans = torch.stack([torch.arange(CLIPS) * CLIP_FRAMES, torch.full((CLIPS,), CLIP_FRAMES)], 1)
    rows = CLIPS * CLIP_FRAMES
    clip_targets = torch.eye(CLASSES).repeat(CLIPS // CLASSES, 1)
    rng = np.random.default_rng(0)  # NumPy's memory, as the feature store gives it
    features, scaler, frame_targets = (
        torch.from_numpy(rng.random(shape, np.float32))
        for shape in ((rows, 1, 64), (2, 1, 64), (rows, CLASSES))
    )
    return Bank(features, spans, scaler, clip_targets, frame_targets)


def stock_batch(bank, windows, rows, clips, weight, level, time_kept, mel_kept):
    """What a careful user would write: whole crops as slices, in-place arithmetic, and masks made ahead."""
    mean, scale = bank.scaler
    mixed = [
        values.index_select(0, index[1]).lerp_(
            values.index_select(0, index[0]), weight.view(-1, *[1] * (values.ndim - 1))
        )
        for values, index in ((bank.clip_targets, clips), *((window, rows) for window in windows))
    ]
    mixed[1].sub_(mean).mul_(scale).add_(level).mul_(time_kept).mul_(mel_kept)
    return mixed


def stock_arguments(bank, examples, frames):
    def kept(masks, size):
        index = torch.arange(size)
        return (~((masks[..., :1] <= index) & (index < masks[..., 1:])).any(1)).float()

    plan = {name: torch.from_numpy(examples[name].copy()) for name in examples.dtype.names}
    arguments = (
        (plan["clips"] * CLIP_FRAMES + plan["offsets"]).T.contiguous(),
        plan["clips"].T.contiguous(),
        plan["weight"],
        plan["level"][:, None, None],
        kept(plan["time_masks"], frames)[:, :, None],
        kept(plan["mel_masks"], 64)[:, None, :],
    )
    return [tensor.to(bank.features.device) for tensor in arguments]


def contenders(device, batch, frames, timed):
    """The case's name, and by contender a function that makes a batch and the inputs that it goes through."""
    bank = host_bank() if timed else host_bank()._replace(frame_targets=None)
    examples = Sampler(bank, BatchSettings(batch_size=batch), frames).block(0).reshape(-1, batch)
    bank = bank.to(device)
    sources = [bank.features[:, 0], bank.frame_targets] if timed else [bank.features[:, 0]]
    windows = [source.unfold(0, frames, 1).transpose(1, 2) for source in sources]
    plans = [plan_tensor(step).to(device) for step in examples]
    prepared = [stock_arguments(bank, step, frames) for step in examples]
    expected = stock_batch(bank, windows, *prepared[0])[1]
    torch.testing.assert_close(mixup_batch(bank, plans[0], frames).inputs[:, 0], expected)
    return f"{batch} x {frames} frames{', frame targets' * timed}", {
        OURS: (lambda plan: mixup_batch(bank, plan, frames), plans),
        "twin": (lambda plan: mixup_batch_plain(bank, plan, frames), plans),
        "stock, masks made ahead": (lambda arguments: stock_batch(bank, windows, *arguments), prepared),
    }


def moved_bytes(batch, frames, timed):
    """Two crops are read for each one written."""
    return 3 * 4 * batch * frames * (64 + CLASSES * timed)


def in_rotation(function, inputs):
    endless = itertools.cycle(inputs)
    return lambda: function(next(endless))


@pytest.mark.parametrize(("batch", "frames", "timed"), SHAPES)
def test_batch(compare, threads, batch, frames, timed):
    threads(2)
    case, work = contenders("cpu", batch, frames, timed)
    calls = {name: in_rotation(*each) for name, each in work.items()}
    comparison = compare(case, calls.pop(OURS), calls)
    comparison.columns["gb_per_s"] = moved_bytes(batch, frames, timed) / comparison.seconds[OURS] / 1e9
