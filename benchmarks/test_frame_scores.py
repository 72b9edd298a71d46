"""PSDS over all thresholds beside sed_scores_eval, and kept scores decoded again.

sed_scores_eval is in no extra: it is built from source, and requires an obsolete `pathlib` package. Install
it with `pip install --no-deps sed_scores_eval lazy_dataset einops`, beside the `sed-eval` extra.
"""

import subprocess
import sys
import time

import numpy as np
import pytest
import scipy.ndimage

import dcasefast
from dcasefast import metrics
from dcasefast.data.labels import read_labels
from dcasefast.decoding.kept_scores import KEPT_FOLDER, KeptFolder, KeptRecording, KeptSteps, ScoreFile
from dcasefast.decoding.settings import ChangePoints, Decoding

COPIES = 50
CRITERIA = (
    {"dtc_threshold": 0.7, "gtc_threshold": 0.7},
    {"dtc_threshold": 0.1, "gtc_threshold": 0.1, "cttc_threshold": 0.3, "alpha_ct": 0.5},
)


def cpu_clock(function):
    start = time.process_time()
    function()
    return time.process_time() - start


@pytest.fixture(scope="module")
def desed(real_data):
    """1,000 clips: the 20 real ones, each time with other noise on their logits."""
    folder, rng = real_data / "metrics/desed_scores", np.random.default_rng(0)
    table = read_labels(folder / "ground_truth.tsv")
    real = [np.loadtxt(folder / "scores" / f"{name[:-4]}.tsv", skiprows=1) for name in table.filenames]
    scores = [
        1 / (1 + (1 / own[:, 2:] - 1) * np.exp(0.1 * rng.standard_normal(own[:, 2:].shape)))
        for own in real * COPIES
    ]
    parts = [table.events._replace(clip=table.events.clip + copy * len(real)) for copy in range(COPIES)]
    return table.classes, metrics.Events.join(parts), scores, np.r_[real[0][:, 0], real[0][-1, 1]]


@pytest.mark.parametrize("source", ["arrays", "files"])
def test_psds(record, desed, source, tmp_path):
    peer, pd = pytest.importorskip("sed_scores_eval.intersection_based"), pytest.importorskip("pandas")
    classes, events, scores, times = desed
    tables = {}
    for clip, own in enumerate(scores):
        # Separate columns, as from a file: under pandas 3 the peer fails on a view of one block.
        columns = {"onset": times[:-1], "offset": times[1:]} | dict(zip(classes, own.T.copy(), strict=True))
        tables[f"clip{clip}"] = pd.DataFrame(columns, copy=False)
    true, durations, figures = {name: [] for name in tables}, dict.fromkeys(tables, 10.0), {}
    for clip, onset, offset, label in zip(*events, strict=True):
        true[f"clip{clip}"].append((onset, offset, classes[label]))
    if source == "files":
        (tmp_path / "scores").mkdir()
        for name, table in tables.items():
            table.to_csv(tmp_path / f"scores/{name}.tsv", sep="\t", index=False)
        rows = [(f"{name}.wav", *event) for name, own in true.items() for event in own]
        sheets = {
            "true.tsv": pd.DataFrame(rows, columns=["filename", "onset", "offset", "event_label"]),
            "durations.tsv": pd.DataFrame({"filename": [f"{name}.wav" for name in tables], "duration": 10.0}),
        }
        for name, sheet in sheets.items():
            sheet.to_csv(tmp_path / name, sep="\t", index=False)
        tables, true, durations = (tmp_path / name for name in ("scores", *sheets))

    def ours():
        if source == "files":
            figures["ours"] = list(metrics.evaluate(true, tables, durations=durations).metrics.values())
        else:
            figures["ours"] = metrics.psds_from_scores(
                events, scores, [times] * len(scores), 10 * len(scores)
            )

    def theirs():
        figures["theirs"] = [peer.psds(tables, true, durations, alpha_st=1, **own)[0] for own in CRITERIA]

    own, peers = min(cpu_clock(ours) for _ in range(3)), cpu_clock(theirs)  # theirs is too slow to repeat
    case = f"PSDS 1 and 2, 1,000 clips, from {source}"
    record(case, own, sed_scores_eval_seconds=round(peers, 2), times_faster=round(peers / own, 1))
    assert figures["ours"] == pytest.approx(figures["theirs"], abs=1e-6)


def keep(folder, decoding, recordings, seconds, rate):
    """Noisy scores, in which about ten classes have an event every 200 output frames."""
    rng, classes, kept = np.random.default_rng(0), len(decoding.thresholds), []
    (folder / KEPT_FOLDER).mkdir(parents=True)
    with (folder / KEPT_FOLDER / "all.scores").open("wb") as opened:
        file, count = ScoreFile(opened), int(seconds * rate)
        for number in range(recordings):
            steps = KeptSteps(file, classes)
            for first in range(0, count, 1000):
                shape = min(1000, count - first), classes
                active = scipy.ndimage.maximum_filter1d(rng.random(shape) < 0.05 / classes, 20, 0)
                steps.push(1 / (1 + np.exp(5 - 7 * active + 0.5 * rng.standard_normal(shape))))
            steps.flush()
            kept.append(KeptRecording(f"{number}.wav", np.ones(classes), steps, 1 / rate, seconds, None))
        file.conclude(kept, {})
    names = list(map(str, range(classes)))
    KeptFolder(folder, names, 1, rate, decoding, 0.2, ".", (0, 8000), ["all.scores"]).save()


@pytest.mark.parametrize(
    ("method", "classes", "rate", "recordings"),
    [
        ("median", 10, 16, 1),
        ("change points", 10, 16, 1),
        ("change points", 10, 16, 360),
        ("change points", 100, 16, 1),
        ("median", 9, 256, 1),
        ("median", 527, 16, 1),
    ],
)
def test_decoding_an_hour_again(record, tmp_path, method, classes, rate, recordings):
    limits = ChangePoints(np.full(classes, 8 / rate), np.zeros(classes), np.full(classes, 3.0))
    decoding = Decoding.uniform(classes, 0.5, 5 / rate, change_points=None if method == "median" else limits)
    keep(tmp_path / "kept", decoding, recordings, 3600 / recordings, rate)

    def call():
        return dcasefast.load_scores(tmp_path / "kept").decode_to(
            tmp_path / "a", threshold=0.4, overwrite=True
        )

    def command():
        words = "decode", "kept", "--out", "b", "--threshold", "0.4", "--overwrite"
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "dcasefast", *words], cwd=tmp_path, check=True)
        return time.perf_counter() - start

    case = f"{method}, {classes} classes, {rate} frames a second, {recordings} recordings"
    seconds = min(cpu_clock(call) for _ in range(2))
    record(case, seconds, events=call().events, command_seconds=round(min(command(), command()), 2))
