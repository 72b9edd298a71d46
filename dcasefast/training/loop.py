"""The training loop."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator

import torch

from .. import distributed
from ..errors import InputError, NotFinite, option
from ..models.run import require_finite
from .callbacks import Callback, TrainingState, tensorboard_callback
from .checkpoints import History, load_checkpoint, save_checkpoint
from .plan import TrainingPlan
from .run_folder import TrainingFolder
from .runtime import Runtime
from .step import TrainingStep
from .stopping import check_steps
from .waiting import WaitClock

Check = Callable[[], dict[str, float]]

VALIDATIONS = 5
# Reading a loss makes the host wait for a GPU, which then idles until the next launch.
_STEPS_PER_REPORT = {"cpu": 1, "cuda": 100}
_LOSSES_IN_A_REPORT = 50


def run_steps(
    step: TrainingStep,
    plan: TrainingPlan,
    runtime: Runtime,
    folder: TrainingFolder,
    validate: Check | None,
    check_stopping: Check | None = None,
) -> History:
    """Trains to the last step or until it is stopped, from the checkpoint if there is one.

    With `check_stopping`, the model ends with the weights of the best check. Of several ranks, the first
    scores and writes the checkpoint.
    """
    device, steps, checkpoint = runtime.device, plan.steps, folder.checkpoint

    def report(done: int, figures: dict[str, float]) -> None:
        if runtime.progress:
            runtime.progress("Training", done, steps, figures)

    history = History(torch.zeros(steps, device=device))
    if checkpoint.exists():
        load_checkpoint(checkpoint, step, history)
    if len(set(distributed.gather(history.done))) > 1:
        raise InputError(f"the ranks do not see the same {checkpoint}; they need a shared file system")
    validation_steps = {math.ceil(steps * (part + 1) / VALIDATIONS) for part in range(VALIDATIONS)}
    stopping_steps = check_steps(steps) if check_stopping else set()
    report(history.done, {})
    saved_at, is_over = time.monotonic(), history.done >= steps
    step.model.train()
    with (
        torch.enable_grad(),
        deterministic_mode() if plan.deterministic else contextlib.nullcontext(),
        _callbacks(runtime, folder, history.done) as callbacks,
    ):
        while not is_over:
            next_scoring = min(at for at in validation_steps | stopping_steps if at > history.done)
            end = min(history.done + _STEPS_PER_REPORT[device.type], next_scoring)
            loss, is_over = _advance(step, plan, history, end), end == steps
            is_due = time.monotonic() - saved_at >= runtime.checkpoint_seconds
            if is_due or end == next_scoring:
                _refuse_diverged(step, plan, end)
            validation, stopping = {}, {}
            if validate and end in validation_steps:
                validation = distributed.on_leader(validate)
                history.validations.append({"step": end, **validation})
            if check_stopping and plan.patience and end in stopping_steps:
                stopping = distributed.on_leader(check_stopping)
                history.selection.add(end, stopping, step.model)
                is_over |= history.selection.has_run_out(plan.patience)
            if callbacks or runtime.callbacks:
                rate = plan.rate_at(end - 1, steps)
                state = TrainingState(folder.path, step.model, end, steps, loss, rate, validation, stopping)
                for callback in (*callbacks, *runtime.callbacks):
                    callback(state)
                if runtime.callbacks:
                    step.model.train()  # a callback may have scored with it
                    is_over |= any(distributed.gather(state.is_stopped))
            if is_due and not is_over and distributed.is_leader():
                save_checkpoint(checkpoint, step, history)
                saved_at = time.monotonic()
            latest = history.validations[-1] if history.validations else {}
            scores = {name: value for name, value in latest.items() if name != "step"}
            report(end, {"loss": loss} | scores | history.pace(plan.batch_size))
    if check_stopping:
        if history.done not in stopping_steps:
            history.selection.add(history.done, distributed.on_leader(check_stopping), step.model)
        step.model.load_state_dict(history.selection.weights)
    return history


@contextlib.contextmanager
def _callbacks(runtime: Runtime, folder: TrainingFolder, first_step: int) -> Iterator[list[Callback]]:
    """Our own, which the first rank calls."""
    if runtime.tensorboard and distributed.is_leader():
        with tensorboard_callback(folder.output, first_step) as callback:
            yield [callback]
    else:
        yield []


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
