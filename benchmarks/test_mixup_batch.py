"""The batch kernel against the same work in stock operations."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparison import OURS

from dcasefast import Recipe, create_model
from dcasefast.ops.mixup_batch import TICKS_PER_FRAME, Bank, mixup_batch, mixup_batch_plain, plan_tensor
from dcasefast.training.batches.feeding import Batches
from dcasefast.training.batches.sampling import Sampler
from dcasefast.training.losses import class_loss
from dcasefast.training.settings import BatchSettings
from dcasefast.training.step import TrainingStep

CLIPS, CLIP_FRAMES, CLASSES = 2000, 641, 10
SHAPES = [(32, 640, False), (32, 640, True), (16, 128, False), (256, 320, False)]
AUGMENTED = {
    **{"batch_size": 32, "mixup_on": "powers", "mixup": 1, "mixup_share": 0.5, "peak_matching_db": 30},
    **{"time_stretch": 0.2, "mel_shift": 0.04, "equaliser_db": 5, "time_mask": 0, "mel_mask": 0},
}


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


def augmented_arguments(examples, frames):
    """All that follows from the plan alone is made ahead, and only for the crops that are heard."""
    mixed = np.flatnonzero(examples["weight"] < 1)

    def of_crops(pairs):
        return torch.from_numpy(np.concatenate([pairs[:, 0], pairs[mixed, 1]]))

    alterations, weight = examples["alterations"], torch.from_numpy(examples["weight"].copy())
    clips, offsets = of_crops(examples["clips"]), of_crops(examples["offsets"])[:, None]
    times = torch.arange(frames) * (1 + of_crops(alterations["speed"])[:, None].double() / TICKS_PER_FRAME)
    rows = [
        (clips[:, None] * CLIP_FRAMES + (offsets + steps) % CLIP_FRAMES).flatten()
        for steps in (times.long(), times.long() + 1, torch.arange(frames))
    ]
    bands = (torch.arange(64) - of_crops(alterations["shift"])[:, None]).clamp(0, 63)
    shifting = (1 - (bands[:, None] - torch.arange(64)[:, None]).abs()).clamp(min=0)
    curves = F.interpolate(of_crops(alterations["equaliser"])[:, None], 64, mode="linear", align_corners=True)
    curves += 10 * torch.cat([weight, 1 - weight[mixed]]).log10()[:, None, None]
    level, pairs = torch.from_numpy(examples["level"].copy()), torch.from_numpy(examples["clips"].T.copy())
    return (
        rows,
        times.frac().float()[..., None],
        shifting,
        curves,
        torch.from_numpy(mixed),
        level,
        weight,
        pairs,
    )


def stock_augmented(bank, rows, parts, shifting, curves, mixed, level, weight, pairs):
    """The shift is a small matrix product, which is quicker than two gathers."""
    count, nats, (mean, scale) = len(level), math.log(10) / 10, bank.scaler
    earlier, later, plain = (bank.features.index_select(0, own).view(len(parts), -1, 64) for own in rows)
    peaks = plain.amax((1, 2), keepdim=True)
    crops = torch.baddbmm(curves, earlier.lerp_(later, parts), shifting, beta=nats, alpha=nats)
    inputs, seconds = crops[:count], crops[count:].add_((peaks[mixed] - peaks[count:]).clamp_(-30, 30) * nats)
    inputs.index_copy_(0, mixed, torch.logaddexp(inputs.index_select(0, mixed), seconds))
    targets = bank.clip_targets[pairs[1]].lerp_(bank.clip_targets[pairs[0]], weight[:, None])
    return inputs.mul_(scale / nats).add_(level[:, None, None] - mean * scale), targets


@pytest.mark.parametrize("frames", [128, 512])
def test_augmented_batch(compare, threads, frames):
    threads(1)
    bank, settings = (
        host_bank()._replace(frame_targets=None),
        Recipe(optimiser="muon", **AUGMENTED).settings(),
    )
    sampler = Sampler(bank, settings, frames, single_label=True)
    examples = sampler.block(0).reshape(-1, settings.batch_size)
    plans, prepared = (
        list(map(plan_tensor, examples)),
        [augmented_arguments(step, frames) for step in examples],
    )
    expected = stock_augmented(bank, *prepared[0])[0]
    torch.testing.assert_close(mixup_batch(bank, plans[0], frames).inputs[:, 0], expected, atol=1e-4, rtol=0)
    batches = Batches(bank, sampler, torch.device("cpu"))
    step = TrainingStep(create_model("compact", CLASSES), batches, class_loss, settings)
    others = {
        "stock, indices made ahead": in_rotation(lambda own: stock_augmented(bank, *own), prepared),
        "a whole step of compact": lambda: step(0, 1e-4),
    }
    ours = in_rotation(lambda plan: mixup_batch(bank, plan, frames), plans)
    compare(f"32 x {frames} frames, augmented", ours, others)
