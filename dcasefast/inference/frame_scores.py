"""The scores over time that `predict` kept: decoded again, read or exported, without the model or torch."""

import csv
import dataclasses
import io
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from .._core.files import PathLike, atomic_write
from .._core.outputs import OutputFolder
from .._core.tables import text_cell
from ..data.prediction_source import note_source, noted_source
from ..decoding.kept_scores import KeptRecording, ScoreFile, has_kept_scores, open_kept
from ..decoding.line import line_groups, lines, step_times
from ..decoding.settings import Decoding, check_threshold
from ..errors import InputError, option
from ..metrics.evaluation.run_collar import note_collar
from ..metrics.figures import some_of
from .results import JOURNAL_FOLDER, Predictions, Summary, check_output_folder, read_listing, write_tables
from .saving.ensemble_folder import read_ensemble
from .saving.event_files import LABEL_FORMATS, Source, paths_beside
from .saving.group_results import GroupResults
from .saving.label_folder import check_format, write_labels
from .streaming.event_finder import EventFinder

Threshold = float | Mapping[str, float] | None
_EXPORTED_SCORES = 1 << 16


def load_scores(predictions: PathLike) -> "FrameScores":
    """Opens the scores over time in a folder that `predict` wrote with `keep_scores`.

    Args:
        predictions: That folder.

    Returns:
        The scores, which stay on disk until they are used.

    Example:
        >>> found = dcasefast.load_scores("results").decode(threshold={"dog": 0.3})
    """
    return FrameScores(Path(predictions))


