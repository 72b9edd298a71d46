"""Training steps on a random bank."""

import torch

from dcasefast import Recipe, create_model
from dcasefast.ops.mixup_batch import Bank
from dcasefast.training.batches import feeding as batches
from dcasefast.training.batches.sampling import Sampler
from dcasefast.training.loop import deterministic_mode
from dcasefast.training.losses import class_loss, event_loss
from dcasefast.training.step import TrainingStep

CPU, GPU = torch.device("cpu"), torch.device("cuda")


# Three blocks of plans, so that a graph has to notice each new one.
STEPS = [0, 1, 2000, 2001, 5000, 5001]


def make_step(device, frames=32, mels=64, timed=False, **settings):
    torch.manual_seed(0)
    recipe = Recipe(batch_size=4, **settings).settings()
    spans = torch.stack([torch.arange(6) * 50, torch.full((6,), 50)], 1)
    scaler = torch.stack([torch.zeros(1, mels), torch.ones(1, mels)])
    frame_targets = torch.rand(300, 3).round() if timed else None
    bank = Bank(torch.randn(300, 1, mels), spans, scaler, torch.eye(3).repeat(2, 1), frame_targets)
    model = create_model("cnn9-avg", 3, head="frame" if timed else "clip", fused=recipe.fused)
    sampler = Sampler(bank, recipe, frames)
    step = TrainingStep(
        model, batches.Batches(bank, sampler, device), event_loss if timed else class_loss, recipe
    )
    return step, bank, sampler


def losses_and_state(device, **settings):
    with deterministic_mode():
        step, *_ = make_step(device, deterministic=True, **settings)
        losses = [step(index, 1e-4 * (1 + index % 3)).clone() for index in STEPS]
    return torch.stack(losses), step.state()
