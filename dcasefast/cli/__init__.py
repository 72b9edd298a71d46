"""The `dcasefast` command. Each subcommand imports torch only when it runs, so that help comes at once."""

import functools
import io
import sys
from typing import Annotated, Any

import typer

from .. import __version__
from ..errors import InputError, spelling_options
from .bench import bench
from .check import check
from .decode import decode, export_scores
from .demo import demo
from .doctor import doctor
from .evaluate import evaluate
from .export import export
from .extract import extract
from .flags import as_flag
from .imports import with_import_flag
from .predict import predict
from .pretrained import embed, import_panns
from .pseudo_label import pseudo_label
from .ranks import fail, on_ranks
from .report import report
from .review import review
from .show import plain_warnings
from .tasks import compare, import_kong, recipes
from .train import train
from .tune import tune

_WITH_MODELS = (train, tune, predict, embed, pseudo_label, report, export, compare, bench)

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    demo,
    check,
    extract,
    train,
    tune,
    predict,
    decode,
    export_scores,
    review,
    embed,
    pseudo_label,
    evaluate,
    report,
    export,
    recipes,
    compare,
    import_kong,
    import_panns,
    doctor,
    bench,
):
    app.command()(with_import_flag(command) if command in _WITH_MODELS else command)


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fast audio features, sound classifiers and sound event detectors."""
    group: Any = context.command
    command = group.commands[context.invoked_subcommand]
    flags = {flag for parameter in command.params for flag in parameter.opts}
    context.with_resource(spelling_options(functools.partial(as_flag, command_flags=flags)))


def main(arguments: list[str] | None = None) -> None:
    """Runs a command. What a user can put right ends it with one line and no traceback."""
    words = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with on_ranks(words[0] if words else ""), plain_warnings():
            app(words, prog_name="dcasefast")
    except InputError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (MemoryError, RuntimeError) as error:
        # torch's allocators raise RuntimeError.
        if not isinstance(error, MemoryError) and "allocate" not in str(error):
            raise
        fail(f"out of memory; try a smaller batch or shorter crops ({str(error).partition(chr(10))[0]:.200})")
