"""Scoring that survives being killed, and that ranks can share: each finished group of files is kept on disk.

A group's result depends only on the model, the decoding and its own files, and its name is a digest of
those. So whichever process finds it may use it, and a resumed job ends with the bits of an unbroken one.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from ... import distributed
from ..._core.files import PathLike, atomic_write
from ..._core.formats import Format
from ..._core.outputs import OutputExists, OutputFolder, or_overwrite
from ..._core.progress import Progress
from ...data.audio.reader import was_read_in_part
from ...data.audio.recordings import Recordings
from ...decoding.kept_scores import PART_SUFFIX, ScoreFile, read_listing
from ...errors import InputError
from ..averaged_runs import AveragedRuns
from ..results import Predictions, nothing_readable
from ..streaming.pipeline import Group, Pipeline, plan_groups
from .group_results import GroupResults

_FORMAT = Format("dcasefast-journal", 1)
JOB_FILE, _PART_SUFFIX = "job.json", ".part"
_DIGEST_DIGITS = 32


class Journal:
    """The job of scoring `recordings`, kept in `folder`. Every rank enters it and calls `score`.

    A folder with the work of another model, decoding or audio folder is refused, unless `overwrite` discards
    that. Without `events` only clip scores are kept. With `scores_folder`, each group's scores over time are
    kept there. Messages name `shown_as` in place of the folder.
    """

    def __init__(
        self,
        predictor: AveragedRuns,
        recordings: Recordings,
        folder: PathLike,
        *,
        events: bool = True,
        threshold: float | None = None,
        scores_folder: Path | None = None,
        overwrite: bool = False,
        shown_as: PathLike | None = None,
    ) -> None:
        self.folder, self._shown = Path(folder), Path(shown_as or folder)
        self._predictor, self._recordings, self._overwrite = predictor, recordings, overwrite
        self.decoding = predictor.decoding.with_threshold(threshold) if events else None
        self.scores_folder = scores_folder
        self._pipeline = Pipeline(predictor.runs, recordings.root)
        self._job: dict[str, Any] = {
            "model": predictor.identity,
            "decoding": self.decoding.to_dict() if self.decoding else None,
            "audio": os.path.realpath(recordings.root),
        }
        if predictor.channel is not None:
            self._job["channel"] = int(predictor.channel)
        self._job_digest = _digest(self._job)

    def __enter__(self) -> Self:
        if len(set(distributed.gather(self._job_digest))) > 1:
            raise InputError("the ranks must be given the same runs, settings and audio folder")
        with contextlib.ExitStack() as self._held, keeping_finished_work(self._shown):
            self._groups, self._pending, self.has_new_results = distributed.on_leader(self._open)
            self._held = self._held.pop_all()
        self.digest = _digest([self._job_digest, *(group.key for group in self._groups)])
        self.total = sum(len(group.filenames) for group in self._groups)
        self.reused = self.total - sum(len(group.filenames) for group in self._pending)
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def _open(self) -> tuple[list[Group], list[Group], bool]:
        """All the groups, those to score, and whether any of those lacks more than its kept scores."""
        self._held.enter_context(OutputFolder(self.folder).lock("predicting"))
        for folder in filter(None, (self.folder, self.scores_folder)):
            self._remove(*folder.glob(".partial-*"))
        if self._stored() and (difference := self._difference()):
            if not self._overwrite:
                raise OutputExists(f"{self._shown} holds {difference}", or_overwrite("folder"))
            self._remove(*self._stored())
        _FORMAT.write(self.folder / JOB_FILE, self._job)
        groups = plan_groups(self._recordings)
        new = {group.key for group in groups if not self._is_done(group)}
        pending = [group for group in groups if group.key in new or self._lacks_scores(group)]
        # Large ones first, so that no core or rank is left with one at the end.
        return groups, sorted(pending, key=lambda one: -one.size), bool(new)

    def _difference(self) -> str | None:
        try:
            theirs = _FORMAT.read(self.folder / JOB_FILE)
        except (FileNotFoundError, InputError):
            return "results of unknown origin"
        differences = {
            "channel": "the results for another channel of the recordings",
            "model": "the results of another model",
            "decoding": "results with other thresholds or filters",
            "audio": f"the results for {theirs.get('audio')}",
        }
        return next(
            (text for name, text in differences.items() if theirs.get(name) != self._job.get(name)), None
        )

    def _is_done(self, group: Group) -> bool:
        """A file that failed is tried again: its disk may have been away."""
        found = self._read(group)
        if found is None or any(map(was_read_in_part, found.remarks.values())):
            return False
        return all(self._pipeline.cause(name) for name in found.failed)

    def _lacks_scores(self, group: Group) -> bool:
        if self.scores_folder is None:
            return False
        return read_listing(self.scores_folder / self._scores_name(group)) is None

    def score(self, progress: Progress | None = None) -> None:
        """Returns when all the ranks are done. Fails if no recording at all can be read."""

        def report(done: float, own: int) -> None:
            if progress and done < own:  # the other ranks are taken to keep pace
                progress(self.reused + done * (self.total - self.reused) / own, self.total)

        with keeping_finished_work(self._shown):
            for _ in self._pipeline.map(self._work, distributed.share(self._pending), report):
                pass
            distributed.barrier()
            distributed.on_leader(self._close)
        if progress:
            progress(self.total, self.total)

    def _work(self, group: Group) -> None:
        if self.scores_folder is None:
            found = GroupResults.of(
                *self._pipeline.score(group, lambda: self._predictor.finder(self.decoding))
            )
        else:
            found = self._score_and_keep(group, self.scores_folder / self._scores_name(group))
        with atomic_write(self._path(group)) as file:
            file.write(found.to_bytes())

    def _score_and_keep(self, group: Group, path: Path) -> GroupResults:
        with atomic_write(path) as opened:
            file = ScoreFile(opened)
            sinks, failed = self._pipeline.score(group, lambda: self._predictor.keeper(file, self.decoding))
            file.conclude([sink.kept() for sink in sinks], failed)
        return GroupResults.of(sinks, failed)

    def _close(self) -> None:
        if self._groups and not any(self._load(group).filenames for group in self._groups):
            failed = self._load(self._groups[0]).failed
            self._remove(*map(self._path, self._groups))
            raise nothing_readable(self._recordings, failed)
        self._remove(*self._stored().difference(map(self._path, self._groups)))
        if self.scores_folder:
            ours = self.scores_folder.glob("[0-9a-f]" * _DIGEST_DIGITS + PART_SUFFIX)
            current = set(self.score_parts())
            self._remove(*(path for path in ours if path.name not in current))

    def score_parts(self) -> list[str]:
        """The names of the files in `scores_folder`, in the recordings' order."""
        return list(map(self._scores_name, self._groups))

    def _scores_name(self, group: Group) -> str:
        return self._path(group).stem + PART_SUFFIX

    def parts(self) -> Iterator[Predictions]:
        """After `score`: the results in the recordings' order, a little at a time.

        A recording's events come in the parts that follow its scores.
        """
        for group in self._groups:
            yield from self._load(group).predictions(self._predictor.classes)

    def _path(self, group: Group) -> Path:
        return self.folder / (_digest([self._job_digest, group.key]) + _PART_SUFFIX)

    def _stored(self) -> set[Path]:
        return set(self.folder.glob(f"*{_PART_SUFFIX}"))

    def _read(self, group: Group) -> GroupResults | None:
        try:
            return GroupResults.from_bytes(self._path(group).read_bytes())
        except FileNotFoundError:
            return None

    def _load(self, group: Group) -> GroupResults:
        if (found := self._read(group)) is None:
            raise InputError(
                f"{self._path(group)} is missing or damaged; the ranks need a file system in common"
            )
        return found

    @staticmethod
    def _remove(*paths: Path) -> None:
        for path in paths:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def keeping_finished_work(folder: Path) -> Iterator[None]:
    """Tells of a full disk, or another fault of the file system, in one line."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"writing to {folder} stopped: {error.strerror}; finished work is kept for the next attempt"
        ) from error


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:_DIGEST_DIGITS]
