"""What a task or a chain leaves beside its runs: results.json and the submissions."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from .._core.formats import Format
from .._core.outputs import OutputFolder
from ..inference.predictor import Predictor
from ..inference.scores import RecordingScores
from ..metrics import Report
from .task import DataSet, Task

FORMAT = Format("dcasefast-results", 1, fields={"task": str, "options": dict, "submissions": dict})
RESULTS_FILE, SUBMISSION_FOLDER = "results.json", "submission"


@dataclasses.dataclass(frozen=True)
class TaskResult:
    """A finished task or chain. It is also a path, so `load_model(train_task(...))` works.

    Attributes:
        run: Its folder.
        report: The figures on the held-out clips.
        submissions: The submission for each set, by the set's name.
        record: The content of results.json.
    """

    run: Path
    report: Report
    submissions: dict[str, Path]
    record: dict[str, Any] = dataclasses.field(repr=False)

    @classmethod
    def of(cls, folder: Path, record: dict[str, Any]) -> Self:
        submissions = {name: folder / path for name, path in record["submissions"].items()}
        return cls(folder, Report.from_dict(record["report"]), submissions, record)

    @property
    def metrics(self) -> dict[str, float]:
        return self.report.metrics

    def __fspath__(self) -> str:
        return str(self.run)


def read_results(folder: Path) -> dict[str, Any] | None:
    path = folder / RESULTS_FILE
    return FORMAT.read(path) if path.is_file() else None


def new_results(
    task: Task, options: dict[str, Any], data: DataSet, scored: int, remarks: dict[str, str], report: Report
) -> dict[str, Any]:
    """The content of results.json, as yet without submissions. `options` tell this job from others."""
    content = {
        "task": task.name,
        "options": options,
        "clips": {"scored": scored, "missing": data.missing},
        "remarks": remarks,
        "report": report.as_dict(),
        "submissions": {},
    }
    return FORMAT.wrap(content)


def write_results(folder: Path, record: dict[str, Any]) -> None:
    FORMAT.write(folder / RESULTS_FILE, record)


def write_submission(
    folder: Path, name: str, task: Task, data: DataSet, predictor: Predictor, clips: Sequence[RecordingScores]
) -> str:
    """Writes the submission for the set `name`, and returns its path from `folder`."""
    stem = f"{SUBMISSION_FOLDER}/{name}"
    with OutputFolder(folder).rewriting(stem, f"{stem}.csv", f"{stem}.tsv"):
        path = task.write(data, folder / stem, predictor, clips)
    return path.relative_to(folder).as_posix()


def remarks_of(clips: Sequence[RecordingScores]) -> dict[str, str]:
    return {clip.filename: clip.remark for clip in clips if clip.remark}
