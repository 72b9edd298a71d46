import copy
import json
import pickle

import numpy as np
import pytest
import soundfile
import soxr
import torch

import dcasefast
from dcasefast import InputError
from dcasefast.inference import Event, Predictions
from dcasefast.inference.streaming import scoring
from dcasefast.models.run import load_run, save_run
from tests.support.scoring import noise_features, random_run, read_table
from tests.support.tones import FRONT_END, RATE, tone


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    save_run(random_run(), folder)
    return folder


@torch.no_grad()
def whole(run, features):
    return run.model(torch.from_numpy((features - run.mean) / run.std).transpose(0, 1)[None])


@pytest.mark.parametrize("name", ["cnn5-avg", "cnn9-max"])
def test_pieces_and_batches_give_the_scores_of_whole_recordings(monkeypatch, name):
    monkeypatch.setitem(scoring._BATCH_FRAMES, "cpu", 128)
    run = random_run(name=name, head="frame")
    recordings = [
        noise_features(frames, seed) for seed, frames in enumerate([40, 261, 40, 64, 71, 72, 40, 40])
    ]
    for features, scores in zip(recordings, scoring.score_features(run, recordings), strict=True):
        expected = whole(run, features)
        np.testing.assert_allclose(scores.clip, expected.clip_logits[0].sigmoid(), atol=1e-5)
        np.testing.assert_allclose(scores.steps, expected.frame_logits[0, ::8].sigmoid(), atol=1e-5)


def test_a_short_recording_is_repeated_as_in_training():
    run, features = random_run(single_label=True), noise_features(3)
    (scores,) = scoring.score_features(run, [features])
    expected = whole(run, np.tile(features, (6, 1, 1))[:16]).clip_logits[0].softmax(0)
    np.testing.assert_allclose(scores.clip, expected, atol=1e-5)
    assert scores.steps.shape == (1, 3)


@pytest.mark.parametrize("single_label", [True, False])
def test_a_long_recording_combines_its_windows(single_label):
    run, features = random_run(single_label=single_label, window_frames=32), noise_features(64)
    with torch.no_grad():
        steps = run.model.embed(torch.from_numpy((features - run.mean) / run.std).transpose(0, 1)[None])[0]
        logits = run.model.fc(torch.stack([steps[start : start + 4].amax(0) for start in (0, 2, 4)]))
    expected = logits.softmax(1).mean(0) if single_label else logits.sigmoid().amax(0)
    np.testing.assert_allclose(scoring.score_features(run, [features])[0].clip, expected, atol=1e-5)


def test_a_folder_is_scored_with_its_bad_files_listed(run_folder, tmp_path):
    (tmp_path / "audio" / "site, é").mkdir(parents=True)
    soundfile.write(tmp_path / "audio" / "site, é" / "a.WAV", tone("low", 0.7), RATE, "FLOAT")
    soundfile.write(tmp_path / "audio" / "b.flac", np.stack([tone("high", 0.03, rate=44100)] * 2, 1), 44100)
    (tmp_path / "audio" / "broken.wav").write_text("not audio")
    predictor, out = dcasefast.load_model(run_folder, device="cpu"), tmp_path / "out"
    found = predictor.predict(tmp_path / "audio", out, threshold=1e-6)

    header, *rows = read_table(out / "scores.csv")
    assert header == ["filename", "a", "b", "c"] and [row[0] for row in rows] == ["b.flac", "site, é/a.WAV"]
    expected = whole(random_run(), dcasefast.logmel(tone("low", 0.7), **FRONT_END.to_dict())[:, None])
    np.testing.assert_allclose(np.array(rows[1][1:], float), expected.clip_logits[0].sigmoid(), atol=1e-5)
    events = read_table(out / "events.tsv")
    assert events[0] == ["filename", "onset", "offset", "event_label", "score"] and len(events) == 7
    assert events[1][:4] == ["b.flac", "0.000", "0.030", "a"] and events[6][1:4] == ["0.000", "0.700", "c"]
    assert [row[4] for row in events[1:]] == [f"{event.score:.4f}" for event in found.events]
    assert read_table(out / "failed.csv") == [
        ["filename", "cause"],
        ["broken.wav", found.failed["broken.wav"]],
    ]

    with pytest.raises(InputError, match="overwrite=True"):
        predictor.predict(tmp_path / "audio" / "b.flac", out)
    with pytest.raises(InputError, match=r"broken\.wav"):
        predictor.predict(tmp_path / "audio" / "broken.wav", out, overwrite=True)
    assert len(read_table(out / "scores.csv")) == 3
    predictor.predict(tmp_path / "audio" / "b.flac", out, overwrite=True)
    assert len(read_table(out / "scores.csv")) == 2 and len(read_table(out / "failed.csv")) == 1


