"""Finds conv, BN, add, ReLU and pool chains in a traced graph, and puts our operators in their place."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from .tracing import call_layer
from .units import run_chain

_RELUS = (F.relu, torch.relu, torch.relu_, "relu", "relu_")
_ADDS, _IN_PLACE_ADDS = (operator.add, torch.add, "add"), (operator.iadd, "add_")
# Each pooling's arguments after its input, with the values that our kernels stand for.
_WINDOW: dict[str, list[Any]] = {"kernel_size": [2], "stride": [2, None], "padding": [0]}
_POOLS: dict[Any, tuple[str, dict[str, list[Any]]]] = {
    F.avg_pool2d: (
        "avg",
        _WINDOW | {"ceil_mode": [False], "count_include_pad": [True, False], "divisor_override": [None]},
    ),
    F.max_pool2d: ("max", _WINDOW | {"dilation": [1], "ceil_mode": [False], "return_indices": [False]}),
}


@dataclasses.dataclass
class Chain:
    nodes: list[fx.Node]
    conv: int  # positions in the list of modules
    bn: int
    add: fx.Node | None = None
    relu: bool = False
    pool: str = "none"

    @property
    def pattern(self) -> str:
        parts = {"add": self.add, "ReLU": self.relu, f"{self.pool}pool": self.pool != "none"}
        return "-".join(["conv", "BN", *(name for name, present in parts.items() if present)])


def layer_of(node: fx.Node, modules: Sequence[nn.Module]) -> type | None:
    """The class of the module that `node` calls on one positional input."""
    is_call = node.target is call_layer and len(node.args) == 3 and not node.kwargs
    return type(modules[node.args[1]]) if is_call else None  # type: ignore[index]


def find_chains(graph: fx.Graph, modules: Sequence[nn.Module]) -> list[Chain]:
    """Chains whose inner values nothing else uses, and whose steps nothing that matters comes between."""
    chains: list[Chain] = []
    # Backwards, so that a sum of two chains goes to the later one.
    for conv in reversed(graph.nodes):
        bn = _follower(conv)
        if layer_of(conv, modules) is not nn.Conv2d or not bn or layer_of(bn, modules) is not nn.BatchNorm2d:
            continue
        chain = Chain([conv, bn], conv.args[1], bn.args[1])  # type: ignore[arg-type]
        if (add := _residual_add(bn, modules)) and all(add is not other.add for other in chains):
            chain.add = add
            chain.nodes.append(add)
        if (relu := _follower(chain.nodes[-1])) and relu.target in _RELUS:
            chain.relu = True
            chain.nodes.append(relu)
        if (pool := _follower(chain.nodes[-1])) and (kind := _pool_kind(pool)):
            chain.pool = kind
            chain.nodes.append(pool)
        chains.append(chain)
    return chains[::-1]


def _follower(node: fx.Node) -> fx.Node | None:
    """The very next node, if it alone uses this one."""
    return node.next if list(node.users) == [node.next] else None


def _residual_add(bn: fx.Node, modules: Sequence[nn.Module]) -> fx.Node | None:
    if len(bn.users) != 1:
        return None
    (add,) = bn.users
    if add.kwargs or len(add.args) != 2 or len(add.all_input_nodes) != 2:
        return None
    if not (add.target in _ADDS or (add.target in _IN_PLACE_ADDS and add.args[0] is bn)):
        return None
    # The operator keeps its output for backward. Only with a ReLU do stock layers forbid changing it too.
    if not (relu := _follower(add)) or relu.target not in _RELUS:
        return None
    # The chain will run later, at the sum. A shortcut in between must not change what the chain reads.
    between = bn.next
    while between is not add:
        is_layer = layer_of(between, modules) in (nn.Conv2d, nn.BatchNorm2d) and between.args[1] != bn.args[1]
        if not is_layer and between.target not in _POOLS:
            return None
        between = between.next
    return add


def _pool_kind(node: fx.Node) -> str | None:
    if node.target not in _POOLS:
        return None
    kind, allowed = _POOLS[node.target]
    given = dict(zip(allowed, node.args[1:], strict=False)) | dict(node.kwargs)
    for name, value in given.items():
        sides = value if isinstance(value, tuple | list) else [value]
        if name not in allowed or any(side not in allowed[name] for side in sides):
            return None
    return kind


def replace_chains(graph: fx.Graph, chains: list[Chain]) -> list[fx.Node]:
    """Returns the nodes that take the chains' place. Units in a row become one call."""
    fused: list[fx.Node] = []
    for chain in chains:
        (conv, bn, *_), last = chain.nodes, chain.nodes[-1]
        modules, _, x = conv.args
        unit = (chain.conv, chain.bn, chain.pool)
        in_place = chain.add is not None and chain.add.target in _IN_PLACE_ADDS
        if chain.relu and fused and _continues(fused[-1], chain):
            new = fused[-1]
            new.update_arg(2, (*new.args[2], unit))  # type: ignore[misc]
            if chain.add:
                new.args = (*new.args, True, new.args[1], in_place)
        else:
            with graph.inserting_before(last):
                if chain.add:
                    (residual,) = (node for node in chain.add.all_input_nodes if node is not bn)
                    new = graph.call_function(run_chain, (modules, x, (unit,), True, residual, in_place))
                elif chain.relu:
                    new = graph.call_function(run_chain, (modules, x, (unit,)))
                else:
                    new = graph.call_function(run_chain, (modules, x, (unit,), False))
            fused.append(new)
        last.replace_all_uses_with(new)
        for node in reversed(chain.nodes):
            graph.erase_node(node)
    return fused


def _continues(fused: fx.Node, chain: Chain) -> bool:
    """A chain with a sum continues only the units whose own input it adds."""
    ends_in_relu = len(fused.args) == 3
    if not ends_in_relu or _follower(fused) is not chain.nodes[0]:
        return False
    return not chain.add or (chain.nodes[1].next is chain.add and fused.args[1] in chain.add.args)
