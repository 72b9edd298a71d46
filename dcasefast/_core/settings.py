"""Settings, each declared once as a dataclass field. Checks, flags and the manual's table follow."""

import dataclasses
import difflib
import math
import numbers
import os
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ..errors import InputError

_KEY = "setting"


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str
    kind: type  # of a value that is not None
    default: Any
    help: str
    within: tuple[float, float] = (-math.inf, math.inf)
    above: float = -math.inf
    choices: Sequence[Any] = ()
    convert: Callable[[Any], Any] | None = None  # checks a value that is no number, choice or text
    default_text: str = ""  # where the default is a rule
    flag: bool = False  # commands have a flag for it; any other is given with --set

    def checked(self, value: Any) -> Any:
        """`value` as the plain Python type that the setting is stored in."""
        if value is None and self.default is None:
            return None
        if self.convert:
            return self.convert(value)
        if self.kind is bool:
            return self._one_of((True, False), value)
        if self.choices:
            return self._one_of(self.choices, value)
        if self.kind in (int, float):
            return self._number(value)
        if not isinstance(value, str | os.PathLike):
            raise InputError(f"{self.name} must be text, got {value!r}")
        return os.fspath(value)

    def _one_of(self, choices: Sequence[Any], value: Any) -> Any:
        is_true_for_one = isinstance(value, bool) and self.kind is not bool
        if value not in choices or is_true_for_one:
            raise InputError(f"{self.name} must be one of {', '.join(map(str, choices))}, got {value!r}")
        return choices[choices.index(value)]

    def _number(self, value: Any) -> Any:
        lowest, highest = self.within
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            number: Any = value
            is_inside = lowest <= number <= highest and self.above < number < math.inf
            if is_inside and (self.kind is float or number == int(number)):
                return self.kind(number)
        kind = "a whole number" if self.kind is int else "a number"
        raise InputError(f"{self.name} must be {kind} {self.limits}".rstrip() + f", got {value!r}")

    @property
    def limits(self) -> str:
        """A number's range in words, or nothing if it has none."""
        lowest, highest = self.within
        if math.isfinite(self.above):
            return f"above {self.above}" + (f" and at most {highest}" if math.isfinite(highest) else "")
        if math.isfinite(highest):
            return f"from {lowest} to {highest}"
        return f"from {lowest} up" if math.isfinite(lowest) else ""


def setting(default: Any, help: str, **rules: Any) -> Any:
    """A dataclass field that is a setting. `rules` are further fields of `Setting`."""
    return dataclasses.field(default=default, metadata={_KEY: {"help": help, **rules}})


_DECLARED: dict[type, dict[str, Setting]] = {}


def settings_of(owner: type) -> dict[str, Setting]:
    """The settings that a dataclass declares or inherits, by name."""
    if owner not in _DECLARED:
        _DECLARED[owner] = {
            field.name: Setting(field.name, _first_type(field.type), field.default, **field.metadata[_KEY])
            for field in dataclasses.fields(owner)
            if _KEY in field.metadata
        }
    return _DECLARED[owner]


def _first_type(annotation: Any) -> type:
    """`int` for `int | None`."""
    return (typing.get_args(annotation) or [annotation])[0]


def check_settings(owner: Any) -> None:
    """For a frozen dataclass's `__post_init__`: refuses a bad value, and gives the rest their plain type."""
    for name, declared in settings_of(type(owner)).items():
        object.__setattr__(owner, name, declared.checked(getattr(owner, name)))


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1, 0.75)
            hint = f"did you mean {near[0]!r}?" if near else f"they are {', '.join(known)}"
            raise InputError(f"{name!r} is not a setting; {hint}")
