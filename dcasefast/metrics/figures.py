"""Figures with the settings and rules that gave them."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

_MOST_NAMED = 5


@dataclasses.dataclass
class Report:
    """Figures with the settings and rules that gave them. Metrics are fractions, and angles are degrees.

    Attributes:
        rules: `"official"` if a challenge's scorer was copied, and otherwise `"plain"`.
        metrics: The figures by name. NaN means undefined, and `notes` say why.
        per_class: The figures by name, then by class.
        settings: Such as the collar and the number of recordings.
        notes: What was left out, and what else a reader of the figures should know.
        sed_eval_report: sed_eval's own text, if it was asked for.

    Example:
        ```python
        report = evaluate("labels.csv", "found")
        print(report.per_class["accuracy"], report.notes)
        ```
    """

    rules: Literal["official", "plain"]
    metrics: dict[str, float]
    per_class: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    sed_eval_report: str | None = None

    def __or__(self, other: Self) -> Self:
        return dataclasses.replace(
            self,
            metrics=self.metrics | other.metrics,
            per_class=self.per_class | other.per_class,
            settings=self.settings | other.settings,
            notes=list(dict.fromkeys(self.notes + other.notes)),
        )

    def as_dict(self) -> dict[str, Any]:
        """The report for JSON, where an undefined figure is null."""
        content = {
            "rules": self.rules,
            "settings": self.settings,
            "metrics": _without_nan(self.metrics),
            "per_class": {metric: _without_nan(values) for metric, values in self.per_class.items()},
            "notes": self.notes,
        }
        return content | ({"sed_eval_report": self.sed_eval_report} if self.sed_eval_report else {})

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        per_class = {metric: _with_nan(values) for metric, values in content["per_class"].items()}
        return cls(**{**content, "metrics": _with_nan(content["metrics"]), "per_class": per_class})


def _with_nan(figures: Mapping[str, float | None]) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in figures.items()}


def _without_nan(figures: Mapping[str, float]) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else value for name, value in figures.items()}


def rules_name(official: bool) -> Literal["official", "plain"]:
    return "official" if official else "plain"


def ratio(numerator: ArrayLike, denominator: ArrayLike, otherwise: float = math.nan) -> np.ndarray:
    """The quotient, and `otherwise` where the denominator is 0."""
    out = np.full(np.shape(denominator), otherwise)
    return np.divide(numerator, denominator, out=out, where=np.not_equal(denominator, 0))


def defined_mean(values: ArrayLike) -> float:
    """The mean of the values that are not NaN."""
    return float(ratio(np.nansum(values), np.sum(~np.isnan(values))))


def by_class(classes: Sequence[str], **columns: np.ndarray) -> dict[str, dict[str, float]]:
    return {metric: dict(zip(classes, values.tolist(), strict=True)) for metric, values in columns.items()}


def some_of(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"{name!r:.80}" for name in names[:_MOST_NAMED]) + more


def note_on(classes: Sequence[str], chosen: np.ndarray, remark: str) -> list[str]:
    """A note that names the chosen classes, if there are any."""
    names = list(itertools.compress(classes, chosen))
    return [f"{remark}: {some_of(names)}"] if names else []
