"""The clip table: what every label format becomes."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError


class Events(NamedTuple):
    """One entry per event. Times are float64 seconds."""

    clip: np.ndarray  # row of the clip table
    onset: np.ndarray
    offset: np.ndarray
    label: np.ndarray  # position in the table's classes


@dataclasses.dataclass(frozen=True, eq=False)
class ClipTable:
    """One row per recording. An annotated clip without labels is a negative; any other is unlabelled."""

    filenames: list[str]
    classes: list[str]
    targets: np.ndarray  # float32 (clips, classes)
    annotated: np.ndarray  # bool (clips,)
    events: Events | None = None
    folds: np.ndarray | None = None  # text (clips,)
    groups: np.ndarray | None = None  # text (clips,): the recording or site that a clip comes from

    def __len__(self) -> int:
        return len(self.filenames)

    @property
    def single_label(self) -> bool:
        """Whether the task is to pick one class: no times, and exactly one label on each annotated clip."""
        labels = self.targets[self.annotated].sum(axis=1)
        return self.events is None and len(self.classes) > 1 and bool((labels == 1).all())

    def select(self, clips: ArrayLike) -> Self:
        """The table of the clips in a mask or a list of distinct rows. It keeps all the classes."""
        rows = np.arange(len(self))[np.asarray(clips) if np.size(clips) else slice(0)]
        events = self.events
        if events is not None:
            new_row = np.full(len(self), -1)
            new_row[rows] = np.arange(len(rows))
            events = events._replace(clip=new_row[events.clip])
            events = Events(*(column[events.clip >= 0] for column in events))
        return dataclasses.replace(
            self,
            filenames=[self.filenames[row] for row in rows],
            targets=self.targets[rows],
            annotated=self.annotated[rows],
            events=events,
            folds=None if self.folds is None else self.folds[rows],
            groups=None if self.groups is None else self.groups[rows],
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


def fold_name(text: str) -> str:
    """One spelling for 1, 01 and 1.0, and for Test and test."""
    try:
        number = float(text.replace(",", ".").replace("_", " "))
    except ValueError:
        return text.casefold()
    return str(int(number)) if number.is_integer() else text
