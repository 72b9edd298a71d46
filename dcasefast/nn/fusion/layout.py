"""Our operators write channels-last maps. Code that could tell gets the layout of stock layers back."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ...ops.backend import is_defined_in
from ...ops.batch_norm import tensor_of
from .patterns import layer_of
from .tracing import call_layer

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, torch.add, torch.mul, "add", "mul")
# Operations that give the same values for any layout. These make a new tensor, unless told `inplace`...
_COPYING = (
    *(F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid, F.silu, F.gelu, F.elu),
    *(torch.relu, torch.sigmoid, torch.tanh, "relu", "sigmoid", "tanh"),
    *(F.avg_pool2d, F.max_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d, F.conv2d, F.interpolate),
    *_ARITHMETIC,
    *(torch.cat, torch.mean, "mean", torch.sum, "sum", torch.amax, "amax"),
)
# ...and these may return their first argument's memory.
_ALIASING = (torch.relu_, "relu_", operator.iadd, "add_", operator.imul, "mul_", torch.flatten, "flatten")
_EXAMPLE_DROPS = {"StochasticDepth": "torchvision.ops.stochastic_depth", "DropPath": "timm.layers.drop"}
_DESCRIPTIONS = ("size", "dim", "shape", "ndim", "dtype", "device")


class _Origin(NamedTuple):
    """Stock layers give a channels-last map if their input was one, or any of these convolutions' filters."""

    input_is_channels_last: fx.Node
    convs: tuple[int, ...]


def restore_layouts(graph: fx.Graph, fused: Sequence[fx.Node], modules: Sequence[nn.Module]) -> None:
    """Follows the `fused` nodes' outputs through the graph for as long as their layout cannot matter."""
    modules_node = next(iter(graph.nodes))
    changed: dict[fx.Node, _Origin] = {}  # the values whose layout may have changed
    seen: set[fx.Node] = set()
    # Neighbouring chains share the question about an input, so that no node comes between them.
    asked: dict[fx.Node, fx.Node] = {}

    def is_indifferent(user: fx.Node, node: fx.Node, alone: bool) -> bool:
        if _aliases(user, modules):
            # A copy made further on would part the alias from the node's other users.
            return alone or _inputs(user)[:1] != [node]
        first = user.all_input_nodes[0]
        if user.target in _ARITHMETIC and first is not node and first in seen and first not in changed:
            # The result takes the layout of that first operand, whatever it is.
            return False
        return (
            user in fused or user.target in _COPYING or layer_of(user, modules) in (nn.Conv2d, nn.BatchNorm2d)
        )

    for node in list(graph.nodes):
        seen.add(node)
        sources = _inputs(node)[:1] if _aliases(node, modules) else node.all_input_nodes
        origin = next((changed[source] for source in sources if source in changed), None)
        is_fused = node in fused
        if is_fused or (origin is not None and layer_of(node, modules) is nn.Conv2d):
            args: Any = node.args
            x, convs = (args[1], [unit[0] for unit in args[2]]) if is_fused else (args[2], [args[1]])
            if x in changed:
                origin = changed[x]._replace(convs=(*changed[x].convs, *convs))
            else:
                if x not in asked:
                    with graph.inserting_before(node):
                        asked[x] = graph.call_function(_looks_channels_last, (x,))
                origin = _Origin(asked[x], (*convs,))
        if not is_fused:
            asked.clear()
        if origin is None or _describes(node):
            continue
        users = [user for user in node.users if not _describes(user)]
        if all(is_indifferent(user, node, len(users) == 1) for user in users):
            changed[node] = origin
            continue
        with graph.inserting_after(node):
            restored = graph.call_function(_restore, (modules_node, node, *origin))
        for user in users:
            user.replace_input_with(node, restored)


def _inputs(node: fx.Node) -> list[fx.Node]:
    """Without the list of modules."""
    return node.all_input_nodes[1:] if node.target is call_layer else node.all_input_nodes


def _aliases(node: fx.Node, modules: Sequence[nn.Module]) -> bool:
    if kind := layer_of(node, modules):
        # These keep or drop whole examples. The tracer does not follow their random numbers.
        home = _EXAMPLE_DROPS.get(kind.__name__)
        return home == kind.__module__ and is_defined_in(vars(kind).get("forward"), home)
    if node.target is F.dropout:
        # Its mask follows the order in memory, so only an idle one is indifferent.
        return bool(node.kwargs["training"] is False or node.kwargs["p"] == 0)
    return bool(node.args) and (
        node.target in _ALIASING or (node.target in _COPYING and bool(node.kwargs.get("inplace")))
    )


def _describes(node: fx.Node) -> bool:
    return (node.args[1] if node.target is getattr else node.target) in _DESCRIPTIONS


def _looks_channels_last(tensor: Any) -> bool:
    """torch's own test, which also takes slices, and tells the layouts apart when a size is 1."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.dim() != 4:
        return False
    sizes, strides, least = tensor.shape, tensor.stride(), 0
    for axis in (1, 3, 2, 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * sizes[axis]
    return strides[1] != 0


def _restore(modules: Sequence[Any], x: Any, input_is_channels_last: bool, convs: Sequence[int]) -> Any:
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        return x
    if x.dim() != 4 and x.is_contiguous():
        return x
    if input_is_channels_last or any(_looks_channels_last(tensor_of(modules[at], "weight")) for at in convs):
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
    return x.contiguous()
