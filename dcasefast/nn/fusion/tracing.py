"""Turns a forward method into a graph, together with every Python value that the graph depends on.

torch.fx's own tracer bakes in flags, random numbers and globals, and drops side effects and `with` blocks.
Here the method runs against stand-ins for `self` and for its globals. They hand out only tensor operations
and values that can be checked before each later call, and they refuse everything else.
"""

import builtins
import dis
import functools
import inspect
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ...ops.backend import is_defined_in
from ...ops.conv.timm_layers import is_norm_act, norm_alone, pads_same
from .bytecode import Untraceable, check_code, is_constant, keeps_to_itself, tested_attributes, unfused_class
from .guards import A_TENSOR, MISSING, Guards

_PURE_BUILTINS = (abs, dict, enumerate, float, int, len, list, max, min, range, reversed, sum, tuple, zip)
_IN_PLACE_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_TENSOR_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "data", "T", "mT", "real", "imag")
_FUNCTION_TYPES = (types.FunctionType, types.MethodType, staticmethod)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def call_layer(modules: Sequence[nn.Module], index: int, /, *args: Any, **kwargs: Any) -> Any:
    return modules[index](*args, **kwargs)


def call_norm(modules: Sequence[nn.Module], index: int, x: Any) -> Any:
    """The batch norm in one of timm's BatchNormAct2d, without what follows it there."""
    return norm_alone(modules[index])(x)


def _read_tensor(modules: Sequence[nn.Module], index: int, name: str) -> torch.Tensor:
    return getattr(modules[index], name)


class _Value(fx.Proxy):
    """Unlike fx's proxy it keeps `x += y` in place, and reads `x.shape` at the time it is asked for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_method = callable(getattr(torch.Tensor, name, None))
        if not (is_method or name in _TENSOR_ATTRIBUTES) or name in tested_attributes(
            sys._getframe(1).f_code
        ):
            raise Untraceable(f"reads a tensor's {name}")
        if is_method:
            return _Member(self, name)
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __hash__(self) -> int:
        raise Untraceable("uses a tensor's property as a key")

    def __str__(self) -> str:
        raise Untraceable("turns a tensor's property into text")

    __repr__ = __str__

    def __iter__(self) -> Iterator[Any]:
        """Only for `a, b = value`, which says how many items there must be."""
        frame = sys._getframe(1)
        operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if dis.opname[operation] != "UNPACK_SEQUENCE":
            raise Untraceable("loops over a tensor or its shape")
        items: Any = self.tracer.create_proxy("call_function", _unpack, (self, count), {})
        return iter([items[index] for index in range(count)])

    def _in_place(self, function: Callable[..., Any], other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})


class _Member(_Value, fx.proxy.Attribute):
    """A method if it is called, and otherwise an attribute, such as a device's `type`."""


for _name in _IN_PLACE_OPERATORS:
    setattr(
        _Value, f"__i{_name}__", functools.partialmethod(_Value._in_place, getattr(operator, f"i{_name}"))
    )


def _unpack(value: Any, count: int) -> tuple[Any, ...]:
    if len(items := tuple(value)) != count:
        raise ValueError(f"{'too many' if len(items) > count else 'not enough'} values to unpack")
    return items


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
        self.__require_torchs("__bool__", "__len__")
        return bool(self.__real)

    def __eq__(self, other: object) -> bool:
        self.__require_torchs("__eq__")
        return self is other

    def __hash__(self) -> int:
        self.__require_torchs("__hash__", "__eq__")
        return id(self)

    def __repr__(self) -> str:
        raise Untraceable("turns a module into text")

    def __len__(self) -> int:
        return len(self.__container())

    def __iter__(self) -> Iterator[Any]:
        return map(self.__tracer.admit_part, self.__container())

    def __getitem__(self, key: Any) -> Any:
        return self.__tracer.admit_part(self.__container()[key])

    def __container(self) -> Any:
        if not isinstance(self.__real, _CONTAINERS):
            raise Untraceable(f"uses a {type(self.__real).__name__} as a container")
        self.__require_torchs("__len__", "__iter__", "__getitem__", "__contains__")
        self.__tracer.check_unchanged(self.__real, "an item")
        return self.__real

    def __require_torchs(self, *methods: str) -> None:
        if not _inherits(type(self.__real), *methods):
            raise Untraceable(f"uses special methods of a {type(self.__real).__name__}")


def _inherits(kind: type, *methods: str) -> bool:
    """Whether each of these methods is missing, or is torch's or Python's own."""
    for name in methods:
        method = getattr(kind, name, None)
        is_own = method is None or isinstance(method, types.WrapperDescriptorType)
        if not is_own and not is_defined_in(method, "torch.nn."):
            return False
    return True


