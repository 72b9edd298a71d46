"""The last stage: the CRNNs' mean scores, decoded with searched thresholds, on the reported clips."""

import dataclasses
import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import distributed
from ..._core.files import atomic_write, parse_versioned, sampled_digest, write_json
from ...data.clips import ClipTable
from ...data.store import FeatureStore
from ...data.store.extraction import extract
from ...errors import InputError
from ...inference import Predictor, load_model
from ...inference.decoding import detect_all
from ...inference.saving.ensemble_folder import save_ensemble
from ...inference.scores import RecordingScores
from ...inference.streaming.scoring import score_features
from ...inference.thresholds import search_decoding
from ...metrics import Report, event_report, tag_report
from ...metrics.figures import by_class, defined_mean, ratio
from ...models.run import SETTINGS_FILE, WEIGHTS_FILE, load_run, load_tensors, save_tensors
from ...training.api import Progress
from ...training.recipe import Recipe
from ...training.report import report_on_training
from ...training.run_folder import fingerprint
from ...training.stores import check_events, refuse_failures
from ..datasets.domestic import Domestic2018
from ..runner import FORMAT, RESULTS_FILE, SUBMISSION_FOLDER, VERSION, TaskResult
from ..task import DataSet
from .roles import Clips
from .table import ALL, TABLE_FILE, markdown

_SCORES_FOLDER, _ENSEMBLES_FOLDER = ".scores", "ensembles"
_CLIPS_AT_ONCE = 256


class Member(NamedTuple):
    name: str
    recipe: Recipe
    run: Path
    store: Path
    steps: int  # in 10 s


def finished_results(folder: Path, members: Sequence[Member], clips: Clips) -> TaskResult | None:
    """The results that `folder` holds, which must be of these members and clips."""
    if not (path := folder / RESULTS_FILE).exists():
        return None
    record = parse_versioned(path.read_bytes(), path, FORMAT, VERSION)
    for name, value in _identity(members, clips).items():
        if record["options"].get(name) != value:
            raise InputError(
                f"{folder} holds results for other {name.replace('_', ' ')}; choose another folder, or "
                "replace them with --set stages=ensembles"
            )
    return _result(folder, record) if record["weights"] == list(map(_weights_digest, members)) else None


def build_ensembles(
    folder: Path,
    members: Sequence[Member],
    clips: Clips,
    remarks: dict[str, str],
    device: torch.device,
    progress: Progress | None,
    with_page: bool,
) -> TaskResult:
    """Every rank calls it. Each member's scores are kept as soon as it has given them."""
    progress, tables = progress or (lambda *_: None), [clips.searched, *clips.reported.values()]
    identity = distributed.on_leader(lambda: _identity(members, clips))
    filenames = [name for table in tables for name in table.filenames]
    paths = distributed.on_leader(lambda: [_scores_path(folder, member, identity) for member in members])
    due = distributed.on_leader(lambda: [row for row, path in enumerate(paths) if not path.exists()])
    for store, recipe in {members[row].store: members[row].recipe for row in due}.items():
        options: dict[str, Any] = {"mono": recipe.audio_channels == 1, "intensity": recipe.intensity}
        report = extract(clips.root, store, recipe.front_end, filenames=filenames, **options)
        refuse_failures(clips.root, report.failed)
        remarks = remarks | report.remarks
        for table in tables if clips.sheet else ():
            check_events(table, FeatureStore(store), report.remarks, clips.sheet)
    for done, row in enumerate(own := distributed.share(due)):
        progress("Scoring", done, len(own), {})
        _save_scores(paths[row], members[row], filenames, device)
        progress("Scoring", done + 1, len(own), {})
    distributed.barrier()
    return distributed.on_leader(lambda: _finish(folder, members, paths, clips, identity, remarks, with_page))


def _identity(members: Sequence[Member], clips: Clips) -> dict[str, Any]:
    return {
        "members": [member.name for member in members],
        "searched_clips": fingerprint(clips.root, clips.searched),
        "reported_clips": [fingerprint(clips.root, table) for table in clips.reported.values()],
    }


def _weights_digest(member: Member) -> int | None:
    return sampled_digest(member.run / WEIGHTS_FILE) if (member.run / SETTINGS_FILE).exists() else None


def _scores_path(folder: Path, member: Member, identity: dict[str, Any]) -> Path:
    subjects = member.name, _weights_digest(member), identity["searched_clips"], identity["reported_clips"]
    return folder / _SCORES_FOLDER / f"{hashlib.sha256(repr(subjects).encode()).hexdigest():.32}.safetensors"


def _save_scores(path: Path, member: Member, filenames: list[str], device: torch.device) -> None:
    (run,), store = (
        load_model(member.run, device=device, fused=member.recipe.fused).runs,
        FeatureStore(member.store),
    )
    scores = [
        one
        for first in range(0, len(filenames), _CLIPS_AT_ONCE)
        for one in score_features(run, [store[name] for name in filenames[first : first + _CLIPS_AT_ONCE]])
    ]
    arrays = {
        "clips": np.stack([one.clip for one in scores]),
        "steps": np.concatenate([one.steps for one in scores]),
        "ends": np.cumsum([len(one.steps) for one in scores]),
        "durations": store.durations(filenames),
    }
    save_tensors(path, {name: torch.from_numpy(array) for name, array in arrays.items()})


