"""How long a plan's step takes on a device, for fitting a training into `minutes`."""

import dataclasses
import statistics
import time

import numpy as np
import torch

from ..ops.mixup_batch import Bank
from .batches.feeding import Batches
from .batches.pools import drawn_pools, quotas
from .batches.remix import identity_scaler
from .batches.sampling import Sampler
from .data import TrainingData
from .losses import LOSSES
from .memory import refuse_too_large
from .plan import TrainingPlan
from .setup import new_run, seeded_model
from .step import TrainingStep
from .teacher import TEACHERS

_WARM_UP_STEPS, _ROUNDS, _ROUND_SECONDS = 3, 5, 0.2


def step_seconds(plan: TrainingPlan, data: TrainingData, device: torch.device, ranks: int) -> float:
    """The time of a step on one rank's part of a batch of random features."""
    rows = {name: -(-count // ranks) for name, count in quotas(plan, drawn_pools(plan, data.pools)).items()}
    step = _trial_step(dataclasses.replace(plan, batch_size=sum(rows.values())), data, rows, device)

    def seconds_for(count: int) -> float:
        started = time.perf_counter()
        losses = [step(index, 0.0) for index in range(count)]
        losses[-1].item()  # waits for a GPU
        return (time.perf_counter() - started) / count

    with torch.enable_grad():
        seconds_for(_WARM_UP_STEPS)
        count = max(1, round(_ROUND_SECONDS / seconds_for(1)))
        return statistics.median(seconds_for(count) for _ in range(_ROUNDS))


def _trial_step(
    plan: TrainingPlan, data: TrainingData, rows: dict[str, int], device: torch.device
) -> TrainingStep:
    # Directions cost next to nothing, and would need targets of their own.
    objective = plan.objective if plan.objective in ("class", "tag") else "event"
    classes, shape = data.training.classes, (plan.input_maps, plan.front_end.n_mels)
    model = seeded_model(plan, objective, len(classes))
    frames = plan.crop_frames(model.pooled_frames)
    refuse_too_large(model, plan, frames, device)
    features = torch.from_numpy(np.random.default_rng(0).standard_normal((frames, *shape), np.float32))
    bank = Bank(
        features,
        torch.tensor([[0, frames]]),
        identity_scaler(*shape),
        torch.ones(1, len(classes)),
        torch.ones(frames, len(classes)) if objective == "event" else None,
    )
    run = new_run(model, plan, classes, frames, (np.zeros(shape, np.float32), np.ones(shape, np.float32)))
    batches = Batches(bank, Sampler(bank, plan, frames), device)
    teacher = TEACHERS[plan.teacher](run, plan, rows, batches) if "unlabelled" in rows else None
    return TrainingStep(model, batches, LOSSES[objective], plan, teacher)
