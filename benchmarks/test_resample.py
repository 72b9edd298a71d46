"""Resampling on one core, and the paths from a file that it is part of."""

import numpy as np
import pytest
import soundfile
import soxr
import torch
from test_extraction import MEL

import dcasefast
from dcasefast.features.resample_filter import Sinc
from dcasefast.ops.resample import resample

USUAL_RATES = [
    *((44100, 32000), (44100, 22050), (44100, 16000), (48000, 32000), (48000, 22050), (48000, 16000)),
    *((44100, 48000), (22050, 16000), (16000, 32000), (8000, 16000), (96000, 32000)),
]


def noise(samples):
    return np.random.default_rng(0).uniform(-1, 1, samples).astype(np.float32)


@pytest.mark.parametrize("seconds", [1, 10, 600])
@pytest.mark.parametrize(("orig_sr", "target_sr"), USUAL_RATES)
def test_beside_soxr(compare, threads, orig_sr, target_sr, seconds):
    x = noise(seconds * orig_sr)
    error = np.abs(dcasefast.resample(x, orig_sr, target_sr) - soxr.resample(x, orig_sr, target_sr)).max()
    assert error < 1e-5
    threads(1)
    compare(
        f"{seconds} s, {orig_sr} to {target_sr} Hz",
        lambda: dcasefast.resample(x, orig_sr, target_sr),
        {"soxr HQ": lambda: soxr.resample(x, orig_sr, target_sr)},
        seconds=0.05,
        largest_difference=float(error),
    )


@pytest.mark.parametrize("seconds", [1, 10, 600])
@pytest.mark.parametrize(("orig_sr", "target_sr"), USUAL_RATES)
def test_beside_torchaudio(compare, threads, orig_sr, target_sr, seconds):
    torchaudio = pytest.importorskip("torchaudio")
    x, sinc = torch.from_numpy(noise(seconds * orig_sr))[None], Sinc(in_float64=True)
    transform = torchaudio.transforms.Resample(orig_sr, target_sr)
    threads(1)
    torch.testing.assert_close(resample(x, orig_sr, target_sr, sinc), transform(x), rtol=0, atol=1e-5)
    compare(
        f"{seconds} s, {orig_sr} to {target_sr} Hz, torchaudio's filter",
        lambda: resample(x, orig_sr, target_sr, sinc),
        {
            "transforms.Resample": lambda: transform(x),
            "functional.resample": lambda: torchaudio.functional.resample(x, orig_sr, target_sr),
        },
        seconds=0.05,
    )


WAV_FILES = [
    (10, 44100, 1, "PCM_16"),
    (10, 44100, 2, "PCM_16"),
    (10, 48000, 2, "PCM_24"),
    (10, 48000, 1, "FLOAT"),
    (1, 44100, 1, "PCM_16"),
    (600, 44100, 1, "PCM_16"),
    (10, 16000, 1, "PCM_16"),
]


@pytest.fixture(params=WAV_FILES, ids=str)
def wav(request, tmp_path):
    """A file's path, and its description."""
    seconds, rate, channels, subtype = request.param
    soundfile.write(
        tmp_path / "a.wav", noise(seconds * rate * channels).reshape(-1, channels) / 3, rate, subtype
    )
    return tmp_path / "a.wav", f"{seconds} s at {rate} Hz, {channels} x {subtype}"


def test_loading_at_16_khz(compare, threads, wav):
    """asrfront has FFmpeg's resampler, a much shorter filter, and rounds its result to 16 bits."""
    asrfront, (path, description) = pytest.importorskip("asrfront"), wav
    threads(1)
    compare(
        f"load at 16 kHz, {description}",
        lambda: dcasefast.load_audio(path, 16000),
        {"asrfront": lambda: asrfront.load(path)},
        seconds=0.1,
    )


def test_a_wav_file_to_log_mel(compare, threads, wav):
    librosa, (path, description) = pytest.importorskip("librosa"), wav

    def ours():
        return dcasefast.logmel(dcasefast.load_audio(path, 32000), 32000, **MEL)

    def with_librosa():
        y, rate = librosa.load(path, sr=32000, res_type="soxr_hq")
        mels = librosa.feature.melspectrogram(y=y, sr=rate, pad_mode="reflect", **MEL)
        return librosa.power_to_db(mels, top_db=None).T

    # Above the file's own Nyquist frequency there is only rounding.
    is_audible = (expected := with_librosa()) > -40
    np.testing.assert_allclose(ours()[is_audible], expected[is_audible], atol=1e-2)
    threads(1)
    compare(f"to log-mel at 32 kHz, {description}", ours, {"librosa": with_librosa}, seconds=0.1)
