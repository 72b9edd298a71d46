"""From files to stored features, a new process's first result, and the store at scale."""

import itertools
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast.data.store import FeatureStore
from dcasefast.data.store.catalog import write_manifest
from dcasefast.data.store.writers import ShardWriter

MEL = {"n_fft": 1024, "hop_length": 500, "n_mels": 64, "fmin": 50, "fmax": 14000}


def write_noise(folder, count, seconds, channels=1, subtype="PCM_16"):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for index in range(count):
        samples = rng.integers(-9000, 9000, (int(seconds * 44100), channels), np.int16)
        soundfile.write(folder / f"{index}.wav", samples, 44100, subtype)
    os.sync()  # or the first fsync of the store would wait for these files
    return folder


@pytest.fixture
def fresh_folder(tmp_path):
    numbers = itertools.count()
    return lambda: tmp_path / f"out{next(numbers)}"


@pytest.mark.parametrize(
    ("count", "seconds", "channels", "subtype"),
    [(60, 10, 1, "PCM_16"), (40, 10, 2, "PCM_24"), (200, 1, 1, "PCM_16"), (2, 300, 1, "PCM_16")],
)
@pytest.mark.parametrize("layout", ["store", "npy"])
def test_files_on_one_core(
    compare, threads, tmp_path, fresh_folder, layout, count, seconds, channels, subtype
):
    librosa = pytest.importorskip("librosa")
    audio = write_noise(tmp_path / "audio", count, seconds, channels, subtype)

    def with_librosa():
        (out := fresh_folder()).mkdir()
        for path in audio.iterdir():
            y, rate = librosa.load(path, sr=32000, res_type="soxr_hq")
            mels = librosa.feature.melspectrogram(y=y, sr=rate, pad_mode="reflect", **MEL)
            np.save(out / path.name, librosa.power_to_db(mels, top_db=None).T)
        return out

    expected = np.load(with_librosa() / "0.wav.npy")
    dcasefast.extract(audio / "0.wav", tmp_path / "check", **MEL)
    np.testing.assert_allclose(FeatureStore(tmp_path / "check")["0.wav"][:, 0], expected, atol=1e-3)
    threads(1)
    compare(
        f"{count} files of {seconds} s, {channels} x {subtype}, to {layout}, one core",
        lambda: dcasefast.extract(audio, fresh_folder(), layout=layout, workers=1, **MEL),
        {"librosa": with_librosa},
    )


@pytest.mark.parametrize(("count", "seconds"), [(200, 10), (1000, 1), (6000, 1)])
def test_files_on_two_cores(compare, tmp_path, fresh_folder, count, seconds):
    audio = write_noise(tmp_path / "audio", count, seconds)
    compare(
        f"{count} files of {seconds} s, two cores",
        lambda: dcasefast.extract(audio, fresh_folder(), workers=2),
        {"one core": lambda: dcasefast.extract(audio, fresh_folder(), workers=1)},
        seconds=2,
    )


def python(script):
    return subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("interface", ["logmel", "drop-in"])
def test_first_result_of_a_new_process(compare, interface):
    pytest.importorskip("librosa")
    start = "import sys, numpy; y = numpy.ones(320000, 'f');"
    two_steps = "librosa.power_to_db(librosa.feature.melspectrogram(y=y, sr=32000));"
    ours = {
        "logmel": "import dcasefast; dcasefast.logmel(y, sample_rate=32000);",
        "drop-in": f"from dcasefast.compat import librosa; {two_steps}",
    }[interface]
    compare(
        f"new process, {interface}",
        lambda: python(f"{start} {ours} assert 'torch' not in sys.modules"),
        {"librosa": lambda: python(f"{start} import librosa; {two_steps}")},
    )


# ru_maxrss would count the parent's memory as well.
PEAK_MEGABYTES = "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1000)"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux_only
def test_a_day_long_recording(record, tmp_path):
    """7.6 GB of silence in a sparse file, with the header that a recorder leaves when its power fails."""
    soundfile.write(tmp_path / "day.wav", np.zeros(0, np.int16), 44100)
    with (tmp_path / "day.wav").open("ab") as file:
        file.truncate(file.tell() + 86400 * 44100 * 2)
    script = (
        f"import dcasefast; dcasefast.extract({str(tmp_path)!r}, {str(tmp_path / 'out')!r}); {PEAK_MEGABYTES}"
    )
    start = time.perf_counter()
    peak = python(script)
    seconds = time.perf_counter() - start
    store = FeatureStore(tmp_path / "out")
    assert store["day.wav"].shape == (1 + 86400 * 64, 1, 64)
    record("24 hours at 44.1 kHz", seconds, peak_megabytes=int(peak))
    shutil.rmtree(tmp_path)


@linux_only
@pytest.mark.parametrize("clips", [100_000, 1_000_000])
def test_opening_a_store(compare, tmp_path, clips):
    write_manifest(tmp_path, {"layout": "store", "mono": True, "settings": {"sample_rate": 32000}})
    writer = ShardWriter(tmp_path, "", 0)
    features = [np.zeros((1, 1, 8), np.float32)]
    for index in range(clips):
        filename = f"site_{index % 100}/recording_{index}.wav"
        writer.record(filename, writer.write(filename, features))
    writer.close()
    peak = python(f"from dcasefast.data.store import *; FeatureStore({str(tmp_path)!r}); {PEAK_MEGABYTES}")
    compare(f"open a store of {clips} clips", lambda: FeatureStore(tmp_path), peak_megabytes=int(peak))
