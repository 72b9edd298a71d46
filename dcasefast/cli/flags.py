"""Spells the library's keywords as flags, for the messages that a command shows."""

import shlex
from collections.abc import Collection, Mapping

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
