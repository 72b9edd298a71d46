"""Scoring in 16 bits, with the features made on the model's device."""

import dataclasses

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast import InputError, _native
from dcasefast.inference.streaming import gpu_features
from tests.support.tiny_runs import save_random_run, swelling_noise, thin_models
from tests.support.tones import FRONT_END

RATE = FRONT_END.sample_rate
HOP = FRONT_END.hop_length


def write_recordings(folder, channels=1):
    """Shorter than the run's crop, about as long, and several windows long, at three rates."""
    folder.mkdir()
    for index, (frames, ratio) in enumerate([(9, 1.5), (33, 1), (33, 2), (200, 0.75)]):
        wave = swelling_noise(channels, int(frames * HOP * ratio) + 1, seed=index)
        soundfile.write(
            folder / f"{index}.wav", wave.T, int(RATE * ratio), "PCM_16" if index % 2 else "FLOAT"
        )
    return folder


def with_device_features(*runs):
    """On a CPU that leaves the arithmetic in float32, so only the way of the features differs."""
    predictor = dcasefast.load_model(*runs, device="cpu")
    for run in predictor.runs:
        run.precision = "fp16"
    return predictor


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"pad_with_silence": True, "head": "frame"},
        {"audio_channels": 2, "front_end": dataclasses.replace(FRONT_END, deltas=True, top_db=40)},
        {"name": "crnn-cnn9-avg", "head": "frame"},
    ],
    ids=["tagger", "silence", "stereo", "crnn"],
)
@pytest.mark.parametrize("most_samples", [1 << 22, 66 * HOP], ids=["whole", "some streamed"])
def test_features_made_as_tensors_give_the_same_results(tmp_path, monkeypatch, fields, most_samples):
    thin_models(monkeypatch)
    monkeypatch.setattr(gpu_features, "_MOST_SAMPLES", most_samples)
    uploads, upload = [], gpu_features._uploaded
    monkeypatch.setattr(gpu_features, "_uploaded", lambda *given: uploads.append(1) or upload(*given))
    run = save_random_run(tmp_path / "run", **fields)
    audio = write_recordings(tmp_path / "audio", fields.get("audio_channels", 1))
    usual, ours = dcasefast.load_model(run, device="cpu"), with_device_features(run)
    np.testing.assert_allclose(ours.predict(audio).scores, usual.predict(audio).scores, atol=1e-4)
    assert len(uploads) == 4 if most_samples == 1 << 22 else 0 < len(uploads) < 4
    found, expected = (predictor.embed(audio, windows=True) for predictor in (ours, usual))
    np.testing.assert_allclose(found.vectors, expected.vectors, atol=1e-3)
    np.testing.assert_array_equal(found.times, expected.times)


def test_bad_files_fail_for_the_same_causes(tmp_path, monkeypatch):
    thin_models(monkeypatch)
    run = save_random_run(tmp_path / "run", front_end=dataclasses.replace(FRONT_END, center=False))
    audio = write_recordings(tmp_path / "audio")
    bad = {"empty": [], "short": [0.1], "loud": swelling_noise(4000) * 1e30, "nan": [np.nan] * 4000}
    for name, wave in bad.items():
        soundfile.write(audio / f"{name}.wav", np.array(wave, np.float32), RATE, "FLOAT")
    failed = with_device_features(run).predict(audio).failed
    assert failed == dcasefast.load_model(run, device="cpu").predict(audio).failed and len(failed) == len(bad)


def test_a_cpu_scores_in_float32_and_other_precisions_never_share_a_folder(tmp_path, monkeypatch):
    thin_models(monkeypatch)
    run = save_random_run(tmp_path / "run")
    identity = dcasefast.load_model(run, device="cpu").identity
    assert dcasefast.load_model(run, device="cpu", precision="bf16").identity == identity
    assert with_device_features(run).identity != identity
    with pytest.raises(InputError, match="precision must be fp32, fp16 or bf16, got 'half'"):
        dcasefast.load_model(run, precision="half")


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
def test_a_gpu_makes_the_features_and_scores_close_to_float32(tmp_path, precision, tolerance):
    run = save_random_run(tmp_path / "run", pad_with_silence=True)
    audio = write_recordings(tmp_path / "audio")
    exact = dcasefast.load_model(run, device="cpu").predict(audio).scores
    kernels = _native.load("cuda")
    before = kernels.launch_counts()
    found = dcasefast.load_model(run, device="cuda", precision=precision).predict(audio).scores
    after = kernels.launch_counts()
    assert [after[name] - before.get(name, 0) for name in ("resample_bands", "logmel_forward")] == [3, 4]
    assert 0 < abs(found - exact).max() < tolerance
