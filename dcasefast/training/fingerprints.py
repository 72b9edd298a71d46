"""Tells a user's function or module from another, alike in every process, without storing its code."""

import argparse
import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, PurePath, np.generic, torch.dtype)
_DEEPEST = 24


def fingerprint(function: Callable[..., Any]) -> str:
    """Its name, and a digest of its code and of the values that it holds or names.

    Installed libraries' functions and classes count by their names alone.
    """
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    named: Any = inner if hasattr(inner, "__name__") else type(inner)
    digest = hashlib.sha256()
    for part in _Walk().parts(function, 0):
        digest.update(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
        digest.update(b"\0")
    return f"{named.__name__} ({digest.hexdigest()[:12]})"


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # holding each value keeps its id from being reused

    def parts(self, value: Any, depth: int) -> Iterator[str | bytes]:
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, torch.Tensor):
            yield f"{value.dtype}{tuple(value.shape)}"
            yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield f"{value.dtype}{value.shape}"
            yield value.tobytes()
        elif isinstance(value, set | frozenset):
            yield from sorted(repr(member) for member in value if isinstance(member, _PLAIN))
        elif depth < _DEEPEST and (isinstance(value, tuple) or id(value) not in self._seen):
            self._seen[id(value)] = value
            has_name = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
            yield value.__name__ if has_name else type(value).__name__
            for member in self._members(value):
                yield from self.parts(member, depth + 1)

    def _members(self, value: Any) -> list[Any]:
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, types.FunctionType):
            if hasattr(value, "__wrapped__"):
                return [value.__wrapped__]
            return _held_by(value) if _is_users(value.__module__) else []
        if isinstance(value, type):
            if not _is_users(value.__module__):
                return []
            own = [item for item in vars(value).items() if item[0][:2] != "__" or item[0] == "__call__"]
            return [*value.__bases__, *own]
        is_settings = dataclasses.is_dataclass(value) or isinstance(
            value, argparse.Namespace | types.SimpleNamespace
        )
        if is_settings or callable(value) or _is_users(type(value).__module__):
            return [type(value), getattr(value, "__dict__", None)]
        return []


def _is_users(name: str | None) -> bool:
    """Whether this module is neither Python's, nor ours, nor an installed library's."""
    package = str(name).partition(".")[0]
    if package in sys.stdlib_module_names or package == "dcasefast":
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return not {"site-packages", "dist-packages"} & set(PurePath(path).parts)


def _held_by(function: types.FunctionType) -> list[Any]:
    values: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    for name in _global_names(function.__code__):
        values.append(value := function.__globals__.get(name))
        if inspect.ismodule(value) and _is_users(value.__name__):
            values += [vars(value).get(attribute) for attribute in function.__code__.co_names]
    return values


def _global_names(code: types.CodeType) -> Iterator[str]:
    """With those of the functions and comprehensions inside it."""
    yield from (one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
