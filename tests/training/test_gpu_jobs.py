"""Whole jobs on a GPU, in float32, beside the same jobs on the CPU."""

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

import dcasefast
from dcasefast.inference.streaming import scoring
from dcasefast.training.batches import feeding as batches
from tests.support.pips import write_pips
from tests.support.stopping import Stopped, stop_after
from tests.support.tiny_runs import save_random_run, swelling_noise
from tests.support.tones import QUICK, RATE

pytestmark = pytest.mark.gpu
DEVICES = ("cuda", "cpu")
DETECTOR = QUICK | {"model": "crnn-small", "valid_fold": 3, "steps": 3, "learning_rate": 1e-4}


@pytest.fixture(scope="module")
def pips(tmp_path_factory):
    return write_pips(tmp_path_factory.mktemp("pips"), clips=6)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Shorter than a run's shortest input, within one window, and of several windows."""
    folder = tmp_path_factory.mktemp("recordings")
    for seed, seconds in enumerate([0.2, 0.9, 0.9, 4.3]):
        soundfile.write(folder / f"{seed}.wav", swelling_noise(round(seconds * RATE), seed=seed), RATE)
    return folder


def weights(result):
    return load_file(result.run / "model.safetensors")


@pytest.fixture
def bank_on_the_host(monkeypatch):
    monkeypatch.setattr(batches, "_BANK_MEMORY_SHARE", 0)


@pytest.mark.parametrize("condition", [None, "bank_on_the_host", "gpu_without_kernels"])
@pytest.mark.parametrize("settings", [{"noise_share": 0.3}, {"mixup_on": "waveforms"}], ids=str)
def test_a_detector_trains_as_on_the_cpu(pips, tmp_path, request, settings, condition):
    if condition:
        request.getfixturevalue(condition)
    on_gpu, on_cpu = (
        dcasefast.train(*pips, tmp_path / name, **DETECTOR | settings | {"device": name, "precision": "fp32"})
        for name in DEVICES
    )
    # Adam moves a weight by the learning rate whichever way its gradient rounds, so the statistics, which
    # follow the batches, tell more.
    for name, expected in weights(on_cpu).items():
        torch.testing.assert_close(weights(on_gpu)[name], expected, rtol=1e-2, atol=2e-3, msg=name)


def test_a_mean_teacher_resumes_exactly(pips, recordings, tmp_path):
    settings = DETECTOR | {"device": "cuda", "unlabelled": recordings, "deterministic": True, "batch_size": 4}
    whole = dcasefast.train(*pips, tmp_path / "whole", **settings)
    with pytest.raises(Stopped):
        dcasefast.train(*pips, tmp_path / "broken", checkpoint_seconds=0, progress=stop_after(1), **settings)
    resumed = dcasefast.train(*pips, tmp_path / "broken", **settings)
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "head", "fields"),
    [
        ("cnn9-avg", "clip", {"single_label": True}),
        ("cnn9-avg", "frame", {"frames_per_step": 2}),
        ("cnn5-avg", "clip", {"pad_with_silence": True}),
        ("cnn5-avg", "clip", {"segment_hop_frames": 16}),
        ("crnn-small", "clip", {"pad_with_silence": True}),
        ("crnn-resnet50", "frame", {}),
    ],
)
def test_scores_and_embeddings_are_the_cpus(recordings, tmp_path, monkeypatch, name, head, fields):
    monkeypatch.setitem(scoring._BATCH_FRAMES, "cuda", 128)  # the longest recording goes in stretches
    if "resnet" in name:
        pytest.importorskip("timm")
    run = save_random_run(tmp_path / "run", name, head, **fields)
    on_gpu, on_cpu = (dcasefast.load_model(run, device=device) for device in DEVICES)
    assert on_gpu.identity == on_cpu.identity
    found, expected = on_gpu.predict(recordings, tmp_path / "out"), on_cpu.predict(recordings)
    assert found.filenames == expected.filenames
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-3)
    wave = torch.from_numpy(swelling_noise(2, RATE))
    found, expected = on_gpu.predict(wave.cuda(), sample_rate=RATE), on_cpu.predict(wave, sample_rate=RATE)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-3)
    found, expected = (each.embed(recordings).vectors for each in (on_gpu, on_cpu))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
