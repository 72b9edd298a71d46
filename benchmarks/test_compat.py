"""Each drop-in beside its peer, auvux-dsp and audioFlux, on one core. plot_compat.py draws the results."""

import functools
import math

import numpy as np
import pytest
import torch

from dcasefast import compat

RATE = 22050
# FFT size, and a number of mel bands that is usual with it. The hop is a quarter of the FFT.
MELS = {256: 40, 400: 80, 512: 80, 882: 80, 1024: 128, 2048: 128, 4096: 128, 8192: 128}
MFCCS = 20

pytestmark = [
    pytest.mark.parametrize("n_fft", MELS, ids="fft{}".format),
    pytest.mark.parametrize("seconds", [0.25, 10, 600], ids=["short", "medium", "long"]),
    pytest.mark.filterwarnings("ignore:n_fft=", "ignore:At least one mel", "ignore:Empty filters"),
]


@functools.lru_cache(1)
def noise(seconds):
    return np.random.default_rng(0).standard_normal(int(seconds * RATE), np.float32) / 10


@pytest.fixture
def versus(compare, threads, n_fft, seconds):
    """Times `make(library)(samples)` for our library and the peer's, once they are seen to agree."""

    def run(peer, feature, make, samples):
        ours, theirs = make(getattr(compat, peer)), make(pytest.importorskip(peer))
        functions = {peer: theirs} | (other_peers(feature, n_fft, samples) if peer != "torchlibrosa" else {})
        threads(1)
        start = samples[..., : 10 * RATE]
        expected = np.asarray(theirs(start))
        np.testing.assert_allclose(ours(start), expected, atol=1e-4 * np.abs(expected).max())
        compare(
            f"{peer} {feature}, FFT {n_fft}, {seconds} s",
            functools.partial(ours, samples),
            {name: functools.partial(function, samples) for name, function in functions.items()},
            seconds=0.05,
            peer=peer,
            feature=feature,
            n_fft=n_fft,
            clip_seconds=seconds,
        )

    return run


def other_peers(feature, n_fft, samples):
    auvux = pytest.importorskip("auvux.dsp")
    auvux.set_num_threads(1)
    options = {"sr": RATE, "n_fft": n_fft, "n_mels": MELS[n_fft], "backend": "cpu"}
    peers = {
        "auvux-dsp": auvux.MFCC(n_mfcc=MFCCS, **options)
        if feature == "mfcc"
        else auvux.MelSpectrogram(**options)
    }
    # audioFlux takes arrays and powers of two only, and pads nothing, so it computes a few frames fewer.
    if isinstance(samples, np.ndarray) and math.log2(n_fft).is_integer() and len(samples) >= n_fft:
        flux = pytest.importorskip("audioflux").MelSpectrogram(
            MELS[n_fft], RATE, radix2_exp=int(math.log2(n_fft))
        )
        peers["audioFlux"] = (
            (lambda y: flux.mfcc(flux.spectrogram(y), MFCCS)) if feature == "mfcc" else flux.spectrogram
        )
    return peers


@pytest.mark.parametrize("feature", ["mel", "mfcc"])
def test_librosa(versus, feature, n_fft, seconds):
    options = {"sr": RATE, "n_fft": n_fft, "hop_length": n_fft // 4, "n_mels": MELS[n_fft]}

    def make(librosa):
        if feature == "mel":
            return lambda y: librosa.feature.melspectrogram(y=y, **options)
        return lambda y: librosa.feature.mfcc(y=y, n_mfcc=MFCCS, **options)

    versus("librosa", feature, make, noise(seconds))


@pytest.mark.parametrize("feature", ["mel", "mfcc"])
def test_torchaudio(versus, feature, n_fft, seconds):
    options = {"n_fft": n_fft, "hop_length": n_fft // 4, "n_mels": MELS[n_fft]}

    def make(torchaudio):
        if feature == "mel":
            return torchaudio.transforms.MelSpectrogram(RATE, **options)
        return torchaudio.transforms.MFCC(RATE, MFCCS, melkwargs=options)

    versus("torchaudio", feature, make, torch.from_numpy(noise(seconds)))


def test_torchlibrosa(versus, n_fft, seconds):
    if seconds * n_fft > 1e6:
        pytest.skip("torchlibrosa's convolutions take many seconds")

    def make(torchlibrosa):
        filters = torchlibrosa.LogmelFilterBank(RATE, n_fft, MELS[n_fft])
        return torch.nn.Sequential(torchlibrosa.Spectrogram(n_fft), filters)

    versus("torchlibrosa", "log-mel", make, torch.from_numpy(noise(seconds))[None])
