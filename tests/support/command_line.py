"""Runs the dcasefast command in this process."""

import pytest

from dcasefast.cli import main


def run_command(*arguments):
    """The command's exit status: 0, or its error message."""
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code
