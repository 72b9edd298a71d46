"""The paper's class-wise table, and every system's means, as Markdown that also reads well in a terminal."""

import math
from collections.abc import Mapping, Sequence

from ...metrics import Report
from ...training.data import TrainingData
from ..comparison_report import escaped
from ..published import WANG_BASELINE_F1, WANG_CLASS_F1, WANG_MEANS
from .roles import TEST

TABLE_FILE = "table.md"
ALL = "all"
# Titles, and the metrics of which they are the mean over classes.
_OF_EVENTS = {"F1 %": "event_f1", "ER": "event_error_rate", "segment F1 %": "segment_f1"}
_OF_TAGS = {"clip F1 %": "clip_f1"}
_CAVEAT = (
    "Published figures are Wang et al.'s and were not measured here. They tuned their thresholds on the test "
    f"clips themselves. The challenge's baseline has an F1 of {WANG_BASELINE_F1} %."
)


def markdown(
    data: TrainingData,
    reports: Mapping[str, Mapping[str, Report]],
    ensembles: Sequence[str],
    notes: Sequence[str],
) -> str:
    """`reports` are by set and then by system."""
    lines = []
    if not reports:
        lines += ["Nothing was reported, as no fold of the labels was held out.", ""]
    for name, systems in reports.items():
        truth, is_papers = data.reported[name], name == TEST
        measures = _OF_TAGS if truth.events is None else _OF_EVENTS
        lines += [f"## {escaped(name.capitalize())}, {len(truth)} clips", ""]
        columns = {system: systems[system] for system in ensembles}
        lines += _table(_by_class(truth.classes, columns, dict(list(measures.items())[:2]), is_papers))
        rows = [
            [system, *(_cell(title, report.metrics[f"{metric}_macro"]) for title, metric in measures.items())]
            for system, report in systems.items()
        ]
        lines += _table([["System", *measures], *rows])
        if is_papers:
            lines += [_CAVEAT, ""]
    return "\n".join([*lines, *(f"- {escaped(note)}." for note in notes), ""])


def _by_class(
    classes: Sequence[str], systems: Mapping[str, Report], measures: Mapping[str, str], is_papers: bool
) -> list[list[str]]:
    columns = [(system, *measure) for system in systems for measure in measures.items()]
    header = ["Class", *(f"{system} {title}" for system, title, _ in columns)]
    rows = [
        [
            escaped(name),
            *(_cell(title, systems[system].per_class[metric][name]) for system, title, metric in columns),
        ]
        for name in classes
    ]
    means = [
        "Mean",
        *(_cell(title, systems[system].metrics[f"{metric}_macro"]) for system, title, metric in columns),
    ]
    if not is_papers:
        return [header, *rows, means]
    published_means = [_cited(WANG_MEANS.get(system, {}).get(metric)) for system, _, metric in columns]
    return [
        [*header, "published 120-steps F1 %"],
        *([*row, _cited(WANG_CLASS_F1.get(name))] for row, name in zip(rows, classes, strict=True)),
        [*means, _cited(WANG_MEANS["120-steps"]["event_f1"])],
        ["Published mean", *published_means, ""],
    ]


def _cell(title: str, figure: float) -> str:
    return "-" if math.isnan(figure) else f"{100 * figure:.1f}" if title.endswith("%") else f"{figure:.2f}"


def _cited(figure: float | None) -> str:
    return "-" if figure is None else str(figure)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(2, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return [
        "| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) + " |"
        for first, *rest in (rows[0], rule, *rows[1:])
    ] + [""]
