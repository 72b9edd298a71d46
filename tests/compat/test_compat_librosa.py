import inspect
import io
import operator
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from dcasefast.compat import librosa as ours

librosa = pytest.importorskip("librosa")
pytestmark = pytest.mark.filterwarnings("ignore:Empty filters", "ignore:n_fft=")
IS_0_11 = librosa.__version__.startswith("0.")


@pytest.fixture(autouse=True)
def nothing_is_handed_on(monkeypatch):
    """Otherwise a fault of ours would pass, with librosa's result."""
    monkeypatch.setattr("dcasefast.compat.peers.is_installed", lambda peer: False)


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def assert_same(actual, expected, tolerance=2e-6):
    """`tolerance` is a share of the largest value."""
    assert (type(actual), actual.shape, actual.dtype) == (type(expected), expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


@st.composite
def framings(draw):
    n_fft = draw(st.sampled_from([256, 400, 882, 1023, 2048]) | st.integers(16, 700))
    win_length = draw(st.none() | st.integers(8, n_fft))
    center = draw(st.booleans())
    samples = draw(st.integers(1 if center else n_fft, 6 * n_fft))
    hop_length = draw(st.none() | st.integers(4, 2 * n_fft))
    # With these lengths librosa mirrors too short a piece, and the last frame's last sample is wrong.
    samples += samples % (hop_length or (win_length or n_fft) // 4) == 0
    array = np.hanning(win_length or n_fft)
    return {
        "y": noise(*draw(st.sampled_from([(), (2,), (2, 3)])), samples, dtype=draw(st.sampled_from("ffd"))),
        "n_fft": n_fft,
        "hop_length": hop_length,
        "win_length": win_length,
        "window": draw(st.sampled_from(["hann", "hamming", "bartlett", ("kaiser", 4), 6.0, np.ones, array])),
        "center": center,
        "pad_mode": draw(st.sampled_from(["constant", "reflect", "edge", "symmetric", "linear_ramp"])),
    }


filter_options = st.fixed_dictionaries(
    {"sr": st.sampled_from([8000, 22050, 44100.5])},
    optional={
        "n_mels": st.integers(2, 140),
        "fmin": st.floats(0, 300),
        "fmax": st.floats(2000, 12000),
        "htk": st.booleans(),
        "dtype": st.sampled_from([np.float32, np.float64]),
    },
)
filter_norms = st.sampled_from(["slaney", None, 1, 2.0, np.inf])


@pytest.mark.parametrize(
    "name",
    [*ours.core.__all__, "filters.mel", *(f"feature.{name}" for name in ours.feature.__all__)],
)
def test_signatures_are_librosas(name):
    def parameters(library):
        function = operator.attrgetter(name)(library)
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.name not in newer]

    newer = {"axes", "S_ref", "ref", "reference"} if name == "pcen" else {"axes"}
    if IS_0_11 and name in ("feature.mfcc", "feature.spectral_contrast"):
        newer |= {"ref", "top_db"}
    assert parameters(ours) == parameters(librosa)


@settings(max_examples=60)
@given(framings())
def test_stft(framing):
    tolerance = 1e-12 if framing["y"].dtype == np.float64 else 2e-6
    assert_same(ours.stft(**framing), librosa.stft(**framing), tolerance)


@settings(max_examples=60)
@given(framings(), filter_options, filter_norms, st.sampled_from([2.0, 1, 0.5, 3]))
def test_melspectrogram(framing, options, norm, power):
    arguments = framing | options | {"norm": norm, "power": power}
    # A root magnifies the rounding of bins that are nearly empty.
    tolerance = 5e-6 if power >= 1 else 2e-3
    assert_same(
        ours.feature.melspectrogram(**arguments), librosa.feature.melspectrogram(**arguments), tolerance
    )


@settings(max_examples=60)
@given(
    framings(),
    filter_options,
    st.fixed_dictionaries(
        {},
        optional={
            "n_mfcc": st.integers(1, 150),
            "dct_type": st.integers(1, 3),
            "norm": st.sampled_from(["ortho", None]),
            "lifter": st.sampled_from([0, 22, 3.5]),
            "mel_norm": filter_norms,
        },
    ),
)
def test_mfcc(framing, options, cepstrum):
    arguments = framing | options | cepstrum
    if cepstrum.get("lifter"):  # librosa's fails on more coefficients than bands
        arguments["n_mfcc"] = min(cepstrum.get("n_mfcc", 20), options.get("n_mels", 128))
    assert_same(ours.feature.mfcc(**arguments), librosa.feature.mfcc(**arguments), 1e-4)


@given(filter_options, filter_norms, st.integers(2, 3000))
def test_mel_filters(options, norm, n_fft):
    assert_same(
        ours.filters.mel(n_fft=n_fft, norm=norm, **options),
        librosa.filters.mel(n_fft=n_fft, norm=norm, **options),
    )


@pytest.mark.backends("cpu")
def test_defaults_in_decibels_on_every_instruction_set(backend):
    y = noise(22050) * np.geomspace(1, 1e-3, 22050, dtype=np.float32)
    with backend.launches("logmel_forward"):
        levels = ours.power_to_db(ours.feature.melspectrogram(y=y))
    np.testing.assert_allclose(levels, librosa.power_to_db(librosa.feature.melspectrogram(y=y)), atol=1e-3)


def test_given_spectrograms():
    power = np.abs(librosa.stft(noise(2, 4000), n_fft=512)) ** 2
    assert_same(
        ours.feature.melspectrogram(S=power, n_mels=20), librosa.feature.melspectrogram(S=power, n_mels=20)
    )
    for levels in (noise(2, 30, 9), noise(30, 9, dtype=float), np.arange(60).reshape(30, 2)):
        assert_same(ours.feature.mfcc(S=levels), librosa.feature.mfcc(S=levels))


def test_stft_into_an_array_and_past_the_kernels_sizes():
    y, out = noise(40_000), np.zeros((1025, 90), np.complex64)
    assert ours.stft(y, out=out).base is out
    assert_same(out[:, :79], librosa.stft(y))
    assert_same(ours.stft(y, n_fft=32768), librosa.stft(y, n_fft=32768))
    assert_same(ours.feature.mfcc(y=y, n_fft=32768), librosa.feature.mfcc(y=y, n_fft=32768), 1e-5)


def test_an_edited_window_or_result_is_not_remembered():
    y, window = noise(4000), np.hanning(2048)
    for _ in range(2):
        assert_same(ours.stft(y, window=window), librosa.stft(y, window=window))
        assert_same(ours.feature.melspectrogram(y=y), librosa.feature.melspectrogram(y=y))
        window **= 2
        ours.filters.mel(sr=22050, n_fft=2048)[:] = 0


@settings(max_examples=60)
@given(
    st.sampled_from(["power_to_db", "amplitude_to_db"]),
    st.sampled_from(
        [noise(2, 5, 7) ** 9, noise(9, dtype=float), np.zeros(3, "f"), [1, 2000], 3.0, noise(4) * 1j]
    ),
    st.fixed_dictionaries(
        {},
        optional={
            "ref": st.sampled_from([np.max, np.median, 0.01, -4, 0]),
            "amin": st.sampled_from([1e-3, 1e-12]),
            "top_db": st.sampled_from([None, 0, 30.5]),
        },
    ),
)
@pytest.mark.filterwarnings("ignore:.*complex input")
def test_decibels(name, values, options):
    actual = getattr(ours, name)(values, **options)
    expected = getattr(librosa, name)(values, **options)
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["power_to_db", "amplitude_to_db"])
@pytest.mark.parametrize("ref", [0.1, np.max, np.median])
def test_the_peak_is_the_whole_arrays_unless_axes_say_otherwise(name, ref):
    values = noise(2, 5, 7) ** 4 * np.float32([1, 1e-3])[:, None, None]

    def apart(part_shape):
        parts = [getattr(librosa, name)(part, ref=ref, top_db=20) for part in values.reshape(-1, *part_shape)]
        return np.reshape(parts, values.shape)

    for axes, part_shape in (({"axes": None}, [70]), ({"axes": "auto"}, [5, 7]), ({"axes": -1}, [7])):
        assert_same(getattr(ours, name)(values, ref=ref, top_db=20, **axes), apart(part_shape))


