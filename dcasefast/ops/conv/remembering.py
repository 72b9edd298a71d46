"""Keeps what was decided from a call's layers and shapes, for calls like it.

A decision is looked up by every value that it may read, and neither holds a tensor, address or stream. So a
change cannot make one stale: the changed call finds another decision, or none.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ... import _native
from ..backend import kernels_for
from ..batch_norm import ALTERATIONS

Decision = TypeVar("Decision")
_MOST_DECISIONS = 2048

# A training chain relies on the order of the tensors here.
_OF_CONV = ("weight", "bias", "stride", "padding", "dilation", "groups", "padding_mode", *ALTERATIONS)
_OF_NORM = (
    *("weight", "bias", "running_mean", "running_var", "num_batches_tracked"),
    *("eps", "momentum", "training", "track_running_stats", *ALTERATIONS),
)


def remembered(
    decisions: dict[Hashable, Decision],
    decide: Callable[[], Decision],
    inputs: tuple[Any, ...],
    convs: Sequence[nn.Module],
    norms: Sequence[nn.Module],
    rest: Hashable,
) -> tuple[Decision | None, list[Tensor]]:
    """What `decide` gave for such a call, and the layers' tensors. None if the call cannot be described.

    The first of `inputs` is a tensor. `rest` stands for all that `decide` reads besides the other arguments,
    the gradient mode, autocast and cuDNN's precision.
    """
    device = inputs[0].device
    try:
        kind = device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        precision = None if autocast else torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        groups = (convs, _OF_CONV), (norms, _OF_NORM)
        layers, tensors = _native.default_cpu_kernels().describe_layers(inputs, groups)
        key = kernels_for(device), torch.is_grad_enabled(), autocast, precision, rest, layers
        decision = decisions.get(key)
    except (AttributeError, BufferError, RuntimeError, TypeError):  # such as a sparse tensor, or a list
        return None, []
    if decision is None:
        if len(decisions) >= _MOST_DECISIONS:
            decisions.clear()
        decision = decide()
        if not any(map(is_parametrized, (*convs, *norms))):  # such a layer's class keeps it alive
            decisions[key] = decision
    return decision, tensors
