"""What keeps labels that can each be read from training a model together. `train` and `check` share it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from ..clips import ClipTable
from ..problems import Problem
from .cells import label_key


def conflicts(tables: Mapping[Path, ClipTable]) -> Iterator[Problem]:
    """Classes that two sources spell differently, and recordings that two sources of one kind annotate."""
    spellings: dict[str, tuple[str, Path]] = {}
    sources: dict[tuple[str, bool], Path] = {}
    for path, table in tables.items():
        for name in table.classes:
            other, where = spellings.setdefault(label_key(name), (name, path))
            if other != name and where != path:
                cause = f"{name!r} is spelled {other!r} in {where}; use one spelling"
                yield Problem("class name", path, None, cause)
        for name, is_annotated in zip(table.filenames, table.annotated.tolist(), strict=True):
            if is_annotated and (where := sources.setdefault((name, table.events is None), path)) != path:
                cause = f"{name!r} is labelled in {where} and in {path}; keep one"
                yield Problem("two sources", path, None, cause)


def has_nothing_to_learn(training: ClipTable) -> bool:
    """Whether every clip has the same tags."""
    return training.events is None and bool((training.targets == training.targets[0]).all())