@pytest.mark.parametrize("options", [{}, {"top_db": None}, {"ref": 0.1, "top_db": 9}, {"ref": np.max}])
def test_mfccs_of_a_loud_and_a_quiet_channel(options):
    y = noise(2, 4000) * np.float32([[1], [1e-5]])
    mels = librosa.feature.melspectrogram(y=y)
    apart = np.stack([librosa.power_to_db(channel, **options) for channel in mels])
    together = librosa.power_to_db(mels.ravel(), **options).reshape(mels.shape)
    assert_same(ours.feature.mfcc(y=y, axes="auto", **options), librosa.feature.mfcc(S=apart), 1e-5)
    assert_same(ours.feature.mfcc(y=y, axes=None, **options), librosa.feature.mfcc(S=together), 1e-5)


@given(
    st.sampled_from([3, 5, 9]),
    st.integers(1, 2),
    st.integers(-2, 0),
    st.sampled_from(["interp", "nearest", "mirror", "constant", "wrap"]),
    st.sampled_from("fd"),
)
def test_delta(width, order, axis, mode, dtype):
    data, options = (
        noise(9, 10, 30, dtype=dtype),
        {"width": width, "order": order, "axis": axis, "mode": mode},
    )
    assert_same(ours.feature.delta(data, **options), librosa.feature.delta(data, **options))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    soundfile.write(folder / "a.wav", noise(70_000, 2) / 9, 44100)
    soundfile.write(folder / "b.flac", noise(9000) / 9, 8000, "PCM_24")
    soundfile.write(folder / "c.ogg", noise(30_000, 3) / 9, 22050)
    return sorted(folder.iterdir())