def _load_scores(path: Path, step_seconds: float) -> list[RecordingScores]:
    arrays = {name: tensor.numpy() for name, tensor in load_tensors(path)[0].items()}
    steps = np.split(arrays["steps"], arrays["ends"][:-1])
    parts = zip(arrays["clips"], steps, arrays["durations"].tolist(), strict=True)
    return [RecordingScores(clip, own, step_seconds, duration) for clip, own, duration in parts]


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
    paths: Sequence[Path],
    clips: Clips,
    identity: dict[str, Any],
    remarks: dict[str, str],
    with_page: bool,
) -> TaskResult:
    (folder / RESULTS_FILE).unlink(missing_ok=True)  # it is written last, and marks the stage as finished
    for stale in (_ENSEMBLES_FOLDER, SUBMISSION_FOLDER):
        shutil.rmtree(folder / stale, ignore_errors=True)
    runs = [load_run(member.run) for member in members]
    loaded = [
        _load_scores(path, run.model.frames_per_step / run.front_end.frame_rate)
        for path, run in zip(paths, runs, strict=True)
    ]
    reports: dict[str, dict[str, Report]] = {name: {} for name in clips.reported}
    ensembles, submissions = [], {}
    for index, (system, rows) in enumerate(_systems(members)):
        predictor = Predictor([runs[row] for row in rows])
        means = map(predictor.mean, zip(*(loaded[row] for row in rows), strict=True))
        searched, *scored = (
            [
                dataclasses.replace(one, filename=name)
                for name, one in zip(table.filenames, means, strict=False)
            ]
            for table in (clips.searched, *clips.reported.values())
        )
        collar = members[0].recipe.collar
        predictor.decoding = search_decoding(predictor.decoding, clips.searched, searched, collar)
        if index >= len(members):
            ensembles.append(system)
            home = folder if system == ALL else folder / _ENSEMBLES_FOLDER / system
            save_ensemble(home, [members[row].run for row in rows], predictor.decoding)
        for (name, truth), own in zip(clips.reported.items(), scored, strict=True):
            if clips.sheet:
                reports[name][system] = _report(truth, predictor, own, collar)
                continue
            reports[name][system] = Domestic2018().score(truth, predictor, own)
            if system == ALL:
                stem = folder / SUBMISSION_FOLDER / name
                path = Domestic2018().write(DataSet(clips.root, {}, {}), stem, predictor, own)
                submissions[name] = path.relative_to(folder).as_posix()
    record = _record(clips, reports) | {"options": identity, "remarks": remarks, "submissions": submissions}
    record["weights"] = list(map(_weights_digest, members))
    with atomic_write(folder / TABLE_FILE, "w") as file:
        file.write(markdown(clips, reports, ensembles, record["report"]["notes"]))
    write_json(folder / RESULTS_FILE, record)
    shutil.rmtree(folder / _SCORES_FOLDER)
    if with_page and scored:  # the last system's, which is the ensemble of all
        truth = next(iter(clips.reported.values()))
        report_on_training(folder, clips.root, truth, torch.device("cpu"), scored=scored[0])
    return _result(folder, record)


def _report(
    truth: ClipTable, predictor: Predictor, scored: Sequence[RecordingScores], collar: float
) -> Report:
    """For a user's clips: event scores if they have times, and otherwise the F1 of their tags."""
    if truth.events is not None:
        found = detect_all(scored, predictor.decoding)
        return event_report(truth.events, found, truth.classes, collar)
    scores, present = np.array([one.clip for one in scored]), truth.targets > 0
    report, heard = tag_report(present, scores, truth.classes), scores >= predictor.thresholds
    f1 = ratio(2 * (heard & present).sum(0), heard.sum(0) + present.sum(0))
    report.metrics["clip_f1_macro"] = defined_mean(f1)
    report.per_class |= by_class(truth.classes, clip_f1=f1)
    return report


def _record(clips: Clips, reports: Mapping[str, Mapping[str, Report]]) -> dict[str, Any]:
    """The headline is the ensemble of all on the first reported set."""
    first = next(iter(reports), None)
    headline = (Report("plain", {}) if first is None else reports[first][ALL]).as_dict()
    count, which = len(clips.searched), "held-out training" if clips.searched is clips.held_out else "other"
    search = f"Thresholds and median filters were searched on the events of {count} {which} clips"
    if clips.searched.events is None:
        search = (
            f"Thresholds were searched on the tags of {count} {which} clips; the median filters are fixed"
        )
    headline["notes"] = [*clips.notes, search, *headline["notes"]]
    return {
        "format": FORMAT,
        "version": VERSION,
        "task": Domestic2018.name,
        "clips": {"scored": len(clips.reported[first]) if first else 0, "missing": clips.missing},
        "report": headline,
        "systems": {
            name: {system: one.as_dict() for system, one in own.items()} for name, own in reports.items()
        },
    }


def _result(folder: Path, record: dict[str, Any]) -> TaskResult:
    submissions = {name: folder / path for name, path in record["submissions"].items()}
    return TaskResult(folder, Report.from_dict(record["report"]), submissions, record)
