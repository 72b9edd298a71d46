"""Commands under torchrun: rank 0 speaks for all, and an error is told once."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from .. import distributed

_SHARED_COMMANDS = ("extract", "train", "predict", "pseudo-label")
# When rank 0 meets the same error, torchrun ends the other ranks before they repeat it.
_SECONDS_FOR_THE_LEADER = 2.0


def _launched_rank() -> int:
    return int(os.environ.get("RANK", 0)) if "LOCAL_RANK" in os.environ else 0


@contextlib.contextmanager
def on_ranks(command: str) -> Iterator[None]:
    """The context of a command. One whose work cannot be shared is left to rank 0."""
    with contextlib.ExitStack() as stack:
        if command in _SHARED_COMMANDS:
            stack.enter_context(distributed.joined())
        elif _launched_rank():
            sys.exit()
        if not distributed.is_leader():
            nowhere = stack.enter_context(open(os.devnull, "w", errors="replace"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
        try:
            yield
        except SystemExit as end:  # how typer returns, even from success
            if not end.code:
                stack.close()
            elif not distributed.is_leader():
                time.sleep(_SECONDS_FOR_THE_LEADER)
            raise


def fail(message: str) -> NoReturn:
    """Ends the command with one line."""
    rank = _launched_rank()
    cause = " ".join(message.splitlines())
    line = f"error: rank {rank}: {cause}" if rank else f"error: {cause}"
    if rank:
        time.sleep(_SECONDS_FOR_THE_LEADER)
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun's own report comes last, and would otherwise give no cause.
        report = {"message": {"message": line, "extraInfo": {"timestamp": int(time.time())}}}
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps(report))
    sys.exit(line)
