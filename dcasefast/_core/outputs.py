"""Where results may go: a folder or file is new, or ours, and one process at a time writes to it."""

import contextlib
import enum
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..errors import DamagedFile, InputError, option
from .files import PathLike, file_checksum
from .formats import Content, Format

# A regular file, since a lock on a directory does not hold between NFS clients.
LOCK_FILE = ".dcasefast.lock"
LEDGER_FILE = ".dcasefast-files.json"
_LEDGER = Format("dcasefast-files", 1, fields={"checksums": dict, "writing": list})


class OutputExists(InputError):
    """Writing would replace something. A caller with other options catches it, and gives its own remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


class OutputInUse(InputError):
    """Another process holds the folder."""


def or_overwrite(place: str) -> str:
    """The remedy for results that `overwrite` would replace. `place` is "file" or "folder"."""
    return f"choose another {place}, or pass {option('overwrite', True)}"


class State(enum.Enum):
    FRESH = enum.auto()
    RESUMABLE = enum.auto()
    FINISHED = enum.auto()


class OutputFolder:
    """A folder for one job's results.

    It is ours if it holds one of the `markers`, which are relative paths. Otherwise it must be new or empty,
    and hidden files, such as .DS_Store, never count. The job is finished once it holds `last`.
    """

    def __init__(self, path: PathLike, *markers: str, last: str | None = None) -> None:
        self.path, self._markers, self._last = Path(path), markers, last

    def check(self) -> State:
        """Refuses a folder that holds someone else's files. Nothing is made or locked."""
        # Listed first: a job that starts here meanwhile writes its marker before anything else.
        is_empty = not self.path.is_dir() or all(name.startswith(".") for name in os.listdir(self.path))
        self._refuse_a_file()
        if any((self.path / marker).exists() for marker in self._markers):
            if self._last and (self.path / self._last).exists():
                return State.FINISHED
            return State.RESUMABLE
        if not is_empty:
            raise OutputExists(f"{self.path} holds other files", "choose a new or empty folder")
        return State.FRESH

    @contextlib.contextmanager
    def claim(self, activity: str) -> Iterator[State]:
        """`check` and `lock`. A first marker that is hidden is made here; any other is the job's to write."""
        self.check()  # so that a folder that is refused gets no lock file
        with self.lock(activity):
            state = self.check()
            if self._markers and self._markers[0].startswith("."):
                (self.path / self._markers[0]).touch()
            if self._markers and state is State.FRESH:
                _LEDGER.write(self.path / LEDGER_FILE, {"checksums": {}, "writing": []})
            yield state

    def check_own(self, *names: str) -> None:
        """Refuses any file at or below these relative paths that is not as `rewriting` left it."""
        if (ledger := self._ledger()) is None:
            return
        for filename in self._files(name for name in names if name not in ledger["writing"]):
            if filename not in ledger["checksums"]:
                raise not_ours(self.path / filename)
            if file_checksum(self.path / filename) != ledger["checksums"][filename]:
                raise edited(self.path / filename)

    @contextlib.contextmanager
    def rewriting(self, *names: str) -> Iterator[None]:
        """Around code that writes or deletes these files or subfolders, in a folder that it has claimed."""
        self.check_own(*names)
        self._note(names, is_writing=True)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # on a full disk they stay marked as being written
                self._note(names, is_writing=False)

    def _note(self, names: tuple[str, ...], is_writing: bool) -> None:
        if (ledger := self._ledger()) is None:
            return
        ledger["writing"] = [name for name in ledger["writing"] if name not in names]
        if is_writing:
            ledger["writing"] += names
        else:
            ledger["checksums"] |= {name: file_checksum(self.path / name) for name in self._files(names)}
        _LEDGER.write(self.path / LEDGER_FILE, ledger)

    def _ledger(self) -> Content | None:
        """None for a folder that version 0.2.1 began, where the marker alone tells whose the files are."""
        path = self.path / LEDGER_FILE
        try:
            return _LEDGER.read(path) if path.exists() else None
        except DamagedFile:
            return {"checksums": {}, "writing": []}

    def _files(self, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            for path in (self.path / name, *sorted((self.path / name).rglob("*"))):
                relative = path.relative_to(self.path)
                if path.is_file() and not any(part.startswith(".") for part in relative.parts):
                    yield relative.as_posix()

    @contextlib.contextmanager
    def lock(self, activity: str, name: str = LOCK_FILE, wait: bool = False) -> Iterator[None]:
        """Makes the folder, whoever's it is, and holds it. A killed process leaves no lock held."""
        import filelock  # it would add a tenth to the time of importing the package

        self.make()
        held = filelock.FileLock(self.path / name, thread_local=False)
        try:
            held.acquire(blocking=wait)
        except filelock.Timeout:
            raise OutputInUse(f"another process is {activity} in {self.path}") from None
        try:
            yield
        finally:
            held.release()

    def make(self) -> None:
        self._refuse_a_file()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {self.path}: {error.strerror}") from error

    def _refuse_a_file(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, but the output must be a folder")


def check_output_file(
    path: PathLike, overwrite: bool | None = None, is_ours: Callable[[Path], bool] | None = None
) -> None:
    """Refuses to replace a file without `overwrite`, which is None where the caller has no such option.

    With `is_ours`, a file that fails that test is never replaced.
    """
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file")
    if not path.exists():
        return
    if is_ours and path.stat().st_size and not is_ours(path):
        raise not_ours(path)
    if overwrite is None:
        raise OutputExists(f"{path} exists", "choose another file")
    if not overwrite:
        raise OutputExists(f"{path} exists", or_overwrite("file"))


def not_ours(path: PathLike) -> OutputExists:
    return OutputExists(
        f"{path} exists, and this command did not write it, so it is never replaced",
        "move it away, or write somewhere else",
    )


def edited(path: PathLike) -> OutputExists:
    return OutputExists(
        f"{path} was edited or replaced since it was written", "move it away, or choose another folder"
    )
