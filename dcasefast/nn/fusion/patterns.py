"""Recognises single steps in a traced graph: layers, activations, pooling and squeeze-and-excite gates."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ...ops.activations import GATES, Activation
from ...ops.conv.timm_layers import is_convolution
from .tracing import call_layer, call_norm

# The positions of two convolutions in the list of modules, each with the activation after it.
ExciteLayers = tuple[int, Activation, int, Activation]

_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "ReLU"),
    **dict.fromkeys((torch.sigmoid, torch.sigmoid_, "sigmoid", "sigmoid_"), "Sigmoid"),
    **dict.fromkeys((F.relu6, F.hardtanh), "ReLU6"),
    F.leaky_relu: "LeakyReLU",
    F.hardswish: "Hardswish",
    F.hardsigmoid: "Hardsigmoid",
    F.silu: "SiLU",
    F.gelu: "GELU",
}
# Each pooling's arguments after its input, with the values that our kernels stand for.
_WINDOW: dict[str, list[Any]] = {"kernel_size": [2], "stride": [2, None], "padding": [0]}
POOLS: dict[Any, tuple[str, dict[str, list[Any]]]] = {
    F.avg_pool2d: (
        "avg",
        _WINDOW | {"ceil_mode": [False], "count_include_pad": [True, False], "divisor_override": [None]},
    ),
    F.max_pool2d: ("max", _WINDOW | {"dilation": [1], "ceil_mode": [False], "return_indices": [False]}),
}


def layer_of(node: fx.Node, modules: Sequence[nn.Module]) -> type | None:
    """The class of the module that `node` calls on one positional input. timm's count as torch's."""
    if node.target is call_norm:
        return nn.BatchNorm2d
    if node.target is not call_layer or len(node.args) != 3 or node.kwargs:
        return None
    kind = type(modules[node.args[1]])  # type: ignore[index]
    return nn.Conv2d if is_convolution(kind) else kind


def follower(node: fx.Node) -> fx.Node | None:
    """The very next node, if it alone uses this one."""
    return node.next if list(node.users) == [node.next] else None


def activation_of(node: fx.Node | None) -> Activation | None:
    if (
        node is None
        or node.target not in _ACTIVATIONS
        or len(node.args) != 1
        or len(node.all_input_nodes) != 1
    ):
        return None
    options = {name: value for name, value in node.kwargs.items() if name != "inplace"}
    leak = options.pop("negative_slope", 0.0)
    allowed = [{"min_val": 0, "max_val": 6}] if node.target is F.hardtanh else [{}, {"approximate": "none"}]
    if options not in allowed or not isinstance(leak, float | int):
        return None
    return _ACTIVATIONS[node.target], float(leak)


def pool_of(node: fx.Node | None) -> str | None:
    if node is None or node.target not in POOLS:
        return None
    kind, allowed = POOLS[node.target]
    given = dict(zip(allowed, node.args[1:], strict=False)) | dict(node.kwargs)
    for name, value in given.items():
        sides = value if isinstance(value, tuple | list) else [value]
        if name not in allowed or any(side not in allowed[name] for side in sides):
            return None
    return kind


def excite_after(maps: fx.Node, modules: Sequence[nn.Module]) -> tuple[list[fx.Node], ExciteLayers] | None:
    """The nodes and layers of maps * gate(conv(activation(conv(mean(maps))))), if only that follows."""
    nodes = [maps.next]
    while len(nodes) < 6 and (node := follower(nodes[-1])):
        nodes.append(node)
    if len(nodes) < 6:
        return None
    mean, reduce, inner, expand, gate, product = nodes
    if set(maps.users) != {mean, product} or not is_image_mean(mean):
        return None
    if product.target not in (operator.mul, torch.mul, "mul") or product.kwargs:
        return None
    if product.args not in ((maps, gate), (gate, maps)):
        return None
    positions: Any = [conv.args[1] for conv in (reduce, expand) if layer_of(conv, modules) is nn.Conv2d]
    if [type(modules[position]) for position in positions] != [nn.Conv2d, nn.Conv2d]:
        return None
    activation, ending = activation_of(inner), activation_of(gate)
    if activation is None or ending is None or ending[0] not in GATES:
        return None
    return nodes, (positions[0], activation, positions[1], ending)


def is_image_mean(node: Any) -> bool:
    if not isinstance(node, fx.Node):
        return False
    if node.target is F.adaptive_avg_pool2d:
        return node.args[1:] in ((1,), ((1, 1),)) and not node.kwargs
    given = dict(zip(("dim", "keepdim"), node.args[1:], strict=False)) | dict(node.kwargs)
    return node.target in (torch.mean, "mean") and any(
        given == {"dim": axes, "keepdim": True} for axes in ((2, 3), [2, 3])
    )
