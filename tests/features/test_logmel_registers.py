"""The CUDA log-mel kernel for common FFT sizes, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dcasefast
from dcasefast.features import Log, Plan, make_window, mel_filters
from dcasefast.features.plan import PAD_MODES
from dcasefast.ops.logmel import spectrogram
from dcasefast.ops.logmel_plain import spectrogram_plain

SIZES = [256, 400, 512, 800, 882, 1024, 1200, 2048]
pytestmark = pytest.mark.backends("cuda")


def check(backend, waveform, n_fft, hop, mels=40, bins_first=False, **options):
    filters = mel_filters(16000, n_fft, mels, 0, 8000, "htk", None)
    filters[0, 0] = filters[-1, -1] = 1  # the two bins that no mel band reaches
    window = make_window("hamming", n_fft)
    plan = Plan(window, hop, padding=(n_fft // 2, n_fft // 2), filters=filters, log=Log(), **options)
    with backend.launches("logmel_forward"):
        found = spectrogram(waveform, plan, bins_first).cpu().double()
    exact = spectrogram_plain(waveform.cpu().double() / (1 if waveform.is_floating_point() else 32768), plan)
    torch.testing.assert_close(found.mT if bins_first else found, exact, rtol=0, atol=1e-3)


@pytest.mark.parametrize("n_fft", SIZES)
def test_blocks_that_take_several_groups_of_frames(backend, n_fft):
    clips = 3 if backend.name == "cuda_host" else 999
    check(backend, torch.randn(clips, 4 * n_fft + 1, device=backend.device), n_fft, n_fft // 8 * 2)


@given(
    n_fft=st.sampled_from(SIZES),
    hop=st.integers(150, 700),
    extra=st.integers(-250, 900),
    mels=st.integers(1, 40),
    pad_mode=st.sampled_from(list(PAD_MODES)),
    power=st.sampled_from([1, 2]),
    dtype=st.sampled_from([torch.float32, torch.int16, torch.float64]),
    step=st.integers(1, 2),
    bins_first=st.booleans(),
)
def test_any_options(backend, n_fft, hop, extra, dtype, step, **options):
    generator = torch.Generator().manual_seed(hop)
    whole = (3000 * torch.randn(2, (n_fft + extra) * step + 1, generator=generator)).to(backend.device, dtype)
    check(backend, whole[:, 1::step], n_fft, hop, **options)


@pytest.mark.parametrize("n_fft", SIZES)
def test_every_bin_without_filters(backend, n_fft):
    waveform, plan = torch.randn(2, 3 * n_fft), Plan(make_window("hann", n_fft), 301, power=1)
    found = spectrogram(waveform.to(backend.device), plan).cpu().double()
    torch.testing.assert_close(found, spectrogram_plain(waveform.double(), plan), rtol=0, atol=3e-5)


def test_clips_of_unequal_lengths(backend):
    waveform, lengths = torch.randn(3, 1500), [1500, 700, 90]
    found = dcasefast.logmel(
        waveform.to(backend.device), 16000, n_fft=400, hop_length=160, lengths=lengths
    ).cpu()
    for clip, features, length in zip(waveform, found, lengths, strict=True):
        alone = dcasefast.logmel(clip[:length].to(backend.device), 16000, n_fft=400, hop_length=160).cpu()
        assert torch.equal(features[: len(alone)], alone)
        assert features[len(alone) :].eq(-100).all()


def test_nan_stays_in_its_frames(backend):
    waveform = torch.randn(2, 5 * 400, device=backend.device)
    waveform[0, 900] = torch.nan
    plan = Plan(make_window("hamming", 400), 400, filters=mel_filters(16000, 400, 20, 0, 8000), log=Log())
    spoilt = spectrogram(waveform, plan).isnan()
    assert spoilt[0, 2].all()
    assert spoilt.sum() == 20
