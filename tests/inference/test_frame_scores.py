"""Kept scores: decoded again, exported and evaluated. Also the Raven table of a whole folder."""

import dataclasses
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import dcasefast
from dcasefast import InputError
from dcasefast.data.labels import read_labels
from dcasefast.decoding import kept_scores
from dcasefast.decoding.settings import ChangePoints, Decoding
from dcasefast.inference import Predictor
from dcasefast.inference.saving.ensemble_folder import save_ensemble
from dcasefast.inference.saving.event_files import Source, label_files
from dcasefast.inference.streaming import pipeline
from dcasefast.metrics import evaluate
from tests.support.command_line import run_command
from tests.support.loudness import loudness_run, write_calls

MEDIAN = Decoding.uniform(2, 0.5, 0.07)
BOXES = Decoding.uniform(2, 0.5, change_points=ChangePoints(np.full(2, 0.1), np.full(2, 0.2), np.zeros(2)))
CALLS = {
    "a.v1.wav": (3.25, [(0.5, 1.0, "low"), (2.5, 3.25, "high")]),
    "b.wav": (2.0, []),
    "site/c.flac": (21.5, [(0.0, 0.75, "high"), (4.0, 12.0, "low"), (20.0, 21.0, "low")]),
}


@pytest.fixture
def audio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kept_scores, "_BLOCK_SCORES", 500)
    monkeypatch.setattr(pipeline, "_GROUP_FILES", 1)
    rows = ["filename\tonset\toffset\tevent_label", "b.wav\t\t\t"]
    for name, (seconds, calls) in CALLS.items():
        write_calls(tmp_path / "audio" / name, seconds, calls)
        rows += [f"{name}\t{onset}\t{offset}\t{label}" for onset, offset, label in calls]
    (tmp_path / "audio/broken.wav").write_text("not audio")
    (tmp_path / "true.tsv").write_text("\n".join(rows))
    return tmp_path / "audio"


def files_in(folder):
    paths = (path for path in folder.rglob("*.*") if path.suffix in (".tsv", ".csv", ".txt"))
    return {path.relative_to(folder): path.read_text() for path in paths}


@pytest.mark.parametrize("decoding", [MEDIAN, BOXES])
def test_decoding_again_writes_what_predicting_again_does(audio, tmp_path, decoding):
    predictor = Predictor([loudness_run()], decoding)
    predictor.predict_to(audio, "kept", keep_scores=True)
    for threshold, kind in ((0.0031, "raven"), (0.8, "raven-folder")):
        expected = predictor.predict(audio, f"model-{kind}", threshold=threshold, format=kind)
        assert run_command("decode", "kept", "--out", kind, "--threshold", threshold, "--format", kind) == 0
        assert files_in(tmp_path / kind) == files_in(tmp_path / f"model-{kind}") and expected.events
    found = dcasefast.load_scores("kept").decode(threshold=0.8)
    assert (found.events, found.failed, found.durations) == (
        expected.events,
        expected.failed,
        [3.25, 2, 21.5],
    )


def test_a_class_can_have_its_own_threshold(audio, tmp_path):
    predictor = Predictor([loudness_run()], MEDIAN)
    predictor.predict_to(audio, "kept", keep_scores=True)
    own = dataclasses.replace(MEDIAN, thresholds=np.array([0.5, 0.0005]))
    expected, scores = Predictor(predictor.runs, own).predict(audio).events, dcasefast.load_scores("kept")
    assert scores.decode(threshold={"high": 0.0005}).events == expected != scores.decode().events
    save_ensemble(tmp_path / "tuned", [audio], own, classes=["low", "high"])
    assert scores.decode(tuned="tuned").events == expected

    save_ensemble(tmp_path / "other", [audio], own, classes=["high", "low"])
    for arguments, cause in (
        (["kept", "--out", "new", "--threshold", "hihg=0.3"], "no class hihg"),
        (["kept", "--out", "new", "--threshold", "high=30"], "at most 1"),
        (["kept", "--out", "new", "--threshold", "high"], "such as 0.3"),
        (["kept", "--out", "new", "--tuned", "other"], "other classes"),
        (["kept", "--out", "kept", "--overwrite"], "decode into another"),
        (["audio", "--out", "new"], "no scores over time"),
    ):
        assert cause in run_command("decode", *arguments).replace("'", "")
    assert not (tmp_path / "new").exists()


