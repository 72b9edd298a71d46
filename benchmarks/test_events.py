"""Default detectors: on short real events, on long synthetic ones, and on rare ones in long files."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
import scipy.ndimage
import soundfile

import dcasefast
from dcasefast._core.tables import write_table
from dcasefast.data.clips import ClipTable, Events
from dcasefast.data.synthetic import soundscape, write_soundscapes
from dcasefast.decoding.settings import Decoding
from dcasefast.inference.scores import RecordingScores
from dcasefast.inference.thresholds import search_decoding

SHORT = {"model": "cnn9-avg", "steps": 300, "batch_size": 8}
# What a detector gets if the rules are turned off.
PLAIN = {
    **{"frames_per_step": 8, "crop_seconds": 2, "event_share": 0, "noise_share": 0},
    **{"target_gap_seconds": 0, "time_mask": 0.15, "median_seconds": 0},
}
with_and_without = pytest.mark.parametrize("rules", ["on", "off"])


def command(*words):
    line = [sys.executable, "-m", "dcasefast", *map(str, words)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def loudest_noise(run):
    """The highest score for white noise at three levels and for silence."""
    noise = np.random.default_rng(0).standard_normal(96000) * np.array([[0.3], [0.03], [0.003], [0]])
    return float(dcasefast.load_model(run).predict(noise, sample_rate=32000).scores.max())


def test_birdsong(record, real_data, tmp_path):
    audio, run, found = real_data / "birdsong" / "audio", tmp_path / "run", tmp_path / "found"
    started, split = time.perf_counter(), ["--group-by", r"bird0_(\d+)", "--valid-fold", 2]
    command("train", audio, "--labels", audio.parent / "events.tsv", *split, "--out", run)
    names = {line.split("\t")[0] for line in (run / "validation.tsv").read_text().splitlines()[1:]}
    (tmp_path / "held-out").mkdir()
    for name in names:
        (tmp_path / "held-out" / name).symlink_to(audio / name)
    command("predict", run, tmp_path / "held-out", "--out", found)
    tables = ["--reference", run / "validation.tsv", "--predictions", found]
    report = json.loads(command("evaluate", *tables, "--collar", 0.02, "--json"))
    seconds, metrics = time.perf_counter() - started, report["metrics"]
    figures = {name: metrics[name] for name in ("event_f1_macro", "event_f1_micro")}
    record(
        "birdsong: train, predict, evaluate", seconds, clips=len(names), **figures, noise=loudest_noise(run)
    )
    assert min(figures.values()) >= 0.85 and loudest_noise(run) < 0.5


def train_briefly(record, case, rules, folder, sheet, fold):
    started, settings = time.perf_counter(), SHORT | (PLAIN if rules == "off" else {})
    result = dcasefast.train(
        folder / "audio", sheet, folder / "run", valid_fold=fold, report=False, **settings
    )
    figures = {"event_f1_macro": result.metrics["event_f1"], "noise": loudest_noise(result)}
    record(f"{case}, rules {rules}", time.perf_counter() - started, **SHORT, **figures)


@with_and_without
def test_long_events(record, tmp_path, rules):
    train_briefly(record, "soundscapes", rules, tmp_path, write_soundscapes(tmp_path, 120), 4)


@with_and_without
def test_rare_events(record, tmp_path, rules):
    """An hour to train on and half of one to score. Each minute has one soundscape; its hums are no class."""
    (tmp_path / "audio").mkdir()
    rows, rate = [("filename", "onset", "offset", "label", "fold")], 16000
    for fold, minutes in ((1, 60), (2, 30)):
        rng = np.random.default_rng(fold)
        with soundfile.SoundFile(tmp_path / "audio" / f"{fold}.wav", "w", rate, 1) as file:
            for minute in range(minutes):
                wave, at = rng.standard_normal(60 * rate) / 100, int(rng.integers(58))
                sound, events = soundscape(rng, 2, rate)
                wave[at * rate : (at + 2) * rate] += sound
                file.write(wave)
                begin = 60 * minute + at
                rows += [
                    (f"{fold}.wav", begin + a, begin + b, name, fold)
                    for a, b, name in events
                    if name != "hum"
                ]
    write_table(tmp_path / "events.csv", rows)
    train_briefly(record, "an hour with rare events", rules, tmp_path, tmp_path / "events.csv", 2)


@pytest.mark.parametrize("clips", [1000, 10000])
def test_search(record, clips):
    """Clips of 156 steps and 10 classes, with two events in each."""
    rng, rows = np.random.default_rng(0), np.repeat(np.arange(clips), 2)
    begins, labels = rng.integers(120, size=len(rows)), rng.integers(10, size=len(rows))
    ends, logits = begins + rng.integers(5, 36, len(rows)), rng.normal(-4, 3, (clips, 156, 10))
    for row, begin, end, label in zip(rows, begins, ends, labels, strict=True):
        logits[row, begin:end, label] += 6
    steps = 1 / (1 + np.exp(-scipy.ndimage.uniform_filter1d(logits, 3, 1).astype(np.float32)))
    targets, events = np.zeros((clips, 10), np.float32), Events(rows, begins * 0.064, ends * 0.064, labels)
    targets[rows, labels] = 1
    table = ClipTable(list(map(str, range(clips))), list("abcdefghij"), targets, np.ones(clips, bool), events)
    started = time.perf_counter()
    search_decoding(
        Decoding.uniform(10), table, [RecordingScores(one.max(0), one, 0.064, 10) for one in steps]
    )
    record(f"search on {clips} clips", time.perf_counter() - started)
