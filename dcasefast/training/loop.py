"""The training loop."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from .. import distributed
from ..errors import InputError, NotFinite, option
from ..models.run import require_finite
from .checkpoints import History, load_checkpoint, save_checkpoint
from .plan import TrainingPlan
from .runtime import Runtime
from .step import TrainingStep
from .waiting import WaitClock

VALIDATIONS = 5
# Reading a loss makes the host wait for a GPU, which then idles until the next launch.
_STEPS_PER_REPORT = {"cpu": 1, "cuda": 100}
_LOSSES_IN_A_REPORT = 50


def run_steps(
    step: TrainingStep,
    plan: TrainingPlan,
    runtime: Runtime,
    checkpoint: Path,
    validate: Callable[[], dict[str, float]] | None,
) -> History:
    """Trains to the last step, from the checkpoint if there is one.

    Of several ranks, the first validates and writes the checkpoint.
    """
    device, steps = runtime.device, plan.steps

    def report(done: int, figures: dict[str, float]) -> None:
        if runtime.progress:
            runtime.progress("Training", done, steps, figures)

    history = History(torch.zeros(steps, device=device))
    if checkpoint.exists():
        load_checkpoint(checkpoint, step, history)
    if len(set(distributed.gather(history.done))) > 1:
        raise InputError(f"the ranks do not see the same {checkpoint}; they need a shared file system")
    validation_steps = {math.ceil(steps * (part + 1) / VALIDATIONS) for part in range(VALIDATIONS)}
    report(history.done, {})
    saved_at = time.monotonic()
    step.model.train()
    with torch.enable_grad(), deterministic_mode() if plan.deterministic else contextlib.nullcontext():
        while history.done < steps:
            next_validation = min(at for at in validation_steps if at > history.done)
            end = min(history.done + _STEPS_PER_REPORT[device.type], next_validation)
            loss = _advance(step, plan, history, end)
            is_due = time.monotonic() - saved_at >= runtime.checkpoint_seconds
            if is_due or end == next_validation:
                _refuse_diverged(step, plan, end)
            if validate and end == next_validation:
                history.validations.append({"step": end, **distributed.on_leader(validate)})
            if is_due and end < steps and distributed.is_leader():
                save_checkpoint(checkpoint, step, history)
                saved_at = time.monotonic()
            latest = history.validations[-1] if history.validations else {}
            scores = {name: value for name, value in latest.items() if name != "step"}
            report(end, {"loss": loss} | scores | history.pace(plan.batch_size))
    return history


def _refuse_diverged(step: TrainingStep, plan: TrainingPlan, done: int) -> None:
    """Batch norm's statistics can overflow while the loss stays finite."""
    try:
        require_finite(step.model.state_dict(), f"training diverged by step {done}")
    except NotFinite as error:
        raise NotFinite(f"{error}; lower {option('learning_rate')}, now {plan.learning_rate:g}") from None


def _advance(step: TrainingStep, plan: TrainingPlan, history: History, end: int) -> float:
    """Trains up to step `end`, and returns the mean of the latest losses."""
    started, clock = time.perf_counter(), WaitClock(history.losses.device)
    for index in range(history.done, end):
        history.losses[index] = step(index, plan.rate_at(index, len(history.losses)), clock)
    loss = history.losses[max(0, end - _LOSSES_IN_A_REPORT) : end].mean().item()
    if not math.isfinite(loss):
        raise InputError(
            f"the loss is {loss} at step {end}: lower {option('learning_rate')}, now {plan.learning_rate:g}"
        )
    history.done = end
    history.waiting_seconds += max(distributed.gather(clock.take_seconds()))
    history.seconds += time.perf_counter() - started
    return loss


@contextlib.contextmanager
def deterministic_mode() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without it torch refuses to run cuBLAS
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
