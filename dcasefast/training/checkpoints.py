"""What a killed run continues from, as one safetensors file. Loading it never executes code."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from .._core.formats import Format
from ..errors import DamagedFile, InputError, NotFinite
from ..models.run import load_tensors, require_finite, save_tensors
from ..ops.conv import kernel_choice
from .step import TrainingStep
from .stopping import Selection

FORMAT = Format("dcasefast-checkpoint", 2, {1: lambda record: record | {"stopping": []}})
_BEST = "best."


@dataclasses.dataclass
class History:
    losses: torch.Tensor  # one for each step of the whole run, on the model's device
    done: int = 0
    seconds: float = 0.0  # spent in the steps themselves
    waiting_seconds: float = 0.0  # the part of that spent waiting for batches
    validations: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    selection: Selection = dataclasses.field(default_factory=Selection)

    def pace(self, batch_size: int) -> dict[str, float]:
        """The figures of the steps so far, all ranks together."""
        rate = self.done * batch_size / self.seconds
        return {"clips_per_second": rate, "data_wait_share": self.waiting_seconds / self.seconds}


def save_checkpoint(path: Path, step: TrainingStep, history: History) -> None:
    record = {
        "seconds": history.seconds,
        "waiting_seconds": history.waiting_seconds,
        "validations": history.validations,
        "stopping": history.selection.checks,
        "kernel_choices": kernel_choice.choices(),
    }
    best = {_BEST + name: tensor for name, tensor in history.selection.weights.items()}
    save_tensors(
        path,
        step.state() | best | {"losses": history.losses[: history.done]},
        {FORMAT.kind: json.dumps(FORMAT.wrap(record))},
    )


def load_checkpoint(path: Path, step: TrainingStep, history: History) -> None:
    """Puts `step` and `history` back as they were."""
    try:
        tensors, metadata = load_tensors(path)
        require_finite({name: own for name, own in tensors.items() if name != "losses"}, path)
    except (DamagedFile, NotFinite) as error:
        raise DamagedFile(f"{error}; delete it to start again") from error
    record = FORMAT.parse(metadata.get(FORMAT.kind, "{}"), path)
    try:
        step.load_state(tensors)
        history.done = len(tensors["losses"])
        history.losses[: history.done] = tensors["losses"]
        history.seconds, history.validations = record["seconds"], record["validations"]
        history.waiting_seconds = record.get("waiting_seconds", 0.0)
        best = {name.removeprefix(_BEST): own for name, own in tensors.items() if name.startswith(_BEST)}
        history.selection = Selection(record["stopping"], best)
        kernel_choice.restore(record["kernel_choices"])
    except (KeyError, RuntimeError) as error:
        raise InputError(f"{path} does not belong to this run; delete it to start again") from error
