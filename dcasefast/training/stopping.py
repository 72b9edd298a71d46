"""Early stopping. It judges by a part of the training clips, so the validation figures stay unbiased."""

import dataclasses
import math
import statistics
from typing import Any

from torch import Tensor, nn

from ..data.clips import ClipTable
from ..data.splits import count_groups
from ..errors import InputError, option
from .data import TrainingData
from .threshold_search import spare_tenth

_PARTS = 20
# While the learning rate rises, a model that has learnt nothing could win by luck.
_UNCHECKED_PARTS = 2


def check_steps(steps: int) -> set[int]:
    return {math.ceil(steps * part / _PARTS) for part in range(_UNCHECKED_PARTS + 1, _PARTS + 1)}


def with_stopping_clips(data: TrainingData) -> TrainingData:
    """They are those that thresholds are searched on, if such are held out. Otherwise they leave training."""
    if data.searched is not None and data.searched is not data.training:
        stopping = data.searched
    else:
        stopping, data = _split(data)
    if not stopping.targets.any():
        raise InputError(f"there are too few clips with a label to hold some out for {option('patience')}")
    return dataclasses.replace(data, stopping=stopping)


def _split(data: TrainingData) -> tuple[ClipTable, TrainingData]:
    table = data.training
    if count_groups(table) < 2:
        raise InputError(f"{option('patience')} needs at least two recordings or groups to train on")
    spare = spare_tenth(table)
    kept = data.with_training(table.select(~spare))
    if data.searched is not None:
        kept = dataclasses.replace(kept, searched=kept.training)
    return table.select(spare), kept


@dataclasses.dataclass
class Selection:
    """The checks so far, and the weights at the best of them."""

    checks: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def add(self, step: int, figures: dict[str, float], model: nn.Module) -> None:
        self.checks.append({"step": step, **figures})
        if self.best_step == step:
            self.weights = {name: own.to("cpu", copy=True) for name, own in model.state_dict().items()}

    @property
    def best_step(self) -> int:
        """Of equal checks the last, which has trained longest."""
        return max(reversed(self.checks), key=_score)["step"]

    def has_run_out(self, patience: int) -> bool:
        scores = list(map(_score, self.checks))
        return len(scores) - 1 - scores.index(max(scores)) >= patience


def _score(check: dict[str, Any]) -> float:
    """A detector's F1 can stay at 0 for long, while its average precision already rises."""
    return statistics.fmean(value for name, value in check.items() if name != "step")
