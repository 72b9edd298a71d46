"""A comparison as Markdown tables, a CSV file and a bar chart."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._core.files import atomic_path, atomic_write
from .._core.tables import text_cell, write_table
from .published import BASELINE, Row

TABLES_FILE, FIGURES_FILE, CHART_FILE = "tables.md", "figures.csv", "chart.png"
_PANELS_IN_A_ROW = 4
_BAR_LABEL: dict[str, Any] = {
    "textcoords": "offset points",
    "ha": "center",
    "fontsize": 6.5,
    "bbox": {"color": "white", "pad": 0},
}
_INTRODUCTION = (
    "# Cross-task comparison\n\nFigures are on held-out development data. Columns marked *published* are "
    "copied from Kong et al. (arXiv 1904.03476) and were not measured here.\n"
)


class Line(NamedTuple):
    row: Row
    measured: dict[str, float]  # by model


@dataclasses.dataclass
class Table:
    recipe: str
    task: str
    is_papers: bool  # whether the recipe is the one that the published figures of the models belong to
    lines: list[Line]
    notes: list[str]

    def published(self, line: Line, system: str) -> float:
        return line.row.published(system) if self.is_papers or system == BASELINE else math.nan


def write_report(folder: Path, tables: Sequence[Table], models: Sequence[str]) -> None:
    with atomic_write(folder / TABLES_FILE, "w") as file:
        file.write(_INTRODUCTION)
        for table in tables:
            file.writelines(f"{text}\n" for text in _markdown(table, models))
    rows = [("recipe", "figure", "metric", "system", "measured", "published")]
    for table in tables:
        for line in table.lines:
            for system in (*models, BASELINE):
                figures = line.measured.get(system, math.nan), table.published(line, system)
                measured, cited = ("" if math.isnan(figure) else f"{figure:.6g}" for figure in figures)
                rows.append(
                    (text_cell(table.recipe), line.row.label, line.row.metric, system, measured, cited)
                )
    write_table(folder / FIGURES_FILE, rows)
    _draw(folder / CHART_FILE, tables, models)


def _number(figure: float) -> str:
    return "-" if math.isnan(figure) else f"{figure:.1f}" if figure >= 10 else f"{figure:.3f}"


def escaped(text: str) -> str:
    return re.sub(r"[\\`*<>\[\]|&]", r"\\\g<0>", " ".join(text.split()))


def _markdown(table: Table, models: Sequence[str]) -> Iterator[str]:
    cited = [*models, BASELINE] if table.is_papers else [BASELINE]
    yield f"\n## {escaped(table.recipe)}\n"
    yield "| " + " | ".join(["Figure", *models, *(f"{system} (published)" for system in cited)]) + " |"
    yield "|---|" + "---:|" * (len(models) + len(cited))
    for line in table.lines:
        figures = [
            *(line.measured[model] for model in models),
            *(table.published(line, name) for name in cited),
        ]
        yield "| " + " | ".join([line.row.label, *map(_number, figures)]) + " |"
    if table.notes:
        yield ""
        yield from (f"- {escaped(note)}" for note in table.notes)


def _draw(path: Path, tables: Sequence[Table], models: Sequence[str]) -> None:
    """A panel for each task's ranking figure: a solid bar for each model, beside its published one."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    charted = [
        (table, line)
        for table in tables
        for line in [line for line in table.lines if line.row.charted] or table.lines[:1]
    ]
    rows = math.ceil(len(charted) / _PANELS_IN_A_ROW)
    columns = math.ceil(len(charted) / rows)
    width = max(6.5, columns * (1.2 + 0.6 * max(len(models), 3)))
    figure = Figure(figsize=(width, 3 * rows + 0.5), layout="constrained")
    places, colours = np.arange(len(models)), [f"C{index}" for index in range(len(models))]
    for index, (table, line) in enumerate(charted, 1):
        panel = figure.add_subplot(rows, columns, index)
        measured = [line.measured[model] for model in models]
        cited = [table.published(line, model) for model in models]
        solid, hatched = places - 0.21 * table.is_papers, places + 0.21
        panel.bar(solid, measured, 0.4, color=colours)
        panel.bar(hatched, cited, 0.4, color="white", edgecolor=colours, hatch="////")
        for centres, figures, absent in ((solid, measured, "n/a"), (hatched, cited, "")):
            for centre, value in zip(centres, figures, strict=True):
                text = absent if math.isnan(value) else f"{value:.3f}".removeprefix("0")
                panel.annotate(text, (centre, np.nan_to_num(value)), (0, 3), **_BAR_LABEL)
        panel.axhline(table.published(line, BASELINE), color="0.3", linestyle="--", linewidth=1, zorder=0)
        panel.set_title(f"{table.recipe}\n{line.row.label}", fontsize=9, parse_math=False)
        panel.set_xticks(places, models, fontsize=8)
        panel.set(xlim=(-0.6, len(models) - 0.4), ylim=(0, 1.1 * np.nanmax([1, *measured])))
        panel.spines[["top", "right"]].set_visible(False)
    keys = {
        "measured": Patch(color="0.5"),
        "published": Patch(facecolor="white", edgecolor="0.5", hatch="////"),
        "official baseline, published": Line2D([], [], color="0.3", linestyle="--", linewidth=1),
    }
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=3, frameon=False)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=110)
