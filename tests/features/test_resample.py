"""Resampling of arrays, against soxr itself."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

import dcasefast
from dcasefast import InputError
from dcasefast.features import resample_filter

RATES = (8000, 11025, 16000, 22050, 32000, 44100, 48000, 96000)
# soxr takes these in one stage, in two, and with halving or doubling stages before and after.
PAIRS = [(44100, 16000), (48000, 16000), (16000, 32000), (44100, 48000), (96000, 22050), (8000, 48000)]
UNUSUAL_PAIRS = [(384000, 12000), (250000, 32000), (200000, 8000), (2160, 8750), (4900, 20000)]
TOLERANCE = 5e-6


def noise(*shape):
    return np.random.default_rng(sum(shape)).uniform(-1, 1, shape).astype(np.float32)


def assert_matches_soxr(x, orig_sr, target_sr):
    expected = soxr.resample(x.T, orig_sr, target_sr).T
    np.testing.assert_allclose(dcasefast.resample(x, orig_sr, target_sr), expected, 0, TOLERANCE, strict=True)


@pytest.mark.parametrize(("orig_sr", "target_sr"), PAIRS)
def test_gives_soxrs_samples_from_the_first_to_the_last(backend, orig_sr, target_sr):
    longest = 600 if backend.is_cuda_source else 40001
    with backend.launches("resample_bands" if backend.is_cuda_source else "resample_fft"):
        for samples in (1, 2, 7, 100, longest):
            assert_matches_soxr(noise(2, samples), orig_sr, target_sr)


def test_every_pair_of_usual_rates_and_the_ratios_with_the_longest_filters():
    for orig_sr, target_sr in [*itertools.permutations(RATES, 2), *UNUSUAL_PAIRS]:
        time = np.arange(orig_sr // 2) / orig_sr
        # A full-scale tone in the filter's slope, and a step, are the hardest on a shortened filter.
        tone = np.cos(2 * np.pi * 0.478 * min(orig_sr, target_sr) * time)
        signals = np.stack([noise(len(time)), tone, np.ones_like(time)], dtype=np.float32)
        assert_matches_soxr(signals, orig_sr, target_sr)


@pytest.mark.parametrize(("orig_sr", "target_sr"), [(44100, 32000), (2048, 2025), (1701, 2048), (2048, 75)])
def test_keeps_in_step_with_soxr_over_millions_of_samples(orig_sr, target_sr):
    assert resample_filter.find_filter(orig_sr, target_sr).blocks
    assert_matches_soxr(noise(3_000_000), orig_sr, target_sr)


@given(st.sampled_from(PAIRS), st.integers(0, 30000))
def test_any_length(pair, samples):
    assert_matches_soxr(noise(samples), *pair)


@pytest.mark.parametrize(
    ("orig_sr", "target_sr"), [(16000, 17600), (44101, 16000), (8000.5, 8000), (48000, 100)]
)
def test_other_ratios_are_soxrs_own(orig_sr, target_sr):
    x = noise(2, 5000)
    np.testing.assert_array_equal(
        dcasefast.resample(x, orig_sr, target_sr), soxr.resample(x.T, orig_sr, target_sr).T
    )


def test_dtypes_shapes_and_strides():
    whole_numbers = (noise(2, 3, 4000) * 32767).astype(np.int16)
    x = whole_numbers / np.float32(32768)
    expected = dcasefast.resample(x, 44100, 16000)
    assert expected.shape == (2, 3, 1451)
    np.testing.assert_array_equal(expected[1, 2], dcasefast.resample(x[1, 2], 44100, 16000))
    for same in (whole_numbers, np.asfortranarray(x), np.repeat(x, 2, -1)[..., ::2], x[::-1].copy()[::-1]):
        np.testing.assert_array_equal(dcasefast.resample(same, 44100, 16000), expected, strict=True)
    for dtype in (np.float64, np.float16):
        result = dcasefast.resample(x.astype(dtype), 44100, 16000)
        np.testing.assert_allclose(result, expected.astype(dtype), atol=2e-3, strict=True)
    np.testing.assert_array_equal(dcasefast.resample(whole_numbers, 8000, 8000), x, strict=True)
    assert dcasefast.resample(np.zeros((0, 441)), 44100, 16000).shape == (0, 160)
    assert dcasefast.resample(np.zeros((2, 0)), 44101, 16000).shape == (2, 0)


def test_threads_do_not_change_the_bits():
    x, before, results = noise(3, 200_000), dcasefast.get_num_threads(), []
    for threads in (1, 3, before):
        dcasefast.set_num_threads(threads)
        results.append(dcasefast.resample(x, 44100, 32000))
    np.testing.assert_array_equal(results[0], results[1])


def test_a_nan_spoils_only_its_clip_and_only_nearby():
    x = noise(2, 100_000)
    x[0, 50_000] = np.nan
    spoilt = np.isnan(dcasefast.resample(x, 44100, 16000))
    assert 0 < spoilt[0].sum() <= 16000 * 0.6 and not spoilt[1].any()
    assert np.isfinite(dcasefast.resample(x[1], 44100, 16000)).all()


@pytest.mark.parametrize(
    ("x", "orig_sr", "target_sr", "message"),
    [
        (noise(100), 0, 16000, "between 1 and"),
        (noise(100), 16000, float("nan"), "between 1 and"),
        (noise(100), 16, 44100, "more than 1000 times"),
        (noise(1000, 2), 44100, 16000, "transpose it"),
        (np.zeros(100, np.int32), 44100, 16000, "floating point or int16"),
    ],
)
def test_bad_input_is_refused(x, orig_sr, target_sr, message):
    with pytest.raises(InputError, match=message):
        dcasefast.resample(x, orig_sr, target_sr)


def test_arrays_never_import_torch():
    script = "import sys, dcasefast; dcasefast.resample([0.0] * 99, 3, 2); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
