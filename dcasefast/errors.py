"""The error that users can fix themselves."""


class InputError(ValueError):
    """A bad file or setting. The message is one line that names it and the cause."""


class InputWarning(UserWarning):
    """Something in the user's data that is probably a mistake, but does not stop the job."""
