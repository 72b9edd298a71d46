"""The settings that turn a model's scores into events. A run stores them, and so does an ensemble."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import InputError

LONGEST_MEDIAN_SECONDS = 3600
METHODS = MEDIAN, CHANGE_POINTS = "median", "change-points"
FIRST_MERGE_RATIO = 3.0


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 < threshold <= 1:
        raise InputError(f"threshold must be above 0 and at most 1, got {threshold}")


class ChangePoints(NamedTuple):
    """Each is (classes,). A gap is closed if either limit allows it, and a limit of 0 never does."""

    window_seconds: np.ndarray  # a change compares the two halves of a window this long
    merge_difference: np.ndarray  # between the highest score beside a gap and the lowest in it
    merge_ratio: np.ndarray  # of the same two


@dataclasses.dataclass(frozen=True, eq=False)
class Decoding:
    """docs/guides/events.md describes each field."""

    thresholds: np.ndarray  # (classes,): a class is active at or above its own
    median_seconds: np.ndarray  # (classes,): the length of each class's median filter
    max_gap_seconds: float = 0.0  # active stretches at most this far apart are one event
    peak_threshold: float = 0.0  # a stretch needs a score above this
    min_event_seconds: float = 0.0  # an event must be longer than this
    # With these, a threshold is for an event's mean score, and the filter, gap and peak have no part.
    change_points: ChangePoints | None = None

    def __post_init__(self) -> None:
        per_class = {"thresholds": self.thresholds, "median_seconds": self.median_seconds}
        if self.change_points is not None:
            per_class |= self.change_points._asdict()
        if self.thresholds.ndim != 1 or any(own.shape != self.thresholds.shape for own in per_class.values()):
            raise InputError(f"{' and '.join(per_class)} must each hold one number for every class")
        for name, value in (self._filtering() | per_class).items():
            if not (np.isfinite(value) & (value >= 0)).all():
                raise InputError(f"{name} must be 0 or more")
        for name in ("median_seconds", "window_seconds"):
            if np.any(per_class.get(name, 0) > LONGEST_MEDIAN_SECONDS):
                raise InputError(f"{name} must be at most {LONGEST_MEDIAN_SECONDS}")

    @property
    def window_seconds(self) -> np.ndarray:
        """The length of each class's filter, of either kind."""
        return self.median_seconds if self.change_points is None else self.change_points.window_seconds

    @classmethod
    def uniform(
        cls, num_classes: int, threshold: float = 0.5, median_seconds: float = 0.0, **others: Any
    ) -> Self:
        """The same threshold and filter for every class."""
        thresholds, filters = (np.full(num_classes, float(value)) for value in (threshold, median_seconds))
        return cls(thresholds, filters, **others)

    @classmethod
    def mean(cls, members: Sequence[Self]) -> Self:
        """For the mean scores of several runs: the mean threshold and filter, and the largest of the rest.

        Change points are used if all the runs use them, with the first one's limits for gaps.
        """
        change_points = members[0].change_points
        if change_points is None or any(member.change_points is None for member in members):
            change_points = None
        else:
            windows = np.mean([member.window_seconds for member in members], 0)
            change_points = change_points._replace(window_seconds=windows)
        return cls(
            np.mean([member.thresholds for member in members], 0),
            np.mean([member.median_seconds for member in members], 0),
            max(member.max_gap_seconds for member in members),
            max(member.peak_threshold for member in members),
            max(member.min_event_seconds for member in members),
            change_points,
        )

    def of_classes(self, labels: np.ndarray | slice) -> Self:
        change_points = self.change_points and ChangePoints(*(own[labels] for own in self.change_points))
        return dataclasses.replace(
            self,
            thresholds=self.thresholds[labels],
            median_seconds=self.median_seconds[labels],
            change_points=change_points,
        )

    def with_threshold(self, threshold: float | None) -> Self:
        """With `threshold`, if there is one, in place of every class's own and of the peak threshold."""
        if threshold is None:
            return self
        check_threshold(threshold)
        thresholds = np.full_like(self.thresholds, threshold)
        return dataclasses.replace(self, thresholds=thresholds, peak_threshold=0.0)

    def to_dict(self) -> dict[str, Any]:
        settings = {name: np.asarray(value).tolist() for name, value in self._filtering().items()}
        if self.change_points is not None:
            settings["change_points"] = {
                name: own.tolist() for name, own in self.change_points._asdict().items()
            }
        return settings

    def _filtering(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "change_points"}

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        change_points = None
        if (given := settings.get("change_points")) is not None:
            change_points = ChangePoints(
                *(np.array(given[name], np.float64) for name in ChangePoints._fields)
            )
        return cls(
            np.array(settings["thresholds"], np.float64),
            np.array(settings["median_seconds"], np.float64),
            float(settings["max_gap_seconds"]),
            float(settings["peak_threshold"]),
            float(settings["min_event_seconds"]),
            change_points,
        )
