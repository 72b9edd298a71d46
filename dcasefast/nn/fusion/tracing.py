"""Turns a forward method into a graph, together with every Python value that the graph depends on.

torch.fx's own tracer bakes in flags, random numbers and globals, and drops side effects and `with` blocks.
Here the method runs against stand-ins for `self` and for its globals. They hand out only tensor operations
and values that can be checked before each later call, and they refuse everything else.
"""

import builtins
import dis
import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

_CONSTANT_TYPES = (bool, int, float, str, type(None), torch.dtype)
_PURE_BUILTINS = (abs, dict, enumerate, float, int, len, list, max, min, range, reversed, sum, tuple, zip)
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_DEREF", "IMPORT_NAME")
_IN_PLACE_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
# A tensor's attributes that may be None, which a test by `is` cannot see through a stand-in.
_OPTIONAL_ATTRIBUTES = ("grad", "grad_fn", "_base")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_A_TENSOR, _MISSING = object(), object()


class Untraceable(Exception):
    """The message says what the code does that a graph cannot be proved to repeat."""


def is_constant(value: Any) -> bool:
    return type(value) in _CONSTANT_TYPES or (type(value) is tuple and all(map(is_constant, value)))


def unfused_class(module: nn.Module) -> Any:
    return vars(type(module)).get("unfused_class", type(module))


def call_layer(modules: Sequence[nn.Module], index: int, /, *args: Any, **kwargs: Any) -> Any:
    return modules[index](*args, **kwargs)


def _read_tensor(modules: Sequence[nn.Module], index: int, name: str) -> torch.Tensor:
    return getattr(modules[index], name)


class Guards:
    """What a trace has read. Modules go by their position in a list, so that copies of a model share it."""

    def __init__(self) -> None:
        self.attributes: dict[tuple[int, str], Any] = {}
        self.variables: list[tuple[Callable[[], Any], Any]] = []

    def hold(self, modules: Sequence[nn.Module]) -> bool:
        for (index, name), expected in self.attributes.items():
            value = getattr(modules[index], name, _MISSING)
            if value is not expected and not _is_alike(value, expected):
                return False
        return all(_is_alike(read(), expected) for read, expected in self.variables)


def _is_alike(value: Any, expected: Any) -> bool:
    if expected is _A_TENSOR:
        return isinstance(value, torch.Tensor)
    if isinstance(value, types.MethodType):
        return value.__func__ is expected
    return value is expected or (
        is_constant(value) and is_constant(expected) and repr(value) == repr(expected)
    )


