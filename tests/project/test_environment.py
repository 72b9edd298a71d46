"""What the package needs from the machine, and what it does without."""

import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

import dcasefast
from dcasefast import _native, metrics
from dcasefast.compat import librosa
from dcasefast.ops import backend

OFFLINE = """
import sys
attempts = []
network = ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(lambda event, _: event in network and attempts.append(event))
import dcasefast, dcasefast.cli, dcasefast.metrics
for path in sys.argv[1:]:
    assert dcasefast.logmel(dcasefast.load_audio(path, 32000), 32000).shape == (65, 64)
assert not attempts and not {"torch", "torchaudio", "librosa", "sed_eval", "pkg_resources"} & {*sys.modules}
"""


def test_neither_the_build_nor_the_kernels_depend_on_torch():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert not any("torch" in name for name in project["build-system"]["requires"])
    modules = list(Path(_native.load("cpu_baseline").__file__).parent.glob("_c*.so"))
    assert modules
    for module in modules:
        assert b"libtorch" not in (content := module.read_bytes()) and b"libc10" not in content


def test_wav_and_flac_need_no_ffmpeg_no_network_and_no_peer(tmp_path):
    paths = [tmp_path / "a.wav", tmp_path / "a.flac"]
    for path in paths:
        soundfile.write(path, np.zeros(8000), 8000)
    subprocess.run([sys.executable, "-c", OFFLINE, *paths], env={"PATH": ""}, check=True)


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        (mock.Mock(side_effect=ModuleNotFoundError), "built without a working nvcc"),
        (mock.Mock(side_effect=ImportError("undefined symbol")), "do not load .undefined symbol"),
        (lambda name: mock.Mock(device_problem=lambda index: "the driver is too old"), "driver is too old"),
    ],
)
def test_a_gpu_that_the_kernels_cannot_use_gets_the_twins_and_one_line(monkeypatch, load, cause):
    monkeypatch.setattr(_native, "load", load)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 0))
    absent = torch.device("cuda", 99)
    try:
        with pytest.warns(match=f"plain PyTorch on cuda:99: .*{cause}") as caught:
            assert backend.kernels_for(absent) is None and not backend.has_kernels(absent)
        assert len(caught) == 1
    finally:
        backend.cuda_problem.cache_clear()
        backend._cuda_kernels.cache_clear()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_tensors_on_a_second_gpu():
    model, waveform = dcasefast.create_model("cnn5-avg", 3), torch.randn(2, 16000)
    logits = [
        model.to(device)(dcasefast.logmel(waveform.to(device), 32000)[:, None]).clip_logits
        for device in ("cuda:0", "cuda:1")
    ]
    assert logits[1].device.index == 1 and torch.cuda.current_device() == 0
    torch.testing.assert_close(logits[1].cpu(), logits[0].cpu(), rtol=0, atol=1e-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda values: dcasefast.logmel(values, 32000, top_db=80, deltas=True),
        lambda values: librosa.feature.mfcc(y=values),
        lambda values: librosa.feature.delta(librosa.power_to_db(values)),
        lambda values: metrics.average_precision(values > 0.5, values),
        lambda values: metrics.lwlrap(values > 0.5, values)[0],
    ],
)
def test_read_only_memory_maps_are_accepted(tmp_path, function):
    np.save(tmp_path / "a.npy", values := np.random.default_rng(0).random((3, 3000), np.float32))
    np.testing.assert_array_equal(function(np.load(tmp_path / "a.npy", mmap_mode="r")), function(values))
