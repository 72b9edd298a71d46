"""The Python values that a traced graph depends on, which are checked before each call."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .bytecode import is_constant

A_TENSOR, MISSING = object(), object()


class Guards:
    """What a trace has read. Modules go by their position in a list, so that copies of a model share it."""

    def __init__(self) -> None:
        self.attributes: dict[tuple[int, str], Any] = {}
        self._variables: dict[tuple[int, str], tuple[Callable[[Any, str], Any], Any, str, Any]] = {}

    def watch(self, owner: Any, name: str, read: Callable[[Any, str], Any] = getattr) -> Any:
        """Returns read(owner, name), and from now on requires it to stay the same."""
        value = read(owner, name)
        self._variables[id(owner), name] = read, owner, name, value
        return value

    def hold(self, modules: Sequence[nn.Module]) -> bool:
        try:
            for read, owner, name, expected in self._variables.values():
                value = read(owner, name)
                if value is not expected and not _is_same_constant(value, expected):
                    return False
        except (AttributeError, ValueError):  # a deleted attribute, or an emptied cell
            return False
        for (index, name), expected in self.attributes.items():
            value = getattr(modules[index], name, MISSING)
            if value is not expected and not _is_alike(value, expected, modules[index]):
                return False
        return True


def _is_alike(value: Any, expected: Any, owner: nn.Module) -> bool:
    if expected is A_TENSOR:
        return isinstance(value, torch.Tensor)
    if isinstance(value, types.MethodType):
        return value.__func__ is expected and value.__self__ is owner
    return _is_same_constant(value, expected)


def _is_same_constant(value: Any, expected: Any) -> bool:
    return is_constant(value) and is_constant(expected) and repr(value) == repr(expected)
