"""The drop-ins on the input where their peers surprise: silence, very short clips, NaN and half precision."""

import numpy as np
import pytest
import torch

from dcasefast.compat import librosa, torchlibrosa
from dcasefast.compat.torchaudio import transforms
from tests.support.peers import assert_same, noise


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("torchaudio").transforms


def test_torchaudios_bare_defaults_and_their_warning(peer):
    modules = []
    for library in (transforms, peer):
        with pytest.warns(match="At least one mel filterbank has all zero values"):
            modules.append(library.MelSpectrogram())
    assert_same(*(module(noise(4000)) for module in modules))


def test_the_two_conventions_differ_until_they_are_aligned():
    sizes, wave = {"n_fft": 1024, "hop_length": 320, "n_mels": 64}, noise(16000)
    slaney = librosa.power_to_db(librosa.feature.melspectrogram(y=wave.numpy(), sr=32000, **sizes))
    htk, aligned = (
        transforms.AmplitudeToDB()(transforms.MelSpectrogram(32000, **sizes, **options)(wave)).numpy()
        for options in ({}, {"norm": "slaney", "mel_scale": "slaney", "pad_mode": "constant"})
    )
    assert np.abs(htk - slaney).mean() == pytest.approx(22, abs=1)
    np.testing.assert_allclose(aligned, slaney, rtol=0, atol=1e-3)


def test_digital_silence():
    power = librosa.feature.melspectrogram(y=np.zeros(4000, np.float32))
    for levels, expected in [
        (librosa.power_to_db(power), -100),
        (librosa.power_to_db(power, ref=np.max), 0),
        (transforms.AmplitudeToDB()(torch.from_numpy(power)), -100),
        (transforms.AmplitudeToDB("magnitude")(torch.from_numpy(power)), -200),
    ]:
        np.testing.assert_allclose(levels, expected, rtol=0, atol=1e-4)


def test_the_two_kinds_of_delta():
    levels = noise(4, 20)
    edges_repeated = librosa.feature.delta(levels.numpy(), width=5, mode="nearest")
    np.testing.assert_allclose(edges_repeated, transforms.ComputeDeltas()(levels), atol=1e-6)
    assert transforms.ComputeDeltas()(levels[:, :1]).tolist() == [[pytest.approx(0, abs=1e-6)]] * 4
    for frames, width in ((8, 9), (20, 4)):
        with pytest.raises(librosa.ParameterError, match="width"):
            librosa.feature.delta(levels[:, :frames].numpy(), width=width)


@pytest.mark.filterwarnings("ignore:n_fft")
@pytest.mark.parametrize("samples", [1, 32, 33, 63])
def test_clips_shorter_than_the_fft(peer, samples):
    wave = noise(samples)
    frames = librosa.stft(wave.numpy(), n_fft=64, hop_length=10).shape[1]
    assert frames == 1 + samples // 10
    with pytest.raises(RuntimeError):
        transforms.Spectrogram(64, center=False)(wave)
    if samples > 32:
        assert_same(transforms.Spectrogram(64)(wave), peer.Spectrogram(64)(wave))
    else:
        with pytest.raises(RuntimeError):
            transforms.Spectrogram(64)(wave)


@pytest.mark.parametrize("dtype", [torch.int16, torch.float64])
def test_torchaudios_mel_module_refuses_other_types(dtype):
    with pytest.raises(RuntimeError):
        transforms.MelSpectrogram(n_fft=64, n_mels=8)((noise(300) * 1000).to(dtype))


@pytest.mark.filterwarnings("ignore:NaN or infinity")
def test_nan_spoils_the_frames_that_it_spoils_in_torchaudio(peer):
    waves = noise(2, 600)
    waves[1, 300] = torch.nan
    ours, theirs = (library.MelSpectrogram(n_fft=64, n_mels=8)(waves) for library in (transforms, peer))
    assert torch.equal(ours.isnan(), theirs.isnan()) and ours[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_full_scale_tone_and_silence_under_autocast(dtype):
    waves = torch.stack([torch.sin(0.3 * torch.arange(4000)), torch.zeros(4000)])
    for module in (
        torch.nn.Sequential(torchlibrosa.Spectrogram(1024), torchlibrosa.LogmelFilterBank(32000, 1024)),
        transforms.MFCC(32000, 13, melkwargs={"n_fft": 1024, "n_mels": 64}),
    ):
        with torch.autocast("cpu", dtype):
            inside = module(waves)
        assert inside.isfinite().all() and torch.equal(inside, module(waves))
