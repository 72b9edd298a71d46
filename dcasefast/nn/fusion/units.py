"""What a rewritten graph calls. It gives a `Stage`'s layers as positions in `modules`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.activations import NONE, Activation
from ...ops.conv.convolution import Excite, Stage, convolution_dtype
from ...ops.conv.timm_layers import norm_alone
from ...ops.conv.units import run_stages
from .patterns import ExciteLayers

StageLayers = tuple[int, int | None, str, Activation, ExciteLayers | None]


def stage_of(modules: Sequence[Any], layers: StageLayers) -> Stage:
    conv, bn, pool, activation, gate = layers
    excite = None if gate is None else Excite(modules[gate[0]], gate[1], modules[gate[2]], gate[3])
    return Stage(modules[conv], None if bn is None else norm_alone(modules[bn]), pool, activation, excite)


def run_chain(
    modules: Sequence[Any],
    x: Tensor,
    layers: Sequence[StageLayers],
    residual: Any = None,
    in_place: bool = False,
) -> Tensor:
    """Stages in a row. `residual` is the last one's.

    `in_place` says that the residual was added with +=, which keeps the dtype of the convolution.
    """
    stages = [stage_of(modules, one) for one in layers]
    if residual is not None and stages[-1].activation == NONE and torch.is_grad_enabled():
        # The operators keep a sum for backward. Only after a ReLU do stock layers forbid changing it too.
        out = run_stages(x, stages)
        return out.add_(residual) if in_place else out + residual
    if in_place and isinstance(residual, Tensor) and residual.dtype != (dtype := convolution_dtype(x)):
        residual = residual.to(dtype)
    return run_stages(x, stages, residual)
