"""What a user's callback is told during training, and the one that writes curves for TensorBoard."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from torch import nn

from .._core.outputs import OutputFolder
from ..errors import InputError, option

TENSORBOARD_FOLDER = "tensorboard"


@dataclasses.dataclass
class TrainingState:
    """What a callback is called with: after each step on a CPU, and every 100 steps at most on a GPU.

    Attributes:
        run: The run folder.
        model: The model that is being trained.
        step: How many steps are done.
        steps: How many are planned.
        loss: The mean of the last 50 steps' losses.
        learning_rate: That of the last step.
        validation: The figures on the validation fold if it was scored at this step, and otherwise empty.
        stopping: Likewise, the figures on the clips that `patience` holds out of the training clips.

    Example:
        >>> def watch(state):
        ...     if state.loss < 0.1:
        ...         state.stop()
        >>> dcasefast.train("recordings", "labels.csv", "run", callbacks=[watch])
    """

    run: Path
    model: nn.Module = dataclasses.field(repr=False)
    step: int
    steps: int
    loss: float
    learning_rate: float
    validation: Mapping[str, float]
    stopping: Mapping[str, float]
    is_stopped: bool = dataclasses.field(default=False, repr=False)

    def stop(self) -> None:
        """Ends the training at this step. The run is then validated and saved like any other."""
        self.is_stopped = True


Callback = Callable[[TrainingState], object]


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError(f"{option('tensorboard', True)} needs: pip install 'dcasefast[tensorboard]'")


@contextlib.contextmanager
def tensorboard_callback(folder: OutputFolder, first_step: int) -> Iterator[Callback]:
    """What an earlier try wrote after `first_step` is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    def write(state: TrainingState) -> None:
        writer.add_scalar("training/loss", state.loss, state.step)
        writer.add_scalar("training/learning_rate", state.learning_rate, state.step)
        for part, figures in (("validation", state.validation), ("stopping", state.stopping)):
            for name, value in figures.items():
                writer.add_scalar(f"{part}/{name}", value, state.step)

    path = str(folder.path / TENSORBOARD_FOLDER)
    with (
        folder.rewriting(TENSORBOARD_FOLDER),
        SummaryWriter(path, purge_step=first_step + 1, flush_secs=10) as writer,
    ):
        yield write
