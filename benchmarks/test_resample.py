"""Resampling on one core, and the paths from a file that it is part of."""

import numpy as np
import pytest
import soxr
import torch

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
