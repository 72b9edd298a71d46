"""Frame descriptors, chroma, PCEN, the inverse STFT and resampling, beside the installed librosa."""

import io
import operator

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from dcasefast.compat import librosa as drop_in
from dcasefast.compat.peers import Unsupported

librosa = pytest.importorskip("librosa")
pytestmark = [pytest.mark.backends("cpu"), pytest.mark.filterwarnings("ignore:n_fft=")]


def ours(name):
    """The function alone, so that a result cannot have come from librosa."""
    return operator.attrgetter(name)(drop_in).without_peer


def noise(*shape, dtype="f"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def check(name, *args, rtol=2e-5, share=2e-6, **options):
    """Allows `rtol` of each value and `share` of the largest."""
    actual, expected = ours(name)(*args, **options), operator.attrgetter(name)(librosa)(*args, **options)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=share * np.abs(expected).max(initial=0))


batches = st.sampled_from([(), (2,), (2, 3)])
dtypes = st.sampled_from("ffd")
layouts = st.sampled_from(
    [np.ascontiguousarray, np.asfortranarray, lambda S: S[..., ::2], lambda S: S.T.copy().T]
)
measures = st.sampled_from(
    [
        ("centroid", {"sr": 16000}),
        ("bandwidth", {}),
        ("bandwidth", {"norm": False}),
        ("rolloff", {"roll_percent": 0.4}),
        ("flatness", {}),
        ("flatness", {"power": 0.7, "amin": 0.1}),
        ("contrast", {"n_bands": 3, "fmin": 500, "quantile": 0.2}),
        ("contrast", {"n_bands": 4, "fmin": 400, "linear": True}),
    ]
)


@given(measures, batches, st.integers(1, 40), dtypes, layouts)
def test_measures_of_a_spectrogram(backend, measure, batch, frames, dtype, layout):
    S = np.abs(noise(*batch, 129, frames, dtype=dtype)) ** 3
    S[..., 5:6] = 0
    check(f"feature.spectral_{measure[0]}", S=layout(S), rtol=2e-5 if dtype == "f" else 1e-11, **measure[1])


@given(
    measures,
    batches,
    st.sampled_from([256, 401]),
    dtypes,
    st.sampled_from(["constant", "edge", "linear_ramp"]),
)
def test_measures_of_samples(measure, batch, n_fft, dtype, pad_mode):
    y = noise(*batch, 3001, dtype=dtype)
    options = {"n_fft": n_fft, "hop_length": 100, "pad_mode": pad_mode} | measure[1]
    check(f"feature.spectral_{measure[0]}", y=y, rtol=3e-4, **options)


@pytest.mark.parametrize("name", ["centroid", "bandwidth", "flatness", "contrast"])
@pytest.mark.parametrize("dtype", "fd")
def test_a_pure_tone_does_not_measure_the_noise_of_float32(name, dtype):
    tone = np.sin(0.125 * np.arange(90_000)).astype(dtype)
    check(f"feature.spectral_{name}", y=np.stack([noise(90_000, dtype=dtype), tone]), rtol=2e-3, share=0)


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_a_spoilt_spectrogram_is_refused(backend, value):
    S = np.ones((33, 20), "f")
    S[32, 19] = value
    with pytest.raises(ValueError, match="finite and not negative"):
        ours("feature.spectral_centroid")(S=S)
    with pytest.raises(Unsupported):
        ours("pcen")(S)


