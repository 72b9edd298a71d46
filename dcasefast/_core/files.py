"""Stored files: telling them apart, and replacing them atomically."""

import contextlib
import errno
import functools
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

PathLike = str | os.PathLike[str]
_SAMPLED_BYTES = 4096


def as_paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    """For an argument that takes one path or several."""
    return [Path(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]


def sampled_digest(path: PathLike) -> int:
    """A checksum of a file's size and of three pieces of it, since any one of them may be silence."""
    # Few system calls, as each makes a thread queue for the GIL; and no waiting for a pipe's writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size = os.fstat(descriptor).st_size
        pieces = [os.pread(descriptor, _SAMPLED_BYTES, start) for start in (0, size // 4, size // 2)]
    finally:
        os.close(descriptor)
    return functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, zlib.crc32(size.to_bytes(8)))


def file_checksum(path: Path, start: int = 0) -> int:
    """The CRC-32 of a file from byte `start` on, or -1 if there is no such file."""
    checksum = 0
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while piece := file.read(1 << 18):
                checksum = zlib.crc32(piece, checksum)
    except FileNotFoundError:
        return -1
    return checksum


def whole_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _replacing(path: Path, tag: str, durable: bool) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{tag}")
    try:
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException as error:
        partial.unlink(missing_ok=True)
        if isinstance(error, OSError) and _is_about(error, partial):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise


def _is_about(error: OSError, partial: Path) -> bool:
    """A failed write names no file, and a failed open or rename the hidden one."""
    if error.filename is None:
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
    return str(error.filename) == str(partial)


def atomic_path(path: PathLike, durable: bool = True) -> contextlib.AbstractContextManager[Path]:
    """A hidden path to write to, with the same suffix. It replaces `path` if the block ends without error.

    Without `durable` the file survives a killed process, but perhaps not a power cut.
    """
    return _replacing(Path(path), os.urandom(8).hex() + Path(path).suffix, durable)


@contextlib.contextmanager
def atomic_write(
    path: PathLike, mode: str = "wb", durable: bool = True, sole_writer: bool = False
) -> Iterator[IO[Any]]:
    """`atomic_path`, opened. Text is UTF-8, and its line ends are written as given.

    The `sole_writer` of a path reuses the hidden file that a killed run left behind.
    """
    tag = hashlib.sha256(os.fsencode(Path(path).name)).digest() if sole_writer else os.urandom(8)
    text: dict[str, Any] = (
        {} if "b" in mode else {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    )
    with _replacing(Path(path), tag[:8].hex(), durable) as partial, partial.open(mode, **text) as file:
        yield file


def write_json(path: PathLike, content: Any) -> None:
    with atomic_write(path, "w") as file:
        json.dump(content, file, indent=2)
        file.write("\n")
