"""The log-mel kernels against float64 PyTorch, librosa and torchaudio."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dcasefast
from dcasefast.features import Log, Plan, make_settings, make_window, mel_filters
from dcasefast.features.plan import PAD_MODES
from dcasefast.ops.logmel import spectrogram
from dcasefast.ops.logmel_plain import spectrogram_plain

SMALL = {"sample_rate": 8000, "n_fft": 64, "hop_length": 24, "n_mels": 10}


def noise(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


def assert_close_to_peak(actual, expected, tolerance):
    assert actual.shape == expected.shape
    if expected.numel():
        assert (actual.cpu() - expected).abs().max() <= tolerance * expected.abs().max()


def check_against_float64(backend, plan, waveform, bins_first=False, tolerance=1e-5):
    """Compares the values, and the gradient of a random sum of them."""
    ours, exact = waveform.to(backend.device).requires_grad_(), waveform.double().detach().requires_grad_()
    actual, expected = spectrogram(ours, plan, bins_first), spectrogram_plain(exact, plan)
    actual = actual.transpose(-1, -2) if bins_first else actual
    actual = torch.view_as_real(actual).flatten(-2) if plan.power is None else actual
    assert_close_to_peak(actual.detach(), expected.detach(), tolerance)
    weights = noise(*expected.shape, seed=1)
    (actual * weights.to(backend.device)).sum().backward()
    (expected * weights).sum().backward()
    assert_close_to_peak(ours.grad, exact.grad, 10 * tolerance)


@pytest.mark.parametrize(
    "n_fft",
    [
        1,
        2,
        3,
        4,
        6,
        14,
        22,
        30,
        64,
        121,
        256,
        400,
        441,
        512,
        882,
        1023,
        1024,
        1102,
        1200,
        2048,
        4096,
        8192,
        16384,
    ],
)
def test_every_kind_of_fft_size(backend, n_fft):
    frames = 2 if backend.name == "cuda_host" else 19
    plan = Plan(make_window("hamming", n_fft), n_fft // 3 + 1, power=None)
    with backend.launches("logmel_forward", "logmel_backward"):
        check_against_float64(backend, plan, noise(n_fft + (frames - 1) * plan.hop_length), tolerance=1e-6)


@pytest.mark.parametrize("n_fft", [15625, 16381, 16382])
def test_largest_awkward_sizes(backend, n_fft):
    if backend.name == "cuda_host" and n_fft != 15625:
        pytest.skip("a large prime factor takes minutes on the host")
    check_against_float64(backend, Plan(make_window("hann", n_fft), 100, power=None), noise(n_fft))


@pytest.mark.parametrize("n_fft", [4096, 4608, 5632, 8192, 16384])
@pytest.mark.parametrize(
    ("mels", "power", "bins_first"), [(37, 2, False), (80, 1, True), (0, 2, False), (0, 1.5, True)]
)
def test_long_frames(backend, n_fft, mels, power, bins_first):
    """On the CPU these sizes spread one frame over the lanes."""
    filters = mel_filters(32000, n_fft, mels, 0, 16000) if mels else None
    plan = Plan(
        make_window("hann", n_fft),
        1001,
        (n_fft // 2, n_fft // 2),
        "reflect",
        filters,
        power,
        Log(floor=1) if mels else None,
    )
    check_against_float64(
        backend, plan, noise(1, 10) if backend.name == "cuda_host" else noise(2, 18000), bins_first
    )


@st.composite
def plans(draw):
    n_fft = draw(st.integers(2, 96))
    rng = np.random.default_rng(n_fft)
    power = draw(st.sampled_from([2, 1, 1.5, None]))
    filters = log = None
    if power and draw(st.booleans()):
        shape = (draw(st.integers(1, 20)), n_fft // 2 + 1)
        filters = rng.random(shape) * (rng.random(shape) < 0.4)
    if power and draw(st.booleans()):
        log = Log(scale=3, floor=0.7, offset=0.5, ceiling=draw(st.sampled_from([8, np.inf])), bias=-2)
    padding = draw(st.integers(0, n_fft)), draw(st.integers(-2, n_fft))
    hop = draw(st.integers(n_fft // 8 + 1, n_fft + 9))
    return Plan(rng.random(n_fft) + 0.1, hop, padding, draw(st.sampled_from(PAD_MODES)), filters, power, log)


@given(
    plan=plans(),
    batch=st.sampled_from([(), (3,), (2, 2)]),
    samples=st.integers(0, 300),
    bins_first=st.booleans(),
)
def test_any_plan(backend, plan, batch, samples, bins_first):
    check_against_float64(backend, plan, noise(*batch, samples), bins_first)


@pytest.mark.parametrize("pad_mode", PAD_MODES)
@pytest.mark.parametrize("samples", [1, 2, 3, 7, 16, 17, 45])
def test_padding_is_numpys_even_for_clips_shorter_than_it(backend, pad_mode, samples):
    waveform = noise(samples)
    plan = Plan(np.ones(32), 5, (16, 16), pad_mode, power=None)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(waveform.numpy(), 16, pad_mode), 32)[::5]
    assert_close_to_peak(
        spectrogram(waveform.to(backend.device), plan), torch.from_numpy(np.fft.rfft(frames)), 1e-6
    )
    check_against_float64(backend, plan, waveform)


@pytest.mark.parametrize(
    "options",
    [
        {"sample_rate": 32000},
        {
            "sample_rate": 16000,
            "n_fft": 400,
            "hop_length": 160,
            "n_mels": 80,
            "fmin": 0,
            "pad_mode": "constant",
        },
        {"sample_rate": 44100, "n_fft": 882, "hop_length": 441, "mel_scale": "htk", "mel_norm": None},
        {"sample_rate": 48000, "n_fft": 2048, "win_length": 1199, "window": "hamming", "center": False},
        {"sample_rate": 22050, "n_fft": 1023, "window": "bartlett", "power": 1, "top_db": 10},
    ],
)
def test_within_a_thousandth_of_a_decibel_of_librosa(backend, options):
    librosa = pytest.importorskip("librosa")
    s = make_settings(**options)
    waveform = noise(4000 if backend.is_cuda_source else 32000)
    mels = librosa.feature.melspectrogram(
        y=waveform.numpy(),
        sr=s.sample_rate,
        fmax=s.highest_frequency,
        htk=s.mel_scale == "htk",
        norm=s.mel_norm,
        **{name: getattr(s, name) for name in ("n_fft", "hop_length", "win_length", "window", "center")},
        **{name: getattr(s, name) for name in ("pad_mode", "power", "n_mels", "fmin")},
    )
    expected = (librosa.power_to_db if s.power == 2 else librosa.amplitude_to_db)(mels, top_db=s.top_db).T
    with backend.launches("logmel_forward"):
        actual = dcasefast.logmel(waveform.to(backend.device), **options)
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-3, rtol=0)


def decibel_errors(backend, waveforms):
    """Ours and float32 torchaudio's, from a float64 result that shares no table with either."""
    torchaudio = pytest.importorskip("torchaudio")
    window = torch.hann_window(1024, dtype=torch.float64)
    spectrum = torch.stft(waveforms.double(), 1024, 500, window=window, return_complex=True).abs() ** 2
    exact = torch.from_numpy(mel_filters(32000, 1024, 64, 50, 14000)) @ spectrum
    peer = torchaudio.transforms.MelSpectrogram(
        32000, 1024, None, 500, 50, 14000, n_mels=64, norm="slaney", mel_scale="slaney"
    )
    exact, theirs = (
        10 * mels.clamp(min=1e-10).log10().transpose(-1, -2) for mels in (exact, peer(waveforms))
    )
    ours = dcasefast.logmel(waveforms.to(backend.device), 32000).cpu()
    return [(result - exact).square().mean().sqrt() for result in (ours, theirs)]


