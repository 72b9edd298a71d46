"""The run folder while it is being trained: whose it is, and what may be resumed in it."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import distributed
from .._core.formats import Format
from .._core.outputs import OutputExists, OutputFolder, State
from ..data.leaks import CLIPS_FILE, clips_of_runs
from ..models.run import SETTINGS_FILE, WEIGHTS_FILE
from . import migrations
from .sources import History

RECORD = Format(
    "dcasefast-training",
    3,
    migrations={1: migrations.record_from_1, 2: migrations.record_from_2},
    fields={"recipe": dict, "decided": list, "data": dict},
)
RECORD_FILE = "training.json"
FEATURES_FOLDER = ".features"  # it is deleted, so it has a name that no user would pick


class TrainingFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / RECORD_FILE
        self.checkpoint = path / "checkpoint.safetensors"
        self.features = path / FEATURES_FOLDER
        self.curves = path / "curves.png"
        self.validation_labels = path / "validation.tsv"
        self.results = self.curves.name, self.validation_labels.name, CLIPS_FILE, WEIGHTS_FILE
        self.output = OutputFolder(path, RECORD_FILE, last=SETTINGS_FILE)

    def read_record(self) -> dict[str, Any]:
        return RECORD.read(self.record_file)

    def record_of_work(self) -> dict[str, Any] | None:
        """The record of the run that is finished here or has a checkpoint, if there is one."""
        state = self.output.check()
        if state is State.FINISHED or (state is State.RESUMABLE and self.checkpoint.exists()):
            return self.read_record()
        return None

    def history(self, init: str | None) -> History:
        """What the work here, and the run that it starts from, say about the split."""
        record = self.record_of_work()
        began_with_old_split = record is not None and record.get("old_split", False)
        return History(record is not None, began_with_old_split, clips_of_runs([Path(init)] if init else []))

    def decided_settings(self) -> dict[str, Any]:
        """The values that rules gave when the work here began. It keeps them, even if the rules change."""
        if (record := self.record_of_work()) is None:
            return {}
        values = record["recipe"] | record["recipe"]["front_end"]
        return {name: values[name] for name in record["decided"] if name in values}

    @contextlib.contextmanager
    def claim(self, job: dict[str, Any]) -> Iterator[State]:
        """Holds the folder for `job`, a plan and its data. Work for any other job is never touched."""
        with claimed_by_ranks(self.output) as state:
            distributed.on_leader(lambda: self._take_over(job))
            yield state

    def _take_over(self, job: dict[str, Any]) -> None:
        if (record := self.record_of_work()) is None:
            if not self.record_file.exists() or _difference(self.read_record(), job):
                self.tidy()
            RECORD.write(self.record_file, job)
        elif difference := _difference(record, job):
            raise OutputExists(f"{self.path} holds a run with {difference}", "choose another folder")
        if self.output.check() is not State.FINISHED:
            self.output.check_own(*self.results)

    def tidy(self) -> None:
        """Removes what only an unfinished run needs."""
        shutil.rmtree(self.features, ignore_errors=True)
        for path in (self.checkpoint, *self.path.glob(".partial-*")):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def claimed_by_ranks(folder: OutputFolder) -> Iterator[State]:
    """Every rank enters, and the first holds the folder."""
    with contextlib.ExitStack() as held:
        yield distributed.on_leader(lambda: held.enter_context(folder.claim("training")))


def _difference(stored: dict[str, Any], job: dict[str, Any]) -> str | None:
    for name, value in json.loads(json.dumps(job["recipe"])).items():
        theirs = stored["recipe"].get(name)
        both_left_it_open = theirs is None and name in job["decided"]
        if theirs != value and not both_left_it_open:
            return "another front end" if name == "front_end" else f"{name} {theirs}, not {value}"
    for name in ("loss", "transform"):
        if stored.get(name) != job.get(name):
            return f"{name} {stored.get(name)}, not {job.get(name)}"
    if stored.get("start") != job.get("start"):
        return "other weights to start from"
    return None if stored["data"] == job["data"] else "other audio, labels or validation fold"
