"""What can be told about a forward method from its code, before it runs."""

import dis
import enum
import functools
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

# Instructions that act only on local values, or through the special methods that stand-ins define.
# They are those of Python 3.11 to 3.14.
_MODELLED = re.compile(
    r"LOAD_(CONST|SMALL_INT|COMMON_CONSTANT|ASSERTION_ERROR|FAST.*|GLOBAL|DEREF|CLOSURE|ATTR|METHOD)"
    r"|STORE_(FAST.*|SUBSCR|SLICE|DEREF)|DELETE_(FAST|SUBSCR)"
    r"|(BINARY|UNARY|BUILD|LIST|DICT|SET|MAP|UNPACK|JUMP|POP_JUMP|FORMAT|CALL|RETURN)_.*"
    r"|CALL|PRECALL|KW_NAMES|PUSH_NULL|POP_TOP|POP_ITER|COPY|SWAP|NOP|RESUME|NOT_TAKEN|TO_BOOL|CONVERT_VALUE"
    r"|COMPARE_OP|IS_OP|CONTAINS_OP|GET_ITER|FOR_ITER|END_FOR|YIELD_VALUE"
    r"|MAKE_FUNCTION|MAKE_CELL|COPY_FREE_VARS|RAISE_VARARGS|RERAISE"
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT_TYPES = (bool, int, float, str, type(None), torch.dtype)
# Their code knows nothing of the user's model but what it is given.
_LIBRARIES = sys.stdlib_module_names | {"dcasefast", "numpy", "torch", "torchaudio", "torchvision"}


class Untraceable(Exception):
    """The message says what the code does that a graph cannot be proved to repeat."""


def is_constant(value: Any) -> bool:
    return type(value) in _CONSTANT_TYPES or (type(value) is tuple and all(map(is_constant, value)))


def unfused_class(module: nn.Module) -> Any:
    return vars(type(module)).get("unfused_class", type(module))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code` and the functions, lambdas and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


@functools.lru_cache(1024)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(1024)
def check_code(code: types.CodeType) -> bool:
    """Refuses what stand-ins cannot see. Returns whether the code tests a variable for None."""
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Untraceable("uses a generator function")
    tests_for_none = False
    for part in _nested(code):
        steps = _instructions(part)
        if any(step.opname == "PUSH_EXC_INFO" for step in steps):
            raise Untraceable("has a try or with block")
        for index, step in enumerate(steps):
            _check_instruction(step, part)
            if step.opname == "IS_OP" or step.opname.endswith("_NONE"):
                tests_for_none |= _tests_a_variable(steps, index)
    return tests_for_none


def _check_instruction(step: dis.Instruction, code: types.CodeType) -> None:
    is_write = step.opname.startswith(("STORE_", "DELETE_", "IMPORT_"))
    if not _MODELLED.fullmatch(step.opname):
        raise Untraceable(f"sets or imports {step.argval}" if is_write else f"uses Python's {step.opname}")
    if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
        raise Untraceable(f"sets or imports {step.argval}")
    if step.opname in _ATTRIBUTE_LOADS and step.argval.startswith("__"):
        raise Untraceable(f"reads {step.argval}")


def _tests_a_variable(steps: list[dis.Instruction], index: int) -> bool:
    """Stand-ins have identities of their own, so `is` may only compare with None, or a flag with a bool."""
    other = None
    if steps[index].opname == "IS_OP":
        constant = steps[index - 1]
        if constant.opname != "LOAD_CONST" or steps[index].is_jump_target:
            raise Untraceable("compares two values by `is`")
        other, index = constant.argval, index - 1
    is_attribute = steps[index - 1].opname == "LOAD_ATTR" and not steps[index].is_jump_target
    if other is not None and not is_attribute:
        raise Untraceable("compares two values by `is`")
    return not is_attribute


@functools.lru_cache(1024)
def tested_attributes(code: types.CodeType) -> frozenset[str]:
    """The attributes that the code tests by `is`. On a stand-in for a tensor, that test would mislead."""
    steps = [step for step in _instructions(code) if step.opname != "LOAD_CONST"]
    return frozenset(
        before.argval
        for before, step in itertools.pairwise(steps)
        if before.opname == "LOAD_ATTR" and (step.opname == "IS_OP" or step.opname.endswith("_NONE"))
    )


class _Reach(NamedTuple):
    instructions: list[dis.Instruction]
    values: list[Any]  # the globals, closed-over variables, defaults and own attributes that it names


def _is_from_library(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        name = value.__globals__.get("__name__")
    elif isinstance(value, types.ModuleType):
        name = value.__name__
    else:
        name = getattr(value, "__module__", None)
    return str(name).partition(".")[0] in _LIBRARIES


def _reach(module: nn.Module) -> _Reach:
    """The user's code that a call to `module` can come to by name, short of its child modules."""
    reach, seen, classes = _Reach([], []), set(), unfused_class(module).__mro__

    def members(name: str) -> list[Any]:
        found = [vars(owner)[name] for owner in (module, *classes) if name in vars(owner)]
        return [one.fget if isinstance(one, property) else getattr(one, "__func__", one) for one in found]

    waiting = members("forward") + members("__call__") + members("_call_impl")
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, types.FunctionType):
            reach.values.append(value)
            if isinstance(value, list | tuple | set | dict):
                waiting += value.values() if isinstance(value, dict) else value
            continue
        # A library's decorator holds the user's function.
        waiting += [value.__wrapped__] if hasattr(value, "__wrapped__") else []
        if _is_from_library(value):
            continue
        waiting += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if name != "__class__" and cell != types.CellType():
                waiting.append(cell.cell_contents)
        for step in itertools.chain.from_iterable(map(_instructions, _nested(value.__code__))):
            reach.instructions.append(step)
            if step.opname == "LOAD_GLOBAL":
                waiting.append(value.__globals__.get(step.argval))
            elif step.opname in (*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR") and step.argval != "_modules":
                waiting += members(step.argval)
    return reach


def keeps_to_itself(module: nn.Module) -> bool:
    """Whether calling `module` can change no global, and no module but its own parts."""
    parts = list(module.modules())
    own = {id(one) for part in parts for one in (part, *unfused_class(part).__mro__)}
    for part in parts:
        reach = _reach(part)
        for step in reach.instructions:
            if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF", "IMPORT_NAME"):
                is_local = step.opname.endswith("DEREF") and _is_own_cell(step, reach)
                if not is_local:
                    return False
        if not all(id(value) in own or _is_inert(value) for value in reach.values):
            return False
    return True


def _is_own_cell(step: dis.Instruction, reach: _Reach) -> bool:
    return any(other.opname == "MAKE_CELL" and other.argval == step.argval for other in reach.instructions)


def _is_inert(value: Any) -> bool:
    """Whether nothing that a trace reads can be reached through it. `_reach` lists a container's items."""
    if type(value) in (*_CONSTANT_TYPES, list, tuple, set, dict, slice, range, torch.device, torch.Size):
        return True
    if isinstance(value, torch.Tensor | np.ndarray | np.generic | enum.Enum):
        return True
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return _is_from_library(value)
    return False


def asks_for_classes(module: nn.Module) -> bool:
    """Whether its forward method uses `type(...)` or `__class__` for more than a name in a message."""
    balance = 0
    for step in _reach(module).instructions:
        if (step.opname, step.argval) in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")):
            balance += 1
        elif (step.opname, step.argval) == ("LOAD_ATTR", "__name__"):
            balance -= 1
    return balance > 0
