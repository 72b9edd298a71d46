"""Readers for the tables of DCASE 2019 tasks 3 and 5, and for clip durations."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..._core.files import PathLike
from ..._core.tables import path_from_cell
from ...data.labels.cells import Numbers, label_key
from ...data.labels.rows import OFFSET_COLUMNS, ONSET_COLUMNS
from ...data.labels.times import TimeColumns, event_times
from ...data.problems import Problem, raise_errors
from ...data.sheets import FILE_COLUMNS, Sheet, read_sheet
from ...errors import InputError
from ..seld import AZIMUTH, CLASS, SELD_CLASSES, SeldEvents
from ..sonyc import level_of
from .columns import read_filenames, read_numbers, refuse_cells, required_column

SELD_LABEL_COLUMN = "soundeventrecording"
SONYC_ANNOTATOR_COLUMN = "annotatorid"
_SELD_OUTPUT_TITLES = ("frame", "class", "azimuth", "elevation")
_DURATION_COLUMNS = ("duration", "durations", "durationseconds", "seconds", "length")


def read_durations(path: PathLike) -> dict[str, float]:
    """Seconds by file name, from a table with `filename` and `duration`."""
    sheet = read_sheet(path, _DURATION_COLUMNS)
    columns = [required_column(sheet, _DURATION_COLUMNS)]
    seconds = read_numbers(sheet, columns)
    refuse_cells(sheet, columns, seconds <= 0, "above 0")
    # DESED has editions with a row for each event.
    name_column = required_column(sheet, FILE_COLUMNS)
    durations: dict[str, float] = {}
    for (line, cells), value in zip(sheet.rows, seconds[:, 0].tolist(), strict=True):
        if durations.setdefault(path_from_cell(cells[name_column]).replace("\\", "/"), value) != value:
            raise sheet.error(line, f"{cells[name_column]!r} has another duration further up")
    return durations


def read_seld_events(path: PathLike) -> SeldEvents:
    """One recording's metadata, in row order."""
    roles = (SELD_LABEL_COLUMN,), ONSET_COLUMNS, OFFSET_COLUMNS, ("azi", "azimuth"), ("ele", "elevation")
    sheet = read_sheet(path, itertools.chain(*roles), required=(SELD_LABEL_COLUMN,))
    name, onset, offset, *angles = (required_column(sheet, titles) for titles in roles)
    position = {label_key(label): index for index, label in enumerate(SELD_CLASSES)}
    label = np.array([position.get(label_key(cells[name]), -1) for _, cells in sheet.rows], np.int64)
    refuse_cells(sheet, [name], label < 0, f"one of {', '.join(SELD_CLASSES)}")
    problems: list[Problem] = []
    onsets, offsets = event_times(sheet, TimeColumns(onset, offset), [True] * len(label), problems)
    raise_errors(problems)
    return SeldEvents(label, np.array(onsets), np.array(offsets), *read_numbers(sheet, angles).T)


def _seld_output_titles(cells: list[str]) -> Sequence[str] | None:
    is_row = len(cells) == len(_SELD_OUTPUT_TITLES) and not np.isnan(Numbers(cells, ",").signed(cells[0]))
    return _SELD_OUTPUT_TITLES if is_row or not cells else None


def read_seld_output(path: PathLike) -> np.ndarray:
    """A submission file's rows of frame, class, azimuth and elevation. An empty file has none."""
    sheet = read_sheet(path, _SELD_OUTPUT_TITLES, ("frame",), _seld_output_titles)
    columns = [required_column(sheet, [title]) for title in _SELD_OUTPUT_TITLES]
    rows = read_numbers(sheet, columns)
    counts = rows[:, :AZIMUTH]
    refuse_cells(sheet, columns[:AZIMUTH], (counts < 0) | (counts % 1 != 0), "a whole number from 0 up")
    refuse_cells(sheet, [columns[CLASS]], rows[:, CLASS] >= len(SELD_CLASSES), f"below {len(SELD_CLASSES)}")
    return rows


@dataclasses.dataclass(frozen=True, eq=False)
class SonycAnnotations:
    """One row for each clip and annotator."""

    tags: list[str]  # the fine ones, then the coarse ones
    filenames: np.ndarray
    splits: np.ndarray
    annotators: np.ndarray  # above 0 a volunteer, below 0 staff, and 0 the verified truth
    presence: np.ndarray  # int8 (rows, tags): 0, 1, or -1 for not judged

    def verified(self) -> tuple[list[str], np.ndarray]:
        """The validation clips, and which tags are on each."""
        rows = (self.annotators == 0) & (self.splits == "validate")
        return self.filenames[rows].tolist(), self.presence[rows] == 1


def read_sonyc_annotations(path: PathLike) -> SonycAnnotations:
    return sonyc_annotations(read_sheet(path, ("split", SONYC_ANNOTATOR_COLUMN)))


def _sonyc_tag(title: str) -> str | None:
    """The tag of a presence column, in the taxonomy's spelling."""
    if not (found := re.fullmatch(r"(\d+) (?:(\d+|x) )?(.+) presence", re.sub("[-_]", " ", title.lower()))):
        return None
    category, subtype, name = found.groups()
    return category + (f"-{subtype.upper()}" if subtype else "") + "_" + name.replace(" ", "-")


def sonyc_annotations(sheet: Sheet) -> SonycAnnotations:
    name, split = required_column(sheet, FILE_COLUMNS), required_column(sheet, ["split"])
    annotator = required_column(sheet, [SONYC_ANNOTATOR_COLUMN])
    column_of = {tag: column for column, title in enumerate(sheet.titles) if (tag := _sonyc_tag(title))}
    if not column_of:
        raise InputError(f"{sheet.path} has no columns such as '5-3_siren_presence'")
    tags = sorted(column_of, key=lambda tag: level_of(tag) == "coarse")
    columns = [column_of[tag] for tag in tags]
    presence = read_numbers(sheet, columns)
    refuse_cells(sheet, columns, ~np.isin(presence, (-1, 0, 1)), "0, 1 or -1")
    annotators = read_numbers(sheet, [annotator])[:, 0]
    refuse_cells(sheet, [annotator], annotators % 1 != 0, "a whole number")
    read_filenames(sheet.select(annotators == 0), name)
    return SonycAnnotations(
        tags,
        np.array(sheet.cells(name), str),
        np.array([cells[split].lower() for _, cells in sheet.rows], str),
        annotators.astype(np.int64),
        presence.astype(np.int8),
    )


def read_sonyc_taxonomy(path: PathLike) -> tuple[list[str], list[str]]:
    """The fine and the coarse tags, spelled as in the annotations."""
    import yaml

    try:
        tree = yaml.safe_load(Path(path).read_bytes())
        fine = [
            f"{category}-{subtype}_{name}"
            for category, subtypes in tree["fine"].items()
            for subtype, name in subtypes.items()
        ]
        return fine, [f"{category}_{name}" for category, name in tree["coarse"].items()]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (yaml.YAMLError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is not a SONYC taxonomy: YAML with 'fine' and 'coarse' tags") from error