def test_tones_are_no_worse_than_torchaudio(backend):
    time = torch.arange(2000 if backend.name == "cuda_host" else 16000, dtype=torch.float64) / 32000
    hz = torch.from_numpy(np.r_[440, 1000, np.geomspace(60, 13900, 60)])
    ours, theirs = decibel_errors(backend, torch.sin(2 * torch.pi * hz[:, None] * time).float())
    assert ours <= theirs


def test_real_audio_is_no_worse_than_torchaudio(backend, real_data):
    soundfile = pytest.importorskip("soundfile")
    samples = 2000 if backend.name == "cuda_host" else 64000
    paths = sorted((real_data / "esc10" / "audio").rglob("*.ogg"))[::32]
    clips = np.stack([soundfile.read(path, frames=samples, dtype="float32")[0] for path in paths])
    ours, theirs = decibel_errors(backend, torch.from_numpy(clips))
    assert ours <= theirs


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., ::3],
        lambda x: x[1:, :, 1:],
        lambda x: x.transpose(0, 1),
        lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
        lambda x: x[:1].expand(2, 2, -1),
        lambda x: x.double(),
        lambda x: x.half(),
    ],
)
def test_layouts_and_types_give_the_contiguous_result(backend, view):
    waveform = view(noise(3, 2, 400).to(backend.device)).requires_grad_()
    plain = waveform.detach().float().contiguous().requires_grad_()
    actual, expected = dcasefast.logmel(waveform, **SMALL), dcasefast.logmel(plain, **SMALL)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    actual.sum().backward()
    expected.backward(torch.ones_like(expected))
    assert torch.equal(waveform.grad, plain.grad.to(waveform.dtype))


