"""How a model's modules are put together, and which of them `fuse` may give a forward method."""

import inspect
from typing import Any

from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized

from ...ops.batch_norm import is_altered
from ...ops.conv.timm_layers import is_convolution, is_norm_act
from .bytecode import asks_for_classes


def survey(root: nn.Module) -> tuple[list[nn.Module], tuple[Any, ...] | None]:
    """`root` and its descendants, and a key for how they are put together: None if any has a hook."""
    modules, index_of, structure = [root], {id(root): 0}, list[Any]()
    hooked = False
    for module in modules:
        if module is not root and (is_altered(module) or module._compiled_call_impl is not None):
            hooked = True
        structure.append(type(module))
        for name, child in module._modules.items():
            if child is not None and id(child) not in index_of:
                index_of[id(child)] = len(modules)
                modules.append(child)
            structure += name, index_of.get(id(child))
    return modules, None if hooked else tuple(structure)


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
