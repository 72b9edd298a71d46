"""Finds the label files in a folder, and refuses to pass over any that it cannot read."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from ..._core.files import PathLike
from ...errors import option
from ..audio.recordings import AUDIO_SUFFIXES, NameMatcher, find_files, name_stem
from ..problems import FileError, Problem
from .class_folders import read_class_folders
from .formats import LABEL_SUFFIXES, NotLabels, read_label_file
from .guesses import Guesses, sign_of_origin, written_by_predict
from .names import LabelNames, without_ending
from .rows import LabelFile, LabelOptions, Row
from .source import LabelSource

_DOCUMENTS = re.compile(r"(.*/)?(read_?me|licen[cs]e|copying|attribution|citation)s?(\.\w+)?", re.IGNORECASE)
_LITTER = re.compile(r"(.*/)?(~\$.*|.*~|thumbs\.db|desktop\.ini)", re.IGNORECASE)
_OUTPUT_MARKERS = ("training.json", "run.json", "store.json", "ensemble.json")
_PREDICTED_TABLES = ("scores.csv", "failed.csv")
# Formats of other programs that hold labels, and those that may.
_FOREIGN_LABELS = (".eaf", ".jams", ".svl", ".rttm", ".trs", ".cha", ".exb", ".not.mat", ".phn", ".wrd")
_DATA_FILES = (
    *(".json", ".jsonl", ".xml", ".yaml", ".yml", ".parquet", ".feather", ".mat", ".pkl", ".rds", ".h5"),
    *(".sqlite", ".db", ".numbers", ".arff", ".srt", ".vtt", ".tab", ".dat", ".aup", ".aup3"),
)
# Pictures, documents, features and audio editors' caches are often named after a recording too.
_NO_LABELS = (
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".html", ".md", ".npy", ".npz", ".pt", ".zip"),
    *(".md5", ".sha256", ".bak", ".asd", ".pkf", ".pk", ".sfk", ".reapeaks"),
)


def read_label_folder(
    folder: Path, matcher: NameMatcher | None, options: LabelOptions, problems: list[Problem]
) -> dict[str, LabelFile]:
    """The label files by their paths within `folder`. Without any, its sub-folders are the classes."""
    names = find_files(folder, ("",))
    recordings = [name for name in names if name.lower().endswith(AUDIO_SUFFIXES)]
    if options.title("label") == "folder" and recordings:
        return {"": read_class_folders(folder, recordings, options, problems)}
    outputs = _output_folders(names)
    problems += (_skipped(folder / name, "it holds a run or predictions, and not labels") for name in outputs)
    others = [
        name for name in names if not name.startswith(outputs) and _may_hold_labels(folder, name, matcher)
    ]
    found = _Found(folder, matcher, options, problems)
    for name in others:
        if name.lower().endswith(LABEL_SUFFIXES):
            found.read(name)

    unknown = [name for name in others if not name.lower().endswith(LABEL_SUFFIXES)]
    audio = recordings + (matcher.recordings.filenames if matcher else [])
    foreign = list(_foreign_label_files(unknown, audio, found.files, options)) if unknown else []
    if found.files or found.has_unreadable:
        problems += (_unknown_kind(folder / name).problem for name in foreign)
        problems += (_skipped(error.problem.path, "it holds a model's guesses") for error in found.guesses)
        return found.files
    has_subfolders = any("/" in name for name in recordings)
    for error in found.guesses:
        if not has_subfolders or not written_by_predict(Path(error.problem.path)):
            raise error
    problems += (_skipped(error.problem.path, "it holds a model's guesses") for error in found.guesses)
    for name in (
        foreign + found.unread_tables + [name for name in unknown if name.lower().endswith(_DATA_FILES)]
    ):
        raise _unknown_kind(folder / name, has_subfolders)
    if not has_subfolders:
        raise FileError(folder, "holds neither label files nor a folder of recordings for each class")
    return {"": read_class_folders(folder, recordings, options, problems)}


class _Found:
    """What became of each file that was tried."""

    def __init__(
        self, folder: Path, matcher: NameMatcher | None, options: LabelOptions, problems: list[Problem]
    ) -> None:
        self._folder, self._matcher, self._options, self._problems = folder, matcher, options, problems
        self.files: dict[str, LabelFile] = {}
        self.guesses: list[Guesses] = []  # what a detector left beside the recordings
        self.unread_tables: list[str] = []
        self.has_unreadable = False

    def read(self, name: str) -> None:
        path, matcher = self._folder / name, self._matcher
        source = LabelSource(path, self._options, self._problems, is_alone=False)
        try:
            file = read_label_file(source)
            if matcher and file.rows == [Row(path, None, "")] and not _has_recording(matcher, name):
                self._problems.append(_skipped(path, "it has no labels, and is named after no recording"))
            else:
                self.files[name] = file
        except FileError as error:
            if isinstance(error, Guesses) and sign_of_origin(path):
                self.guesses.append(error)
            elif isinstance(error, NotLabels) and not _has_recording(matcher, name) and _is_prose(source):
                why = "it holds no labels that can be read, and is named after no recording"
                self._problems.append(_skipped(path, why))
                if path.suffix.lower() != ".txt":
                    self.unread_tables.append(name)
            else:
                self._problems.append(error.problem)
                self.has_unreadable = True


def _is_prose(source: LabelSource) -> bool:
    """Whether no line has a recording's name beside another cell, as a sheet of labels would."""
    suffixes = "|".join(map(re.escape, AUDIO_SUFFIXES))
    row = rf'\w({suffixes})"?([\t,;|]| +\S+$)|[\t,;|].*\w({suffixes})"?$'
    return not re.search(row, source.text[: 1 << 14], re.IGNORECASE | re.MULTILINE)