def test_decoding_imports_no_torch(audio):
    Predictor([loudness_run()], BOXES).predict_to(audio, "kept", keep_scores=True)
    code = "import sys, dcasefast; dcasefast.load_scores('kept').decode_to('new')"
    code += "; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_kept_scores_are_added_mended_and_never_left_out_of_date(audio, tmp_path):
    predictor = Predictor([loudness_run()], MEDIAN)
    predictor.predict_to(audio, "kept")
    assert predictor.predict_to(audio, "kept", keep_scores=True).reused == 0
    kept, exact = dict(dcasefast.load_scores("kept")), predictor.score_files(audio, list(CALLS), {})
    assert all(np.abs(kept[one.filename] - one.steps).max() < 1e-5 for one in exact)

    part = max((tmp_path / "kept/frame-scores").glob("*.scores"), key=lambda path: path.stat().st_size)
    content = part.read_bytes()
    assert len(content) < 2.1 * kept["site/c.flac"].size + 500
    for damaged in (content[:99] + bytes([content[99] ^ 1]) + content[100:], content[:-1], b""):
        part.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            dcasefast.load_scores("kept").decode()
    assert predictor.predict_to(audio, "kept").reused == 3 and part.read_bytes() == content

    (audio / "site/c.flac").unlink()
    predictor.predict_to(audio, "kept", overwrite=True)
    assert list(dict(dcasefast.load_scores("kept"))) == ["a.v1.wav", "b.wav"] and not part.exists()


@pytest.mark.parametrize("decoding", [MEDIAN, BOXES])
def test_exported_tables_give_the_events_and_the_same_psds(audio, tmp_path, decoding):
    found = Predictor([loudness_run()], decoding).predict(audio, "kept", keep_scores=True)
    assert run_command("export-scores", "kept", "--out", "tables") == 0
    table = pd.read_csv("tables/site/c.tsv", sep="\t")
    assert list(table) == ["onset", "offset", "low", "high"] and table.offset.iloc[-1] == 21.5
    starts = table.onset[np.diff(table.low >= 0.5, prepend=False) & (table.low >= 0.5)]
    assert list(starts) == pytest.approx([event.onset for event in found.events[-2:]])
    kept, tables = (evaluate("true.tsv", name).metrics for name in ("kept", "tables"))
    assert kept["event_f1_macro"] == kept["psds_1"] == tables["psds_1"] == 1
    assert "holds other files" in run_command("export-scores", "kept", "--out", "tables")

    scores = dcasefast.load_scores("kept")
    scores.export("raw", raw=True)
    raw = pd.read_csv("raw/a.v1.tsv", sep="\t").iloc[:, 2:]
    np.testing.assert_allclose(raw, dict(scores)["a.v1.wav"], atol=1e-7)


def test_memory_is_the_same_for_ten_times_the_audio(tmp_path, monkeypatch):
    monkeypatch.setattr(kept_scores, "_BLOCK_SCORES", 1 << 12)

    def peak(seconds):
        path, out = write_calls(tmp_path / f"{seconds}.wav", seconds), tmp_path / str(seconds)
        Predictor([loudness_run()], BOXES).predict_to(path, out, keep_scores=True)
        tracemalloc.start()
        dcasefast.load_scores(out).decode_to(out / "again", threshold=0.4)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(60) > peak(600) / 1.3


def test_one_raven_table_runs_on_through_the_recordings(audio, tmp_path):
    found = Predictor([loudness_run()], MEDIAN).predict(audio, "out", format="raven-folder")
    path = tmp_path / "out/raven-folder/all.Table.1.selections.txt"
    table, starts = pd.read_csv(path, sep="\t"), {"a.v1.wav": 0, "site/c.flac": 5.25}
    assert list(table["Selection"]) == [1, 2, 3, 4, 5]
    assert list(table["Begin Path"]) == [str(audio / event.filename) for event in found.events]
    times = [(starts[name] + onset, starts[name] + offset, onset) for name, onset, offset, _ in found.events]
    np.testing.assert_allclose(table[["Begin Time (s)", "End Time (s)", "File Offset (s)"]], times, atol=1e-3)

    read = read_labels(path, audio, accept_guesses=True)
    np.testing.assert_allclose(np.c_[read.events.onset, read.events.offset], [e[1:3] for e in found.events])
    assert [read.filenames[clip] for clip in read.events.clip] == [event.filename for event in found.events]

    found.durations = [np.nan] * 3  # as in work that version 0.2.1 began
    pieces = label_files("raven-folder", lambda: [found], Source(audio, (0, 1000)))
    assert b"".join(content for _, content in pieces) == path.read_bytes()
