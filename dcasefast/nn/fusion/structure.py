"""How a model's modules are put together, and which of them `fuse` may give a forward method."""

import inspect
from typing import Any

from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized

from ... import _native
from ...ops.batch_norm import ALTERATIONS
from ...ops.conv.timm_layers import is_convolution, is_norm_act
from .bytecode import asks_for_classes

_HOOKS = (*ALTERATIONS, "_compiled_call_impl")


def survey(root: nn.Module) -> tuple[list[nn.Module], tuple[Any, ...] | None]:
    """`root` and its descendants, and a key for how they are put together: None if any has a hook."""
    return _native.default_cpu_kernels().survey_modules(root, _HOOKS)


def has_conv_and_bn(module: nn.Module) -> bool:
    kinds = set(map(type, module.modules()))
    return any(map(is_convolution, kinds)) and (nn.BatchNorm2d in kinds or any(map(is_norm_act, kinds)))


def may_hold_chains(module: nn.Module) -> bool:
    return has_conv_and_bn(module) and type(module).forward is not nn.Module.forward


def fixed_classes(model: nn.Module) -> dict[int, str]:
    """The modules that could not take a subclass unnoticed, by their id, each with the reason."""
    reasons: dict[int, str] = {}
    for module in filter(may_hold_chains, model.modules()):
        if isinstance(module, fx.GraphModule):
            # It rewrites its own class whenever it is copied or recompiled.
            reasons[id(module)] = "is a torch.fx graph; fuse the model that it was traced from"
        elif is_parametrized(module):
            reasons[id(module)] = "has a parametrization"
        elif not inspect.isfunction(inspect.getattr_static(type(module), "forward")):
            reasons[id(module)] = "has a forward that is not an ordinary method"
        if asks_for_classes(module):
            for part in module.modules():
                reasons.setdefault(id(part), "is within a forward method that looks at classes")
    return reasons
