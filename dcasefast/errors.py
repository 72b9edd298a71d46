"""The error that users can fix themselves."""


class InputError(ValueError):
    """A bad file or setting. The message is one line that names it and the cause."""
