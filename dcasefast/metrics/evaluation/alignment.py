"""Puts a system's output in the reference's order, and keeps account of the clips on only one side."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ...data.audio.recordings import name_stem
from ...data.clips import ClipTable, Events
from ...errors import InputError, option
from ..figures import note_on, some_of
from .inputs import Labelled
from .name_matching import class_positions, clip_rows, refuse_namesakes, with_classes
from .score_table import ScoreTable


@dataclasses.dataclass(frozen=True, eq=False)
class Truth:
    """The reference, and how much of it is scored. Aligning an output with it gives a new one."""

    table: ClipTable
    wanted: np.ndarray  # the clips that are to be scored
    classes: list[str]  # the table's, then the others that a system may name
    skip_missing: bool
    notes: list[str]

    def noting(self, notes: list[str]) -> Self:
        return dataclasses.replace(self, notes=self.notes + notes)

    def rows_of(self, names: Sequence[str], path: Path) -> tuple[Self, np.ndarray]:
        """The reference's row for each name, or -1."""
        rows = clip_rows(names, self.table.filenames, path)
        remark = "Recordings that the reference does not list were left out"
        return self.noting(note_on(names, rows < 0, remark)), rows

    def narrowed_to(self, rows: np.ndarray, path: Path) -> tuple[Self, np.ndarray]:
        """Keeps the wanted clips that a table lists. Also gives that table's row for each of all clips."""
        position = np.full(len(self.table), -1)
        position[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
        missing = [self.table.filenames[row] for row in np.flatnonzero(self.wanted & (position < 0))]
        if not missing:
            return self, position
        lacks = f"{path} lacks {len(missing)} of the reference's {self.wanted.sum()} recordings"
        if len(missing) == self.wanted.sum():
            raise InputError(f"{lacks}, so there is nothing to score")
        if not self.skip_missing:
            skip = option("skip_missing", True)
            raise InputError(f"{lacks} ({some_of(missing)}); pass {skip} to score the others")
        narrowed = dataclasses.replace(self, wanted=self.wanted & (position >= 0))
        return narrowed.noting([f"{lacks}, which have no part in its figures: {some_of(missing)}"]), position

    def on_wanted(self, events: Events | None) -> Events:
        """The events of the wanted clips, with those clips numbered from 0."""
        assert events is not None
        return events_on(events, np.where(self.wanted, np.cumsum(self.wanted) - 1, -1))


class AlignedScores(NamedTuple):
    truth: Truth
    classes: list[str]
    targets: np.ndarray  # (wanted clips, classes), like the scores
    scores: np.ndarray


def align_scores(truth: Truth, output: ScoreTable) -> AlignedScores:
    truth, rows = truth.rows_of(output.filenames, output.path)
    truth, position = truth.narrowed_to(rows, output.path)
    scores = output.scores[position[truth.wanted]]
    targets = np.zeros(scores.shape, bool)
    targets[:, : len(truth.table.classes)] = truth.table.targets[truth.wanted]
    return AlignedScores(truth.noting(output.notes), output.classes, targets, scores)


def align_choices(truth: Truth, output: Labelled) -> AlignedScores:
    """One label for each clip, as scores of 0 and 1."""
    table = _relabelled(output, truth.classes)
    if not (is_single := table.targets.sum(1) == 1).all():
        name = table.filenames[is_single.argmin()]
        raise InputError(f"{output.path} must give each recording one label, unlike {name!r}")
    choices = ScoreTable(output.path, table.filenames, truth.classes, table.targets, output.notes)
    return align_scores(truth, choices)


def align_events(truth: Truth, output: Labelled, scored: Sequence[str] = ()) -> tuple[Truth, Events]:
    """The detections on the reference's rows. `scored` recordings, where known, settle unclear names."""
    path, filenames = output.path, output.table.filenames
    truth = truth.noting(output.notes)
    if not truth.table.classes:
        truth = dataclasses.replace(truth, classes=with_classes(truth.classes, output.table.classes))
    if (events := _relabelled(output, truth.classes).events) is None:
        raise InputError(f"{path} needs 'onset' and 'offset' columns, as the reference has events")
    if output.per_recording and len(truth.table) == 1 and path.is_file():
        # One recording's file, against labels of one recording, may have any name.
        rows, name = np.zeros(1, np.int64), truth.table.filenames[0]
        if name_stem(name) != name_stem(filenames[0]):
            truth = truth.noting([f"{path} was taken to be about the reference's {name!r}"])
    else:
        truth, rows = truth.rows_of(list(dict.fromkeys([*filenames, *scored])), path)
    if output.per_recording:
        truth, _ = truth.narrowed_to(rows, path)
    elif not scored:
        refuse_namesakes(filenames, rows, truth.table.filenames, path)
    return truth, events_on(events, rows)


def align_durations(truth: Truth, durations: dict[str, float], path: Path) -> tuple[Truth, np.ndarray]:
    """The seconds of each of the reference's clips. Only the wanted ones' mean anything."""
    truth, position = truth.narrowed_to(clip_rows(list(durations), truth.table.filenames, path), path)
    return truth, np.array(list(durations.values()))[position]


def _relabelled(output: Labelled, classes: Sequence[str]) -> ClipTable:
    """A system's labels or events, with its classes numbered as in `classes`."""
    table = output.table
    positions = class_positions(table.classes, classes)
    if unknown := [name for name, position in zip(table.classes, positions, strict=True) if position < 0]:
        raise InputError(
            f"{output.path} has the label {some_of(unknown)}, but the classes are {some_of(classes)}; "
            f"correct the spelling, or name a class that the reference lacks with {option('extra_classes')}"
        )
    renamed = dataclasses.replace(table, classes=[classes[position] for position in positions])
    return renamed.with_classes(classes, output.path)


def events_on(events: Events, rows: np.ndarray) -> Events:
    """The events with each clip's number replaced by its entry in `rows`, and those of -1 dropped."""
    return events._replace(clip=rows[events.clip]).select(rows[events.clip] >= 0)