def test_int16_is_divided_by_32768(backend):
    counts = (noise(2, 3000) * 8000).clamp(-32768, 32767).short().to(backend.device)
    torch.testing.assert_close(
        dcasefast.logmel(counts, 32000), dcasefast.logmel(counts / 32768, 32000), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "options", [{}, {"center": False}, {"deltas": True, "top_db": 15, "pad_mode": "wrap"}]
)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_unequal_lengths_equal_each_clip_alone(backend, options, needs_grad):
    lengths = [500, 0, 1, 30, 257]
    batch = noise(5, 2, 500).to(backend.device)
    for clip, length in zip(batch, lengths, strict=True):
        clip[:, length:] = torch.nan
    batch.requires_grad_(needs_grad)
    together = dcasefast.logmel(
        batch, **SMALL, **options, lengths=torch.tensor(lengths, device=backend.device)
    )
    assert together.isfinite().all()
    if needs_grad:
        together.square().sum().backward()
    for index, length in enumerate(lengths):
        clip = batch[index, :, :length].detach().requires_grad_(needs_grad)
        alone = dcasefast.logmel(clip, **SMALL, **options)
        own, rest = together[index].tensor_split([alone.shape[-2]], dim=-2)
        torch.testing.assert_close(own, alone, atol=1e-4, rtol=0)
        if "deltas" in options:
            assert (rest[:, 1:] == 0).all()
            continue
        assert (rest == -100).all()
        if needs_grad:
            alone.square().sum().backward()
            torch.testing.assert_close(batch.grad[index, :, :length], clip.grad, atol=1e-2, rtol=1e-4)
            assert (batch.grad[index, :, length:] == 0).all()


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(("samples", "width"), [(10, 9), (6000, 9), (300, 5)])
def test_top_db_is_per_clip_and_deltas_are_torchaudios(backend, needs_grad, samples, width):
    torchaudio = pytest.importorskip("torchaudio")
    waveform = (noise(2, samples) * torch.tensor([[1], [1e-3]])).to(backend.device)
    levels = dcasefast.logmel(waveform, **SMALL)
    maps = [levels.maximum(levels.amax((1, 2), keepdim=True) - 12)]
    for _ in range(2):
        maps.append(torchaudio.functional.compute_deltas(maps[-1].mT, width).mT)
    with backend.launches("logmel_forward" if needs_grad else "logmel_finish"):
        actual = dcasefast.logmel(
            waveform.requires_grad_(needs_grad), **SMALL, top_db=12, deltas=True, delta_width=width
        )
    torch.testing.assert_close(actual, torch.stack(maps, dim=1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("power", [1, 2])
def test_silence_is_exactly_the_floor_with_a_zero_gradient(backend, power):
    waveform = torch.zeros(2000, device=backend.device, requires_grad=True)
    levels = dcasefast.logmel(waveform, 32000, power=power)
    levels.sum().backward()
    assert (levels == -100).all()
    assert (waveform.grad == 0).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:NaN or infinity")
def test_a_bad_sample_spoils_only_the_frames_that_hold_it(backend, bad):
    waveform = noise(3, 480).to(backend.device)
    clean = dcasefast.logmel(waveform, **SMALL, top_db=60)
    waveform[1, 240] = bad
    spoilt = dcasefast.logmel(waveform, **SMALL, top_db=60)
    assert torch.equal(spoilt[::2], clean[::2])
    assert not spoilt[1, 9:12].isfinite().any()
    assert spoilt[1, :9].isfinite().all() and spoilt[1, 12:].isfinite().all()


def test_stays_float32_under_autocast(backend):
    waveform = noise(2, 400).to(backend.device).requires_grad_()
    with torch.autocast(backend.device.type, torch.bfloat16):
        inside = dcasefast.nn.LogMel(**SMALL).half()(waveform)
    assert inside.dtype == torch.float32
    assert torch.equal(inside, dcasefast.logmel(waveform, **SMALL))


@pytest.mark.backends("cpu")
def test_thread_count_changes_no_bit(backend):
    waveform, before = noise(3, 30000).requires_grad_(), dcasefast.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 5):
            dcasefast.set_num_threads(threads)
            levels = dcasefast.logmel(waveform, 32000, hop_length=200)
            results.append((levels, *torch.autograd.grad(levels, waveform, noise(*levels.shape))))
    finally:
        dcasefast.set_num_threads(before)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=0, rtol=0)