class _Globals(dict[str, Any]):
    def __init__(self, tracer: "Tracer", real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._tracer, self._real = tracer, real

    def __missing__(self, name: str) -> Any:
        return self._tracer.admit_variable(self._real, name, _read_global)


def _read_global(namespace: dict[str, Any], name: str) -> Any:
    return namespace[name] if name in namespace else getattr(builtins, name, MISSING)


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
        # One of those that may change anything, so that nothing can be read after it.
        self._meddler: nn.Module | None = None
        # One stand-in for each function and Python module, so that they compare as the real ones do.
        self._admitted: dict[int, tuple[Any, Any]] = {}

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
        kind = unfused_class(module)
        if not _inherits(kind, "__getattr__", "__getattribute__"):
            raise Untraceable("computes its attributes")
        return self._confine(self.guards.watch(kind, "forward"))(self.admit_part(module), *args, **kwargs)

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Traces into a module if it can, and otherwise records a call to it."""
        self.check_unchanged(None, f"a {type(module).__name__}")
        if module is self._modules[0]:
            raise Untraceable("calls itself")
        if type(module) not in (nn.Conv2d, nn.BatchNorm2d) and not self._is_timms(module, pads_same):
            if not all(
                isinstance(value, fx.Proxy) or is_constant(value) for value in [*args, *kwargs.values()]
            ):
                raise Untraceable(
                    f"passes a {type(module).__name__} something other than tensors and constants"
                )
            traced = len(self.graph.nodes)
            try:
                self.guards.watch(type(module), "__call__")
                if not _inherits(type(module), "__call__", "_call_impl"):
                    raise Untraceable("has a __call__ of its own")
                if self._is_timms(module, is_norm_act) and len(args) == 1 and not kwargs:
                    return self._norm_act(module, args[0])
                return self._forward(module, args, kwargs)
            except Exception:
                for node in reversed(list(self.graph.nodes)[traced:]):
                    self.graph.erase_node(node)
                self._opaque |= {id(part) for part in module.modules()}
                if not keeps_to_itself(module):
                    self._meddler = module
        return self.create_proxy(
            "call_function", call_layer, (self._list, self._index_of[id(module)], *args), kwargs
        )

    def _is_timms(self, module: nn.Module, recognises: Callable[[type], bool]) -> bool:
        kind = type(module)
        if not isinstance(module, nn.Conv2d | nn.BatchNorm2d):
            return False
        self.guards.watch(kind, "__call__")
        is_known = self.guards.watch(kind, recognises.__name__, lambda kind, _: recognises(kind))
        return is_known and _inherits(kind, "__call__", "_call_impl", "__getattr__", "__getattribute__")

    def _norm_act(self, module: nn.Module, x: Any) -> Any:
        x = self.create_proxy("call_function", call_norm, (self._list, self._index_of[id(module)], x), {})
        return self.read(module, "act")(self.read(module, "drop")(x))

    def check_unchanged(self, owner: Any, name: str) -> None:
        """Guards are checked before a call, so they miss what an untraced module changes during it."""
        if self._meddler is not None:
            raise Untraceable(f"uses {name} after a {type(self._meddler).__name__} that may have changed it")
        if id(owner) in self._opaque:
            raise Untraceable(f"reads {name} from a {type(owner).__name__} that it has called")

    def read(self, owner: Any, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if isinstance(owner, types.ModuleType):
            return self.admit_variable(owner, name)
        self.check_unchanged(owner, name)
        if not _inherits(type(owner), "__getattr__", "__getattribute__"):
            raise Untraceable(f"reads {name} from a {type(owner).__name__} that computes its attributes")
        stored = inspect.getattr_static(owner, name, MISSING)
        if type(stored) is property:
            return self._confine(self.guards.watch(type(owner), name).fget)(self.admit_part(owner))
        if hasattr(type(stored), "__get__") and type(stored) not in _FUNCTION_TYPES:
            raise Untraceable(f"uses the attribute {name}")
        if stored is MISSING and name in owner._modules:
            return self.admit_part(owner._modules[name])
        index, value = self._index_of[id(owner)], getattr(owner, name)
        if isinstance(value, torch.Tensor):
            self.guards.attributes[index, name] = A_TENSOR
            return self.create_proxy("call_function", _read_tensor, (self._list, index, name), {})
        if isinstance(value, types.MethodType) and value.__self__ is owner:
            self.guards.attributes[index, name] = value.__func__
            if (
                name == "children"
                and _inherits(type(owner), "children", "named_children")
                and not (vars(owner).keys() & {"children", "named_children"})
            ):
                return lambda: map(self.admit_part, value())
            return types.MethodType(self.admit(value.__func__, name), self.admit_part(owner))
        admitted = self.admit(value, f"the attribute {name}")
        self.guards.attributes[index, name] = value
        return admitted

    def _getattr(self, stand_in: Any, name: Any, *default: Any) -> Any:
        """Python's getattr, for the model's modules. That an attribute is missing is guarded too."""
        owners = [
            module for module, one in zip(self._modules, self._stand_ins, strict=True) if one is stand_in
        ]
        if not owners or type(name) is not str or name.startswith("__") or len(default) > 1:
            raise Untraceable("uses getattr on something other than its modules")
        owner = owners[0]
        self.check_unchanged(owner, name)
        is_missing = (
            _inherits(type(owner), "__getattr__", "__getattribute__")
            and inspect.getattr_static(owner, name, MISSING) is MISSING
            and not hasattr(owner, name)
        )
        if not (is_missing and default):
            return self.read(owner, name)
        self.guards.attributes[self._index_of[id(owner)], name] = MISSING
        return default[0]

    def admit_variable(
        self, owner: Any, name: str, read: Callable[[Any, str], Any] = getattr, label: str = ""
    ) -> Any:
        self.check_unchanged(None, label or name)
        if isinstance(owner, types.ModuleType):
            label = f"{owner.__name__}.{name}"
        admitted = self.admit(read(owner, name), label or name)
        self.guards.watch(owner, name, read)
        return admitted

    def admit_part(self, value: Any) -> Any:
        """A module that was reached from `self`. One from elsewhere would not be the same for a copy."""
        if id(value) in self._index_of:
            return self._stand_ins[self._index_of[id(value)]]
        return self.admit(value, "a slice of a container")

    def admit(self, value: Any, name: str) -> Any:
        """What the traced code gets in the place of `value`."""
        if is_constant(value) or id(value) in _functions_of_constants():
            return value
        if id(value) not in self._admitted:
            admitted: Any
            if id(value) in _functions_of_tensors():
                admitted = functools.partial(_record, value)
            elif value is getattr:
                admitted = self._getattr
            elif isinstance(value, types.ModuleType):
                admitted = _StandIn(self, value)
            elif isinstance(value, types.FunctionType):
                admitted = self._confine(value)
            elif isinstance(value, type) and issubclass(value, Exception):
                raise Untraceable(f"raises {name}")
            else:
                raise Untraceable(f"uses {name}")
            self._admitted[id(value)] = value, admitted
        return self._admitted[id(value)][1]

    def _confine(self, function: Any) -> Callable[..., Any]:
        """A copy of `function` that sees the outside world only through this tracer."""
        if not isinstance(function, types.FunctionType):
            raise Untraceable(f"calls a {type(function).__name__}")
        code = self.guards.watch(function, "__code__")
        tests_for_none = check_code(code)
        closure = tuple(
            types.CellType(self.admit_variable(cell, "cell_contents", label=name))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
        defaults = self.guards.watch(function, "__defaults__") or ()
        defaults = tuple(self.admit(value, "a mutable default") for value in defaults)
        copy = types.FunctionType(code, _Globals(self, function.__globals__), None, defaults, closure)
        keywords = function.__kwdefaults__ or {}
        copy.__kwdefaults__ = {key: self.admit_variable(keywords, key, dict.get) for key in keywords}

        def run(*args: Any, **kwargs: Any) -> Any:
            result = copy(*args, **kwargs)
            if tests_for_none and self._opaque:
                raise Untraceable("tests for None, which a module that it calls may return")
            return result

        return run


def _record(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Without a traced value among its arguments, torch would run the function now, and only now."""
    values: list[Any] = []
    fx.node.map_aggregate((args, kwargs), values.append)
    if not any(isinstance(value, fx.Proxy) for value in values):
        raise Untraceable(f"calls {function.__name__} without a tensor")
    if "out" in kwargs:
        raise Untraceable(f"calls {function.__name__} with out=")
    return function(*args, **kwargs)


@functools.cache
def _functions_of_tensors() -> dict[int, Any]:
    """Those of torch's own that hand a call on a traced value to the graph, by their id."""
    found = [one for group in torch.overrides.get_overridable_functions().values() for one in group]
    found += [F.relu_, F.leaky_relu_, F.elu_, torch.sigmoid_, torch.tanh_]  # that list has none in place
    found += [F.hardswish, F.hardsigmoid]  # nor these
    return {id(function): function for function in found if is_defined_in(function, "torch.")}


@functools.cache
def _functions_of_constants() -> frozenset[int]:
    """Those that depend on their arguments alone."""
    of_numbers = filter(callable, (value for name, value in vars(math).items() if name[0] != "_"))
    return frozenset(map(id, (*of_numbers, *_PURE_BUILTINS, torch.jit.is_scripting)))