def _may_hold_labels(folder: Path, name: str, matcher: NameMatcher | None) -> bool:
    if name.lower().endswith((*AUDIO_SUFFIXES, *_NO_LABELS)) or _LITTER.fullmatch(name):
        return False
    if name in (*_PREDICTED_TABLES, "remarks.csv") and written_by_predict(folder / name):
        return False
    return not _DOCUMENTS.fullmatch(name) or _has_recording(matcher, name)


def _foreign_label_files(
    unknown: list[str], audio: list[str], files: dict[str, LabelFile], options: LabelOptions
) -> Iterator[str]:
    """Files of unknown kinds that seem to be about a recording which no other file labels."""
    recordings = set(map(name_stem, audio))
    labelled = {stem for name in files for stem in _stems(name)}
    labelled.update(map(name_stem, {row.name for file in files.values() for row in file.rows}))
    # A kind that also lies beside labelled recordings is a recorder's notes, but makes no negative.
    notes = {Path(name).suffix for name in unknown if _stems(name) & labelled}
    for name in unknown:
        stems, are_notes = _stems(name), Path(name).suffix in notes and options.unlisted != "negative"
        if stems.isdisjoint(labelled) and (
            name.lower().endswith(_FOREIGN_LABELS) or (stems & recordings and not are_notes)
        ):
            yield name


def _stems(name: str) -> set[str]:
    """The recordings that a file may be named after."""
    parts = name_stem(name).split(".")[:-1]
    stems = list(itertools.accumulate(parts, lambda stem, part: f"{stem}.{part}"))
    return {*stems, *map(without_ending, stems)}


def _unknown_kind(path: Path, may_be_sorted: bool = False) -> FileError:
    cause = "may hold labels, but in no form that can be read; convert it to a sheet, or move it away"
    if may_be_sorted:
        cause += f". If the folders are the classes, pass {option('columns', {'label': 'folder'})}"
    return FileError(path, cause)


def _skipped(path: PathLike, why: str) -> Problem:
    return Problem("skipped file", path, None, f"was skipped: {why}", is_error=False)


def _output_folders(names: list[str]) -> tuple[str, ...]:
    """Those that dcasefast wrote below a folder. Their tables would pass for its labels."""

    def holding(file: str) -> set[str]:
        return {name.removesuffix(file) for name in names if name.endswith(f"/{file}")}

    predictions = set.intersection(*map(holding, _PREDICTED_TABLES))
    return tuple(sorted(predictions.union(*map(holding, _OUTPUT_MARKERS))))


def _has_recording(matcher: NameMatcher | None, relative: str) -> bool:
    return bool(matcher and LabelNames(relative).find(matcher, ""))
