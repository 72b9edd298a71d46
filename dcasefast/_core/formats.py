"""Stored JSON: each kind carries its name and a version, and older versions are migrated as they are read."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import DamagedFile, InputError
from .files import PathLike, write_json

Content = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Format:
    kind: str
    version: int
    # migrations[n] turns version n into n + 1. A version without one reads as the next does.
    migrations: Mapping[int, Callable[[Content], Content]] = dataclasses.field(default_factory=dict)
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # required ones, with their types

    def wrap(self, content: Mapping[str, Any]) -> Content:
        """`content`, after the format's name and current version."""
        envelope = {"format": self.kind, "version": self.version}
        return {**envelope, **content, **envelope}

    def write(self, path: PathLike, content: Mapping[str, Any]) -> None:
        write_json(path, self.wrap(content))

    def read(self, path: PathLike) -> Content:
        return self.parse(Path(path).read_bytes(), path)

    def parse(self, text: str | bytes, origin: PathLike) -> Content:
        """The object in `text`, migrated to the current version. Errors name `origin`."""
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DamagedFile(f"{origin} is damaged: {error}") from error
        if not isinstance(content, dict) or content.get("format") != self.kind:
            raise InputError(f"{origin} is not a {self.kind} file")
        if (found := content.get("version")) not in range(1, self.version + 1):
            raise InputError(
                f"{origin} has format version {found}, but this dcasefast reads up to {self.version}"
            )
        with interpreting(origin):
            for version in range(int(content["version"]), self.version):
                if version in self.migrations:
                    content = self.migrations[version](content)
            for name, kind in self.fields.items():
                if not isinstance(content[name], kind):
                    raise TypeError(f"the field {name!r} cannot be {content[name]!r:.40}")
        return self.wrap(content)


@contextlib.contextmanager
def interpreting(origin: PathLike) -> Iterator[None]:
    """Around code that makes objects of a file's content: a missing or impossible field names the file."""
    try:
        yield
    except KeyError as error:
        raise DamagedFile(f"{origin} lacks the field {error}") from error
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise DamagedFile(f"{origin}: {error}") from error
