"""The report's page."""

import collections
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._core.files import atomic_write
from ..data.audio import AudioError
from ..inference.predictor import Predictor
from . import charts
from .excerpts import Excerpt, make_excerpt, picture_url, slowdown
from .findings import Example, Findings
from .mistakes import MISTIMED, NOTHING
from .rendering import has_title, template

_MOST_CLASSES_IN_TABLE, _COMMONEST_MISTAKES = 24, 20
_MOST_PIXELS = 1024  # along a side of the whole matrix


class Checked(NamedTuple):
    """Labelled recordings that the run was tried on."""

    description: str
    root: Path
    findings: Findings
    failed: Mapping[str, str]
    trained_on: int = 0  # how many of them are known to be training clips
    tuned_on: int | None = 0  # on how many the thresholds were searched; None if that is not on record


def is_report(path: Path) -> bool:
    """Whether `write_page` wrote this file."""
    return has_title(path, "report")


def write_page(
    path: Path,
    title: str,
    predictor: Predictor,
    records: Mapping[str, Mapping[str, Any]],
    checked: Checked | None,
    official: Mapping[str, float] | None = None,
) -> None:
    """`records` are the runs' training records, by name. `official` are a DCASE task's own figures."""
    content = {
        "title": title,
        "models": list(dict.fromkeys(run.model_name for run in predictor.runs)),
        "runs": len(predictor.runs),
        "classes": predictor.classes,
        "front_end": predictor.front_end,
        "record": next(iter(records.values())) if len(records) == 1 else None,
        "curves": [
            chart
            for name, record in records.items()
            for chart in charts.training_charts(record, f"{name}: " if len(records) > 1 else "")
        ],
        "official": official,
        "checked": checked,
        "charts": charts,
        "NOTHING": NOTHING,
        "MISTIMED": MISTIMED,
    }
    text = template("report.html", "player.js").render(content | (_results(checked) if checked else {}))
    with atomic_write(path, "w") as file:
        file.write(text)


def _results(checked: Checked) -> dict[str, Any]:
    findings, front_end = checked.findings, checked.findings.predictor.front_end
    scores, confusion = findings.scores, findings.confusion
    occurring = np.flatnonzero(scores.references + scores.detections)
    classes = len(findings.table.classes)
    wrong = {(true, found): count for (true, found), count in confusion.items() if true != found}
    commonest = sorted(
        wrong, key=lambda pair: (-wrong[pair], pair[0] % (classes + 1), pair[1] % (classes + 2))
    )
    involvement = np.zeros(classes + 2, np.int64)
    totals: collections.Counter[int] = collections.Counter()
    for (true, found), count in confusion.items():
        totals[true] += count
        if true != found:
            involvement[[true, found]] += count
    shares = collections.defaultdict(
        float, {pair: count / totals[pair[0]] for pair, count in confusion.items()}
    )
    outcomes = {found for _, found in confusion}
    in_table = np.sort(np.argsort(-involvement[occurring], kind="stable")[:_MOST_CLASSES_IN_TABLE])
    shown = occurring[in_table].tolist()
    examples: list[tuple[Example, Excerpt | None, str | None]] = []
    for example in findings.examples:
        try:
            excerpt = make_excerpt(
                checked.root / example.filename,
                example.start,
                example.stop,
                front_end,
                findings.predictor.channel,
            )
            examples.append((example, excerpt, None))
        except AudioError as error:
            examples.append((example, None, error.cause))
    return {
        "findings": findings,
        "scores": scores,
        "figures": {name: getattr(scores, name).tolist() for name in ("precision", "recall", "f1")},
        "worst_first": occurring[np.argsort(scores.f1[occurring], kind="stable")].tolist(),
        "marks": charts.precision_recall_marks(findings.curves, occurring.tolist()),
        "thresholds": findings.predictor.thresholds.tolist(),
        "reviewed": int(findings.table.reviewed.sum()),
        "mistake_count": sum(wrong.values()),
        "shares": shares,
        "rows": [*shown, NOTHING] if totals[NOTHING] else shown,
        "columns": shown + [column for column in (MISTIMED, NOTHING) if column in outcomes],
        "whole_matrix": _matrix_picture(shares, classes) if len(shown) < len(occurring) else None,
        "commonest": [(*pair, wrong[pair]) for pair in commonest[:_COMMONEST_MISTAKES]],
        "examples": examples,
        "slowdown": slowdown(front_end),
        "frequencies": charts.frequency_ticks(front_end),
    }


def _matrix_picture(shares: Mapping[tuple[int, int], float], classes: int) -> str:
    """With very many classes a pixel stands for several, and shows the largest of their shares."""
    scale = math.ceil(classes / _MOST_PIXELS)
    side = math.ceil(classes / scale)
    pixels = np.zeros((side + 1, side + 2))
    for pair, share in shares.items():
        place = tuple(label // scale if label >= 0 else label for label in pair)
        pixels[place] = max(pixels[place], (share + 0.4) / 1.4)
    return picture_url(pixels, "Blues")
