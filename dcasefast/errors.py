"""The errors that users can fix themselves, and how their messages name an option."""

import contextlib
import warnings
from collections.abc import Callable, Iterator


class InputError(ValueError):
    """A bad file or setting. The message is one line that names it and the cause."""


class DamagedFile(InputError):
    """A file that dcasefast wrote is cut short, has changed since, or holds values that cannot be."""


class NotFinite(InputError):
    """A model's weights, statistics or scores hold NaN or infinity."""


class UnknownModel(InputError):
    """No model is registered under a name."""


class InputWarning(UserWarning):
    """Something in the user's data that is probably a mistake, but does not stop the job."""


def warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=3)


Spelling = Callable[[str, object], str]


def _as_keyword(keyword: str, value: object) -> str:
    if value is None:
        return keyword
    return f"{keyword}={value!r}"


# Not a context variable: the threads of a command raise errors too.
_spelling: Spelling = _as_keyword


def option(keyword: str, value: object = None) -> str:
    """An option as the caller would write it: `overwrite=True` in Python, `--overwrite` in a command."""
    return _spelling(keyword, value)


@contextlib.contextmanager
def spelling_options(spelling: Spelling) -> Iterator[None]:
    """Within the block, `option` gives what `spelling` makes of a keyword and its value."""
    global _spelling
    before, _spelling = _spelling, spelling
    try:
        yield
    finally:
        _spelling = before
