"""What a features.LogMelStream does with chunks that are tensors. A stream carries no gradient."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..features.streaming import ArrayOperations
from . import logmel
from .backend import has_kernels


def operations_for(device: torch.device) -> ArrayOperations:
    return OnDevice() if device.type != "cpu" and has_kernels(device) else ThroughArrays(device)


def _without_gradient(chunk: Any) -> Tensor:
    samples = logmel.as_waveform(chunk if isinstance(chunk, Tensor) else torch.as_tensor(chunk))
    if samples.requires_grad and torch.is_grad_enabled():
        raise InputError("a stream carries no gradient: detach the chunk, or use dcasefast.logmel")
    return samples


class ThroughArrays(ArrayOperations):
    """Works on NumPy views, whose small operations cost a third of torch's."""

    def __init__(self, device: torch.device) -> None:
        self._device = None if device.type == "cpu" else device

    @staticmethod
    def as_samples(chunk: Any) -> Any:
        samples = _without_gradient(chunk)
        return ArrayOperations.as_samples(samples.numpy() if samples.is_cpu else samples.numpy(force=True))

    def result(self, features: Any) -> Tensor:
        return (
            torch.from_numpy(features)
            if self._device is None
            else torch.from_numpy(features).to(self._device)
        )


class OnDevice(ArrayOperations):
    @staticmethod
    def as_samples(chunk: Any) -> Tensor:
        samples = _without_gradient(chunk)
        return samples / 32768 if samples.dtype == torch.int16 else samples

    empty = staticmethod(logmel.empty_float32)
    join = staticmethod(torch.cat)
    copy = staticmethod(torch.clone)
    fill = staticmethod(logmel.fill)
    finish = staticmethod(logmel.finish)
