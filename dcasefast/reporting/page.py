"""Fills the page's template. Jinja escapes every value, so users' names stay text."""

import base64
import functools
import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from .. import __version__
from .._core.files import atomic_write
from ..data.audio import AudioError
from ..inference.predictor import Predictor
from ..metrics.figures import ratio
from . import charts
from .excerpts import Excerpt, make_excerpt, picture_url, slowdown
from .findings import Example, Findings
from .mistakes import MISTIMED, NOTHING

_TEMPLATES = Path(__file__).parent / "templates"
_MOST_CLASSES_IN_TABLE, _COMMONEST_MISTAKES = 24, 20


class Checked(NamedTuple):
    """Labelled recordings that the run was tried on."""

    description: str
    root: Path
    findings: Findings
    failed: Mapping[str, str]
    trained_on: int = 0  # how many of them are known to be training clips


def write_page(
    path: Path,
    title: str,
    predictor: Predictor,
    records: Mapping[str, Mapping[str, Any]],
    checked: Checked | None,
    official: Mapping[str, float] | None = None,
) -> None:
    """`records` are the runs' training records, by name. `official` are a DCASE task's own figures."""
    script = (_TEMPLATES / "player.js").read_text()
    content = {
        "title": title,
        "version": __version__,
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
        "script": script,
        "script_digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    text = _template().render(content | (_results(checked) if checked else {}))
    with atomic_write(path, "w") as file:
        file.write(text)


def _results(checked: Checked) -> dict[str, Any]:
    findings, front_end = checked.findings, checked.findings.predictor.front_end
    scores, confusion = findings.scores, findings.confusion
    occurring = np.flatnonzero(scores.references + scores.detections)
    wrong = confusion.copy()
    np.fill_diagonal(wrong[:NOTHING], 0)
    commonest = np.argsort(-wrong, axis=None, kind="stable")[
        : min(_COMMONEST_MISTAKES, np.count_nonzero(wrong))
    ]
    # Rows and columns for what is no class keep their negative numbers.
    rows, columns = (
        np.r_[: len(findings.table.classes), extra] for extra in ([NOTHING], [MISTIMED, NOTHING])
    )
    in_table = np.sort(np.argsort(-_involvement(wrong, occurring), kind="stable")[:_MOST_CLASSES_IN_TABLE])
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
    shares = ratio(confusion, np.broadcast_to(confusion.sum(1, keepdims=True), confusion.shape), 0.0)
    return {
        "findings": findings,
        "scores": scores,
        "figures": {name: getattr(scores, name).tolist() for name in ("precision", "recall", "f1")},
        "worst_first": occurring[np.argsort(scores.f1[occurring], kind="stable")].tolist(),
        "mistake_count": int(wrong.sum()),
        "shares": shares,
        "rows": shown + [NOTHING] * bool(confusion[NOTHING].any()),
        "columns": shown + [column for column in (MISTIMED, NOTHING) if confusion[:, column].any()],
        "whole_matrix": picture_url((shares + 0.4) / 1.4 * (shares > 0), "Blues")
        if len(shown) < len(occurring)
        else None,
        "commonest": [
            (rows[row], columns[column], wrong[row, column])
            for row, column in zip(*np.unravel_index(commonest, wrong.shape), strict=True)
        ],
        "examples": examples,
        "slowdown": slowdown(front_end),
        "frequencies": charts.frequency_ticks(front_end),
    }


def _involvement(wrong: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """In how many mistakes each of these classes has a part."""
    return wrong[classes].sum(1) + wrong[:, classes].sum(0)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"charts": charts, "NOTHING": NOTHING, "MISTIMED": MISTIMED}
    environment.filters |= {
        "clock": charts.clock,
        "number": "{:,}".format,
        "percent": lambda share: "undefined" if math.isnan(share) else f"{share:.1%}",
        "points": lambda points: " ".join(f"{x:g},{y:g}" for x, y in points),
    }
    return environment.get_template("report.html")
