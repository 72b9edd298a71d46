"""The last stage: the CRNNs' mean scores, decoded with searched thresholds, on the reported clips."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import distributed
from ..._core.files import atomic_write, sampled_digest
from ..._core.outputs import OutputExists, OutputFolder
from ..._core.progress import one_stage
from ...data.audio.recordings import Recordings
from ...data.clips import ClipTable
from ...errors import option
from ...inference import Predictor, load_model
from ...inference.decoding import detect_all
from ...inference.saving.ensemble_folder import ENSEMBLE_FILE, save_ensemble
from ...inference.scores import RecordingScores
from ...inference.thresholds import search_decoding
from ...metrics import Report, event_report, tag_report
from ...metrics.figures import by_class, defined_mean, ratio
from ...models.run import SETTINGS_FILE, WEIGHTS_FILE, load_run
from ...training.data import TrainingData
from ...training.recipe import Recipe
from ...training.report import report_on_training
from ...training.runtime import Runtime
from ...training.stores import check_events
from ..datasets.domestic import Domestic2018
from ..results import (
    RESULTS_FILE,
    SUBMISSION_FOLDER,
    TaskResult,
    new_results,
    read_results,
    remarks_of,
    write_results,
    write_submission,
)
from ..task import DataSet
from .table import ALL, TABLE_FILE, markdown

_ENSEMBLES_FOLDER = "ensembles"
_TASK = Domestic2018()

ScoresByFile = dict[str, RecordingScores]


class Member(NamedTuple):
    name: str
    recipe: Recipe
    run: Path
    steps: int  # output frames in 10 s


def finished_results(folder: Path, members: Sequence[Member], data: TrainingData) -> TaskResult | None:
    """The results that `folder` holds, which must be of these members and clips."""
    if (record := read_results(folder)) is None:
        return None
    for name, value in _identity(members, data).items():
        if record["options"].get(name) != value:
            raise OutputExists(
                f"{folder} holds results for other {name.replace('_', ' ')}",
                f"choose another folder, or replace them with {option('stages', 'ensembles')}",
            )
    return TaskResult.of(folder, record) if record["weights"] == list(map(_weights_digest, members)) else None


def build_ensembles(
    folder: Path, members: Sequence[Member], data_set: DataSet, remarks: dict[str, str], runtime: Runtime
) -> TaskResult:
    """Every rank calls it, and scores with its share of the members."""
    data = data_set.splits[1]
    assert data.searched is not None
    recordings = Recordings(data.root, data.searched.filenames + data.reported_names)
    own = {}
    for member in distributed.share(members):
        predictor = load_model(member.run, device=runtime.device, fused=member.recipe.fused)
        scored = predictor.score_all(recordings, one_stage(runtime.progress, f"Scoring: {member.name}"))
        own[member.name] = {clip.filename: clip for clip in scored}
    by_member = {name: scores for part in distributed.gather(own) for name, scores in part.items()}
    scores = [by_member[member.name] for member in members]
    return distributed.on_leader(lambda: _finish(folder, members, scores, data_set, remarks, runtime))


def _identity(members: Sequence[Member], data: TrainingData) -> dict[str, Any]:
    assert data.searched is not None
    return {
        "members": [member.name for member in members],
        "searched_clips": data.fingerprint(data.searched),
        "reported_clips": [data.fingerprint(table) for table in data.reported.values()],
    }


def _weights_digest(member: Member) -> int | None:
    return sampled_digest(member.run / WEIGHTS_FILE) if (member.run / SETTINGS_FILE).exists() else None


def _systems(members: Sequence[Member]) -> Iterator[tuple[str, list[int]]]:
    """Each CRNN alone, the ensemble of each time resolution, and last that of them all."""
    for row, member in enumerate(members):
        yield member.name, [row]
    for steps in sorted({member.steps for member in members}):
        yield f"{steps}-steps", [row for row, member in enumerate(members) if member.steps == steps]
    yield ALL, list(range(len(members)))


def _finish(
    folder: Path,
    members: Sequence[Member],
    scores: Sequence[ScoresByFile],
    data_set: DataSet,
    remarks: dict[str, str],
    runtime: Runtime,
) -> TaskResult:
    data, collar = data_set.splits[1], members[0].recipe.collar
    assert data.searched is not None
    remarks = remarks | remarks_of(list(scores[0].values()))
    if data.origin:
        for table in (data.searched, *data.reported.values()):
            seconds = np.array([scores[0][name].duration for name in table.filenames])
            check_events(table, seconds, remarks, data.origin)
    output = OutputFolder(folder)
    output.check_own(_ENSEMBLES_FOLDER, SUBMISSION_FOLDER, ENSEMBLE_FILE, TABLE_FILE)
    (folder / RESULTS_FILE).unlink(missing_ok=True)  # it is written last, and marks the stage as finished
    for stale in (_ENSEMBLES_FOLDER, SUBMISSION_FOLDER):
        shutil.rmtree(folder / stale, ignore_errors=True)

    runs = [load_run(member.run) for member in members]
    reports: dict[str, dict[str, Report]] = {name: {} for name in data.reported}
    ensembles, submissions = [], {}
    for index, (system, rows) in enumerate(_systems(members)):
        predictor, own = Predictor([runs[row] for row in rows]), [scores[row] for row in rows]
        searched = _mean_scores(predictor, own, data.searched)
        predictor.decoding = search_decoding(predictor.decoding, data.searched, searched, collar)
        if index >= len(members):
            ensembles.append(system)
            home = folder if system == ALL else folder / _ENSEMBLES_FOLDER / system
            with output.rewriting(_ENSEMBLES_FOLDER, ENSEMBLE_FILE):
                save_ensemble(home, [members[row].run for row in rows], predictor.decoding)
        for name, truth in data.reported.items():
            scored = _mean_scores(predictor, own, truth)
            if data.origin:
                reports[name][system] = _report(truth, predictor, scored, collar)
                continue
            reports[name][system] = _TASK.score(truth, predictor, scored)
            if system == ALL:
                submissions[name] = write_submission(folder, name, _TASK, data_set, predictor, scored)

    record = _record(members, data_set, reports, remarks) | {"submissions": submissions}
    with output.rewriting(TABLE_FILE), atomic_write(folder / TABLE_FILE, "w") as file:
        file.write(markdown(data, reports, ensembles, record["report"]["notes"]))
    write_results(folder, record)
    if runtime.report and data.reported:
        truth = next(iter(data.reported.values()))
        scored = _mean_scores(Predictor(runs), scores, truth)
        report_on_training(folder, data.root, truth, runtime.device, scored=scored)
    return TaskResult.of(folder, record)


def _mean_scores(
    predictor: Predictor, scores: Sequence[ScoresByFile], table: ClipTable
) -> list[RecordingScores]:
    return [predictor.mean([member[name] for member in scores]) for name in table.filenames]


def _report(
    truth: ClipTable, predictor: Predictor, scored: Sequence[RecordingScores], collar: float
) -> Report:
    """For a user's clips: event scores if they have times, and otherwise the F1 of their tags."""
    if truth.events is not None:
        found = detect_all(scored, predictor.decoding)
        return event_report(truth.events, found, truth.classes, collar)
    scores, present = np.array([one.clip for one in scored]), truth.targets > 0
    report, found_tags = tag_report(present, scores, truth.classes), scores >= predictor.thresholds
    f1 = ratio(2 * (found_tags & present).sum(0), found_tags.sum(0) + present.sum(0))
    report.metrics["clip_f1_macro"] = defined_mean(f1)
    report.per_class |= by_class(truth.classes, clip_f1=f1)
    return report


def _record(
    members: Sequence[Member],
    data_set: DataSet,
    reports: Mapping[str, Mapping[str, Report]],
    remarks: dict[str, str],
) -> dict[str, Any]:
    """The headline is the ensemble of all on the first reported set."""
    data, headline, scored = data_set.splits[1], Report("plain", {}), 0
    assert data.searched is not None
    if first := next(iter(reports), None):
        headline, scored = reports[first][ALL], len(data.reported[first])
    clips = (
        f"{len(data.searched)} {'held-out training' if data.searched is data.validation else 'other'} clips"
    )
    search = f"Thresholds and median filters were searched on the events of {clips}"
    if data.searched.events is None:
        search = f"Thresholds were searched on the tags of {clips}; the median filters are fixed"
    headline = dataclasses.replace(headline, notes=[*data_set.notes, search, *headline.notes])
    return new_results(_TASK, _identity(members, data), data_set, scored, remarks, headline) | {
        "systems": {
            name: {system: one.as_dict() for system, one in own.items()} for name, own in reports.items()
        },
        "weights": list(map(_weights_digest, members)),
    }
