"""`check`: all that is wrong with a data set, in one report, before any training."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._core.files import PathLike, as_paths
from .._core.pool import worker_count
from ..errors import InputError
from ..features import LogMelSettings, front_end_from
from .audio import AudioError, AudioReader
from .audio.band import band_settings, recorded_rate
from .audio.recordings import Recordings, find_recordings
from .audio.survey import Survey, survey
from .clips import ClipTable, join_tables
from .labels import plausibility
from .labels.agreement import conflicts, has_nothing_to_learn
from .labels.pseudo_sheet import open_pseudo_labels, read_pseudo_labels, refuse_as_only_labels
from .labels.reading import Labels, collect_labels
from .labels.rows import LabelOptions, Row
from .problems import FileError, Problem
from .sheets import Sheet
from .splits import TEST_FOLDS
from .store.file_features import feature_blocks

# 80 dB below full scale: about three steps of 16-bit audio.
SILENT_AMPLITUDE = 1e-4
# Below this, no front end's power overflows.
_SAFE_PEAK = 1e9


class ClassCount(NamedTuple):
    recordings: int = 0
    events: int = 0
    seconds: float = 0.0  # of events


@dataclasses.dataclass
class CheckReport:
    """What `check` found. `errors` would stop training, and `warnings` would not."""

    problems: list[Problem]  # errors first, and otherwise by kind
    recordings: int
    seconds: float
    formats: collections.Counter[tuple[int, int]]  # readable recordings by (sample rate, channels)
    label_files: collections.Counter[str]  # by format
    labelled: int  # recordings with a label
    negative: int  # recordings that are annotated, and have none of the classes
    classes: dict[str, ClassCount]  # the most frequent first
    folds: dict[str, int]  # annotated recordings
    reviewed: int = 0  # recordings that are not annotated, but have verdicts on detections

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.is_error]

    @property
    def warnings(self) -> list[Problem]:
        return [problem for problem in self.problems if not problem.is_error]

    @property
    def not_annotated(self) -> int:
        return self.recordings - self.labelled - self.negative

    def as_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        listed = {
            name: [
                {"kind": kind, "file": os.fspath(path), "line": line, "cause": cause}
                for kind, path, line, cause, _ in found
            ]
            for name, found in (("errors", self.errors), ("warnings", self.warnings))
        }
        return {
            "recordings": self.recordings,
            "seconds": self.seconds,
            "formats": [
                {"sample_rate": rate, "channels": channels, "recordings": count}
                for (rate, channels), count in self.formats.most_common()
            ],
            "label_files": dict(self.label_files),
            "labelled": self.labelled,
            "negative": self.negative,
            "not_annotated": self.not_annotated,
            "reviewed": self.reviewed,
            "classes": {name: count._asdict() for name, count in self.classes.items()},
            "folds": self.folds,
            **listed,
        }


def check(
    audio: PathLike | Iterable[PathLike],
    labels: PathLike | Iterable[PathLike] = (),
    *,
    front_end: LogMelSettings | Mapping[str, Any] | None = None,
    channel: int | None = None,
    workers: int | None = None,
    progress: Callable[[float, int], None] | None = None,
    **options: Any,
) -> CheckReport:
    """Decodes every recording, reads the labels as `train` would, and lists all that is wrong with them.

    Args:
        audio: A folder of recordings, a file that lists them, or their paths.
        labels: One source of labels, several, or none to check the audio alone.
        front_end: The model's log-mel settings, in whose band the labelled calls should lie, or some of
            them by name. The others follow the recordings' sample rate, as in `train`.
        channel: The one channel to read instead of the average, counted from 0.
        workers: How many recordings are read at once. The default is one for each core.
        progress: Is called with the number of recordings that are done, and their total.
        **options: Those of `read_labels`, such as `columns` and `group_by`.

    Returns:
        The `errors` and `warnings`, each with its `kind`, `path`, `line` and `cause`, and the counts of
            recordings, classes and folds.

    Example:
        ```python
        report = dcasefast.check("recordings", "events.tsv")
        for problem in report.errors:
            print(problem)
        ```
    """
    label_options = LabelOptions(**options)
    workers = worker_count(workers)
    paths = list(dict.fromkeys(as_paths(labels)))
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{missing[0]}: no such file or folder")
    plausibility.refuse_unlisted_among(paths, label_options.unlisted)
    recordings = find_recordings(audio)
    problems: list[Problem] = []
    by_people, by_models = _read_all(paths, recordings, label_options, problems)
    sources, tables = list(by_people.values()), {path: source.table for path, source in by_people.items()}
    if not isinstance(front_end, LogMelSettings):
        asked, rate = dict(front_end or {}), recorded_rate(recordings.root, list(tables.values()))
        front_end = front_end_from(**band_settings(rate, asked) | asked)
    found = survey(recordings, workers, progress or (lambda done, total: None), channel)
    surveys = dict(zip(recordings.filenames, found, strict=True))

    problems += _audio_problems(recordings.root, surveys)
    problems += _overflows(recordings.root, surveys, front_end, channel)
    problems += conflicts(tables)
    is_all_read = len(by_people) + len(by_models) == len(paths)
    if sources and is_all_read:
        problems += _nothing_to_learn(tables)
    for sheet in by_models:
        problems += _pseudo_label_problems(sheet, recordings.root, tables, label_options)
    annotated, labelled = _annotated(sources)
    reviewed = {name for table in tables.values() for name in table.select(table.reviewed).filenames}
    reviewed -= annotated.keys()
    if sources and is_all_read and not by_models and label_options.unlisted is None:
        cause = "is not annotated, so it is left out; it is not taken for a recording without events"
        unlisted = (
            recordings.root / name for name in surveys if name not in annotated and name not in reviewed
        )
        problems += (Problem("not annotated", path, None, cause, is_error=False) for path in unlisted)
    for source in sources:
        own = [surveys[name] for name in source.table.filenames]
        seconds = np.array([np.nan if clip.failure else clip.seconds for clip in own])
        problems += plausibility.late_events(source, seconds, np.array([bool(clip.remark) for clip in own]))
        problems += plausibility.calls_outside_band(source, front_end)
        problems += plausibility.overlapping_events(source)
        problems += plausibility.unnamed_events(source)
    classes, first_rows = _count_classes(sources)
    problems += plausibility.similar_classes({name: first_rows[name] for name in classes})
    problems += plausibility.group_leaks(sources)
    problems += plausibility.copies_across_folds(recordings.root, list(tables.values()))
    problems.sort(key=lambda problem: (not problem.is_error, problem.kind))
    return CheckReport(
        problems,
        len(surveys),
        sum(clip.seconds for clip in found),
        collections.Counter((clip.sample_rate, clip.channels) for clip in found if not clip.failure),
        collections.Counter(file.format for source in sources for file in source.files),
        len(labelled),
        len(annotated) - len(labelled),
        classes,
        dict(sorted(collections.Counter(filter(None, annotated.values())).items())),
        len(reviewed),
    )


def _read_all(
    paths: list[Path], recordings: Recordings, options: LabelOptions, problems: list[Problem]
) -> tuple[dict[Path, Labels], list[Sheet]]:
    """The labels by people that can be read, and the sheets of pseudo-labels."""
    by_people, by_models = {}, []
    for path in paths:
        try:
            if sheet := open_pseudo_labels(path, options.encoding):
                by_models.append(sheet)
                continue
            by_people[path] = collect_labels(path, recordings, options, problems)
        except FileError as error:
            problems.append(error.problem)
            continue
        if not by_people[path].table.classes:
            problems.append(Problem("no labels", path, None, "gives none of the recordings a label"))
    return by_people, by_models


def _audio_problems(root: Path, surveys: Mapping[str, Survey]) -> Iterator[Problem]:
    rates = collections.Counter(clip.sample_rate for clip in surveys.values() if not clip.failure)
    usual_rate = max(rates, key=lambda rate: (rates[rate], rate), default=0)
    for name, clip in surveys.items():
        if clip.failure:
            yield Problem("unreadable audio", root / name, None, clip.failure)
            continue
        if clip.remark:
            yield Problem("damaged audio", root / name, None, clip.remark, is_error=False)
        if clip.amplitude < SILENT_AMPLITUDE:
            mixed = " once its channels are averaged" if clip.channels > 1 else ""
            yield Problem("silent audio", root / name, None, f"is silent{mixed}", is_error=False)
        if clip.sample_rate != usual_rate:
            cause = f"is sampled at {clip.sample_rate} Hz, and {rates[usual_rate]} others at {usual_rate} Hz"
            yield Problem("mixed rates", root / name, None, cause, is_error=False)


def _overflows(
    root: Path, surveys: Mapping[str, Survey], front_end: LogMelSettings, channel: int | None
) -> Iterator[Problem]:
    """Computes the features of the few recordings that lie far beyond full scale, as training would."""
    for path in (root / name for name, clip in surveys.items() if clip.peak > _SAFE_PEAK):
        try:
            with AudioReader(path, front_end.sample_rate, channel=channel) as reader:
                for _ in feature_blocks(reader, front_end):
                    pass
        except AudioError as error:
            yield Problem("unreadable audio", path, None, error.cause)


def _nothing_to_learn(tables: Mapping[Path, ClipTable]) -> Iterator[Problem]:
    """Whatever fold is held out."""
    path, classes = next(iter(tables)), sorted({name for table in tables.values() for name in table.classes})
    parts = []
    for table in tables.values():
        is_test = np.zeros(len(table), bool) if table.folds is None else np.isin(table.folds, TEST_FOLDS)
        parts.append(table.with_classes(classes, path).select((table.annotated | table.reviewed) & ~is_test))
    if not any(part.targets.any() for part in parts):
        if classes:
            yield Problem(
                "nothing to learn",
                path,
                None,
                "has labels only in its test fold"
                if any(table.targets.any() for table in tables.values())
                else "has no accepted detection",
            )
    elif all(part.events is None for part in parts) and has_nothing_to_learn(join_tables(parts)):
        cause = "gives every training clip the same labels, so there is nothing to learn"
        yield Problem("nothing to learn", path, None, cause)


def _pseudo_label_problems(
    sheet: Sheet, audio: Path, by_people: Mapping[Path, ClipTable], options: LabelOptions
) -> Iterator[Problem]:
    try:
        _, table = read_pseudo_labels(sheet, audio, options.encoding)
        if by_people:
            table.with_classes(sorted({name for own in by_people.values() for name in own.classes}), "it")
        else:
            refuse_as_only_labels(sheet, options)
    except FileError as error:
        yield error.problem
    except InputError as error:
        yield Problem("pseudo-labels", sheet.path, None, str(error))


def _annotated(sources: list[Labels]) -> tuple[dict[str, str], set[str]]:
    """The annotated recordings with their folds, and those of them that have a label."""
    annotated: dict[str, str] = {}
    labelled: set[str] = set()
    for table, *_ in sources:
        for clip in np.flatnonzero(table.annotated).tolist():
            annotated[table.filenames[clip]] = "" if table.folds is None else str(table.folds[clip])
        labelled.update(
            table.filenames[clip] for clip in np.flatnonzero(table.targets.any(1) & table.annotated).tolist()
        )
    return annotated, labelled


def _count_classes(sources: list[Labels]) -> tuple[dict[str, ClassCount], dict[str, Row]]:
    counts: dict[str, ClassCount] = {}
    first_rows: dict[str, Row] = {}
    for table, _, class_rows, *_ in sources:
        events: np.ndarray = np.zeros(len(table.classes))
        seconds = events
        if table.events is not None:
            events = np.bincount(table.events.label, minlength=len(events))
            seconds = np.bincount(table.events.label, table.events.offset - table.events.onset, len(events))
        for index, clips in enumerate(np.count_nonzero(table.targets, 0).tolist()):
            first_rows.setdefault(name := table.classes[index], class_rows[index])
            before = counts.get(name, ClassCount())
            all_events, all_seconds = before.events + events[index], before.seconds + seconds[index]
            counts[name] = ClassCount(before.recordings + clips, int(all_events), float(all_seconds))
    return dict(sorted(counts.items(), key=lambda item: (-item[1].events, -item[1].recordings))), first_rows
