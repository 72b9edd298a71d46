"""Chooses between our GPU convolution and cuDNN's, for each pass and shape.

Ours runs unless `torch.backends.cudnn.benchmark` is on and deterministic mode is off. Then both are timed
the first time a shape is seen, and the faster is kept.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

Result = TypeVar("Result")
OURS, CUDNN = "ours", "cudnn"
_TIMED_CALLS = 5
_HEAD_START_CYCLES = 4_000_000

_choices: dict[str, str] = {}


def choices() -> dict[str, str]:
    """What has been chosen so far. The two round differently, so an exact resume needs the same choices."""
    return dict(_choices)


def restore(earlier: Mapping[str, str]) -> None:
    """Replaces the choices with ones that `choices` returned."""
    _choices.clear()
    _choices.update(earlier)


def faster(
    key: str, on: torch.Tensor, ours: Callable[..., Result], cudnn: Callable[..., Result]
) -> Callable[..., Result]:
    """One of the two. Called without arguments, neither may have side effects."""
    if _is_deterministic():
        return ours
    if key not in _choices and _times(on):
        with torch.cuda.device(on.device):
            if not torch.cuda.is_current_stream_capturing():
                _choices[key] = OURS if _milliseconds(ours) <= _milliseconds(cudnn) else CUDNN
    return cudnn if _choices.get(key) == CUDNN else ours


def not_ours(on: torch.Tensor, keys: Sequence[str]) -> frozenset[str]:
    """Those of the keys for which `faster` may not give ours, under the present settings."""
    undecided = CUDNN if _times(on) else OURS
    if (undecided == OURS and not _choices) or _is_deterministic():
        return frozenset()
    return frozenset([key for key in keys if _choices.get(key, undecided) == CUDNN])


def _is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def _times(on: torch.Tensor) -> bool:
    return on.is_cuda and torch.backends.cudnn.benchmark


def _milliseconds(run: Callable[[], object]) -> float:
    run()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)  # Python gets ahead, so that only the device's time counts
    start.record()
    for _ in range(_TIMED_CALLS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
