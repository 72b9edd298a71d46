"""Direction error on ESC-10 clips placed at known directions: intensity vectors and ACCDOA, and the paper."""

import concurrent.futures
import os
import time

import numpy as np
import pytest
import soundfile
import torch

import dcasefast
from dcasefast._core.tables import write_table
from dcasefast.data.directions import to_vectors
from dcasefast.data.labels import read_labels
from dcasefast.metrics import SELD_CLASSES

RATE, SECONDS, TESTED_SPLIT = 32000, 60, 4
RECORDINGS = {1: 40, 2: 40, 3: 40, 4: 20}  # by split
LONGEST_EVENT_SECONDS, BLOCK = 3, 1600
HEADER = ("sound_event_recording", "start_time", "end_time", "ele", "azi", "dist")


def loudest_part(wave):
    """The clip's loudest seconds at unit power, without the quiet at either end."""
    power = np.square(wave[: len(wave) // BLOCK * BLOCK]).reshape(-1, BLOCK).mean(1)
    span = LONGEST_EVENT_SECONDS * RATE // BLOCK
    first = np.convolve(power, np.ones(span), "valid").argmax()
    loud = first + np.flatnonzero(power[first : first + span] > power[first : first + span].max() / 100)
    part = wave[loud[0] * BLOCK : (loud[-1] + 1) * BLOCK]
    return part / part.std()


def write_recording(root, split, number, sounds):
    """One or two sources at a time, as plane waves on the task's grid, 20 to 36 dB above diffuse noise."""
    rng, tracks = np.random.default_rng([split, number]), 1 + number % 2
    diffuse = np.float32([1, *[3**-0.5] * 3])[:, None] * 10 ** (-60 / 20)
    field, rows = rng.standard_normal((4, SECONDS * RATE), np.float32) * diffuse, []
    for _ in range(tracks):
        end = 0
        while True:
            label, sound = sounds[rng.integers(len(sounds))]
            start = end + int(rng.uniform(0.3, 1.5) * RATE)
            if (end := start + len(sound)) > field.shape[1]:
                break
            azimuth, elevation = 10 * rng.integers(-18, 18), 10 * rng.integers(-4, 5)
            x, y, z = to_vectors([azimuth, elevation])
            field[:, start:end] += np.outer([1, y, z, x], sound * 10 ** (rng.uniform(-40, -24) / 20))
            rows.append((SELD_CLASSES[label], start / RATE, end / RATE, elevation, azimuth, 1))
    name = f"split{split}_ir0_ov{tracks}_{number}"
    soundfile.write(root / "foa_dev" / f"{name}.wav", field.T / max(1, np.abs(field).max()), RATE, "PCM_16")
    write_table(root / "metadata_dev" / f"{name}.csv", [HEADER, *rows])


def write_soundscapes(root, esc10):
    """Task 3's layout. Split k is made of fold k's clips, and ESC-10's classes borrow the task's names."""
    table = read_labels(esc10 / "meta.csv", esc10 / "audio")
    (root / "foa_dev").mkdir(parents=True)
    with concurrent.futures.ThreadPoolExecutor(dcasefast.get_num_threads()) as pool:
        waves = pool.map(lambda name: dcasefast.load_audio(esc10 / "audio" / name, RATE), table.filenames)
        sounds = list(zip(table.targets.argmax(1), map(loudest_part, waves), strict=True))
        jobs = [
            pool.submit(write_recording, root, split, number, own)
            for split, recordings in RECORDINGS.items()
            for own in [[sounds[clip] for clip in np.flatnonzero(table.fold_mask(split))]]
            for number in range(1, recordings + 1)
        ]
        for job in jobs:
            job.result()


@pytest.mark.skipif(
    not torch.cuda.is_available() and not os.environ.get("DCASEFAST_LONG"),
    reason="takes hours without a GPU: set DCASEFAST_LONG=1",
)
def test_accdoa_has_under_ten_degrees_and_half_the_papers_error(real_data, tmp_path, record):
    write_soundscapes(tmp_path / "data", real_data / "esc10")
    figures = []
    for recipe, steps in (("dcase2019-task3-accdoa", 3000), ("dcase2019-task3", 5000)):
        started = time.perf_counter()
        result = dcasefast.train_task(
            tmp_path / "data", recipe, tmp_path / recipe, fold=TESTED_SPLIT, steps=steps
        )
        record(
            f"{recipe}, from files to figures", time.perf_counter() - started, steps=steps, **result.metrics
        )
        print(recipe, result.metrics, flush=True)
        figures.append(result.metrics)
    ours, papers = figures
    # False alarms lower the official error: an untrained model scores 13 degrees. The paired one is proof.
    assert ours["f1"] > 0.5
    for error in ("doa_error", "paired_doa_error"):
        assert ours[error] < min(10, papers[error] / 2)
