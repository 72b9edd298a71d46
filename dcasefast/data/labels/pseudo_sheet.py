"""The sheet of model-labelled tags: a row for each label, with its score and the model that gave it."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..._core.formats import Format
from ..._core.tables import path_cell, path_from_cell, text_cell, write_table
from ...errors import InputError
from ..audio.recordings import Recordings
from ..clips import ClipTable
from ..leaks import KnownClips, refuse_trained_on
from ..problems import FileError, Problem, raise_errors
from ..sheets import FILE_COLUMNS, Sheet, find_header, parse_sheet, read_text
from .clip_sheet import tags_cell
from .guesses import Review
from .reading import read_labels
from .rows import LabelOptions

_RECEIPT = Format(
    "dcasefast-pseudo-labels", 1, fields={"clips": list, "sheet": str, "job": list, "result": dict}
)
THRESHOLD, MAX_LABELS = 0.3, 3
_TITLES = ("filename", "label", "score", "source_model", "audio_folder")


def write_pseudo_labels(
    path: Path, root: Path, source: str, labels: Iterable[tuple[str, str, float]]
) -> None:
    """`labels` are (file name under `root`, class, score). The root is noted as seen from the sheet."""
    folder = os.path.relpath(os.path.realpath(root), os.path.realpath(path.parent))
    origin = text_cell(source), path_cell(folder)

    def rows() -> Iterator[Sequence[object]]:
        yield _TITLES
        for filename, label, score in labels:
            yield path_cell(filename), tags_cell((label,)), f"{score:.4g}", *origin

    write_table(path, rows(), "," if path.suffix.lower() == ".csv" else "\t")


def open_pseudo_labels(path: Path, encoding: str | None = None) -> Sheet | None:
    """The sheet, if a model's labels are what `path` holds."""
    if not path.is_file():
        return None
    try:
        text = read_text(path, encoding or "utf-8")
    except FileError:
        return None  # the readers of people's labels know more formats, and name the cause
    if header := find_header(path, text, ("sourcemodel",), FILE_COLUMNS):
        sheet = parse_sheet(path, text, header)
        return None if sheet.column(("score",)) is None else sheet
    return None


def refuse_as_only_labels(sheet: Sheet, options: LabelOptions) -> None:
    """With no labels by people beside it, the sheet would be the ground truth."""
    problems: list[Problem] = []
    reviewed = LabelOptions(accept_guesses=options.accept_guesses)
    Review(sheet, reviewed.column(sheet, "label"), reviewed).verdicts(False, problems)
    raise_errors(problems)


def read_pseudo_labels(
    sheet: Sheet, audio: Path, encoding: str | None = None, others: Iterable[Path] = ()
) -> tuple[Path, ClipTable]:
    """The folder of the sheet's clips, and their table. It is `audio` if they are not where they were.

    The path goes through the same symbolic links as the nearest of `audio` and the `others`.
    """
    folders = set(sheet.cells(sheet.column(("audiofolder",)))) - {""}
    if len(folders) > 1:
        raise InputError(f"{sheet.path} joins the pseudo-labels of several folders; give each its own sheet")
    if folders:
        folder = Path(os.path.realpath(sheet.path.parent / path_from_cell(folders.pop())))
        if any((folder / path_from_cell(name)).exists() for name in sheet.cells(sheet.column(FILE_COLUMNS))):
            audio = _reached_from(folder, [audio, *others])
    table = read_labels(sheet.path, audio, "unlabelled", encoding=encoding or "utf-8", accept_guesses=True)
    return audio, dataclasses.replace(table.select(table.annotated), events=None, bands=None)


def _reached_from(real: Path, folders: Iterable[Path]) -> Path:
    starts = [Path(os.path.abspath(folder)) for folder in folders]
    ways = {Path(os.path.realpath(path)): path for start in starts for path in (start, *start.parents)}
    nearest = next(path for path in (real, *real.parents) if path in ways)
    return ways[nearest] / real.relative_to(nearest)


def _receipt_path(sheet: Path) -> Path:
    return sheet.with_name(f".{sheet.name}.json")


def write_receipt(sheet: Path, source: str, known: Iterable[KnownClips], fields: dict[str, Any]) -> None:
    """Notes what the sheet was made from. `known` are the clips of the runs that `source` names."""
    content = {"source": text_cell(source), "clips": [clips.to_dict() for clips in known], **fields}
    _RECEIPT.write(_receipt_path(sheet), content)


def read_receipt(sheet: Path) -> dict[str, Any] | None:
    path = _receipt_path(sheet)
    return _RECEIPT.read(path) if path.exists() else None


def refuse_leaking_tagger(sheet: Sheet, validation: Recordings) -> None:
    receipt = read_receipt(sheet.path) or {}
    if receipt.get("source") in sheet.cells(sheet.column(("sourcemodel",))):
        known = [KnownClips.from_dict(clips, _receipt_path(sheet.path)) for clips in receipt["clips"]]
        refuse_trained_on(validation, known, f"the model that made {sheet.path}")
