"""Our operators write channels-last maps. Code that could tell gets the layout of stock layers back."""

import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .rewriting import layer_of

# Operations that give the same values for any layout. These make a new tensor, unless told `inplace`...
_COPYING = (
    *(F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid, F.silu, F.gelu, F.elu),
    *(torch.relu, torch.sigmoid, torch.tanh, "relu", "sigmoid", "tanh"),
    *(F.avg_pool2d, F.max_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d, F.conv2d, F.interpolate),
    *(operator.add, operator.sub, operator.mul, operator.truediv, torch.add, torch.mul, "add", "mul"),
    *(torch.cat, torch.mean, "mean", torch.sum, "sum", torch.amax, "amax"),
)
# ...and these may return their first argument's memory.
_ALIASING = (torch.relu_, "relu_", operator.iadd, "add_", operator.imul, "mul_", torch.flatten, "flatten")
_DESCRIPTIONS = ("size", "dim", "shape", "ndim", "dtype", "device")


def restore_layouts(graph: fx.Graph, fused: Sequence[fx.Node], modules: Sequence[nn.Module]) -> None:
    """Follows the `fused` nodes' outputs through the graph for as long as their layout cannot matter."""
    convs = tuple(index for index, module in enumerate(modules) if type(module) is nn.Conv2d)

    def is_indifferent(user: fx.Node, node: fx.Node, alone: bool) -> bool:
        if _aliases(user):
            # A copy made further on would part the alias from the node's other users.
            return alone or user.args[0] is not node
        return (
            user in fused or user.target in _COPYING or layer_of(user, modules) in (nn.Conv2d, nn.BatchNorm2d)
        )

    # For each value whose layout may have changed, the node that says if it would be channels-last anyway.
    changed: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        sources = node.all_input_nodes[:1] if _aliases(node) else node.all_input_nodes
        stays = next((changed[source] for source in sources if source in changed), None)
        if node in fused and stays is None:
            with graph.inserting_before(node):
                stays = graph.call_function(_stock_is_channels_last, (*node.args[:2], convs))
        if stays is None or _describes(node):
            continue
        users = [user for user in node.users if not _describes(user)]
        if all(is_indifferent(user, node, len(users) == 1) for user in users):
            changed[node] = stays
            continue
        with graph.inserting_after(node):
            restored = graph.call_function(_restore, (node, stays))
        for user in users:
            user.replace_input_with(node, restored)


def _aliases(node: fx.Node) -> bool:
    if node.target is F.dropout:
        # Its mask follows the order in memory, so only an idle one is indifferent.
        return bool(node.kwargs["training"] is False or node.kwargs["p"] == 0)
    return bool(node.args) and (
        node.target in _ALIASING or (node.target in _COPYING and bool(node.kwargs.get("inplace")))
    )


def _describes(node: fx.Node) -> bool:
    return (node.args[1] if node.target is getattr else node.target) in _DESCRIPTIONS


def _stock_is_channels_last(modules: Sequence[nn.Conv2d], x: Tensor, convs: Sequence[int]) -> bool:
    return any(
        not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
        for tensor in (x, *(modules[index].weight for index in convs))
    )


def _restore(x: Tensor, stays: bool) -> Tensor:
    return x if stays or not isinstance(x, Tensor) else x.contiguous()
