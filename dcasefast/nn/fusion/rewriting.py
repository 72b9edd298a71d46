"""Finds each convolution and the steps that follow it in a traced graph, and puts our operators there."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from ...ops.activations import GATES, NONE, RELU, Activation
from .patterns import (
    POOLS,
    ExciteLayers,
    activation_of,
    excite_after,
    follower,
    is_image_mean,
    layer_of,
    pool_of,
)
from .units import StageLayers, run_chain

_ADDS, _IN_PLACE_ADDS = (operator.add, torch.add, "add"), (operator.iadd, "add_")


@dataclasses.dataclass
class Chain:
    nodes: list[fx.Node]
    conv: int  # positions in the list of modules
    bn: int | None = None  # without one, the convolution leads straight into another chain, or is a head
    add: fx.Node | None = None
    activation: Activation = NONE
    pool: str = "none"
    excite: ExciteLayers | None = None

    @property
    def layers(self) -> StageLayers:
        return self.conv, self.bn, self.pool, self.activation, self.excite

    @property
    def pattern(self) -> str:
        parts = {
            "BN": self.bn is not None,
            "add": self.add,
            self.activation[0]: self.activation != NONE,
            f"{self.pool}pool": self.pool != "none",
            "SE": self.excite,
        }
        return "-".join(["conv", *(name for name, present in parts.items() if present)])


def find_chains(graph: fx.Graph, modules: Sequence[nn.Module]) -> list[Chain]:
    """Chains whose inner values nothing else uses, and whose steps nothing that matters comes between."""
    chains: list[Chain] = []
    # Backwards, so that a sum of two chains goes to the later one.
    conv: Any
    for conv in reversed(graph.nodes):
        if layer_of(conv, modules) is not nn.Conv2d or not (bn := follower(conv)):
            continue
        positions: Any = conv.args[1], bn.args[1:2]
        if chains and bn is chains[-1].nodes[0] and chains[-1].bn is not None:
            chains.append(Chain([conv], positions[0]))
        elif layer_of(bn, modules) is nn.BatchNorm2d:
            chain = Chain([conv, bn], positions[0], positions[1][0])
            if (add := _residual_add(bn, modules)) and all(add is not other.add for other in chains):
                chain.add = add
                chain.nodes.append(add)
            _add_ending(chain, modules)
            chains.append(chain)
        elif is_image_mean(conv.args[2]) and len(conv.args[2].args[0].users) == 1:
            # A head over pooled maps, where torch's convolution spends its time reordering the filters.
            chains.append(Chain([conv], positions[0]))
    return chains[::-1]


def _add_ending(chain: Chain, modules: Sequence[nn.Module]) -> None:
    """A sum takes no activation but ReLU. Pooling follows ReLU or batch norm, and a gate follows neither."""
    activation = activation_of(follower(chain.nodes[-1]))
    if activation and activation[0] not in GATES and (activation == RELU or not chain.add):
        chain.activation = activation
        chain.nodes.append(chain.nodes[-1].next)
    pools = chain.activation == RELU or (chain.activation == NONE and not chain.add)
    if pools and (pool := pool_of(follower(chain.nodes[-1]))):
        chain.pool = pool
        chain.nodes.append(chain.nodes[-1].next)
    elif not chain.add and (found := excite_after(chain.nodes[-1], modules)):
        chain.nodes += found[0]
        chain.excite = found[1]


def _residual_add(bn: fx.Node, modules: Sequence[nn.Module]) -> fx.Node | None:
    if len(bn.users) != 1:
        return None
    (add,) = bn.users
    if add.kwargs or len(add.args) != 2 or len(add.all_input_nodes) != 2:
        return None
    if not (add.target in _ADDS or (add.target in _IN_PLACE_ADDS and add.args[0] is bn)):
        return None
    if activation_of(follower(add)) != RELU:
        # A sum takes its first operand's layout, which has to be the one that the chain stands for.
        return add if add is bn.next and add.args[0] is bn else None
    # The chain will run later, at the sum. A shortcut in between must not change what the chain reads.
    between = bn.next
    while between is not add:
        is_layer = layer_of(between, modules) in (nn.Conv2d, nn.BatchNorm2d) and between.args[1] != bn.args[1]
        if not is_layer and between.target not in POOLS:
            return None
        between = between.next
    return add


def replace_chains(graph: fx.Graph, chains: list[Chain]) -> list[fx.Node]:
    """Returns the nodes that take the chains' place. Chains in a row become one call."""
    fused: list[fx.Node] = []
    for chain in chains:
        modules, _, x = chain.nodes[0].args
        last = chain.nodes[-1]
        if fused and _continues(fused[-1], chain):
            new = fused[-1]
            new.update_arg(2, (*new.args[2], chain.layers))  # type: ignore[misc]
        else:
            with graph.inserting_before(last if chain.add else chain.nodes[0]):
                new = graph.call_function(run_chain, (modules, x, (chain.layers,)))
            fused.append(new)
        if chain.add:
            (residual,) = (node for node in chain.add.all_input_nodes if node is not chain.nodes[1])
            new.args = (*new.args, residual, chain.add.target in _IN_PLACE_ADDS)
        last.replace_all_uses_with(new)
        for node in reversed(chain.nodes):
            graph.erase_node(node)
    return fused


def _continues(fused: fx.Node, chain: Chain) -> bool:
    """A chain with a sum continues only the chains whose own input it adds."""
    ends_in_sum = len(fused.args) > 3
    if ends_in_sum or follower(fused) is not chain.nodes[0]:
        return False
    return not chain.add or (chain.nodes[1].next is chain.add and fused.args[1] in chain.add.args)