@settings(max_examples=60)
@given(
    index=st.integers(0, 2),
    as_file=st.booleans(),
    options=st.fixed_dictionaries(
        {},
        optional={
            "sr": st.sampled_from([None, 16000, 48000]),
            "mono": st.booleans(),
            "offset": st.floats(0, 0.9),
            "duration": st.floats(0.01, 2),
            "dtype": st.just(np.float64),
            "res_type": st.sampled_from(["soxr_vhq", "soxr_lq", "polyphase", "fft"]),
        },
    ),
)
def test_load(recordings, index, as_file, options):
    path = recordings[index]
    samples, rate = ours.load(io.BytesIO(path.read_bytes()) if as_file else path, **options)
    expected, expected_rate = librosa.load(path, **options)
    assert rate == expected_rate
    assert_same(samples, expected)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"y": None}, "y must be"),
        ({"y": np.zeros(4000, np.int16)}, "int16"),
        ({"y": np.full(4000, np.nan, "f")}, "not finite"),
        ({"y": np.zeros(100, "f"), "center": False}, "n_fft"),
        ({"hop_length": 0}, "hop_length"),
        ({"win_length": 4096}, "win_length"),
        ({"window": np.ones(5)}, "window"),
        ({"window": "none such"}, "window"),
        ({"pad_mode": "wrap"}, "pad_mode"),
        ({"power": 0}, "power"),
        ({"mel_norm": "area"}, "norm"),
        ({"dct_type": 5}, "dct_type"),
        ({"lifter": -1}, "lifter"),
        ({"top_db": -1}, "top_db"),
        ({"axes": "each"}, "axes"),
        ({"fmin": 12000}, "fmin"),
    ],
)
def test_a_bad_argument_is_named(without_peers, options, named):
    with pytest.raises(ours.ParameterError, match=named):
        ours.feature.mfcc(**{"y": noise(4000)} | options)


def test_other_refusals_and_warnings(without_peers, recordings):
    with pytest.raises(TypeError, match="n_mel"):
        ours.feature.melspectrogram(y=noise(4000), n_mel=3)
    with pytest.raises(ours.ParameterError, match="res_type"):
        ours.load(recordings[0], res_type="kaiser_best")
    with pytest.raises(FileNotFoundError):
        ours.load(recordings[0].with_name("absent.wav"))
    with pytest.warns(match="Empty filters"):
        ours.feature.melspectrogram(y=noise(4000), fmax=20001)
    with pytest.warns(match="too large"):
        assert ours.feature.melspectrogram(y=noise(0)).tolist() == [[0]] * 128


def test_neither_torch_nor_a_peer_is_imported(recordings):
    script = (
        "import sys; from dcasefast.compat import librosa;"
        "librosa.feature.mfcc(y=librosa.load(sys.argv[1])[0]);"
        "assert not {'torch', 'librosa', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, recordings[0]], check=True)


@pytest.mark.parametrize("function", [ours.stft, ours.feature.melspectrogram, ours.feature.mfcc])
def test_stereo_as_soundfile_gives_it_is_refused(monkeypatch, function):
    monkeypatch.undo()  # also with librosa installed
    with pytest.raises(ours.ParameterError, match="transpose"):
        function(y=np.zeros((100, 2), np.float32))
