"""The parts of a training, made without a run folder."""

from pathlib import Path

import numpy as np
import torch

from dcasefast.training.batches.targets import target_runs
from dcasefast.training.data import TrainingData
from dcasefast.training.plan import make_plan, plan_of
from dcasefast.training.setup import new_run, prepare, seeded_model
from dcasefast.training.stores import Stores


def data_of(table):
    return TrainingData.of(Path(), table, table.select([]))


def untrained_run(recipe, objective, classes, frames, scaler):
    plan = plan_of(recipe.replace(objective=objective).with_defaults(steps=1))
    return new_run(seeded_model(plan, objective, len(classes)), plan, list(classes), frames, scaler)


def run_and_step(recipe, table, store, device="cpu"):
    """With the recipe's settings and the plain defaults."""
    data = data_of(table)
    plan = make_plan(recipe.replace(adaptive=False), data)
    model = seeded_model(plan, plan.objective, len(table.classes))
    return prepare(model, plan, data, Stores(store, None, {}), torch.device(device))


def frame_targets(table, lengths, frame_rate, objective="event"):
    """`target_runs`, with a row for every frame."""
    starts, targets = target_runs(table, lengths, frame_rate, objective)
    return np.repeat(targets, np.diff(starts, append=lengths.sum()), 0)
