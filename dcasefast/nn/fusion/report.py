"""What `fuse` does with each convolution and each forward method."""

import collections
import dataclasses
import inspect
from typing import Any

from torch import nn

from ...ops.activations import RELU
from ...ops.backend import has_kernels, interference
from ...ops.batch_norm import is_unhooked
from ...ops.conv.convolution import Stage, convolution_dtype
from ...ops.conv.route import Kernel, Maps, Route, choose_route, stock_route, taken
from ...ops.conv.timm_layers import is_convolution
from ..conv import ConvBNReLUPool
from .bytecode import Untraceable
from .patterns import layer_of
from .rewriting import find_chains
from .structure import fixed_classes, has_conv_and_bn, may_hold_chains, survey
from .tracing import Tracer, call_layer
from .units import stage_of

_LARGE_BATCH, _LARGE_SIDE = 8, 64
_IN_GATE = Route(Kernel.GATE, "1x1 on each image's mean")
_CONVOLUTIONS = nn.modules.conv._ConvNd


@dataclasses.dataclass
class FusionReport:
    """What `fusion_report` found. `str` gives a summary, and `table` a line for each convolution.

    Attributes:
        fused: The pattern of each chain, such as "conv-BN-ReLU", by the name of its convolution.
        untraced: Why a module's own forward method was left alone, by the module's name.
        routes: For every convolution, by name, the `kernel` that computes it and `why`.
    """

    fused: dict[str, str]
    untraced: dict[str, str]
    routes: dict[str, Route] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        counts = collections.Counter(self.fused.values())
        lines = ["fused " + (", ".join(f"{count} x {name}" for name, count in counts.items()) or "nothing")]
        lines += [f"left alone: {name or 'the model'} {why}" for name, why in self.untraced.items()]
        names_by_reason = collections.defaultdict(list)
        for name, route in self.routes.items():
            if route.kernel is Kernel.STOCK:
                names_by_reason[route.why].append(name)
        for why, names in names_by_reason.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            lines.append(f"not fused: {names[0] or 'the model'}{more}: {why}")
        return "\n".join(lines)

    def table(self) -> str:
        """Each convolution's name and route, one to a line."""
        width = max(map(len, self.routes), default=0)
        return "\n".join(f"{name:{width}}  {route}" for name, route in self.routes.items())


def fusion_report(model: nn.Module) -> FusionReport:
    """Says what `fuse` fuses in the model's present mode, and each convolution's kernel, or why none.

    It runs nothing, and takes the forward methods' required arguments for tensors. A route depends on the
    input, so it is the one from the latest call. Before any call, it is the one that large maps would get.

    Args:
        model: Any module, fused or not.

    Returns:
        The chains that were found, the forward methods that were left alone, and the routes.

    Example:
        >>> block = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.BatchNorm2d(8))
        >>> print(fusion_report(block).table())
        0  Winograd: 3x3 or 5x5 with stride 1
    """
    name_of = {id(module): name for name, module in model.named_modules()}
    report, routes, fixed = FusionReport({}, {}), dict[int, Route](), fixed_classes(model)
    waiting, seen = collections.deque([model]), set()
    while waiting:
        if id(module := waiting.popleft()) in seen or not has_conv_and_bn(module):
            continue
        seen.add(id(module))
        if type(module) is ConvBNReLUPool and type(module.conv) is nn.Conv2d:
            routes[id(module.conv)] = _route(Stage(module.conv, module.bn, module.pool, RELU), False)
            continue
        modules, structure = survey(module)
        try:
            if id(module) in fixed:
                raise Untraceable(fixed[id(module)])
            if why := interference():
                raise Untraceable(f"runs as written while {why}")
            if structure is None:
                raise Untraceable("holds a module with a hook")
            graph = Tracer(modules).trace([...] * _required_arguments(module), {})
        except Untraceable as error:
            if may_hold_chains(module):
                report.untraced[name_of[id(module)]] = str(error).splitlines()[0]
            waiting += module.children()
            continue
        for chain in find_chains(graph, modules):
            stage = stage_of(modules, chain.layers)
            route = routes[id(stage.conv)] = _route(stage, chain.add is not None)
            if stage.bn is not None or route.kernel is not Kernel.STOCK:
                report.fused[name_of[id(stage.conv)]] = chain.pattern
            if stage.excite:
                routes[id(stage.excite.reduce)] = routes[id(stage.excite.expand)] = _IN_GATE
        for node in graph.find_nodes(op="call_function", target=call_layer):
            waiting.append(called := modules[node.args[1]])
            if is_convolution(type(called)) and id(called) not in routes:
                routes[id(called)] = stock_route(_why_no_chain(node, modules))
    for name, module in model.named_modules():
        if isinstance(module, _CONVOLUTIONS):
            report.routes[name] = routes.get(id(module)) or _route_outside_graphs(module, name, report)
    return report


def _required_arguments(module: nn.Module) -> int:
    parameters = inspect.signature(module.forward).parameters.values()
    return sum(one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters)


def _route(stage: Stage, adds_residual: bool) -> Route:
    conv = stage.conv
    if conv in taken:
        return taken[conv]
    weight = conv.weight
    if not has_kernels(weight.device):
        return stock_route("there are no kernels for its device")
    shape = (_LARGE_BATCH, weight.shape[1] * conv.groups, _LARGE_SIDE, _LARGE_SIDE)
    return choose_route(Maps(shape, convolution_dtype(weight), weight.device), stage, adds_residual)[0]


def _why_no_chain(conv: Any, modules: list[nn.Module]) -> str:
    if len(conv.users) != 1:
        return "its output is not used exactly once"
    (user,) = conv.users
    kind = layer_of(user, modules)
    if kind is nn.BatchNorm2d:
        return "it is called by keyword, or something else runs between it and its batch norm"
    if kind is not None and issubclass(kind, nn.BatchNorm2d):
        return f"it is followed by {kind.__name__}, a subclass of nn.BatchNorm2d"
    return "no nn.BatchNorm2d follows it"


def _route_outside_graphs(conv: nn.Module, name: str, report: FusionReport) -> Route:
    if not is_convolution(type(conv)):
        return stock_route(f"it is a {type(conv).__name__}, not a plain nn.Conv2d")
    if not is_unhooked(conv, type(conv)):
        return stock_route("it has a hook or a forward method of its own")
    if conv in taken:
        return taken[conv]  # its owner calls our operators itself
    if any(not owner or name.startswith(f"{owner}.") for owner in report.untraced):
        return stock_route("no forward method that could be traced runs it with an nn.BatchNorm2d")
    return stock_route("no plain nn.BatchNorm2d follows it")
