"""compat.torchaudio.compliance.kaldi against torchaudio's own."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dcasefast import InputError, compat
from dcasefast.compat.torchaudio.compliance import kaldi
from tests.support.peers import assert_same, noise

theirs = pytest.importorskip("torchaudio").compliance.kaldi
NAMES = ["spectrogram", "fbank", "mfcc"]
CHOICES = {
    "blackman_coeff": [0.4],
    "cepstral_lifter": [0.0, 10.0],
    "channel": [1],
    "dither": [0.1],
    "energy_floor": [0.0, 30.0],
    "frame_length": [20.0, 31.25],
    "frame_shift": [7.07, 20.0],
    "high_freq": [-400.0, -100.0],
    "low_freq": [0.0, 64.0],
    "num_ceps": [1, 20],
    "num_mel_bins": [40, 128],
    "preemphasis_coefficient": [0.0, 1.0],
    "sample_frequency": [8000, 44800.0],
    "vtln_high": [3000.0],
    "vtln_warp": [0.9, 1.15],
    "window_type": ["hamming", "hanning", "rectangular", "blackman"],
}


def options_of(name):
    parameters = inspect.signature(getattr(theirs, name)).parameters
    flags = {key: st.booleans() for key, parameter in parameters.items() if parameter.annotation is bool}
    values = {key: st.sampled_from(choices) for key, choices in CHOICES.items() if key in parameters}
    return st.fixed_dictionaries({}, optional=flags | values)


def seeded(function, *args, **options):
    """The result, and the random number that would be drawn next."""
    torch.manual_seed(1)
    return function(*args, **options), torch.rand(())


@pytest.mark.parametrize("name", NAMES)
def test_signatures_are_torchaudios(name):
    assert inspect.signature(getattr(kaldi, name)) == inspect.signature(getattr(theirs, name))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.backends("cpu")
@settings(max_examples=60)
@given(data=st.data(), samples=st.integers(1400, 3000))
def test_any_options(backend, name, data, samples):
    options, waveform = data.draw(options_of(name)), noise(2, samples) / 4 + 0.1
    expected, their_draw = seeded(getattr(theirs, name), waveform, **options)
    with backend.launches("logmel_forward"):
        actual, our_draw = seeded(getattr(kaldi, name).without_peer, waveform, **options)
    assert actual.is_contiguous() and our_draw == their_draw
    # A bin or band that is nearly empty by chance holds mostly rounding errors, in both.
    errors = (actual - expected).abs() / expected.abs().clamp(min=1)
    assert actual.shape == expected.shape and errors.median() < 2e-5 and errors.quantile(0.99) < 5e-4
    assert errors.max() < 0.05


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("options", [{}, {"snip_edges": False, "raw_energy": False, "subtract_mean": True}])
def test_values_and_gradients_on_each_back_end(backend, name, options):
    options = options if name == "spectrogram" else options | {"use_energy": True}
    waveform = noise(1, 1000).requires_grad_()
    expected = getattr(theirs, name)(waveform.double(), **options).float()
    actual = getattr(kaldi, name).without_peer(waveform.to(backend.device), **options)
    assert_same(actual, expected, 1e-4)
    assert_same(getattr(kaldi, name)(waveform.detach().to(backend.device), **options), expected, 1e-4)
    weights = noise(*expected.shape)
    assert_same(*(torch.autograd.grad(each.cpu(), waveform, weights)[0] for each in (actual, expected)), 2e-3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("level", [0.0, 1000.0])
def test_silence_and_a_constant_give_the_floor(name, level):
    waveform = torch.full((1, 800), level)
    assert_same(getattr(kaldi, name).without_peer(waveform), getattr(theirs, name)(waveform))


def test_real_recordings_at_the_scale_of_16_bits(real_data):
    soundfile = pytest.importorskip("soundfile")
    errors = []
    for path in sorted((real_data / "esc10" / "audio").rglob("*.ogg"))[::40]:
        waveform = torch.from_numpy(soundfile.read(path, frames=32000, dtype="float32")[0])[None] * 32768
        exact = theirs.fbank(waveform.double(), num_mel_bins=80)
        errors.append(
            [
                (each(waveform, num_mel_bins=80) - exact).square().mean()
                for each in (kaldi.fbank, theirs.fbank)
            ]
        )
    ours, peers = torch.tensor(errors).mean(0).sqrt()
    assert ours <= 1.5 * peers


def test_a_clip_below_min_duration_is_empty():
    for name in ("fbank", "spectrogram"):
        assert getattr(kaldi, name).without_peer(noise(1, 800), min_duration=1.0).shape == (0,)


@pytest.mark.parametrize(
    ("waveform", "options"),
    [
        (noise(1, 900).double(), {}),
        (noise(1, 2000), {"frame_shift": 40.0, "snip_edges": False}),
        (noise(1, 40000), {"frame_length": 1100.0}),
    ],
)
def test_what_the_kernel_does_not_take_goes_to_torchaudio(waveform, options):
    assert torch.equal(kaldi.fbank(waveform, **options), theirs.fbank(waveform, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"frame_length": 100.0},
        {"frame_shift": 0.0},
        {"channel": 1},
        {"num_mel_bins": 3},
        {"num_ceps": 24},
        {"high_freq": 9000.0},
        {"preemphasis_coefficient": 1.5},
        {"vtln_warp": 1.1, "vtln_low": 10.0},
        {"frame_length": 25.1, "round_to_power_of_two": False},
    ],
    ids=str,
)
def test_mistakes_raise_what_torchaudio_raises(options):
    with pytest.raises(AssertionError) as caught:
        kaldi.mfcc(noise(1, 800), **options)
    assert isinstance(caught.value, InputError)


def test_no_peer_is_needed(without_peers):
    assert kaldi.mfcc(noise(1, 800), use_energy=True, vtln_warp=1.1).shape == (3, 13)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.backends("cpu")
def test_patch_speeds_up_torchaudios_own(backend, name):
    expected = getattr(theirs, name)(noise(1, 900))
    compat.patch()
    try:
        with backend.launches("logmel_forward"):
            assert_same(getattr(theirs, name)(waveform=noise(1, 900)), expected, 1e-4)
    finally:
        compat.unpatch()