@given(
    batches,
    st.integers(1, 300),
    st.integers(1, 200),
    st.booleans(),
    dtypes,
    st.sampled_from(["constant", "wrap"]),
)
def test_rms_and_zero_crossings(backend, batch, frame_length, hop_length, center, dtype, pad_mode):
    y = noise(*batch, 777, dtype=dtype)
    y[..., 50:90] *= 1e-10
    framing = {"frame_length": frame_length + 1, "hop_length": hop_length, "center": center}
    check("feature.rms", y=y, pad_mode=pad_mode, **framing)
    check(
        "feature.rms", S=noise(*batch, frame_length // 2 + 2, 9, dtype=dtype), frame_length=frame_length + 2
    )
    check("feature.zero_crossing_rate", y, rtol=1e-7, share=0, **framing)
    check("feature.zero_crossing_rate", y, threshold=0.3, pad=True, **framing)


@given(
    batches,
    dtypes,
    layouts,
    st.fixed_dictionaries(
        {},
        optional={
            "gain": st.sampled_from([0, 0.5]),
            "bias": st.sampled_from([0, 10]),
            "power": st.sampled_from([0, 0.25, 2]),
            "b": st.sampled_from([1, 0.3]),
            "axis": st.just(0),
        },
    ),
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_pcen(backend, batch, dtype, layout, options):
    S = np.abs(noise(*batch, 21, 50, dtype=dtype)) ** 6 * 1000
    S[..., 7, :] = 0
    check("pcen", layout(S), rtol=2e-5 if dtype == "f" else 1e-12, share=0, **options)


def test_pcen_block_by_block():
    S = np.abs(noise(2, 8, 30, dtype="d")).swapaxes(-1, -2)
    first, state = ours("pcen")(S[..., :3], return_zf=True)
    np.testing.assert_allclose(state, librosa.pcen(S[..., :3], return_zf=True)[1])
    np.testing.assert_allclose(
        np.concatenate([first, ours("pcen")(S[..., 3:], zi=state)], -1), librosa.pcen(S)
    )


@given(
    st.sampled_from(["power_to_db", "amplitude_to_db"]),
    batches,
    dtypes,
    layouts,
    st.sampled_from([1.0, 0.02, np.max]),
    st.sampled_from([None, 80.0]),
)
def test_decibels_on_the_kernel(backend, name, batch, dtype, layout, ref, top_db):
    with backend.launches("decibels"):
        S = layout(noise(*batch, 13, 31, dtype=dtype) ** 9)
        check(name, S, ref=ref, top_db=top_db, rtol=0, share=3e-7 if dtype == "f" else 1e-14)


def test_decibels_are_exact_at_their_ends_and_keep_nan(backend):
    assert drop_in.power_to_db(np.float32([0, 1, 1000]), top_db=None).tolist() == [-100, 0, 30]
    assert drop_in.amplitude_to_db(noise(99), ref=np.max).max() == 0
    assert np.isnan(drop_in.power_to_db(np.float32([1, np.nan]))).all()


@given(
    batches,
    dtypes,
    layouts,
    st.integers(1, 3),
    st.sampled_from([-1, -2]),
    st.sampled_from(["interp", "mirror"]),
)
def test_deltas_on_the_kernel(backend, batch, dtype, layout, order, axis, mode):
    data = layout(noise(*batch, 19, 45, dtype=dtype) - 500)
    options = {"order": order, "axis": axis, "mode": mode, "polyorder": 3}
    with backend.launches("delta"):
        slopes = ours("feature.delta")(data, **options)
    np.testing.assert_allclose(slopes, librosa.feature.delta(data.astype("d"), **options), atol=2e-6)


@given(
    batches,
    st.sampled_from([64, 255, 400]),
    st.integers(5, 40),
    st.sampled_from([60, 900]),
    st.none() | st.integers(1, 1200),
    st.sampled_from(["hann", np.ones, ("kaiser", 3)]),
    layouts,
)
def test_istft(backend, batch, n_fft, hop_length, samples, length, window, layout):
    framing = {"n_fft": n_fft, "hop_length": hop_length, "window": window}
    spectrum = librosa.stft(noise(*batch, samples), **framing)
    spectrum = layout(spectrum * np.exp(1j * noise(*spectrum.shape)))
    # Past the last frame's centre the windows fade out, and dividing by them magnifies rounding.
    if length and window == "hann":
        length = min(length, hop_length * spectrum.shape[-1])
    check("istft", spectrum, length=length, share=1e-5, **framing)
    check("istft", spectrum, center=False, share=1e-5, **framing | {"window": "hamming", "win_length": 50})


@pytest.mark.parametrize(("hop_length", "length"), [(1000, None), (5000, 3_000_000)])
def test_istft_of_a_long_recording(hop_length, length):
    spectrum = noise(2, 300, 2 * 2049).view(np.complex64).swapaxes(-1, -2)
    check("istft", spectrum, hop_length=hop_length, length=length, window="hamming", share=1e-5)


@given(
    batches,
    dtypes,
    layouts,
    st.sampled_from([17, (1, 4), [6, 21]]),
    st.sampled_from([2.0, 0.5, np.inf]),
    st.sampled_from([1.0, (1, 3.0)]),
    st.booleans(),
)
def test_hpss(backend, batch, dtype, layout, kernel_size, power, margin, is_complex):
    S = np.round(np.abs(noise(*batch, 21, 40, dtype=dtype)) * 4)  # with ties and zeros
    S = layout(S * np.exp(1j * noise(*S.shape)) if is_complex else S)
    options = {"kernel_size": kernel_size, "power": power, "margin": margin, "mask": not is_complex}
    parts = ours("decompose.hpss")(S, **options), librosa.decompose.hpss(S, **options)
    for actual, expected in zip(*parts, strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def chord(detuning, dtype="f"):
    hz = 440 * 2 ** ((np.array([[-9], [-5], [-2], [7]]) + detuning) / 12)
    return (np.sin(2 * np.pi * hz * np.arange(20_000) / 22050).sum(0) + noise(20_000) / 100).astype(dtype)


@pytest.mark.parametrize("dtype", "fd")
def test_tuning_and_chroma(backend, dtype):
    for y in (chord(0.23, dtype), np.stack([chord(-0.4, dtype), chord(-0.4, dtype) / 9])):
        assert ours("estimate_tuning")(y=y, fmin=100) == librosa.estimate_tuning(y=y, fmin=100)
        check("feature.chroma_stft", y=y)
        check("feature.chroma_stft", y=y, n_chroma=25, norm=2, octwidth=None, base_c=False, n_fft=1023)
        check("feature.chroma_stft", S=np.abs(librosa.stft(y)).copy("C"), norm=None, tuning=0.1)
    with pytest.warns(match="empty frequency set"):
        check("feature.chroma_stft", y=np.zeros(5000, dtype))


@given(
    batches,
    dtypes,
    st.sampled_from([(44100, 16000), (8000, 22050), (1000.5, 700), (9, 9)]),
    st.integers(1, 3000),
    st.fixed_dictionaries(
        {}, optional={"fix": st.just(False), "scale": st.just(True), "mode": st.just("edge")}
    ),
)
def test_resample(batch, dtype, rates, samples, options):
    y, options = (
        noise(*batch, samples + 9, dtype=dtype),
        {"orig_sr": rates[0], "target_sr": rates[1]} | options,
    )
    check("resample", y, share=1e-5, **options)
    check("resample", y.T, axis=0, share=1e-5, **options)


def test_digital_silence_is_resampled_to_librosas_own_rounding_noise():
    y, file = noise(2, 200_000) / 9, io.BytesIO()
    y[:, 150_000:170_000] = 0
    check("resample", y, orig_sr=44100, target_sr=22050, rtol=0, share=0)
    soundfile.write(file, y.T, 44100, format="WAV")
    loaded = [load(io.BytesIO(file.getvalue()))[0] for load in (ours("load"), librosa.load)]
    np.testing.assert_array_equal(*loaded)


@pytest.mark.parametrize(
    ("release", "dtypes"), [((0, 11), "ddd"), ((1, 0), "fdd"), ((1, 1), "fff")], ids=["0.11", "1.0", "1.1"]
)
def test_dtypes_are_the_installed_librosas(as_librosa, release, dtypes):
    as_librosa(release)
    y = noise(4000)
    found = drop_in.feature.spectral_centroid(y=y), drop_in.feature.zero_crossing_rate(y), drop_in.pcen(y**2)
    assert "".join(values.dtype.char for values in found) == dtypes
