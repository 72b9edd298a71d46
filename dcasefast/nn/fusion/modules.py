"""Gives modules a forward method that runs the rewritten graph for as long as that is still right.

Users' pickled models name `_new_fused` in this module.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx, nn

from ...errors import InputError
from ...ops.backend import interference
from ...ops.conv.route import taken
from .bytecode import Untraceable, is_constant, unfused_class
from .guards import Guards
from .layout import restore_layouts
from .report import fusion_report
from .rewriting import find_chains, replace_chains
from .sections import join_sections
from .structure import fixed_classes, may_hold_chains, survey
from .tracing import Tracer, spell_out_operators

Model = TypeVar("Model", bound=nn.Module)
# A module whose settings change all the time stops being traced, and leaves the fusing to its children.
_MOST_PROGRAMS = 32


def fuse(model: Model, verbose: bool = True) -> Model:
    """Runs a model's convolution, batch norm, sum, activation and pooling chains on our operators.

    Its layers, parameters, state dict and results stay as they are, up to rounding. A forward method that
    does anything which cannot be proved safe runs as it was written, with its child modules still fused.

    Args:
        model: Any module. It is changed in place.
        verbose: Whether to print a summary of the `fusion_report` to standard error.

    Returns:
        `model` itself.

    Example:
        >>> layers = torch.nn.Conv2d(1, 16, 3, padding=1), torch.nn.BatchNorm2d(16), torch.nn.ReLU()
        >>> model = fuse(torch.nn.Sequential(*layers), verbose=False)
        >>> model(torch.randn(2, 1, 100, 64)).shape
        torch.Size([2, 16, 100, 64])
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"fuse takes a torch.nn.Module, got {type(model).__name__}")
    fixed = fixed_classes(model)
    for module in model.modules():
        if may_hold_chains(module) and id(module) not in fixed:
            # A class may refuse subclasses. Its own forward method then runs.
            with contextlib.suppress(TypeError):
                module.__class__ = _fused_class(unfused_class(module))
    if verbose:
        print(
            *(f"dcasefast: {line}" for line in str(fusion_report(model)).splitlines()),
            sep="\n",
            file=sys.stderr,
        )
    return model


@functools.cache
def _fused_class(base: Any) -> type[nn.Module]:
    """A subclass rather than state in the instance, so that copies and replicas need no care."""

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Compilers and exporters get the model as it was written.
        if not torch.compiler.is_compiling() and unfused_class(self) is base:
            modules, structure = survey(self)
            if structure and not interference() and (run := _program(modules, structure, args, kwargs)):
                return run(modules, *(value for value in (*args, *kwargs.values()) if not is_constant(value)))
            for module in modules:
                if isinstance(module, nn.Conv2d):
                    taken.pop(module, None)
        return base.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_fused, (base,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "unfused_class": base}
    return type(base)(
        base.__name__, (base,), members | {"__module__": base.__module__, "__doc__": base.__doc__}
    )


def _new_fused(base: Any) -> nn.Module:
    return object.__new__(_fused_class(base))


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
    join_sections(graph)
    spell_out_operators(graph)
    return fx.GraphModule(nn.Module(), graph).forward
