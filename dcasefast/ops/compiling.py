"""Two of torch.compile's helpers, without importing the compiler: that takes as long as importing torch."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def assume_constant_result(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which sets this mark and no more."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def guard_scalar(value: Any) -> Any:
    """The plain value of a number that may be symbolic. None is, until their module has been imported."""
    shapes = sys.modules.get("torch.fx.experimental.symbolic_shapes")
    return value if shapes is None else shapes.guard_scalar(value)
