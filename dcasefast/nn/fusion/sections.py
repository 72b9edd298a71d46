"""Joins a graph's neighbouring chains, such as residual blocks, so that a GPU trains them as one node."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn

from ...ops.activations import NONE, RELU
from ...ops.conv.chain_plan import FIRST_OUTPUT, INPUT, Call, Link, find_plan
from ...ops.conv.timm_layers import norm_alone
from ...ops.conv.training_chain import may_be_training_chain, run_plan
from .units import run_chain

# A node's gradients arrive together. With several nodes, DistributedDataParallel averages some meanwhile.
_MOST_UNITS = 20


def join_sections(graph: fx.Graph) -> None:
    """A section's chains read only its input and each other, and nothing else reads any but the last."""
    node = next(iter(graph.nodes))
    while node.op != "output":
        if section := _longest_section(node):
            with graph.inserting_before(section[0]):
                node = graph.call_function(_runner(section), section[0].args[:2])
            section[-1].replace_all_uses_with(node)
            for chain in reversed(section):
                graph.erase_node(chain)
        node = node.next


def _longest_section(first: fx.Node) -> list[fx.Node]:
    chains, longest, units = list[fx.Node](), list[fx.Node](), 0
    node: Any = first
    while _has_only_units(node) and set(node.all_input_nodes) <= {*first.args[:2], *chains}:
        units += len(node.args[2])
        if chains and units > _MOST_UNITS:
            break
        chains.append(node)
        if all(chain.users and chain.users.keys() <= set(chains) for chain in chains[:-1]):
            longest = list(chains)
        node = node.next
    return longest


def _has_only_units(node: Any) -> bool:
    """Whether it is a chain that `run_chain` would hand to `training_chain` as it is."""
    if node.target is not run_chain:
        return False
    for _, bn, _, activation, excite in node.args[2]:
        if bn is None or excite is not None or activation not in (RELU, NONE):
            return False
    adds_residual = len(node.args) > 3
    return activation == RELU or not adds_residual


def _runner(section: Sequence[fx.Node]) -> Callable[..., Tensor]:
    one_by_one = _subgraph(section)
    numbers: dict[Any, int] = {section[0].args[1]: INPUT}
    convs, norms, links = list[int](), list[int](), list[Link]()
    chain: Any
    for chain in section:
        source = numbers[chain.args[1]]
        for conv, bn, pool, activation, _ in chain.args[2]:
            convs.append(conv)
            norms.append(bn)
            links.append(Link(source, None, activation == RELU, pool))
            source = FIRST_OUTPUT + len(links) - 1
        if len(chain.args) > 3:
            links[-1] = links[-1]._replace(residual=numbers[chain.args[3]])
        numbers[chain] = source
    wiring = tuple(links)

    def run_section(modules: Sequence[Any], x: Tensor) -> Tensor:
        if may_be_training_chain(x):
            layers = [modules[index] for index in convs], [norm_alone(modules[index]) for index in norms]
            call = Call(x, None, *layers, wiring)
            plan, tensors = find_plan(call)
            if not isinstance(plan, int):
                return run_plan(plan, call, tensors)
        return one_by_one(modules, x)

    return run_section


def _subgraph(section: Sequence[fx.Node]) -> Callable[..., Tensor]:
    graph, (modules, x) = fx.Graph(), section[0].args[:2]
    copies: dict[Any, fx.Node] = {modules: graph.placeholder("modules"), x: graph.placeholder("x")}
    for chain in section:
        copies[chain] = graph.node_copy(chain, copies.__getitem__)
    graph.output(copies[section[-1]])
    return fx.GraphModule(nn.Module(), graph).forward
