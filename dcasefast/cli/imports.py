"""--import: the modules that register a user's models."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..errors import InputError

_Imports = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE", help="A module or .py file that registers a model of your own."),
]


def with_import_flag(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command)
    def importing(*arguments: Any, imports: list[str] | None = None, **keywords: Any) -> Any:
        for name in imports or ():
            import_users_module(name)
        return command(*arguments, **keywords)

    signature = inspect.signature(command)
    flag = inspect.Parameter("imports", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_Imports)
    vars(importing)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), flag])
    importing.__annotations__ = command.__annotations__ | {"imports": _Imports}
    return importing


def import_users_module(name: str) -> None:
    """A module is also looked for in the current folder. A file can import the files beside it."""
    folder, module, is_file = Path(), name, name.endswith(".py")
    if is_file:
        if not Path(name).is_file():
            raise InputError(f"--import {name}: no such file")
        folder, module = Path(name).parent, Path(name).stem
    if not all(module.split(".")):
        raise InputError(f"--import takes a module's name or a .py file, got {name!r}")
    sys.path.insert(0, str(folder.resolve()))
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"--import {name}: {error}") from error
    if is_file and Path(getattr(imported, "__file__", None) or "").resolve() != Path(name).resolve():
        raise InputError(
            f"--import {name}: Python already has another module called {module}; rename the file"
        )
