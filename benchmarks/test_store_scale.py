"""`train` on very many clips, and on a store far larger than memory: its time to start and its memory."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from dcasefast import Recipe
from dcasefast.data.store.catalog import Entry, new_shard_name, write_index, write_manifest
from dcasefast.data.store.feature_store import shard_path
from dcasefast.data.store.workers import digest, stamp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PER_FOLDER, MELS, STEPS = 10_000, 64, 20

# Mapped shards count towards the resident set, but they are the page cache's, which gives them up at need.
TRAIN = """
import json, sys, threading, time
import dcasefast

def kilobytes(*names):
    status = dict(line.split(":") for line in open("/proc/self/status"))
    return sum(int(status[name].split()[0]) for name in names)

def watch():
    while True:
        figures["own_megabytes"] = max(figures["own_megabytes"], kilobytes("RssAnon", "VmPTE") // 1000)
        time.sleep(0.01)

def progress(stage, *_):
    if stage == "Training":
        figures.setdefault("seconds", time.perf_counter() - start)

figures, train = {"own_megabytes": 0}, dcasefast.train
threading.Thread(target=watch, daemon=True).start()
start = time.perf_counter()
result = train("audio", "labels.csv", "run", features="store", progress=progress, **json.loads(sys.argv[1]))
figures["resident_megabytes"] = kilobytes("VmHWM") // 1000
figures["data_wait_share"] = result.record["data_wait_share"]
print(json.dumps(figures))
"""


def write_data_set(folder, clips, frames, is_sparse=False):
    """Recordings, their sheet, and the store as `extract` would leave it. A folder's files are hard links."""
    description = {"layout": "store", "mono": True, "settings": Recipe().front_end.to_dict()}
    write_manifest(folder / "store", description)
    rng, lines, size = np.random.default_rng(0), ["filename,label"], 4 * MELS * frames
    for site in range(clips // PER_FOLDER):
        names = [f"site_{site:03}/recording_{index:05}.wav" for index in range(PER_FOLDER)]
        first, *others = (f"{folder}/audio/{name}" for name in names)
        os.makedirs(os.path.dirname(first))
        soundfile.write(first, rng.uniform(-1, 1, 500 * (frames - 1)), 32000)
        for path in others:
            os.link(first, path)
        source = 500 * (frames - 1), 32000, 1, *stamp(first), digest(first)
        path = shard_path(folder / "store", shard := new_shard_name(0))
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            file.write(b"" if is_sparse else rng.random(PER_FOLDER * size // 4, "f").data)
            file.truncate(PER_FOLDER * size)
        rows = [(name, Entry(at * size, frames, 1, MELS, *source), "") for at, name in enumerate(names)]
        write_index(folder / "store", shard, os.path.realpath(folder / "audio"), rows)
        lines += [
            f"{name},class {label}"
            for name, label in zip(names, rng.integers(10, size=PER_FOLDER), strict=True)
        ]
    (folder / "labels.csv").write_text("\n".join(lines))


def train(folder, **settings):
    options = json.dumps({"steps": STEPS, "model": "crnn-small", "report": False, **settings})
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    done = subprocess.run(
        [sys.executable, "-c", TRAIN, options],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


@pytest.mark.parametrize(("clips", "frames"), [(100_000, 9), (1_000_000, 9), (100_000, 6401)])
def test_from_the_call_to_the_first_step(record, tmp_path, clips, frames):
    """The clips of 100 s are holes in sparse files."""
    write_data_set(tmp_path, clips, frames, is_sparse=frames > 9)
    figures = train(tmp_path)
    record(f"{clips} clips, {clips * frames * MELS * 4 / 1e9:.3g} GB", figures.pop("seconds"), **figures)
    shutil.rmtree(tmp_path)