class FrameScores:
    """Each class's score in each output frame of some recordings. `load_scores` makes one.

    Attributes:
        classes: The names of the classes, in the order of the scores.
        step_seconds: The length of an output frame.
        thresholds: Each class's threshold in the run that gave the scores.
    """

    def __init__(self, folder: Path) -> None:
        self._kept = open_kept(folder)
        self.classes, self.step_seconds = self._kept.classes, self._kept.step_seconds
        self.thresholds = self._kept.decoding.thresholds

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each recording's name and its (output frames, classes) scores."""
        for part in self._kept.parts():
            yield from ((one.filename, one.steps[:, :]) for one in part.recordings)

    def decode(self, *, threshold: Threshold = None, tuned: PathLike | None = None) -> Predictions:
        """Finds the events again.

        Args:
            threshold: One for all classes, or one for some by name. The others keep theirs.
            tuned: A folder of `tune` for the same run, whose thresholds and filters replace the run's.

        Returns:
            What `predict` would give, but for the directions of a model that locates sounds.

        Example:
            >>> strict = scores.decode(threshold=0.8).events
        """
        decoding, collar = self._settings(threshold, tuned)
        parts = (part for group in self._decoded(decoding) for part in group.predictions(self.classes))
        return Predictions.join(parts, False, collar)

    def decode_to(
        self,
        out: PathLike,
        *,
        threshold: Threshold = None,
        tuned: PathLike | None = None,
        format: str = "tsv",
        overwrite: bool = False,
    ) -> Summary:
        """Writes the files that `predict` would, and keeps no events in memory.

        Args:
            out: Another folder, for scores.csv, events.tsv and failed.csv.
            threshold: As for `decode`.
            tuned: As for `decode`.
            format: As for `predict`.
            overwrite: Whether to replace what an earlier call wrote there.

        Returns:
            How many recordings and events there are.

        Example:
            >>> scores.decode_to("strict", threshold=0.8, format="raven")
        """
        check_format(format)
        out, (decoding, collar) = Path(out), self._settings(threshold, tuned)
        if has_kept_scores(out) or any((out / JOURNAL_FOLDER).glob("*.part")):
            raise InputError(f"{out} is a folder of predict; decode into another")
        check_output_folder(out, overwrite)
        with OutputFolder(out / JOURNAL_FOLDER).lock("predicting"), tempfile.TemporaryFile(dir=out) as spool:
            # The tables and the label files each read the events, so those wait on disk.
            file, places, filenames = ScoreFile(spool), [], []
            for group in self._decoded(decoding):
                content = group.to_bytes()
                places.append((file.append(content), len(content)))
                filenames += group.filenames

            def parts() -> Iterator[Predictions]:
                for offset, size in places:
                    results = GroupResults.from_bytes(file.read(offset, size, np.dtype("u1")).tobytes())
                    assert results
                    yield from results.predictions(self.classes)

            source, summary = Source(Path(self._kept.audio), self._kept.band), Summary()
            for kind in LABEL_FORMATS:
                if kind == format or read_listing(out, kind):  # none is left out of date
                    write_labels(out, kind, filenames, parts, source)
            note_collar(out, collar)
            note_source(out, noted_source(self._kept.path))
            write_tables(out, self.classes, False, summary.counting(parts()), sole_writer=True)
        return summary

    def export(self, out: PathLike, *, raw: bool = False) -> int:
        """Writes a table for each recording, in sed_scores_eval's layout.

        Args:
            out: A new or empty folder.
            raw: Whether to write the model's own scores. Otherwise they are filtered as the run decodes
                them, so that a threshold on them gives its events.

        Returns:
            The number of tables.

        Example:
            >>> scores.export("tables")
        """
        names = [one.filename for part in self._kept.parts() for one in part.recordings]
        paths, header = paths_beside(names, ".tsv"), io.StringIO()
        titles = ["onset", "offset", *map(text_cell, self.classes)]
        csv.writer(header, delimiter="\t", lineterminator="\n").writerow(titles)
        decoding = Decoding.uniform(len(self.classes)) if raw else self._kept.decoding
        with OutputFolder(out).claim("exporting"):
            for part in self._kept.parts():
                for rows in line_groups(part.recordings):
                    own = [part.recordings[row] for row in rows]
                    for one, scores in zip(own, _filtered(own, decoding, Path(out)), strict=True):
                        with atomic_write(Path(out, paths[one.filename]), "w", durable=False) as file:
                            file.write(header.getvalue())
                            file.writelines(_table_text(step_times(one), scores))
        return len(names)

    def _settings(self, threshold: Threshold, tuned: PathLike | None) -> tuple[Decoding, float | None]:
        decoding, collar = self._kept.decoding, self._kept.collar
        if tuned is not None:
            if (saved := read_ensemble(tuned)) is None:
                raise InputError(f"{option('tuned')} needs a folder that tune wrote, and {tuned} is none")
            if saved.classes not in (None, self.classes) or len(saved.decoding.thresholds) != len(
                self.classes
            ):
                raise InputError(f"{tuned} is for other classes than the scores in {self._kept.path}")
            decoding, collar = saved.decoding, saved.collar or collar
        if not isinstance(threshold, Mapping):
            return decoding.with_threshold(threshold), collar
        if unknown := [name for name in threshold if name not in self.classes]:
            raise InputError(f"there is no class {some_of(unknown)}; the classes are {some_of(self.classes)}")
        thresholds = decoding.thresholds.copy()
        for name, value in threshold.items():
            check_threshold(value)
            thresholds[self.classes.index(name)] = value
        return dataclasses.replace(decoding, thresholds=thresholds), collar

    def _decoded(self, decoding: Decoding) -> Iterator[GroupResults]:
        for part in self._kept.parts():
            finders = []
            for one in part.recordings:
                finder = EventFinder(decoding, self._kept.frames_per_step, self._kept.frame_rate)
                finder.filename, finder.duration, finder.remark = one.filename, one.duration, one.remark
                for piece in one.steps.pieces():
                    finder.push(piece[:, None])
                finder.finish(one.clip)
                finders.append(finder)
            yield GroupResults.of(finders, part.failed)


def _filtered(recordings: Sequence[KeptRecording], decoding: Decoding, folder: Path) -> Iterator[np.ndarray]:
    """Each recording's (steps, classes) scores. Classes are filtered in turn, so they gather in a file."""
    lengths, classes = [len(one.steps) for one in recordings], len(decoding.thresholds)
    with tempfile.TemporaryFile(dir=folder) as file:
        scores = np.memmap(file, np.float32, "w+", shape=(classes, sum(lengths)))
        for label, line in enumerate(lines(recordings, range(classes))):
            scores[label] = line.filtered(decoding.of_classes(slice(label, label + 1)))
        yield from np.split(np.asarray(scores).T, np.cumsum(lengths)[:-1])


def _table_text(times: np.ndarray, scores: np.ndarray) -> Iterator[str]:
    row = "%.6f\t%.6f" + "\t%.7g" * scores.shape[1] + "\n"
    size = max(_EXPORTED_SCORES // scores.shape[1], 1)
    for first in range(0, len(scores), size):
        rows = slice(first, first + size)
        table = np.c_[times[:-1][rows], times[1:][rows], scores[rows]]
        yield row * len(table) % tuple(table.ravel().tolist())
