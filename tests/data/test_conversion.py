"""Raw blocks to float samples at another rate, however the blocks are cut."""

import math

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

import dcasefast
from dcasefast.data.audio.conversion import converted, joined, to_floats
from dcasefast.features.pcm import unpack_24_bit
from dcasefast.features.resample import resample_array


def raw_noise(samples, channels, dtype):
    values = np.random.default_rng(samples).uniform(-1, 1, (samples, channels))
    return (values * full_scale(dtype)).astype(dtype)


def full_scale(dtype):
    return -float(np.iinfo(dtype).min) if np.dtype(dtype).kind == "i" else 1.0


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.float32, np.float64])
def test_conversion_and_the_mix_are_numpys(backend, dtype):
    for channels in (1, 2, 3, 4, 9):
        block = raw_noise(2051, channels, dtype)
        expected = block.astype(np.float32) / np.float32(full_scale(dtype))
        for same in (block, np.asfortranarray(block), block[::-1].copy()[::-1]):
            with backend.launches("pcm_to_floats"):
                np.testing.assert_array_equal(to_floats(same, mono=False), expected, strict=True)
            mean = sum(expected.T) * np.float32(1 / channels)
            np.testing.assert_array_equal(to_floats(same, mono=True), mean[:, None], strict=True)
        exact = (block.astype(np.float64) / full_scale(dtype)).mean(axis=1, keepdims=True)
        np.testing.assert_allclose(to_floats(block, True, np.float64), exact, atol=1e-15, strict=True)


@pytest.mark.backends("cpu")
def test_packed_24_bit_samples(backend):
    for count in range(70):
        values = raw_noise(count, 1, "<i4") & -256
        packed = values.view(np.uint8)[:, 1:].ravel()
        np.testing.assert_array_equal(unpack_24_bit(packed), values[:, 0])


@given(
    rates=st.sampled_from([(44100, 16000), (48000, 32000), (96000, 22050), (8000, 44100), (22050, 44100)]),
    sizes=st.lists(st.integers(0, 30) | st.integers(0, 20000), min_size=1, max_size=8).filter(sum),
    mono=st.booleans(),
)
def test_the_bits_do_not_depend_on_the_blocks(rates, sizes, mono):
    raw = raw_noise(sum(sizes), 2, np.int16)
    blocks = np.split(raw, np.cumsum(sizes)[:-1])
    # A damaged file's blocks differ in type.
    blocks[::2] = [to_floats(block, mono=False) for block in blocks[::2]]
    result = np.concatenate(list(converted(blocks, *rates, mono)))
    whole = resample_array(to_floats(raw, mono).T, *rates).T
    assert len(result) == math.ceil(len(raw) * (rates[1] / rates[0]))
    np.testing.assert_array_equal(result[: len(whole)], whole, strict=True)
    assert not result[len(whole) :].any()


def test_the_bits_are_the_same_sample_by_sample(backend):
    raw = raw_noise(4500, 1, np.float32)
    cuts = range(0, len(raw), 700 if backend.is_cuda_source else 1)
    result = np.concatenate(list(converted(np.split(raw, cuts), 16000, 24000)))
    np.testing.assert_array_equal(result[:, 0], dcasefast.resample(raw[:, 0], 16000, 24000))


@pytest.mark.parametrize(
    ("rate", "dtype", "quality"),
    [(16001, np.float32, "soxr_hq"), (16000, np.float64, "soxr_vhq"), (16000, np.float64, "soxr_hq")],
)
def test_other_ratios_qualities_and_types(rate, dtype, quality):
    raw = raw_noise(44100, 2, np.int32)
    result = np.concatenate(list(converted(np.split(raw, 3), 44100, rate, False, dtype, quality)))
    expected = soxr.resample((raw / 2**31).astype(dtype), 44100, rate, quality)
    np.testing.assert_allclose(
        result, expected, rtol=0, atol=1e-12 if "vhq" in quality else 3e-6, strict=True
    )


def test_no_blocks_give_no_blocks():
    assert not list(converted([], 44100, 16000)) and not list(converted([], 44101, 16000))


@pytest.mark.parametrize("expected", [0, 25, 99, 100, 101, 2**60])
def test_blocks_are_joined_whatever_length_was_expected(expected):
    samples = raw_noise(100, 2, np.float32)
    rows = joined(np.split(samples, [20, 90, 92]), 2, expected)
    np.testing.assert_array_equal(rows, samples.T, strict=True)
    assert rows.flags.c_contiguous
    raw = raw_noise(100, 2, np.int16)
    for dtype in (np.float32, np.float64):
        mix = joined(np.split(raw, [20, 90, 92]), 1, expected, dtype)
        np.testing.assert_array_equal(mix[0], (raw.mean(axis=1) / 32768).astype(dtype), strict=True)