def test_waveforms_of_any_rate_and_type_score_alike(run_folder):
    predict, wave = dcasefast.load_model(run_folder, device="cpu").predict, tone("low", 0.5, rate=16000)
    expected = predict(soxr.resample(wave, 16000, RATE), sample_rate=RATE).scores
    for same in (
        wave.astype(np.float64),
        torch.from_numpy(wave)[None],
        (wave * 2**15).round().astype(np.int16),
    ):
        np.testing.assert_allclose(predict(same, sample_rate=16000).scores, expected, atol=1e-3)
    for bad, rate, cause in (
        (wave, None, "sample_rate"),
        (np.stack([wave] * 2, 1), RATE, "batch, samples"),
        (np.append(wave, np.nan), RATE, "NaN"),
        (np.arange(900), RATE, "int64"),
    ):
        with pytest.raises(InputError, match=cause):
            predict(bad, sample_rate=rate)


def test_several_runs_give_their_mean_if_their_classes_agree(run_folder, tmp_path):
    other, wave = random_run(1), tone("middle", 0.5)
    save_run(other, tmp_path)
    one, two, both = (
        dcasefast.load_model(*runs).predict(wave, sample_rate=RATE).scores
        for runs in ([run_folder], [tmp_path], [run_folder, tmp_path])
    )
    np.testing.assert_allclose(both, (one + two) / 2, atol=1e-6)
    other.classes.reverse()
    save_run(other, tmp_path)
    with pytest.raises(InputError, match="classes"):
        dcasefast.load_model(run_folder, tmp_path)


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1.wav", "-cmd|x.wav", "-5QrBL6MzLg_60.000.wav"]
    Predictions(["@x", "-1"], names, np.zeros((3, 2)), [Event(names[0], 0, 1, "@x")], {}, {}).save(tmp_path)
    header, *rows = read_table(tmp_path / "scores.csv")
    assert header == ["filename", "'@x", "-1"]
    assert [row[0] for row in rows] == ["./=1+1.wav", "./-cmd|x.wav", "./-5QrBL6MzLg_60.000.wav"]
    assert read_table(tmp_path / "events.tsv")[1] == ["./=1+1.wav", "0.000", "1.000", "'@x", ""]


def test_an_event_has_a_score_and_stays_a_tuple_of_four():
    event = Event("a.wav", 1.0, 2.0, "dog", 0.75)
    assert event == ("a.wav", 1.0, 2.0, "dog") and len(event) == 4 and {event} == {tuple(event)}
    for same in (event, pickle.loads(pickle.dumps(event)), copy.deepcopy(event), event._replace(onset=0.5)):
        assert (same.label, same.score) == ("dog", 0.75)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 4}, "format version 4"),
        ({"format": "other"}, "not a dcasefast-run file"),
        ({"scaler": {}}, "lacks the field 'mean'"),
        ({"scaler": {"mean": [[0]], "std": [[1]]}}, "scaler"),
        ({"classes": ["a", "b"]}, "thresholds"),
        ({"model": {"name": "cnn5-avg"}}, "does not hold the model"),
    ],
)
def test_a_run_that_does_not_add_up_is_refused(run_folder, tmp_path, change, cause):
    (tmp_path / "model.safetensors").symlink_to(run_folder / "model.safetensors")
    settings = json.loads((run_folder / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(settings | change))
    with pytest.raises(InputError, match=cause):
        load_run(tmp_path)


def test_pickled_weights_are_not_loaded(run_folder, tmp_path):
    (tmp_path / "run.json").symlink_to(run_folder / "run.json")
    torch.save({"fc.bias": torch.zeros(3)}, tmp_path / "weights.pt")
    (tmp_path / "weights.pt").rename(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="damaged"):
        load_run(tmp_path)


@pytest.mark.filterwarnings("ignore:NaN or infinity")
def test_bfloat16_is_scored_and_overflow_is_refused(run_folder):
    predict, wave = dcasefast.load_model(run_folder).predict, torch.randn(RATE).bfloat16()
    assert np.array_equal(*(predict(one, sample_rate=RATE).scores for one in (wave, wave.float())))
    with pytest.raises(InputError, match="overflows"):
        predict(1e30 * wave, sample_rate=RATE)


def test_a_class_with_a_sign_stays_text_unless_it_is_a_number(tmp_path):
    Predictions(["+A1", "-1-1", "-1.5", "+"], ["a.wav"], np.zeros((1, 4)), [], {}, {}).save(tmp_path)
    assert read_table(tmp_path / "scores.csv")[0] == ["filename", "'+A1", "'-1-1", "-1.5", "+"]
