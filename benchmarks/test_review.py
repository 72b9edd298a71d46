"""Writing a review page of 500 detections, its memory at ten times the audio, and opening it in Chromium."""

import json
import subprocess
import sys

import numpy as np
import soundfile

from dcasefast._core.tables import write_table
from dcasefast.data.synthetic import CLASSES, soundscape
from dcasefast.reporting.picking import TITLES
from tests.support import browser

RATE, SECONDS, FILES, DETECTIONS = 32000, 60, 6, 500
_CHILD = """
import json, re, sys, time
import dcasefast
dcasefast.review(sys.argv[1], audio=sys.argv[1], per_class=int(sys.argv[2]))
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([time.process_time(), int(peak) / 1e3]))
"""
_FIRST_PICTURE = """
const picture = document.querySelector("img");
while (!picture.naturalWidth) await new Promise(requestAnimationFrame);
return performance.now() / 1000;
"""


def write_found(folder, repeats):
    """Six recordings of a minute times `repeats`, with three detections of a second in each second."""
    folder.mkdir()
    rng, rows = np.random.default_rng(0), [TITLES]
    minute = np.concatenate([soundscape(rng, 4, RATE)[0] for _ in range(SECONDS // 4)])
    for number in range(FILES):
        soundfile.write(folder / f"{number}.wav", np.tile(minute, repeats), RATE)
        for onset in np.sort(rng.uniform(0, SECONDS * repeats - 1, 3 * SECONDS * repeats)).round(3):
            rows.append(
                (f"{number}.wav", onset, round(onset + 1, 3), rng.choice(CLASSES), round(rng.random(), 4))
            )
    write_table(folder / "events.tsv", rows, "\t")


def test_review(record, tmp_path):
    for repeats in (1, 10):
        write_found(folder := tmp_path / str(repeats), repeats)
        command = [sys.executable, "-c", _CHILD, folder, str(DETECTIONS // len(CLASSES))]
        seconds, peak = json.loads(subprocess.check_output(command))
        size = (folder / "review.html").stat().st_size / 1e6
        record(f"writing, CPU time, {FILES * repeats} minutes", seconds, peak_megabytes=peak, megabytes=size)
    with browser.chromium() as session:
        browser.set_width(session, 1280)
        times = []
        for _ in range(3):
            session.get("about:blank")
            session.get((folder / "review.html").as_uri())
            times.append(session.execute_script(_FIRST_PICTURE))
        assert len(session.find_elements("css selector", ".detection")) == DETECTIONS
    record("opening, until the first picture", float(np.median(times)), first_time=times[0])
