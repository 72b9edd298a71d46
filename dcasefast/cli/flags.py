"""Flags from the library's settings and keywords: in a command's signature, and in its messages."""

import functools
import inspect
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any

from typer import Option

from .._core.settings import Setting

Command = Callable[..., None]

# Keywords whose flag has another name.
_FLAGS = {"columns": "--column", "extra_classes": "--extra-class", "sed_eval": "--official"}


def as_flag(keyword: str, value: object, command_flags: Collection[str]) -> str:
    """What has no flag of its own among `command_flags` is given with --set, if the command has that."""
    flag = _FLAGS.get(keyword, "--" + keyword.replace("_", "-"))
    if flag not in command_flags and "--set" in command_flags:
        if value is None:
            return keyword
        return f"--set {shlex.quote(f'{keyword}={value}')}"
    if value is None or value is True:
        return flag
    if value is False:
        return "--no-" + flag.removeprefix("--")
    if isinstance(value, Mapping):
        return " ".join(f"{flag} {shlex.quote(f'{key}={text}')}" for key, text in value.items())
    return f"{flag} {shlex.quote(str(value))}"


def with_setting_flags(settings: Iterable[Setting]) -> Callable[[Command], Command]:
    """Gives a command the flags of these settings. Those that are given arrive as its `**settings`."""
    flags = {one.name: _parameter(one) for one in settings if one.flag}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            command(
                **{name: value for name, value in values.items() if name not in flags or value is not None}
            )

        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *flags.values()]
        vars(with_flags)["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def _parameter(setting: Setting) -> inspect.Parameter:
    text = setting.help
    if setting.choices:
        text += f" One of {', '.join(map(str, setting.choices))}."
    if setting.default_text or setting.default is not None:
        text += f"  [default: {setting.default_text or str(setting.default).lower()}]"
    annotation = Annotated[setting.kind | None, Option(help=text)]  # type: ignore[name-defined]
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
