"""What a report costs beyond the model's scoring, with many clips and classes."""

import time

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast.data.clips import ClipTable, Events
from dcasefast.decoding.settings import Decoding
from dcasefast.features import LogMelSettings
from dcasefast.inference.predictor import Predictor
from dcasefast.inference.scores import RecordingScores
from dcasefast.models.run import Run
from dcasefast.reporting.findings import Findings
from dcasefast.reporting.page import Checked, write_page

CLASSES, STEPS, LABELS_PER_CLIP = 500, 80, 3


@pytest.mark.parametrize(("kind", "clips"), [("tags", 10_000), ("tags", 100_000), ("events", 2000)])
def test_report(record, tmp_path, kind, clips):
    """Clips of 10 s with three labels. The model misses one and invents one."""
    rng, classes = np.random.default_rng(0), [f"class {index}" for index in range(CLASSES)]
    labels, rows = rng.integers(CLASSES, size=(clips, LABELS_PER_CLIP + 1)), np.arange(clips)
    targets = np.zeros((clips, CLASSES), np.float32)
    targets[rows[:, None], labels[:, :-1]] = 1
    times = np.full((2, clips * LABELS_PER_CLIP), [[2.0], [4.0]])
    events = (
        Events(rows.repeat(LABELS_PER_CLIP), *times, labels[:, :-1].ravel()) if kind == "events" else None
    )
    table = ClipTable([f"{row}.wav" for row in rows], classes, targets, np.ones(clips, bool), events)
    model, scaler = dcasefast.create_model("cnn9-avg", CLASSES), np.ones((2, 1, 64), np.float32)
    run = Run(
        "cnn9-avg", model, LogMelSettings(32000), *scaler, classes, False, 64, 640, Decoding.uniform(CLASSES)
    )
    findings, seconds = Findings(Predictor([run]), table, 0.2, 12), 0.0
    for name, own, levels in zip(
        table.filenames, labels, rng.uniform(0.5, 1, (clips, LABELS_PER_CLIP)), strict=True
    ):
        steps, clip = np.zeros((STEPS, CLASSES), np.float32), np.zeros(CLASSES, np.float32)
        steps[16:32, own[1:]] = clip[own[1:]] = levels
        start = time.perf_counter()
        findings.add(RecordingScores(clip, steps, findings.predictor.step_seconds, 10.0, filename=name))
        seconds += time.perf_counter() - start
    for example in findings.examples:
        soundfile.write(tmp_path / example.filename, rng.normal(0, 0.1, 320000), 32000)
    start = time.perf_counter()
    write_page(tmp_path / "report.html", "run", findings.predictor, {}, Checked(kind, tmp_path, findings, {}))
    page_seconds, megabytes = time.perf_counter() - start, (tmp_path / "report.html").stat().st_size / 1e6
    record(f"{kind}, {clips} clips", seconds + page_seconds, page_seconds=page_seconds, megabytes=megabytes)
