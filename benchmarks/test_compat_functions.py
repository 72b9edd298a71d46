"""librosa's and torchaudio's other functions beside our drop-ins, on one core."""

import functools

import numpy as np
import pytest
import soundfile
import torch

from dcasefast import compat

librosa = pytest.importorskip("librosa")
pytestmark = pytest.mark.parametrize("seconds", [1, 10, 120], ids=["short", "medium", "long"])


class Inputs:
    def __init__(self, seconds):
        self.y = np.random.default_rng(0).standard_normal(seconds * 22050, np.float32) / 10
        self.spectrum = librosa.stft(self.y)
        self.magnitudes = np.abs(self.spectrum)
        self.mels = librosa.feature.melspectrogram(y=self.y)
        self.mfccs = librosa.feature.mfcc(y=self.y)


inputs = functools.cache(Inputs)
CALLS = {
    "spectral_centroid": lambda lib, x: lib.feature.spectral_centroid(y=x.y),
    "spectral_centroid of S": lambda lib, x: lib.feature.spectral_centroid(S=x.magnitudes),
    "spectral_bandwidth": lambda lib, x: lib.feature.spectral_bandwidth(y=x.y),
    "spectral_rolloff": lambda lib, x: lib.feature.spectral_rolloff(y=x.y),
    "spectral_flatness": lambda lib, x: lib.feature.spectral_flatness(y=x.y),
    "spectral_contrast": lambda lib, x: lib.feature.spectral_contrast(y=x.y),
    "chroma_stft": lambda lib, x: lib.feature.chroma_stft(y=x.y),
    "zero_crossing_rate": lambda lib, x: lib.feature.zero_crossing_rate(x.y),
    "rms": lambda lib, x: lib.feature.rms(y=x.y),
    "pcen": lambda lib, x: lib.pcen(x.mels),
    "stft": lambda lib, x: lib.stft(x.y),
    "istft": lambda lib, x: lib.istft(x.spectrum),
    "power_to_db": lambda lib, x: lib.power_to_db(x.mels, ref=np.max),
    "amplitude_to_db": lambda lib, x: lib.amplitude_to_db(x.magnitudes),
    "delta": lambda lib, x: lib.feature.delta(x.mfccs),
    "hpss": lambda lib, x: lib.decompose.hpss(x.magnitudes)[0],
    "resample": lambda lib, x: lib.resample(x.y, orig_sr=22050, target_sr=16000),
}


def versus(compare, case, peer, call, share=1e-4):
    ours, theirs = (
        functools.partial(call, each) for each in (getattr(compat, peer), pytest.importorskip(peer))
    )
    expected = np.asarray(theirs())
    # A roll-off may fall on the next bin in a frame or two.
    assert np.isclose(ours(), expected, rtol=0, atol=share * np.abs(expected).max()).mean() > 0.995
    compare(case, ours, {peer: theirs}, seconds=0.05)


@pytest.mark.parametrize("name", CALLS)
def test_librosa(compare, threads, name, seconds):
    if name == "hpss" and seconds > 10:
        pytest.skip("librosa takes seconds for each call")
    threads(1)
    versus(compare, f"{name}, {seconds} s", "librosa", lambda lib: CALLS[name](lib, inputs(seconds)))


def test_wav_to_log_mel(compare, threads, tmp_path, seconds):
    threads(1)
    soundfile.write(tmp_path / "a.wav", inputs(seconds).y.repeat(2), 44100)

    def call(lib):
        y, sr = lib.load(tmp_path / "a.wav")
        return lib.power_to_db(lib.feature.melspectrogram(y=y, sr=sr))

    versus(compare, f"WAV at 44.1 kHz to log-mel, {seconds} s", "librosa", call)


def test_torchaudio_resample(compare, threads, seconds):
    threads(1)
    waveform = torch.from_numpy(inputs(seconds).y.repeat(2))
    module = functools.cache(lambda lib: lib.transforms.Resample(44100, 16000))
    calls = {
        "functional.resample": lambda lib: lib.functional.resample(waveform, 44100, 16000),
        "transforms.Resample": lambda lib: module(lib)(waveform),
    }
    for name, call in calls.items():
        versus(compare, f"{name}, {seconds} s", "torchaudio", call)
