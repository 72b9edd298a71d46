"""Gives modules a forward method that runs the rewritten graph for as long as that is still right."""

import collections
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx, nn

from ...errors import InputError
from ...ops.batch_norm import is_unhooked
from .layout import restore_layouts
from .rewriting import find_chains, replace_chains
from .tracing import Guards, Tracer, Untraceable, call_layer, is_constant, spell_out_operators, unfused_class

Model = TypeVar("Model", bound=nn.Module)
# A module whose settings change all the time stops being traced, and leaves the fusing to its children.
_MOST_PROGRAMS = 32


@dataclasses.dataclass
class FusionReport:
    fused: dict[str, str]  # the pattern, by the name of its convolution
    untraced: dict[str, str]  # why a module's own forward method was left alone, by its name

    def __str__(self) -> str:
        counts = collections.Counter(self.fused.values())
        lines = ["fused " + (", ".join(f"{count} x {name}" for name, count in counts.items()) or "nothing")]
        return "\n".join(
            lines + [f"left alone: {name or 'the model'} {why}" for name, why in self.untraced.items()]
        )


def fuse(model: Model, verbose: bool = True) -> Model:
    """Runs the conv, BN, add, ReLU and pool chains of `model` on our operators. Changes and returns `model`.

    Its layers, parameters, state dict and results stay as they are. `verbose` prints the `fusion_report`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"fuse takes a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        # A GraphModule rewrites its own class whenever it is copied or recompiled.
        if _may_hold_chains(module) and not isinstance(module, fx.GraphModule):
            module.__class__ = _fused_class(unfused_class(module))
    if verbose:
        print(
            *(f"dcasefast: {line}" for line in str(fusion_report(model)).splitlines()),
            sep="\n",
            file=sys.stderr,
        )
    return model


def fusion_report(model: nn.Module) -> FusionReport:
    """What `fuse` fuses in the model's present mode, if its required arguments are tensors."""
    name_of = {id(module): name for name, module in model.named_modules()}
    report, waiting = FusionReport({}, {}), collections.deque([model])
    while waiting:
        if not _has_conv_and_bn(module := waiting.popleft()):
            continue
        modules, structure = _survey(module)
        try:
            if isinstance(module, fx.GraphModule):
                raise Untraceable("is a torch.fx graph; fuse the model that it was traced from")
            if structure is None:
                raise Untraceable("holds a module with a hook")
            graph = Tracer(modules).trace([...] * _required_arguments(module), {})
        except Untraceable as error:
            if _may_hold_chains(module):
                report.untraced[name_of[id(module)]] = str(error).splitlines()[0]
            waiting += module.children()
            continue
        report.fused |= {name_of[id(modules[one.conv])]: one.pattern for one in find_chains(graph, modules)}
        waiting += (modules[node.args[1]] for node in graph.find_nodes(op="call_function", target=call_layer))
    return report


def _has_conv_and_bn(module: nn.Module) -> bool:
    return {nn.Conv2d, nn.BatchNorm2d} <= set(map(type, module.modules()))


def _may_hold_chains(module: nn.Module) -> bool:
    return _has_conv_and_bn(module) and type(module).forward is not nn.Module.forward


def _required_arguments(module: nn.Module) -> int:
    parameters = inspect.signature(module.forward).parameters.values()
    return sum(one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters)


@functools.cache
def _fused_class(base: Any) -> type[nn.Module]:
    """A subclass rather than state in the instance, so that copies and replicas need no care."""

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Compilers and exporters get the model as it was written.
        if not torch.compiler.is_compiling() and not torch.jit.is_tracing():
            modules, structure = _survey(self)
            if structure and (run := _program(modules, structure, args, kwargs)):
                return run(modules, *(value for value in (*args, *kwargs.values()) if not is_constant(value)))
        return base.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_fused, (base,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "unfused_class": base}
    return type(base)(
        base.__name__, (base,), members | {"__module__": base.__module__, "__doc__": base.__doc__}
    )


def _new_fused(base: Any) -> nn.Module:
    return object.__new__(_fused_class(base))


def _survey(root: nn.Module) -> tuple[list[nn.Module], tuple[Any, ...] | None]:
    """`root` and its descendants, and a key for how they are put together: None if any has a hook."""
    modules, index_of, structure = [root], {id(root): 0}, list[Any]()
    hooked = torch.nn.modules.module._has_any_global_hook()
    for module in modules:
        kind = type(module)
        if module is not root:
            is_plain = is_unhooked(module, kind) and kind.__call__ is nn.Module.__call__
            hooked = hooked or not is_plain or "forward" in module.__dict__
        structure.append(kind)
        for name, child in module._modules.items():
            if child is not None and id(child) not in index_of:
                index_of[id(child)] = len(modules)
                modules.append(child)
            structure += name, index_of.get(id(child))
    return modules, None if hooked else tuple(structure)


class _Program(NamedTuple):
    arguments: str
    guards: Guards
    run: Callable[..., Any] | None  # None where the forward method itself has to run


@functools.lru_cache(256)
def _programs(structure: tuple[Any, ...]) -> list[_Program]:
    return []


def _program(
    modules: list[nn.Module], structure: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[..., Any] | None:
    values = [... if type(value) is torch.Tensor else value for value in (*args, *kwargs.values())]
    if not all(is_constant(value) or type(value) is torch.Tensor for value in (*args, *kwargs.values())):
        return None
    arguments, known = repr((values, list(kwargs))), _programs(structure)
    for program in known:
        if program.arguments == arguments and program.guards.hold(modules):
            return program.run
    if len(known) >= _MOST_PROGRAMS:
        return None
    tracer = Tracer(modules)
    try:
        run = _compile(tracer.trace(args, kwargs), modules)
    except Untraceable:
        run = None
    known.append(_Program(arguments, tracer.guards, run))
    return run


def _compile(graph: fx.Graph, modules: list[nn.Module]) -> Callable[..., Any] | None:
    if not (chains := find_chains(graph, modules)):
        return None
    restore_layouts(graph, replace_chains(graph, chains), modules)
    spell_out_operators(graph)
    return fx.GraphModule(nn.Module(), graph).forward
