"""Kaldi's steps within a frame, against float64 PyTorch and torchaudio."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dcasefast
from dcasefast import InputError
from dcasefast.features import Log, LogMelSettings, Plan, foa_features, make_settings
from dcasefast.features.plan import PAD_MODES, Preparation
from dcasefast.ops.logmel import spectrogram
from dcasefast.ops.logmel_plain import spectrogram_plain
from tests.support.peers import assert_same, noise


@pytest.fixture
def fbank():
    return pytest.importorskip("torchaudio").compliance.kaldi.fbank


@st.composite
def plans(draw):
    n_fft = draw(st.integers(8, 80))
    length = draw(st.one_of(st.just(n_fft), st.integers(4, n_fft)))
    rng = np.random.default_rng(n_fft)
    preparation = Preparation(length, draw(st.booleans()), draw(st.sampled_from([0, 0.5, 0.97])))
    filters, power, log = draw(
        st.sampled_from([(None, None, None), (rng.random((5, n_fft // 2 + 1)), 2, Log(offset=0.5))])
    )
    hop, padding = (
        draw(st.integers(3, length + 9)),
        (draw(st.integers(0, length)), draw(st.integers(0, length))),
    )
    pad_mode = draw(st.sampled_from(PAD_MODES))
    return Plan(rng.random(n_fft) + 0.1, hop, padding, pad_mode, filters, power, log, preparation)


def check_against_float64(backend, plan, waveform):
    ours, exact = waveform.to(backend.device).requires_grad_(), waveform.detach().double().requires_grad_()
    actual, expected = spectrogram(ours, plan), spectrogram_plain(exact, plan)
    actual = torch.view_as_real(actual).flatten(-2) if plan.power is None else actual
    assert_same(actual.double(), expected, 1e-5)
    weights = noise(*expected.shape)
    actual.backward(weights.to(backend.device))
    expected.backward(weights.double())
    assert_same(ours.grad.double(), exact.grad, 1e-4)


@given(plan=plans(), clips=st.integers(1, 3), spare=st.integers(0, 150))
def test_any_preparation(backend, plan, clips, spare):
    with backend.launches("logmel_forward", "logmel_backward"):
        check_against_float64(backend, plan, noise(clips, max(plan.fewest_samples, 4) + spare) + 0.5)


def test_long_frames(backend):
    plan = Plan(np.ones(4096), 1000, power=1, preparation=Preparation(2401, True, 0.9))
    check_against_float64(backend, plan, noise(4500) + 0.5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"num_mel_bins": 80}),
        ({"n_mels": 128, "window": "hann"}, {"num_mel_bins": 128, "window_type": "hanning"}),
        ({"n_mels": 23, "center": True, "fmax": 7600}, {"snip_edges": False, "high_freq": -400}),
        (
            {"n_mels": 23, "center": True, "win_length": 401, "hop_length": 161, "remove_dc": False},
            {"snip_edges": False, "frame_length": 25.1, "frame_shift": 10.1, "remove_dc_offset": False},
        ),
    ],
)
def test_the_preset_is_torchaudios_fbank(backend, fbank, ours, theirs):
    waveform = (noise(2, 2000) / 10 + 0.3).requires_grad_()
    expected = torch.stack([fbank(clip[None], **theirs) for clip in waveform.double()]).float()
    with backend.launches("logmel_forward"):
        actual = dcasefast.logmel(waveform.to(backend.device), 16000, preset="kaldi", **ours)
    # torchaudio rounds its filters to float32 step by step, which shows in the narrowest.
    torch.testing.assert_close(actual.cpu(), expected, atol=2e-3, rtol=0)
    assert_same(*(torch.autograd.grad(levels.sum(), waveform)[0] for levels in (actual, expected)), 2e-3)


@pytest.mark.parametrize("center", [False, True])
def test_unequal_lengths_equal_each_clip_alone(backend, center):
    lengths, options = [1200, 0, 90, 399, 400, 733], {"preset": "kaldi", "center": center, "n_mels": 23}
    batch = noise(len(lengths), 1200).to(backend.device)
    for clip, length in zip(batch, lengths, strict=True):
        clip[length:] = torch.nan
    together = dcasefast.logmel(batch.requires_grad_(), 16000, lengths=lengths, **options)
    together.sum().backward()
    for index, length in enumerate(lengths):
        clip = batch[index, :length].detach().requires_grad_()
        alone = dcasefast.logmel(clip, 16000, **options)
        alone.sum().backward()
        assert torch.equal(together[index, : len(alone)], alone)
        assert (together[index, len(alone) :] == np.log(np.float32(2**-23))).all()
        torch.testing.assert_close(batch.grad[index, :length], clip.grad)
        assert (batch.grad[index, length:] == 0).all()


def test_types_and_strides_give_the_contiguous_result(backend):
    counts = (noise(900, 2) * 8000).short().to(backend.device).T
    expected = dcasefast.logmel((counts / 32768).contiguous(), 16000, preset="kaldi")
    for waveform in (counts, counts / 32768, counts.double() / 32768):
        assert torch.equal(dcasefast.logmel(waveform, 16000, preset="kaldi"), expected)


@pytest.mark.filterwarnings("ignore:NaN or infinity")
def test_a_bad_sample_spoils_only_the_frames_that_hold_it(backend):
    waveform = noise(1500).to(backend.device)
    waveform[724] = torch.nan  # just past the third frame, and within its transform
    levels = dcasefast.logmel(waveform, 16000, preset="kaldi", win_length=403)
    assert levels.isfinite().all(1).tolist() == [True] * 3 + [False] * 2 + [True] * 2


@given(
    sizes=st.lists(st.integers(0, 150), min_size=1, max_size=8),
    win_length=st.integers(40, 64),
    hop_length=st.integers(8, 40),
    center=st.booleans(),
    framing=st.sampled_from(["kaldi", "stft"]),
)
def test_a_stream_gives_the_whole_recordings_bits(backend, sizes, **options):
    options |= {"preset": "kaldi", "n_fft": 64, "n_mels": 5}
    waveform, stream = noise(sum(sizes)).to(backend.device), dcasefast.LogMelStream(16000, **options)
    parts = [*map(stream.push, waveform.split(sizes)), stream.finish()]
    assert torch.equal(torch.cat(parts), dcasefast.logmel(waveform, 16000, **options))


def test_front_ends_without_kaldis_steps_are_stored_as_they_were():
    settings = LogMelSettings(32000)
    assert list(settings.to_dict())[-2:] == ["deltas", "delta_width"]
    assert settings.plan.key == "6a95ba4eb0ff165a4cbab7902a8e6bbe"  # as in version 0.2.1


def test_kaldis_steps_survive_storing():
    settings = make_settings(16000, "kaldi")
    assert LogMelSettings.from_dict(settings.to_dict()) == settings
    assert pickle.loads(pickle.dumps(settings.plan)).key == settings.plan.key
    without = dataclasses.replace(settings, preemphasis=0)
    assert without.plan.key != settings.plan.key
    assert dcasefast.nn.LogMel(without, preset="kaldi").settings == without


def test_what_kaldis_steps_do_not_suit_is_refused():
    with pytest.raises(InputError, match="intensity"):
        foa_features(np.zeros((4, 800), np.float32), make_settings(16000, "kaldi"))
    with pytest.raises(InputError, match="hop_length"):
        make_settings(16000, "kaldi", center=True, hop_length=500)
    with pytest.raises(InputError, match="hold no FFT bin"):
        make_settings(16000, "kaldi", n_mels=200)
