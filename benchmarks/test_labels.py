"""Reading large sets of labels, and checking many recordings."""

import shutil
import time

import numpy as np
import pytest
import soundfile
from test_extraction import PEAK_MEGABYTES, linux_only, python

import dcasefast

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\tAnnotation\n"


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def stems(count):
    return [f"site{index % 100}/{index // 100:05d}" for index in range(count)]


def events(clip, count):
    return [f"{event + clip % 997 / 1000:.3f}\t{event + 1.5}" for event in range(count)]


def timed_read(*paths):
    """The seconds and the peak memory of a new process."""
    start = time.perf_counter()
    peak = python(
        f"from dcasefast.data.labels import *; read_labels(*{list(map(str, paths))}); {PEAK_MEGABYTES}"
    )
    return time.perf_counter() - start, int(peak)


@linux_only
@pytest.mark.parametrize("rows", [100_000, 1_000_000])
@pytest.mark.parametrize("kind", ["clips", "events"])
def test_a_sheet(record, folder, kind, rows):
    if kind == "clips":
        lines = ["file\tlabel", *(f"{stem}.wav\tclass {clip % 50}" for clip, stem in enumerate(stems(rows)))]
    else:
        lines = ["file\tonset\toffset\tlabel"]
        for clip, stem in enumerate(stems(rows // 10)):
            lines += (f"{stem}.wav\t{times}\tclass {clip % 50}" for times in events(clip, 10))
    (folder / "labels.tsv").write_text("\n".join(lines))
    seconds, peak = timed_read(folder / "labels.tsv")
    record(f"a sheet of {rows} {kind}", seconds, peak_megabytes=peak)


@linux_only
@pytest.mark.parametrize("kind", ["Audacity", "Raven"])
def test_label_files(record, folder, kind):
    for site in range(100):
        (folder / f"site{site}").mkdir()
    header, row = (
        (RAVEN, "{0}\tSpectrogram 1\t1\t{1}\t200\t4000\t{2}\n") if kind == "Raven" else ("", "{1}\t{2}\n")
    )
    for clip, stem in enumerate(stems(100_000)):
        (folder / f"{stem}.wav").touch()
        rows = (row.format(*event, f"class {clip % 50}") for event in enumerate(events(clip, 5)))
        (folder / f"{stem}.txt").write_text(header + "".join(rows))
    seconds, peak = timed_read(folder, folder)
    record(f"100000 {kind} files of 5 events, matched to their audio", seconds, peak_megabytes=peak)


@pytest.mark.parametrize("seconds", [1, 10])
def test_check(record, folder, seconds):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, seconds * 44100)
    soundfile.write(folder / "noise.wav", noise, 44100)
    for site in range(100):
        (folder / f"audio/site{site}").mkdir(parents=True)
    for stem in stems(20_000):
        (folder / f"audio/{stem}.wav").hardlink_to(folder / "noise.wav")
    (folder / "labels.csv").write_text("file,label\n" + "".join(f"{stem},rain\n" for stem in stems(20_000)))
    for workers in (1, 2):
        start = time.perf_counter()
        report = dcasefast.check(folder / "audio", folder / "labels.csv", workers=workers)
        record(f"check 20000 files of {seconds} s, {workers} workers", time.perf_counter() - start)
        assert report.labelled == 20_000 and not report.problems