class _Value(fx.Proxy):
    """Unlike fx's proxy it keeps `x += y` in place, and reads `x.shape` at the time it is asked for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or callable(getattr(torch.Tensor, name, None)):
            return super().__getattr__(name)
        if name in _OPTIONAL_ATTRIBUTES:
            raise Untraceable(f"reads a tensor's {name}")
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __hash__(self) -> int:
        raise Untraceable("uses a tensor's property as a key")

    def __str__(self) -> str:
        raise Untraceable("turns a tensor's property into text")

    def _in_place(self, function: Callable[..., Any], other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in _IN_PLACE_OPERATORS:
    setattr(
        _Value, f"__i{_name}__", functools.partialmethod(_Value._in_place, getattr(operator, f"i{_name}"))
    )


def spell_out_operators(graph: fx.Graph) -> None:
    """fx writes these as symbols. Then `m *= 2` changes every name of that number, and (-2) ** n its sign."""
    for name in ("pow", *(f"i{name}" for name in _IN_PLACE_OPERATORS)):
        for node in graph.find_nodes(op="call_function", target=getattr(operator, name)):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_function(_operate, (name, *node.args)))
            graph.erase_node(node)


def _operate(name: str, left: Any, right: Any) -> Any:
    return getattr(operator, name)(left, right)


class _StandIn:
    """Takes the place of an nn.Module or of a Python module such as torch."""

    def __init__(self, tracer: "Tracer", real: Any) -> None:
        self.__tracer, self.__real = tracer, real

    def __getattr__(self, name: str) -> Any:
        return self.__tracer.read(self.__real, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__tracer.call(self.__real, args, kwargs)

    def __bool__(self) -> bool:
        return bool(self.__real)

    def __len__(self) -> int:
        return len(self.__container())

    def __iter__(self) -> Iterator[Any]:
        return map(self.__tracer.admit, self.__container())

    def __getitem__(self, key: Any) -> Any:
        return self.__tracer.admit(self.__container()[key])

    def __container(self) -> Any:
        if not isinstance(self.__real, _CONTAINERS):
            raise Untraceable(f"uses a {type(self.__real).__name__} as a container")
        return self.__real


class _Globals(dict[str, Any]):
    def __init__(self, tracer: "Tracer", real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._tracer, self._real = tracer, real

    def __missing__(self, name: str) -> Any:
        real = self._real
        return self._tracer.admit_variable(lambda: real.get(name, vars(builtins).get(name, _MISSING)), name)


class Tracer(fx.proxy.GraphAppendingTracer):
    """Traces `modules[0]`, whose descendants are the other modules. The graph's first input is that list."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__(fx.Graph())
        self.guards = Guards()
        self._modules = modules
        self._index_of = {id(module): index for index, module in enumerate(modules)}
        self._stand_ins = [_StandIn(self, module) for module in modules]
        self._list = self.create_proxy("placeholder", "modules", (), {})
        # Modules that are called without being traced. They may change their own attributes as they run.
        self._opaque: set[int] = set()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)

    def trace(self, args: Sequence[Any], kwargs: dict[str, Any]) -> fx.Graph:
        """The graph for these arguments. Those that are not constants become its further inputs."""
        values = [
            value if is_constant(value) else self.create_proxy("placeholder", f"input_{position}", (), {})
            for position, value in enumerate([*args, *kwargs.values()])
        ]
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        try:
            self.graph.output(self.create_arg(self._forward(self._modules[0], values[: len(args)], named)))
        except Untraceable:
            raise
        except Exception as error:
            # If the fault is the model's own, its untraced forward method will raise it again.
            raise Untraceable(f"cannot be traced ({type(error).__name__}: {error})") from error
        return self.graph

    def _forward(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._confine(unfused_class(module).forward)(self.admit(module), *args, **kwargs)

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Traces into a module if it can, and otherwise records a call to it."""
        if type(module) not in (nn.Conv2d, nn.BatchNorm2d):
            if not all(
                isinstance(value, fx.Proxy) or is_constant(value) for value in [*args, *kwargs.values()]
            ):
                raise Untraceable(
                    f"passes a {type(module).__name__} something other than tensors and constants"
                )
            traced = len(self.graph.nodes)
            try:
                return self._forward(module, args, kwargs)
            except Exception:
                for node in reversed(list(self.graph.nodes)[traced:]):
                    self.graph.erase_node(node)
                self._opaque |= {id(part) for part in module.modules()}
        return self.create_proxy(
            "call_function", call_layer, (self._list, self._index_of[id(module)], *args), kwargs
        )

    def read(self, owner: Any, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if isinstance(owner, types.ModuleType):
            return self.admit_variable(functools.partial(getattr, owner, name), f"{owner.__name__}.{name}")
        if name in owner._modules:
            return self.admit(getattr(owner, name))
        if id(owner) in self._opaque:
            raise Untraceable(f"reads {name} from a {type(owner).__name__} that it has called")
        index, value = self._index_of[id(owner)], getattr(owner, name)
        if isinstance(value, torch.Tensor):
            self.guards.attributes[index, name] = _A_TENSOR
            return self.create_proxy("call_function", _read_tensor, (self._list, index, name), {})
        if isinstance(value, types.MethodType) and value.__self__ is owner:
            self.guards.attributes[index, name] = value.__func__
            return functools.partial(self._confine(value.__func__), self.admit(owner))
        admitted = self.admit(value, f"the attribute {name}")
        self.guards.attributes[index, name] = value
        return admitted

    def admit_variable(self, read: Callable[[], Any], name: str) -> Any:
        value = read()
        admitted = self.admit(value, name)
        if not isinstance(value, types.ModuleType) and not name.startswith(("torch.", "math.")):
            self.guards.variables.append((read, value))
        return admitted

    def admit(self, value: Any, name: str = "a module") -> Any:
        """What the traced code gets in the place of `value`."""
        if id(value) in self._index_of:
            return self._stand_ins[self._index_of[id(value)]]
        if is_constant(value) or id(value) in _pure_functions():
            return value
        if isinstance(value, type) and issubclass(value, Exception):
            return value
        if isinstance(value, types.ModuleType):
            return _StandIn(self, value)
        if isinstance(value, types.FunctionType):
            return self._confine(value)
        raise Untraceable(f"uses {name}")

    def _confine(self, function: Any) -> Callable[..., Any]:
        """A copy of `function` that sees the outside world only through this tracer."""
        code = function.__code__
        tests_for_none, tests_identity = _inspect(code)
        closure = tuple(
            types.CellType(self.admit_variable(functools.partial(getattr, cell, "cell_contents"), name))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
        defaults = tuple(self.admit(value, "a mutable default") for value in function.__defaults__ or ())
        copy = types.FunctionType(code, _Globals(self, function.__globals__), None, defaults, closure)
        copy.__kwdefaults__ = {
            key: self.admit(value, key) for key, value in (function.__kwdefaults__ or {}).items()
        }

        def run(*args: Any, **kwargs: Any) -> Any:
            result = copy(*args, **kwargs)
            if tests_for_none and self._opaque:
                raise Untraceable("tests for None, which a module that it calls may return")
            if tests_identity and any(map(_may_be_a_property, self.graph.nodes)):
                raise Untraceable("compares by `is`, perhaps a tensor's property")
            return result

        return run


def _may_be_a_property(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    return node.target is getattr or str(name).startswith("is_")


@functools.cache
def _pure_functions() -> frozenset[int]:
    """Those that need a tensor, and so reach the graph, and those that depend on their arguments alone."""
    of_tensors = [one for group in torch.overrides.get_overridable_functions().values() for one in group]
    of_tensors += [F.relu_, F.leaky_relu_, F.elu_, torch.sigmoid_, torch.tanh_]  # that list has none in place
    of_numbers = filter(callable, (value for name, value in vars(math).items() if name[0] != "_"))
    return frozenset(map(id, (*of_tensors, *of_numbers, *_PURE_BUILTINS, torch.jit.is_scripting)))


@functools.lru_cache(1024)
def _inspect(code: types.CodeType) -> tuple[bool, bool]:
    """Refuses side effects that stand-ins cannot see.

    Returns whether the code tests a variable by `is`, and whether it uses `is` with anything but None.
    """
    if code.co_exceptiontable:
        raise Untraceable("has a try or with block")
    all_steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    steps = [step for step in all_steps if step.opname != "LOAD_CONST"]
    for step in steps:
        if step.opname in _WRITES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            raise Untraceable(f"sets or imports {step.argval}")
    nested = [_inspect(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    for_none = any(
        (step.opname == "IS_OP" or step.opname.endswith("_NONE")) and before.opname != "LOAD_ATTR"
        for before, step in itertools.pairwise(steps)
    )
    identity = any(
        step.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None)
        for before, step in itertools.pairwise(all_steps)
    )
    return for_none or any(one for one, _ in nested), identity or any(one for _, one in nested)
