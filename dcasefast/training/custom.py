"""A user's own loss and batch transform, in the places of the training step's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..errors import InputError, option
from ..models import Outputs
from ..ops.mixup_batch import Batch
from .batches.source import BatchSource
from .fingerprints import fingerprint
from .losses import Examples, Loss

OwnLoss = Callable[[Tensor, Tensor], Tensor]
Transform = Callable[[Examples], Examples | Tensor]
_CLASSES_THAT_FILL_VECTORS = 32


@dataclasses.dataclass(frozen=True)
class Custom:
    """Like a recipe it decides what is learnt, but it is code, so a record keeps only its fingerprints."""

    loss: OwnLoss | None = None
    transform: Transform | None = None
    # Taken at once, since a function's own state may change as it is called.
    fingerprints: dict[str, str] = dataclasses.field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        for name, function in (("loss", self.loss), ("transform", self.transform)):
            if function is None:
                continue
            if not callable(function) or isinstance(function, type):
                raise InputError(f"{name} must be a function or a module instance, got {function!r:.80}")
            if isinstance(function, nn.Module) and any(own.requires_grad for own in function.parameters()):
                raise InputError(
                    f"{name} has parameters, which train would not update; freeze them, or write a loop "
                    "with dcasefast.batches"
                )
            self.fingerprints[name] = fingerprint(function)

    def loss_for(self, objective: str, has_times: bool, device: torch.device) -> Loss | None:
        """`has_times` says that a tagger's first rows have frame targets too."""
        if self.loss is None:
            return None
        if objective not in ("class", "tag", "event"):
            raise InputError(f"{option('loss')} cannot replace the loss of the objective {objective!r}")
        on_clips, on_frames = objective != "event", objective == "event" or has_times
        return functools.partial(_own_loss, _on(device, self.loss), on_clips, on_frames)

    def transformed(self, source: BatchSource) -> BatchSource:
        return source if self.transform is None else _Transformed(source, _on(source.device, self.transform))


NOTHING_CUSTOM = Custom()


def _on(device: torch.device, function: Any) -> Any:
    return function.to(device) if isinstance(function, nn.Module) else function


def _own_loss(loss: OwnLoss, on_clips: bool, on_frames: bool, outputs: Outputs, batch: Examples) -> Tensor:
    parts = []
    if on_clips:
        parts.append(loss(outputs.clip_logits[: len(batch.clip_targets)].float(), batch.clip_targets))
    if on_frames:
        logits = outputs.frame_logits[: len(batch.frame_targets)].float()
        if batch.lengths is not None:  # padding teaches nothing
            is_audio = (
                torch.arange(logits.shape[1], device=logits.device) < batch.lengths[: len(logits), None]
            )
            logits = logits.where(is_audio[..., None], logits.detach())
        parts.append(loss(logits, batch.frame_targets))
    for part in parts:
        if not isinstance(part, Tensor) or part.ndim or not part.requires_grad:
            raise InputError(f"the loss must return one number as a tensor with a gradient, got {part!r:.80}")
    return functools.reduce(torch.add, parts)


def refuse_verdicts(what: str) -> NoReturn:
    raise InputError(f"{what} needs complete labels, and a sheet of verdicts leaves most targets unknown")


def next_examples(source: BatchSource) -> Examples:
    """The prepared batch for a user's code. A crop with times has the tags of the events that are in it."""
    inputs, clip_targets, frame_targets = source.make()
    if frame_targets.shape[1] and len(frame_targets) == len(inputs):
        clip_targets = _peaks(frame_targets)
    return Examples(inputs, clip_targets, frame_targets, source.lengths)


def _peaks(frame_targets: Tensor) -> Tensor:
    """On a CPU, torch's maximum over a middle axis is slow unless the last one fills its vectors."""
    if frame_targets.is_cpu and frame_targets.shape[2] < _CLASSES_THAT_FILL_VECTORS:
        return frame_targets.transpose(1, 2).contiguous().amax(2)
    return frame_targets.amax(1)


class _Transformed:
    """The step seeds torch's generator around `make`, so a random transform repeats with the run."""

    def __init__(self, source: BatchSource, transform: Transform) -> None:
        self._source, self._transform, self.device = source, transform, source.device

    @property
    def lengths(self) -> Tensor | None:
        return self._source.lengths

    def prepare(self, step: int) -> None:
        self._source.prepare(step)

    def make(self) -> Batch:
        before = next_examples(self._source)
        after = self._transform(before)
        if isinstance(after, Tensor):
            after = before._replace(inputs=after)
        if not isinstance(after, Examples):
            raise InputError(
                f"the transform must return new inputs or batch._replace(...), got {after!r:.80}"
            )
        for name in Batch._fields:
            old, new = getattr(before, name), getattr(after, name)
            if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                raise InputError(
                    f"the transform must keep the form of {name}, {_form(old)}, but gives {_form(new)}"
                )
        return Batch(*after[:3])


def _form(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
