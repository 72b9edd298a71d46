"""Runs a Python program with its audio libraries patched."""

import os
import sys
import tempfile

from . import usage
from .patching import patch

HELP = """\
usage: python -m dcasefast.compat [--report] (SCRIPT | -m MODULE | -c CODE) [ARGS ...]

Runs a Python program, unedited, with librosa, torchaudio, torchlibrosa and transformers
sped up in it and in the Python processes that it starts.

  --report  when it ends, list which calls ran on dcasefast's kernels, which went to the
            original library, and why"""


def main() -> None:
    program = sys.argv[1:]
    # What stands between `python` and `-m dcasefast.compat`, such as -u.
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(program)]
    interpreter_options = before[:-2] if before[-2:-1] == ["-m"] else []
    wants_report = program[:1] == ["--report"]
    if wants_report:
        program = program[1:]
    if program[:1] in (["-h"], ["--help"]):
        print(HELP)
        return
    if not program or program[0].startswith("--"):
        print(HELP, file=sys.stderr)
        sys.exit(2)
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("dcasefast: -E, -I and -S keep Python from patching a program; call compat.patch() in it")
    if wants_report:
        os.environ[usage.FOLDER_VARIABLE] = tempfile.mkdtemp(prefix=usage.folder_prefix())
    patch()
    # A new interpreter in this process leaves the program's __main__, tracebacks and signals as usual.
    os.execv(sys.executable, [sys.executable, *interpreter_options, *program])


if __name__ == "__main__":
    main()
