"""Settings, presets, and what dcasefast.logmel makes of arrays and of bad input."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.signal
import torch

import dcasefast
from dcasefast import InputError
from dcasefast.features import PRESETS, LogMelSettings, Plan, make_settings, make_window


def noise(*shape):
    return 0.1 * np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


@pytest.mark.parametrize(
    "options", [*PRESETS.values(), {"sample_rate": np.int64(8000), "window": np.hanning(99)}]
)
def test_settings_survive_json_and_pickle(options):
    settings = make_settings(**options)
    stored = LogMelSettings.from_dict(json.loads(json.dumps(settings.to_dict(), allow_nan=False)))
    assert len({settings, stored, pickle.loads(pickle.dumps(settings))}) == 1
    assert stored.plan.key == settings.plan.key == pickle.loads(pickle.dumps(settings.plan)).key


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fmax": 8001}, "fmax is 8001 Hz, above the 8000 Hz"),
        ({"fmin": 8000}, "fmin"),
        ({"n_fft": 16385}, "n_fft"),
        ({"n_fft": "1024"}, "n_fft"),
        ({"n_fft": 128, "n_mels": 128}, "lower n_mels or raise n_fft"),
        ({"hop_length": 0}, "hop_length"),
        ({"hop_length": 160.5}, "hop_length"),
        ({"hop_length": None}, "hop_length"),
        ({"hop_length": np.array([1, 2])}, "hop_length"),
        ({"win_length": 2000}, "win_length"),
        ({"window": "nonesuch"}, "nonesuch"),
        ({"window": np.ones((2, 9))}, "window"),
        ({"window": [1, np.nan]}, "window"),
        ({"window": np.ones(9), "win_length": 8}, "win_length"),
        ({"pad_mode": "mirror"}, "pad_mode"),
        ({"power": 0}, "power"),
        ({"top_db": -1}, "top_db"),
        ({"top_db": 80, "log": "ln"}, "top_db"),
        ({"floor": 1, "log": None}, "floor"),
        ({"floor": 1, "ceiling": 0.5}, "ceiling"),
        ({"delta_width": 4}, "delta_width"),
        ({"hop": 160}, "'hop' is not a setting"),
        ({"preset": "kong"}, "32000 Hz, but sample_rate is 16000"),
        ({"preset": "nonesuch"}, "preset must be one of"),
        ({"lengths": [2001, 5]}, "lengths"),
        ({"lengths": [0.5, 1.0]}, "lengths"),
        ({"lengths": [1, 2, 3]}, "lengths"),
    ],
)
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_bad_setting_is_named(kind, options, message):
    with pytest.raises(InputError, match=message):
        dcasefast.logmel(kind(noise(2, 2000)), 16000, **options)


@pytest.mark.parametrize(
    ("waveform", "message"),
    [
        (np.zeros(99, np.int32), "int32"),
        (np.zeros(99, complex), "complex"),
        (np.array(1.0), "samples"),
        (noise(8000, 2), "transpose"),
    ],
)
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_bad_waveform_is_refused(kind, waveform, message):
    with pytest.raises(InputError, match=message):
        dcasefast.logmel(kind(waveform), 16000)


def test_a_ragged_list_is_pointed_to_lengths():
    with pytest.raises(InputError, match="lengths"):
        dcasefast.logmel([noise(900), noise(800)], 16000)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_clip_with_nan_is_named(kind):
    waveform = noise(3, 2000)
    waveform[2, 1000] = np.nan
    with pytest.warns(RuntimeWarning, match="NaN or infinity in clip 2:"):
        dcasefast.logmel(kind(waveform), 32000)


@pytest.mark.parametrize("n_fft", [64, 4096])
def test_a_plan_can_refuse_nan(n_fft):
    with pytest.raises(InputError, match="not finite"):
        Plan(np.hanning(n_fft), 16)(np.r_[np.inf, np.zeros(5000)], check_finite=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., ::-1],
        lambda x: x.swapaxes(0, 1),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float16),
        lambda x: x.tolist(),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1),  # read-only and unaligned
        lambda x: x[:0],
        lambda x: x[..., :0],
    ],
)
@pytest.mark.parametrize("options", [{}, {"deltas": True, "top_db": 10, "center": False}])
def test_any_array_gives_what_its_tensor_does(view, options):
    array = view(noise(2, 3, 2000))
    features = dcasefast.logmel(array, 32000, **options)
    assert type(features) is np.ndarray and features.dtype == np.float32
    tensor = torch.from_numpy(np.array(array, np.float32, order="C"))
    np.testing.assert_array_equal(features, dcasefast.logmel(tensor, 32000, **options))
    with_gradient = dcasefast.logmel(tensor.requires_grad_(), 32000, **options)
    np.testing.assert_allclose(features, with_gradient.detach(), atol=1e-4)


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "boxcar"])
@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("length", [1, 2, 400, 441])
def test_windows_are_scipys(name, periodic, length):
    np.testing.assert_allclose(
        make_window(name, length, periodic), scipy.signal.get_window(name, length, periodic), atol=1e-14
    )


def test_natural_log_with_an_offset():
    mels = dcasefast.logmel(noise(4000), 16000, log=None)
    np.testing.assert_allclose(
        dcasefast.logmel(noise(4000), 16000, log="ln", log_offset=1e-3), np.log(mels + 1e-3), atol=1e-5
    )


def published_front_end(name, waveform):
    """Each system's own steps, on librosa and torchaudio."""
    librosa, torchaudio = pytest.importorskip("librosa"), pytest.importorskip("torchaudio")

    def mels(sr, n_fft, hop_length, n_mels, **options):
        sizes = {"sr": sr, "n_fft": n_fft, "hop_length": hop_length, "n_mels": n_mels}
        return librosa.feature.melspectrogram(y=waveform, pad_mode="reflect", **sizes, **options)

    if name == "kong":
        return 10 * np.log10(
            mels(32000, 1024, 500, 64, fmin=50, fmax=14000, window=np.hanning(1024)).clip(1e-10)
        )
    if name == "panns":
        return 10 * np.log10(mels(32000, 1024, 320, 64, fmin=50, fmax=14000).clip(1e-10))
    if name == "wang":
        levels = 10 * np.log10(mels(16000, 1024, 664, 64).clip(1e-10))
        first = librosa.feature.delta(levels, mode="nearest")
        return np.stack([levels, first, librosa.feature.delta(first, mode="nearest")])
    if name == "whisper":
        levels = np.log10(mels(16000, 400, 160, 80)[:, :-1].clip(1e-10))
        return (levels.clip(levels.max() - 8) + 4) / 4
    if name == "kaldi":
        return torchaudio.compliance.kaldi.fbank(torch.from_numpy(waveform)[None], num_mel_bins=80).T.numpy()
    window = {"window_fn": torch.hamming_window, "wkwargs": {"periodic": False}}
    desed = torchaudio.transforms.MelSpectrogram(16000, 2048, hop_length=256, n_mels=128, power=1, **window)
    return (20 * desed(torch.from_numpy(waveform)).clamp(min=1e-5).log10()).clamp(-50, 80).numpy()


@pytest.mark.parametrize("name", PRESETS)
def test_presets_are_the_published_front_ends(name):
    waveform = noise(16000) * np.repeat(np.float32([1, 0, 1000, 1]), 4000)
    features = dcasefast.logmel(waveform, PRESETS[name]["sample_rate"], preset=name)
    np.testing.assert_allclose(features.swapaxes(-1, -2), published_front_end(name, waveform), atol=1e-3)


def test_arrays_need_numpy_alone():
    program = (
        "import sys, numpy, dcasefast\n"
        "assert dcasefast.logmel(numpy.zeros(32000), 32000).shape == (65, 64)\n"
        "assert not {'torch', 'scipy', 'pandas', 'soundfile'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
