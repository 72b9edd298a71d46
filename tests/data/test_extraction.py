import concurrent.futures
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast import InputError, load_audio
from dcasefast._core import pool
from dcasefast.cli import main
from dcasefast.data.store import FeatureStore, extraction, file_features, writers
from dcasefast.data.store import feature_store as store
from dcasefast.data.store.catalog import Catalog
from dcasefast.features import LogMelSettings, logmel, make_settings

SETTINGS = LogMelSettings(16000, n_fft=400, hop_length=160, n_mels=40)
LAYOUTS = ["store", "npy"]


def record(path, seconds=0.5, rate=16000, channels=1, seed=0, subtype=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = np.random.default_rng(seed).uniform(-0.5, 0.5, (int(seconds * rate), channels))
    soundfile.write(path, samples * np.geomspace(1e-5, 1, len(samples))[:, None], rate, subtype)


@pytest.fixture
def audio(tmp_path):
    record(tmp_path / "audio/a.wav", rate=44100, channels=2)
    record(tmp_path / "audio/a.flac", seconds=0.001, seed=1)
    record(tmp_path / "audio/site 2/ä.ogg", seconds=1, seed=2)
    return tmp_path / "audio"


def stored(out, filename):
    if json.loads((out / "store.json").read_text())["layout"] == "npy":
        return np.load(out / f"{filename}.npy")
    return FeatureStore(out)[filename][:, 0]


def assert_current(audio, out, *filenames):
    for filename in filenames:
        np.testing.assert_array_equal(
            stored(out, filename), logmel(load_audio(audio / filename, 16000), SETTINGS)
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.filterwarnings("ignore:NaN or infinity")
def test_bad_files_are_listed_and_spoil_nothing(audio, tmp_path, layout):
    (audio / "empty.wav").touch()
    (audio / "cut.wav").write_bytes((audio / "a.wav").read_bytes()[:9000])
    # Its first blocks are already written when the NaN is met.
    soundfile.write(audio / "nan.wav", np.r_[np.zeros(1_200_000), np.nan], 16000, "FLOAT")
    soundfile.write(audio / "huge.wav", np.full(999, 1e30), 16000, "FLOAT")
    for extracted, reused in ((4, 0), (0, 4)):
        calls = []
        report = dcasefast.extract(
            audio,
            tmp_path / "out",
            SETTINGS,
            layout=layout,
            workers=1,
            progress=lambda *at, to=calls: to.append(at),
        )
        assert (report.extracted, report.reused, report.total, calls[-1]) == (extracted, reused, 7, (7, 7))
        assert (
            list(report.failed) == ["empty.wav", "huge.wav", "nan.wav"] and "NaN" in report.failed["nan.wav"]
        )
        assert list(report.remarks) == ["cut.wav"] and report.formats == {(44100, 2): 2, (16000, 1): 2}
    assert_current(audio, tmp_path / "out", "a.wav", "a.flac", "site 2/ä.ogg")
    assert sum(path.stat().st_size for path in (tmp_path / "out").rglob("*") if path.is_file()) < 50_000


@pytest.mark.parametrize("layout", LAYOUTS)
def test_changed_files_are_noticed(audio, tmp_path, layout):
    out = tmp_path / "out"
    dcasefast.extract(audio, out, SETTINGS, layout=layout)
    record(audio / "a.wav", rate=44100, channels=2, seed=9)
    os.utime(audio / "a.wav", (1, 1))
    (audio / "a.flac").write_text("now broken")
    report = dcasefast.extract(audio, out, SETTINGS, layout=layout)
    assert (report.extracted, report.reused, list(report.failed)) == (1, 1, ["a.flac"])
    assert_current(audio, out, "a.wav")
    with pytest.raises((InputError, FileNotFoundError)):
        stored(out, "a.flac")
    for path in (*out.rglob("*.f32"), *out.rglob("*.npy")):
        os.truncate(path, 10)
    assert dcasefast.extract(audio, out, SETTINGS, layout=layout).extracted == 2
    (audio / "a.wav").rename(tmp_path / "a.wav")
    assert list(dcasefast.extract(audio, out, SETTINGS, layout=layout, filenames=["a.wav"]).failed) == [
        "a.wav"
    ]
    assert_current(tmp_path, out, "a.wav")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_is_overwritten_unasked(audio, tmp_path, layout):
    out = tmp_path / "out"
    dcasefast.extract(audio, out, layout=layout)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="sample_rate 32000, not 16000"):
        dcasefast.extract(audio, out, SETTINGS, layout=layout)
    record(tmp_path / "other/a.wav")
    with pytest.raises(InputError, match=r"another 'a\.wav' would replace"):
        dcasefast.extract(tmp_path / "other", out, layout=layout)
    assert dcasefast.extract(shutil.move(audio, tmp_path / "moved"), out, layout=layout).reused == 3
    assert dcasefast.extract(tmp_path / "other", out, SETTINGS, layout=layout, overwrite=True).extracted == 1
    assert_current(tmp_path / "other", out, "a.wav")
    assert (out / "notes.txt").exists() and not (out / "a.flac.npy").exists()


def test_a_namesake_of_equal_size_and_time_is_not_taken_for_the_original(tmp_path):
    clean, noisy, out = tmp_path / "clean/0.wav", tmp_path / "noisy/0.wav", tmp_path / "out"
    for seed, path in enumerate((clean, noisy)):
        record(path, seed=seed)
        os.utime(path, (1, 1))
    dcasefast.extract(clean, out, SETTINGS)
    with pytest.raises(InputError, match=r"another '0\.wav' would replace"):
        dcasefast.extract(noisy, out, SETTINGS)
    assert dcasefast.extract(shutil.copy2(clean, tmp_path), out, SETTINGS).reused == 1
    shutil.copy2(noisy, clean)
    assert dcasefast.extract(clean, out, SETTINGS).extracted == 1
    assert_current(noisy.parent, out, "0.wav")


def test_other_peoples_files_are_left_alone(audio, tmp_path):
    (audio / "a.wav.npy").write_text("mine")
    (tmp_path / "index").mkdir()
    for out in (audio, tmp_path, audio / "a.wav"):
        with pytest.raises(InputError, match=r"never replaced|is a file"):
            dcasefast.extract(audio, out, layout="npy")


@pytest.mark.parametrize(
    "options",
    [{}, {"preset": "wang"}, {"preset": "whisper"}, {"top_db": 30, "deltas": True}, {"pad_mode": "wrap"}],
)
def test_streamed_recordings_equal_whole_ones(tmp_path, monkeypatch, options):
    monkeypatch.setattr(file_features, "_WHOLE_CLIP_SAMPLES", 1000)
    record(tmp_path / "a.wav", 8, 22050, channels=2, subtype="FLOAT")
    settings = make_settings(16000, **options)
    dcasefast.extract(tmp_path / "a.wav", tmp_path / "out", settings, mono=False)
    whole = logmel(load_audio(tmp_path / "a.wav", 16000, mono=False), settings)
    expected = whole.reshape(-1, *whole.shape[-2:]).swapaxes(0, 1)
    tolerance = 0 if settings.top_db is None else 1e-4
    np.testing.assert_allclose(FeatureStore(tmp_path / "out")["a.wav"], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_does_not_grow_with_the_recording(tmp_path, layout):
    soundfile.write(tmp_path / "long.wav", np.zeros(0), 16000)
    os.truncate(tmp_path / "long.wav", 44 + 2 * 16000 * 3600)
    tracemalloc.start()
    dcasefast.extract(tmp_path / "long.wav", tmp_path / "out", SETTINGS, layout=layout)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    features = stored(tmp_path / "out", "long.wav")
    assert features.shape == (360_001, 40) and peak < features.nbytes / 2


SLOW_RUN = """
import json, sys, time
from dcasefast.cli import main
from dcasefast.data.store import extraction, workers, writers
writers._COMMIT_SECONDS = 0
read = workers.feature_blocks
def hang_in_the_middle(reader, *settings):
    for block in read(reader, *settings):
        yield block
        time.sleep(60 * reader.path.endswith("ogg"))
workers.feature_blocks = hang_in_the_middle
extraction.extract(*sys.argv[1:3], layout=sys.argv[3], workers=1, **json.loads(sys.argv[4]))
"""


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_killed_run_resumes(audio, tmp_path, layout):
    out = tmp_path / "out"
    with subprocess.Popen(
        [sys.executable, "-c", SLOW_RUN, audio, out, layout, json.dumps(SETTINGS.to_dict())]
    ) as run:
        while run.poll() is None and len(Catalog(out).row_of) < 2:
            time.sleep(0.01)
        run.kill()
    report = dcasefast.extract(audio, out, SETTINGS, layout=layout)
    assert (report.extracted, report.reused) == (1, 2) and not list(out.rglob(".partial*"))
    assert_current(audio, out, "a.wav", "a.flac", "site 2/ä.ogg")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_workers_in_processes(audio, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(extraction, "_FEWEST_FOR_PROCESSES", 1)
    monkeypatch.setattr(extraction, "_THREADS_AMONG_PROCESSES", 0)
    (audio / "empty.wav").touch()
    report = dcasefast.extract(audio, tmp_path / "out", SETTINGS, layout=layout, workers=2)
    assert (report.extracted, report.failed) == (3, {"empty.wav": "is empty"})
    assert_current(audio, tmp_path / "out", "a.wav", "a.flac", "site 2/ä.ogg")
    record(audio / "new/b.wav")
    (tmp_path / "out/new").touch()
    if layout == "npy":
        with pytest.raises(InputError, match="stopped: File exists"):
            dcasefast.extract(audio, tmp_path / "out", SETTINGS, layout=layout, workers=2)


@pytest.mark.parametrize(("small_bytes", "processes"), [(1 << 19, 1), (100, 0)])
def test_many_small_files_go_to_a_thread_and_a_process(audio, tmp_path, monkeypatch, small_bytes, processes):
    monkeypatch.setattr(extraction, "_FEWEST_SMALL_FOR_PROCESSES", 3)
    monkeypatch.setattr(extraction, "_SMALL_FILE_BYTES", small_bytes)
    with mock.patch.object(pool, "ChildProcess", wraps=pool.ChildProcess) as started:
        assert dcasefast.extract(audio, tmp_path / "out", SETTINGS, workers=2).extracted == 3
    assert started.call_count == processes
    assert_current(audio, tmp_path / "out", "a.wav", "a.flac", "site 2/ä.ogg")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_workers_in_processes_end_with_their_parent(audio, tmp_path, ending):
    soundfile.write(audio / "z.wav", np.zeros(0), 16000)
    os.truncate(audio / "z.wav", 10**11)
    script = (
        "import signal, sys; from dcasefast.data.store import extraction as e; e._FEWEST_FOR_PROCESSES = 1;"
        "e._THREADS_AMONG_PROCESSES = 0; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "e.extract(*sys.argv[1:], workers=2, progress=lambda done, _: done == 3 and print(flush=True))"
    )
    command = [sys.executable, "-c", script, audio, tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdout.readline()
        run.send_signal(ending)
        run.communicate(timeout=30)  # the workers hold stderr open
    assert len(FeatureStore(tmp_path / "out")) == 3


def test_a_full_disk_keeps_finished_work(audio, tmp_path, monkeypatch):
    write = writers._write_blocks

    def fill_up(file, blocks):
        entry = write(file, blocks)
        if entry.frames > 100:
            raise OSError(errno.ENOSPC, "No space left on device")
        return entry

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(writers, "_write_blocks", fill_up)
        dcasefast.extract(audio, tmp_path / "out", SETTINGS, workers=1)
    assert dcasefast.extract(audio, tmp_path / "out", SETTINGS).reused == 2


@pytest.mark.parametrize("memory_limit", [0, 1 << 30])
def test_many_writers_make_one_store(tmp_path, monkeypatch, memory_limit):
    monkeypatch.setattr(writers, "_SHARD_ROWS", 2)
    monkeypatch.setattr(store, "_BANK_MEMORY_LIMIT", memory_limit)
    names = [f"{index:02}.wav" for index in range(12)]
    for index, name in enumerate(names):
        record(tmp_path / name, 0.125 * (index + 1), seed=index)

    def extract_share(rank):
        return dcasefast.extract(tmp_path, tmp_path / "out", SETTINGS, filenames=names[rank::3], workers=1)

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert [report.extracted for report in threads.map(extract_share, range(3))] == [4, 4, 4]
    features = FeatureStore(tmp_path / "out")
    assert (features.filenames, len(features), features.settings) == (names, 12, SETTINGS)
    assert features.durations(names[:2]).tolist() == [0.125, 0.25]
    bank = features.bank(names[::-1])
    assert bank.features.flags.c_contiguous and bank.features.flags.writeable
    for name, start, length in zip(names[::-1], bank.starts, bank.lengths, strict=True):
        expected = file_features.file_features(tmp_path / name, SETTINGS)
        np.testing.assert_array_equal(bank.features[start : start + length], expected)


def test_a_store_from_the_future_is_refused(audio, tmp_path):
    dcasefast.extract(audio, tmp_path / "out")
    manifest = tmp_path / "out/store.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(InputError, match="format version 2"):
        FeatureStore(tmp_path / "out")


def test_the_command_lists_failures_and_counts_add_up(audio, tmp_path, capsys):
    (audio / "[bold]empty.wav").touch()
    with pytest.raises(SystemExit) as stop:
        main(
            [
                "extract",
                str(audio),
                "--out",
                str(tmp_path / "out"),
                "--npy",
                "--preset",
                "wang",
                "--n-mels",
                "32",
            ]
        )
    printed = capsys.readouterr()
    assert stop.value.code == 0 and "failed: [bold]empty.wav: is empty" in printed.err
    assert "4 recordings: 3 extracted, 0 already done, 1 failed" in printed.out
    assert np.load(tmp_path / "out/site 2/ä.ogg.npy").shape == (25, 3, 32)
    with pytest.raises(SystemExit, match="none of the 1 recordings"):
        main(["extract", str(audio / "[bold]empty.wav"), "--out", str(tmp_path / "other")])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_job_that_read_nothing_leaves_the_settings_open(audio, tmp_path, layout):
    (tmp_path / "broken.wav").write_text("not audio")
    assert dcasefast.extract(tmp_path / "broken.wav", tmp_path / "out", layout=layout).failed

    def try_other_settings(done, total):
        if done < total:
            with pytest.raises(InputError, match="another process is extracting"):
                dcasefast.extract(audio, tmp_path / "out")

    # While a job is running, its settings hold, whether or not it has read anything yet.
    dcasefast.extract(tmp_path / "broken.wav", tmp_path / "out", n_mels=8, progress=try_other_settings)
    assert dcasefast.extract(audio, tmp_path / "out", SETTINGS, layout=layout).extracted == 3
    assert_current(audio, tmp_path / "out", "a.wav")
