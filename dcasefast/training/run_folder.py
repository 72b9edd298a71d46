"""The run folder while it is being trained: whose it is, and what may be resumed in it."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import distributed
from .._core.files import locked_folder, parse_versioned, write_json
from ..data.clips import ClipTable
from ..data.leaks import KnownClips
from ..data.store.workers import digest as file_digest
from ..errors import InputError
from ..models.run import SETTINGS_FILE
from .recipe import Recipe

FORMAT, VERSION = "dcasefast-training", 2
_ROWS_AT_ONCE = 1 << 14


class TrainingFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "training.json"
        self.checkpoint = path / "checkpoint.safetensors"
        self.features = path / ".features"  # it is deleted, so it has a name that no user would pick
        self.curves = path / "curves.png"
        self.validation_labels = path / "validation.tsv"

    @property
    def finished(self) -> bool:
        return (self.path / SETTINGS_FILE).exists()

    @property
    def has_work(self) -> bool:
        return self.finished or self.checkpoint.exists()

    def read_record(self) -> dict[str, Any]:
        record = parse_versioned(self.record_file.read_bytes(), self.record_file, FORMAT, VERSION)
        # The default of each setting that version 1 lacks is what was done without it.
        return record | {"recipe": Recipe().to_dict() | record.get("recipe", {})}

    def write_record(self, **fields: Any) -> None:
        write_json(self.record_file, {"format": FORMAT, "version": VERSION, **fields})

    @contextlib.contextmanager
    def claim(self, job: dict[str, Any]) -> Iterator[None]:
        """Holds the folder for `job`, a recipe and its data. Work for any other job is never touched."""
        with contextlib.ExitStack() as stack:
            distributed.on_leader(lambda: stack.enter_context(locked_folder(self.path, "training")))
            distributed.on_leader(lambda: self._take_over(job))
            yield

    def _take_over(self, job: dict[str, Any]) -> None:
        if not self.record_file.exists():
            if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise InputError(f"{self.path} holds other files; choose a new or empty folder")
            self.tidy()
            self.write_record(**job)
        elif difference := _difference(self.read_record(), json.loads(json.dumps(job))):
            if self.has_work:
                raise InputError(f"{self.path} holds a run with {difference}; choose another folder")
            self.tidy()
            self.write_record(**job)

    def tidy(self) -> None:
        """Removes what only an unfinished run needs."""
        shutil.rmtree(self.features, ignore_errors=True)
        for path in (self.checkpoint, *self.path.glob(".partial-*")):
            path.unlink(missing_ok=True)


def _difference(stored: dict[str, Any], job: dict[str, Any]) -> str | None:
    for name, value in job["recipe"].items():
        if (theirs := stored["recipe"][name]) != value:
            return "another front end" if name == "front_end" else f"{name} {theirs}, not {value}"
    if stored.get("start") != job.get("start"):
        return "other weights to start from"
    return None if stored.get("data") == job["data"] else "other audio, labels or validation fold"


def fingerprint(root: Path, table: ClipTable, known: KnownClips | None = None) -> str:
    """Tells data sets apart by their names, labels, sizes and a sample of each file; copies are equal.

    The files that are `known` need not be read again.
    """
    digest = hashlib.sha256(json.dumps([table.filenames, table.classes]).encode())
    for column in (table.targets, *(table.events or ()), table.directions):
        if column is not None:
            for first in range(0, len(column), _ROWS_AT_ONCE):
                digest.update(column[first : first + _ROWS_AT_ONCE].astype("<f8").tobytes())
    folder = os.path.realpath(root)
    labelled, held_out = (known.labelled, known.held_out) if known and known.root == folder else ({}, {})
    for name in table.filenames:
        sample = labelled.get(name) or held_out.get(name) or file_digest(os.path.join(folder, name))
        if sample >= 0:  # otherwise reading its audio will say what is wrong
            digest.update(sample.to_bytes(4))
    return digest.hexdigest()
