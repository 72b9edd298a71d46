"""Where and how a training runs. None of it changes what is learnt, though a callback may stop it."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import torch

from .._core.files import PathLike
from .._core.progress import StageProgress, staged
from ..errors import InputError
from ..inference.device import choose_device
from .callbacks import Callback, require_tensorboard
from .settings import CHECKPOINT_SECONDS


@dataclasses.dataclass(frozen=True)
class Runtime:
    device: torch.device
    features: Path | None = None  # a store to keep; without one, the run has its own until it is finished
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    progress: StageProgress | None = None
    report: bool = True  # whether the finished job gets a report.html
    callbacks: tuple[Callback, ...] = ()
    tensorboard: bool = False

    @classmethod
    def of(
        cls,
        device: str | torch.device | None = None,
        features: PathLike | None = None,
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
        progress: StageProgress | None = None,
        report: bool = True,
        callbacks: Callback | Iterable[Callback] = (),
        tensorboard: bool = False,
    ) -> Self:
        """From the keywords that every way of training takes."""
        store = None if features is None else Path(features)
        called = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
        if not all(map(callable, called)):
            raise InputError(f"callbacks must be functions that take a TrainingState, got {callbacks!r:.80}")
        if not isinstance(tensorboard, bool):
            raise InputError("tensorboard must be True or False: the curves go into the run folder")
        if tensorboard:
            require_tensorboard()
        return cls(choose_device(device), store, checkpoint_seconds, progress, report, called, tensorboard)

    def for_part(self, prefix: str, features: Path | None) -> Self:
        """For one run of a larger job, whose stages are shown after `prefix`."""
        return dataclasses.replace(self, features=features, progress=staged(self.progress, prefix))
