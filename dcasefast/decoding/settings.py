"""The settings that turn a model's scores into events. A run stores them, and so does an ensemble."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..errors import InputError

LONGEST_MEDIAN_SECONDS = 3600


@dataclasses.dataclass(frozen=True, eq=False)
class Decoding:
    """docs/guides/events.md describes each field."""

    thresholds: np.ndarray  # (classes,): a class is active at or above its own
    median_seconds: np.ndarray  # (classes,): the length of each class's median filter
    max_gap_seconds: float = 0.0  # active stretches at most this far apart are one event
    peak_threshold: float = 0.0  # a stretch needs a score above this
    min_event_seconds: float = 0.0  # an event must be longer than this

    def __post_init__(self) -> None:
        if self.thresholds.ndim != 1 or self.median_seconds.shape != self.thresholds.shape:
            raise InputError("thresholds and median_seconds must each hold one number for every class")
        for name, value in vars(self).items():
            if not (np.isfinite(value) & (value >= 0)).all():
                raise InputError(f"{name} must be 0 or more")
        if (self.median_seconds > LONGEST_MEDIAN_SECONDS).any():
            raise InputError(f"median_seconds must be at most {LONGEST_MEDIAN_SECONDS}")

    @classmethod
    def uniform(
        cls, num_classes: int, threshold: float = 0.5, median_seconds: float = 0.0, **others: float
    ) -> Self:
        """The same threshold and filter for every class."""
        thresholds, filters = (np.full(num_classes, float(value)) for value in (threshold, median_seconds))
        return cls(thresholds, filters, **others)

    @classmethod
    def mean(cls, members: Sequence[Self]) -> Self:
        """For the mean scores of several runs: the mean threshold and filter, and the largest of the rest."""
        return cls(
            np.mean([member.thresholds for member in members], 0),
            np.mean([member.median_seconds for member in members], 0),
            max(member.max_gap_seconds for member in members),
            max(member.peak_threshold for member in members),
            max(member.min_event_seconds for member in members),
        )

    def with_threshold(self, threshold: float | None) -> Self:
        """With `threshold`, if there is one, in place of every class's own and of the peak threshold."""
        if threshold is None:
            return self
        thresholds = np.full_like(self.thresholds, threshold)
        return dataclasses.replace(self, thresholds=thresholds, peak_threshold=0.0)

    def to_dict(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        return cls(
            np.array(settings["thresholds"], np.float64),
            np.array(settings["median_seconds"], np.float64),
            float(settings["max_gap_seconds"]),
            float(settings["peak_threshold"]),
            float(settings["min_event_seconds"]),
        )
