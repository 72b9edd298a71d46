"""The clip table: what every label format becomes."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError

# Far below any annotation's precision, and above float64's error on times of up to a month.
ROUNDING = 1e-9


@dataclasses.dataclass(frozen=True, eq=False)
class Events:
    """Labelled or detected events, as arrays with one entry per event. It unpacks into its first four.

    Args:
        clip: Each event's recording, as a row of the clip table.
        onset: Its start in seconds.
        offset: Its end in seconds.
        label: Its position in the table's classes.
        score: Of a detected event, the highest score within it, or their mean under change points.
        direction: From a model that locates sounds, (events, 2) azimuth and elevation in degrees.

    Example:
        >>> Events(np.array([0, 1]), np.array([1.0, 0.0]), np.array([2.0, 3.0]), np.array([0, 1]))
    """

    clip: np.ndarray
    onset: np.ndarray
    offset: np.ndarray
    label: np.ndarray
    score: np.ndarray | None = None
    direction: np.ndarray | None = None

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.clip, self.onset, self.offset, self.label))

    def _replace(self, **columns: np.ndarray) -> Self:
        return dataclasses.replace(self, **columns)

    def select(self, rows: np.ndarray | slice) -> Self:
        """The events in a mask, a slice or a list of rows."""
        return self._replace(**{name: own[rows] for name, own in vars(self).items() if own is not None})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """One part after another. An optional column is kept if every part with events has it."""
        parts = [part for part in parts if len(part.clip)] or parts[:1]
        if not parts:
            return cls(np.empty(0, np.int64), np.empty(0), np.empty(0), np.empty(0, np.int64))
        columns = {name: [vars(part)[name] for part in parts] for name in vars(parts[0])}
        given = {name: own for name, own in columns.items() if all(each is not None for each in own)}
        return cls(**{name: np.concatenate(own) for name, own in given.items()})


@dataclasses.dataclass(frozen=True, eq=False)
class ClipTable:
    """One row per recording. An annotated clip without labels is a negative; any other is unlabelled.

    A clip with reviewed detections is not annotated. All that is known of it is that its `events` hold their
    class, and that its `rejected` stretches do not.
    """

    filenames: list[str]
    classes: list[str]
    targets: np.ndarray  # float32 (clips, classes)
    annotated: np.ndarray  # bool (clips,)
    events: Events | None = None
    folds: np.ndarray | None = None  # text (clips,)
    groups: np.ndarray | None = None  # text (clips,): the recording or site that a clip comes from
    directions: np.ndarray | None = None  # (events, 2): azimuth and elevation in degrees
    bands: np.ndarray | None = None  # (events, 2): the lowest and highest frequency in Hz, or NaN
    groups_are_guessed: bool = False  # they come from a column such as 'site', which nobody asked for
    rejected: Events | None = None  # None unless some labels are reviewed detections

    def __len__(self) -> int:
        return len(self.filenames)

    @property
    def reviewed(self) -> np.ndarray:
        """Which clips have verdicts on some detections, and are otherwise unknown."""
        has_verdicts = np.zeros(len(self), bool)
        if self.events is not None and self.rejected is not None:
            has_verdicts[np.r_[self.events.clip, self.rejected.clip]] = True
        return has_verdicts & ~self.annotated

    @property
    def accepted(self) -> Events:
        """The events of the reviewed clips."""
        if self.events is None:
            return Events.join([])
        return self.events.select(~self.annotated[self.events.clip])

    @property
    def single_label(self) -> bool:
        """Whether the task is to pick one class: no times, and exactly one label on each annotated clip."""
        labels = self.targets[self.annotated].sum(axis=1)
        return self.events is None and len(self.classes) > 1 and bool((labels == 1).all())

    def select(self, clips: ArrayLike) -> Self:
        """The table of the clips in a mask or a list of distinct rows. It keeps all the classes."""
        rows = np.arange(len(self))[np.asarray(clips) if np.size(clips) else slice(0)]
        events, directions, bands, rejected = self.events, self.directions, self.bands, self.rejected
        if events is not None:
            new_row = np.full(len(self), -1)
            new_row[rows] = np.arange(len(rows))
            events = events._replace(clip=new_row[events.clip])
            directions = None if directions is None else directions[events.clip >= 0]
            bands = None if bands is None else bands[events.clip >= 0]
            events = events.select(events.clip >= 0)
            if rejected is not None:
                rejected = rejected._replace(clip=new_row[rejected.clip]).select(new_row[rejected.clip] >= 0)
        return dataclasses.replace(
            self,
            filenames=[self.filenames[row] for row in rows],
            targets=self.targets[rows],
            annotated=self.annotated[rows],
            events=events,
            directions=directions,
            bands=bands,
            rejected=rejected,
            folds=None if self.folds is None else self.folds[rows],
            groups=None if self.groups is None else self.groups[rows],
        )

    def without_files(self, filenames: Collection[str]) -> Self:
        if not filenames:
            return self
        return self.select([name not in filenames for name in self.filenames])

    def under(self, prefix: str) -> Self:
        """The table with `prefix`, a folder and a slash, before each file name."""
        if not prefix:
            return self
        return dataclasses.replace(self, filenames=[prefix + name for name in self.filenames])

    def with_classes(self, classes: Sequence[str], origin: object) -> Self:
        """The table with exactly these classes, in this order. `origin` is named if it has any other."""
        position = {name: index for index, name in enumerate(classes)}
        if others := [name for name in self.classes if name not in position]:
            raise InputError(
                f"{origin} has the label {others[0]!r}, which is not one of {', '.join(classes):.200}"
            )
        columns = np.array([position[name] for name in self.classes], np.int64)
        targets = np.zeros((len(self), len(classes)), np.float32)
        targets[:, columns] = self.targets
        events = self.events and self.events._replace(label=columns[self.events.label])
        rejected = self.rejected and self.rejected._replace(label=columns[self.rejected.label])
        return dataclasses.replace(
            self, classes=list(classes), targets=targets, events=events, rejected=rejected
        )

    def without_classes(self, classes: Collection[str]) -> Self:
        """All the clips, with the other classes only. A clip that had only these becomes a negative."""
        is_kept = np.array([name not in classes for name in self.classes], bool)
        names = [name for name in self.classes if name not in classes]
        table = dataclasses.replace(self, classes=names, targets=self.targets[:, is_kept])
        if self.events is None:
            return table

        def kept(events: Events) -> Events:
            return events._replace(label=(is_kept.cumsum() - 1)[events.label]).select(is_kept[events.label])

        rows = is_kept[self.events.label]
        return dataclasses.replace(
            table,
            events=kept(self.events),
            rejected=self.rejected and kept(self.rejected),
            directions=None if self.directions is None else self.directions[rows],
            bands=None if self.bands is None else self.bands[rows],
        )

    def fold_mask(self, fold: int | str) -> np.ndarray:
        """Which clips are in `fold`."""
        if self.folds is None:
            raise InputError(f"fold {fold} was asked for, but the label sheet has no 'fold' column")
        mask: np.ndarray = self.folds == fold_name(str(fold))
        if not mask.any():
            folds = ", ".join(np.unique(self.folds)[:20])
            raise InputError(f"no clip is in fold {fold}; the label sheet has folds {folds}")
        return mask


def join_tables(tables: Sequence[ClipTable]) -> ClipTable:
    """The clips of tables with the same classes and the same kinds of label, one table after another."""
    firsts = np.cumsum([0, *map(len, tables)])
    events = [
        table.events._replace(clip=table.events.clip + first)
        for table, first in zip(tables, firsts, strict=False)
        if table.events is not None
    ]
    rejected = [
        table.rejected._replace(clip=table.rejected.clip + first)
        for table, first in zip(tables, firsts, strict=False)
        if table.rejected is not None
    ]
    columns = {
        name: np.concatenate([getattr(table, name) for table in tables])
        for name in ("targets", "annotated", "directions")
        if getattr(tables[0], name) is not None
    }
    for name in ("folds", "groups"):  # only some of the tables may have them
        parts = [getattr(table, name) for table in tables]
        if any(part is not None for part in parts):
            filled = (
                np.full(len(t), "") if own is None else own for t, own in zip(tables, parts, strict=True)
            )
            columns[name] = np.concatenate(list(filled))
    if any(table.bands is not None for table in tables):
        columns["bands"] = np.concatenate(
            [
                np.full((len(own.clip), 2), np.nan) if table.bands is None else table.bands
                for table, own in zip(tables, events, strict=True)
            ]
        )
    grouped = [table for table in tables if table.groups is not None and (table.groups != "").any()]
    return ClipTable(
        [filename for table in tables for filename in table.filenames],
        tables[0].classes,
        groups_are_guessed=all(table.groups_are_guessed for table in grouped) and bool(grouped),
        events=Events.join(events) if events else None,
        rejected=Events.join(rejected) if rejected else None,
        **columns,
    )


def fold_name(text: str) -> str:
    """One spelling for 1, 01 and 1.0, and for Test and test."""
    try:
        number = float(text.replace(",", ".").replace("_", " "))
    except ValueError:
        return text.casefold()
    return str(int(number)) if number.is_integer() else text
