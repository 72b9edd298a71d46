"""PSDS from scores over time: those that `predict` kept, or a table for each recording."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..._core.tables import text_from_cell
from ...data.labels.rows import LABEL_COLUMNS
from ...data.sheets import FILE_COLUMNS, Sheet, read_sheet, read_text, title_key
from ...decoding.kept_scores import KeptFolder, has_kept_scores, open_kept
from ...decoding.line import line_groups, lines, step_times
from ...errors import InputError
from ..figures import Report, note_on, some_of
from ..threshold_free import Batch, in_batches, threshold_free_report
from .alignment import Truth
from .columns import read_numbers, refuse_cells, required_column
from .name_matching import class_positions

_TIMES = ("onset", "offset")
_SUFFIXES = (".tsv", ".csv")
# Between one row's offset and the next one's onset. Times may be rounded to the millisecond.
_JOIN_SECONDS = 1.5e-3


def holds_frame_scores(folder: Path, classes: Sequence[str]) -> bool:
    """Whether it has tables in sed_scores_eval's layout: onset, offset, and a column for each class."""
    if not folder.is_dir() or (folder / "events.tsv").exists():
        return False
    for path in _tables(folder)[:1]:
        with contextlib.suppress(InputError):
            others = list(map(text_from_cell, _other_titles(path)))
            is_known = class_positions(others, classes) >= 0
            rest = {title_key(title) for title, known in zip(others, is_known, strict=True) if not known}
            return bool(is_known.any()) and rest.isdisjoint((*FILE_COLUMNS, *LABEL_COLUMNS))
    return False


def score_frames(truth: Truth, folder: Path, seconds: np.ndarray | None = None) -> tuple[Truth, Report]:
    """`seconds` has the length of each of the reference's clips, which is otherwise that of its scores."""
    if has_kept_scores(folder):
        kept = open_kept(folder)
        lengths = {one.filename: one.duration for part in kept.parts() for one in part.recordings}
        truth, clips = _aligned(truth, list(lengths), folder)
        labels, notes = _labels(truth, kept.classes)
        batches = _kept_batches(kept, dict(zip(lengths, clips.tolist(), strict=True)), labels)
        total = float(np.array(list(lengths.values()))[clips >= 0].sum())
    else:
        paths = _tables(folder)
        names = [path.relative_to(folder).with_suffix("").as_posix() for path in paths]
        truth, clips = _aligned(truth, names, folder)
        titles = _other_titles(paths[0])
        labels, notes = _labels(truth, list(map(text_from_cell, titles)))
        titles, labels = list(itertools.compress(titles, labels >= 0)), labels[labels >= 0]
        wanted = [(clip, path) for clip, path in zip(clips.tolist(), paths, strict=True) if clip >= 0]
        batches = in_batches(((clip, *_scores_in(path, titles)) for clip, path in wanted), labels.tolist())
        if seconds is None:
            total = sum(float(_scores_in(path, titles)[1][-1]) for _, path in wanted)
    if seconds is not None:
        total = float(seconds[truth.wanted].sum())
    report = threshold_free_report(truth.on_wanted(truth.table.events), batches, truth.classes, total)
    return truth, report | Report(report.rules, {}, notes=notes)


def _tables(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    return sorted(
        path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def _aligned(truth: Truth, names: list[str], folder: Path) -> tuple[Truth, np.ndarray]:
    """Each name's number among the wanted clips, or -1."""
    truth, rows = truth.rows_of(names, folder)
    truth, _ = truth.narrowed_to(rows, folder)
    return truth, np.where((rows >= 0) & truth.wanted[rows], np.cumsum(truth.wanted)[rows] - 1, -1)


def _labels(truth: Truth, classes: list[str]) -> tuple[np.ndarray, list[str]]:
    """The reference's number for each of a system's classes, or -1."""
    labels = class_positions(classes, truth.classes)
    counts = np.bincount(labels[labels >= 0], minlength=len(truth.classes))
    if counts.max(initial=0) > 1:
        raise InputError(f"the scores have two columns for the class {truth.classes[counts.argmax()]!r}")
    notes = note_on(truth.classes, counts == 0, "For PSDS, classes without scores are never detected")
    notes += note_on(classes, labels < 0, "Classes that the reference lacks are left out of PSDS")
    return labels, notes


def _kept_batches(kept: KeptFolder, clip_of: dict[str, int], labels: np.ndarray) -> Iterator[Batch]:
    columns = np.flatnonzero(labels >= 0).tolist()
    for part in kept.parts():
        wanted = [one for one in part.recordings if clip_of[one.filename] >= 0]
        for rows in line_groups(wanted):
            own = [wanted[row] for row in rows]
            filtered = (
                (int(labels[column]), line.filtered(kept.decoding.of_classes(slice(column, column + 1))))
                for column, line in zip(columns, lines(own, columns), strict=True)
            )
            yield Batch(
                np.array([clip_of[one.filename] for one in own]), list(map(step_times, own)), filtered
            )


def _read(path: Path) -> Sheet:
    sheet = read_sheet(path, _TIMES, _TIMES[:1])
    required_column(sheet, _TIMES[1:])
    return sheet


def _other_titles(path: Path) -> list[str]:
    return [title for title in _read(path).titles if title and title_key(title) not in _TIMES]


def _scores_in(path: Path, titles: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The (steps, classes) scores under `titles`, and the steps' times."""
    values = _plain_numbers(path, titles)
    if values is None or any(faults.any() for faults in _bad_times(values)):
        values = _checked_numbers(path, titles)
    return values[:, 2:], np.maximum.accumulate(np.append(values[:, 0], values[-1, 1]))


def _plain_numbers(path: Path, titles: list[str]) -> np.ndarray | None:
    """For a table just as sed_scores_eval writes it, which needs none of a sheet's care."""
    header, *rows = read_text(path).rstrip().split("\n")
    own, wanted = header.split("\t"), [*_TIMES, *titles]
    if rows and all(own.count(title) == 1 for title in wanted):
        with contextlib.suppress(ValueError):
            values = np.loadtxt(rows, delimiter="\t", comments=None, ndmin=2)
            if values.shape[1] == len(own) and np.isfinite(values).all():
                return values[:, list(map(own.index, wanted))]
    return None


def _bad_times(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose onset is wrong, and those whose offset is."""
    onset, offset = values[:, 0], values[:, 1]
    return np.append(onset[0] < 0, np.abs(onset[1:] - offset[:-1]) > _JOIN_SECONDS), offset < onset


def _checked_numbers(path: Path, titles: list[str]) -> np.ndarray:
    sheet = _read(path)
    if not sheet.rows:
        raise InputError(f"{path} needs rows of onset, offset and a score for each class")
    if lacking := [title for title in titles if sheet.titles.count(title) != 1]:
        raise InputError(f"{path} needs one column for {some_of(lacking)}, as the first table has")
    times = [required_column(sheet, (title,)) for title in _TIMES]
    values = read_numbers(sheet, [*times, *map(sheet.titles.index, titles)])
    is_apart, is_reversed = _bad_times(values)
    refuse_cells(sheet, times[:1], is_apart, "the offset of the row before, or 0")
    refuse_cells(sheet, times[1:], is_reversed, "after the onset")
    return values
