"""The folders that version 0.2.1 wrote open, and its interrupted jobs end as they would have there."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dcasefast
from dcasefast.data.store import FeatureStore
from tests.support import released_jobs as jobs
from tests.support.tones import FRONT_END

STORED = Path(__file__).parent / "0.2.1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jobs.thin_models(monkeypatch)
    jobs.write_inputs()
    return Path(shutil.copytree(STORED, "stored"))


def assert_same_outcome(result, expected):
    found = jobs.outcome(result)
    assert found["runs"].keys() == expected["runs"].keys()
    for name, run in expected["runs"].items():
        left_to_the_labels = {key for key in ("objective", "max_gap_seconds") if run["recipe"][key] is None}
        for key in run["recipe"].keys() - left_to_the_labels:
            assert found["runs"][name]["recipe"][key] == run["recipe"][key], key
        assert found["runs"][name]["data"] == run["data"]
        np.testing.assert_allclose(found["runs"][name]["loss"], run["loss"], rtol=2e-3)
    assert found["metrics"].keys() >= expected["metrics"].keys()


@pytest.mark.parametrize("job", jobs.INTERRUPTED, ids=lambda job: job.__name__)
def test_an_interrupted_job_resumes_at_its_checkpoint(job, stored):
    steps = []

    def note_step(stage, done, total, figures):
        if stage == jobs.INTERRUPTED[job]:
            steps.append(done)

    assert_same_outcome(job(stored / job.__name__, note_step), EXPECTED[job.__name__])
    assert steps == [2, 3, 4]


def test_a_finished_run_is_left_as_it_is(stored):
    before = (stored / "classifier/model.safetensors").read_bytes()
    result = jobs.classifier(stored / "classifier", jobs.stop_in("Training"))
    assert_same_outcome(result, EXPECTED["classifier"])
    assert result.metrics == EXPECTED["classifier"]["metrics"]
    assert (stored / "classifier/model.safetensors").read_bytes() == before


@pytest.mark.parametrize("name", ["classifier", "tuned"])
def test_a_run_gives_the_scores_that_it_gave(name, stored):
    table = np.loadtxt(stored / "predictions/scores.csv", delimiter=",", skiprows=1, usecols=(1, 2, 3))
    found = dcasefast.load_model(stored / name, device="cpu").predict("tones/audio")
    np.testing.assert_allclose(found.scores, table, atol=1e-4)


@pytest.mark.parametrize("layout", ["store", "npy"])
def test_features_open_and_can_be_brought_up_to_date(layout, stored):
    if layout == "store":
        features = FeatureStore(stored / layout)["3.wav"]
    else:
        features = np.load(next((stored / layout).glob("3*.npy")))
    wave = dcasefast.load_audio("pips/audio/3.wav", sample_rate=FRONT_END.sample_rate)
    np.testing.assert_allclose(features.squeeze(), dcasefast.logmel(wave, **FRONT_END.to_dict()), atol=1e-3)
    report = dcasefast.extract("pips/audio", stored / layout, FRONT_END, layout=layout)
    assert (report.extracted + report.reused, report.failed) == (9, {})


def test_finished_predictions_are_reused(stored):
    summary = jobs.predict(stored / "predictions")
    assert summary.reused == summary.scored == 18


def test_interrupted_predictions_resume(stored):
    out = stored / "predictions"
    events = (out / "events.tsv").read_text()
    shutil.rmtree(out / "raven")
    for path in (*out.glob("*.?sv"), *out.glob(".journal/*.json"), min(out.glob(".journal/*.part"))):
        if path.name != "job.json":
            path.unlink()
    summary = jobs.predict(out)
    assert 0 < summary.reused < summary.scored == 18
    rows = [line.split("\t")[:4] for line in (out / "events.tsv").read_text().splitlines()]
    assert rows == [line.split("\t") for line in events.splitlines()]


def test_pseudo_labels_are_trained_on(stored):
    sheets = ["tones/labels.csv", stored / "pseudo.tsv"]
    result = dcasefast.train("tones/audio", sheets, "run", valid_fold=3, **jobs.CNN)
    assert result.record["data"]["pseudo"]["clips"] == 9
