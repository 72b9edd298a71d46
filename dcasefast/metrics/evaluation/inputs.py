"""Opens what `evaluate` is given on either side: a table of clips, or labels in any other format."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...data.clips import ClipTable
from ...data.labels.clip_sheet import sheet_labels
from ...data.labels.discovery import parse_label_file
from ...data.labels.names import LabelNames
from ...data.labels.reading import assemble, collect_labels
from ...data.labels.rows import COLUMNS, LabelFile, LabelOptions
from ...data.problems import Problem, raise_errors, summaries
from ...data.sheets import FILE_COLUMNS, Sheet, title_key
from ...errors import InputError
from .task_tables import SELD_LABEL_COLUMN

_PREDICTED_COLUMNS = ("prediction", "predicted", "predictedlabel", "predictedclass", "pred", "ypred")


class Labelled(NamedTuple):
    path: Path
    table: ClipTable
    notes: list[str]
    files: Sequence[LabelFile] = ()

    @property
    def per_recording(self) -> bool:
        """Whether each recording has a file of its own, so that one without a file was not listened to."""
        return len(self.files) >= len(self.table) > 0 and (
            self.path.is_dir() or not any(row.name for row in self.files[0].rows)
        )


def read_side(path: Path, options: LabelOptions, classes: Sequence[str] = ()) -> Sheet | Labelled:
    """A table that names its recordings stays a sheet: it may hold labels, scores or a task's own columns."""
    problems: list[Problem] = []
    if path.is_dir():
        labels = collect_labels(path, None, options, problems)
    else:
        found = parse_label_file(
            path, options, problems, True, (SELD_LABEL_COLUMN, "id"), map(title_key, classes)
        )
        if isinstance(found, Sheet):
            raise_errors(problems)
            if not found.has(FILE_COLUMNS) and (column := found.column(["id"])) is not None:
                found.titles[column] = "filename"  # Kaggle's leaderboards
            return found
        labels = assemble(path, {path.name: found}, options, problems)
    raise_errors(problems)
    return Labelled(path, labels.table, summaries(problems), labels.files)


def labels_of(side: Sheet | Labelled, options: LabelOptions) -> Labelled:
    """It may have no clips, as when nothing was detected."""
    if isinstance(side, Labelled):
        return side
    problems: list[Problem] = []
    table = assemble(
        side.path, {side.path.name: sheet_labels(side, options, problems)}, options, problems
    ).table
    raise_errors(problems)
    return Labelled(side.path, table, [])


def _is_event_table(file: LabelFile) -> bool:
    """Such tables in a folder are a system's events at several thresholds, not parts of one output."""
    names = {row.name for row in file.rows} - {""}
    return (
        file.format == "sheet"
        and file.has_times
        and not all(LabelNames(file.path.name).is_named_after(name) for name in names)
    )


def read_output(path: Path, options: LabelOptions, classes: Sequence[str] = ()) -> Sheet | Labelled:
    """A system's output. Beside a column of predicted labels, any other labels are the truth."""
    sheet = read_side(path, options, classes)
    if isinstance(sheet, Labelled):
        if path.is_dir() and any(map(_is_event_table, sheet.files)):
            raise InputError(f"{path} has no events.tsv; for PSDS over its tables, pass --durations")
        return sheet
    chosen = {role: options.column(sheet, role) for role in options.columns or ()}
    column = sheet.column(_PREDICTED_COLUMNS)
    if column is not None and sheet.titles[column] not in classes:
        chosen.setdefault("label", column)
    for role, column in chosen.items():
        rivals = {title for title in sheet.titles if title_key(title) in COLUMNS[role]} - {*classes}
        sheet.titles[:] = ["" if title in rivals else title for title in sheet.titles]
        if column is not None:
            sheet.titles[column] = COLUMNS[role][0]
    return sheet
