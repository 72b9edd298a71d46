"""The folder that `predict` writes: what may be replaced in it, and its files from a finished journal."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ... import distributed
from ..._core.formats import Format
from ..._core.outputs import OutputExists, or_overwrite
from ..._core.progress import Progress
from ...data.audio.recordings import Recordings
from ...data.prediction_source import PredictionSource, note_source
from ...decoding.kept_scores import KEPT_FOLDER, KeptFolder, has_kept_scores
from ...errors import DamagedFile, InputError
from ...metrics.evaluation.run_collar import note_collar
from ..averaged_runs import AveragedRuns
from ..results import (
    JOURNAL_FOLDER,
    RECORD_FILE,
    SCORES_FILE,
    TABLES,
    Summary,
    check_output_folder,
    listing_path,
    refuse_foreign_tables,
    write_tables,
)
from .event_files import LABEL_FORMATS, Source, label_paths
from .journal import JOB_FILE, Journal, keeping_finished_work
from .label_folder import EVENT_FORMATS, write_labels

_FORMAT = Format("dcasefast-predictions", 1, fields={"written": dict})
_LONGEST_NAME = 255  # bytes


@contextlib.contextmanager
def predicted_into(
    out: Path,
    predictor: AveragedRuns,
    recordings: Recordings,
    event_format: str,
    threshold: float | None,
    keep_scores: bool,
    overwrite: bool,
    progress: Progress | None,
) -> Iterator[tuple[Journal, Summary]]:
    """Brings `out` to its finished state, and holds it for the block."""
    folder = _Folder(out, predictor, recordings, event_format, overwrite)
    discards = distributed.on_leader(folder.check_before_starting)
    # Scores that an earlier call kept are never left behind out of date.
    keeps = keep_scores or distributed.on_leader(lambda: has_kept_scores(out))
    with Journal(
        predictor,
        recordings,
        out / JOURNAL_FOLDER,
        threshold=threshold,
        scores_folder=out / KEPT_FOLDER if keeps else None,
        overwrite=discards,
        shown_as=out,
    ) as journal:
        due = distributed.on_leader(lambda: folder.due_formats(journal))
        journal.score(progress)
        with keeping_finished_work(out):
            noted = PredictionSource(
                recordings.root, predictor.classes, predictor.front_end, predictor.channel
            )
            distributed.on_leader(lambda: note_source(out, noted))
            summary = distributed.on_leader(lambda: folder.write(journal, due))
        yield journal, summary


class _Folder:
    """Its record gives, for each format, the digest of the job that wrote it, or None while it is written."""

    def __init__(
        self, out: Path, predictor: AveragedRuns, recordings: Recordings, event_format: str, overwrite: bool
    ) -> None:
        self._out, self._predictor, self._recordings = out, predictor, recordings
        self._format, self._overwrite = event_format, overwrite
        self._record_file = out / RECORD_FILE

    def _read_record(self) -> dict[str, str | None]:
        if not self._record_file.exists():
            return {}
        try:
            return _FORMAT.read(self._record_file)["written"]
        except DamagedFile as error:
            if not self._overwrite:
                raise DamagedFile(f"{error}; {or_overwrite('folder')}") from error
        return {kind: None for kind in EVENT_FORMATS if listing_path(self._out, kind).exists()}

    def _write_record(self, written: dict[str, str | None]) -> None:
        _FORMAT.write(self._record_file, {"written": written})

    def _paths(self, kind: str) -> list[Path]:
        return [self._out / name for name in (TABLES if kind == "tsv" else [kind])]

    def check_before_starting(self) -> bool:
        """Whether the journal's work for another job may be discarded."""
        if not (self._out / JOURNAL_FOLDER / JOB_FILE).exists():
            check_output_folder(self._out, self._overwrite)
        elif self._overwrite:
            refuse_foreign_tables(self._out)
        if self._format in LABEL_FORMATS:
            folder, is_own = self._out / self._format, listing_path(self._out, self._format).exists()
            for filename, path in label_paths(self._recordings.filenames, self._format).items():
                if len(os.fsencode(os.path.basename(path))) > _LONGEST_NAME:
                    raise InputError(f"{filename}: the name is too long for a label file; shorten it")
                if not is_own and (folder / path).exists():
                    raise OutputExists(
                        f"{folder / path} exists, and may hold your own labels",
                        f"choose another folder, or move {folder} away",
                    )
        return self._overwrite or self._was_emptied()

    def _was_emptied(self) -> bool:
        """Whoever deletes the results of a finished job does not know of its hidden journal."""
        written = self._read_record()
        is_finished = bool(written) and all(written.values())
        return is_finished and not any(path.exists() for kind in written for path in self._paths(kind))

    def due_formats(self, journal: Journal) -> list[str]:
        """Those to write. What an earlier call wrote in another format is never left behind out of date."""
        written, due = self._read_record(), []
        if self._was_emptied():
            self._record_file.unlink()  # from here on the journal holds unfinished work
        for kind in reversed(EVENT_FORMATS):
            present = [path for path in self._paths(kind) if path.exists()]
            if kind not in ("tsv", self._format) and not (present and kind in written):
                continue
            if present and not self._overwrite and written.get(kind, "") is not None:
                is_current = written.get(kind) == journal.digest and not journal.has_new_results
                if is_current and present == self._paths(kind):
                    continue
                if is_current or kind not in written:
                    raise OutputExists(f"{present[0]} exists", or_overwrite("folder"))
                raise OutputExists(
                    f"the recordings have changed since {present[0]} was written",
                    or_overwrite("folder") + ", which scores only what has changed",
                )
            due.append(kind)
        if "tsv" in due:
            refuse_foreign_tables(self._out)
        return due

    def write(self, journal: Journal, due: list[str]) -> Summary:
        """The tables come last, so a folder with scores.csv is complete."""
        summary, written = Summary(reused=journal.reused), self._read_record()
        parts = summary.counting(journal.parts())
        note_collar(self._out, self._predictor.collar)
        front_end = self._predictor.front_end
        source = Source(self._recordings.root, (front_end.fmin, front_end.highest_frequency))
        if journal.scores_folder:
            self._index_scores(journal, source)
        if due:
            self._write_record(written | dict.fromkeys(due))
            if "tsv" in due:
                (self._out / SCORES_FILE).unlink(missing_ok=True)
            for kind in due:
                if kind == "tsv":
                    write_tables(
                        self._out, self._predictor.classes, self._predictor.locates, parts, sole_writer=True
                    )
                else:
                    write_labels(self._out, kind, self._recordings.filenames, journal.parts, source)
            self._write_record(written | dict.fromkeys(due, journal.digest))
        for _ in parts:
            pass
        return summary

    def _index_scores(self, journal: Journal, source: Source) -> None:
        assert journal.decoding
        KeptFolder(
            self._out,
            self._predictor.classes,
            self._predictor.frames_per_step,
            self._predictor.front_end.frame_rate,
            journal.decoding,
            self._predictor.collar,
            os.path.abspath(source.root),
            source.band,
            journal.score_parts(),
        ).save()
