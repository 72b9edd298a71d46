"""Log-mel of 10 s clips on a GPU. Every peer does the same work, logarithm included."""

import importlib.util

import pytest
import torch
from device_timing import Eager, Graphed, device_clock, needs_gpu, note_memory_share, rotation
from test_foa import stock_features

import dcasefast
from dcasefast.features import LogMelSettings
from dcasefast.ops.foa import foa_features

pytestmark = needs_gpu

# sample rate, FFT size, hop, mels
PAPER = (32000, 1024, 500, 64)
OTHERS = [(16000, 400, 160, 80), (16000, 512, 160, 64), (44100, 2048, 512, 128), (44100, 882, 441, 64)]


def decibels(transform):
    return lambda x: 10 * transform(x).clamp(min=1e-10).log10()


def peers(rate, n_fft, hop, mels, fmax):
    options = {"n_fft": n_fft, "hop_length": hop, "n_mels": mels}
    slaney = {"f_min": 50, "f_max": fmax, "norm": "slaney", "mel_scale": "slaney"}
    found = {}
    if importlib.util.find_spec("torchaudio"):
        from torchaudio.transforms import MelSpectrogram

        found["torchaudio"] = MelSpectrogram(rate, **options, **slaney).cuda()
    if importlib.util.find_spec("nnAudio") and n_fft == PAPER[1]:
        from nnAudio.features import MelSpectrogram

        found["nnAudio"] = MelSpectrogram(rate, **options, fmin=50, fmax=fmax, verbose=False).cuda()
    if importlib.util.find_spec("flashmel") and n_fft != 882:
        from flashmel import MelSpectrogram

        found["flashmel"] = MelSpectrogram(sample_rate=rate, **options, **slaney)
    return {name: decibels(transform) for name, transform in found.items()}


@pytest.mark.parametrize(
    ("settings", "batch", "mode"),
    [
        (PAPER, 32, Graphed),
        (PAPER, 32, Eager),
        (PAPER, 1, Eager),
        *((s, 512, Graphed) for s in [PAPER, *OTHERS]),
    ],
)
def test_logmel(compare, settings, batch, mode):
    rate, n_fft, hop, mels = settings
    fmax = min(14000, rate // 2)
    ours = dcasefast.nn.LogMel(sample_rate=rate, n_fft=n_fft, hop_length=hop, n_mels=mels, fmax=fmax)
    clips = rotation(lambda: torch.randn(batch, 10 * rate, device="cuda"))
    features, others = ours(clips[0]), peers(*settings, fmax)
    for peer in others.values():
        torch.testing.assert_close(peer(clips[0]).mT, features, rtol=0, atol=0.5)  # nnAudio runs in TF32
    comparison = compare(
        f"batch {batch}, {rate} Hz, FFT {n_fft}, hop {hop}, {mels} mels, {mode.__name__.lower()}",
        mode(ours, clips),
        {name: mode(peer, clips) for name, peer in others.items()},
        seconds=0.05,
        clock=device_clock,
    )
    note_memory_share(comparison, clips[0].nbytes + features.nbytes)


def test_forward_and_backward(compare):
    def with_gradient(transform):
        return Graphed(lambda x: torch.autograd.grad(transform(x).sum(), x), clips)

    clips = rotation(lambda: torch.randn(32, 320000, device="cuda", requires_grad=True))
    others = {name: with_gradient(peer) for name, peer in peers(*PAPER, 14000).items() if name != "flashmel"}
    ours = with_gradient(dcasefast.nn.LogMel(sample_rate=32000))
    comparison = compare(
        "batch 32, FFT 1024, forward and backward, graphed", ours, others, seconds=0.05, clock=device_clock
    )
    # Each pass reads the waveform, and the second writes its gradient.
    note_memory_share(comparison, 3 * clips[0].nbytes + dcasefast.logmel(clips[0].detach(), 32000).nbytes)


def test_kaldi_preset(compare):
    fbank = pytest.importorskip("torchaudio").compliance.kaldi.fbank
    clips = rotation(lambda: torch.randn(32, 160000, device="cuda"))
    ours = dcasefast.nn.LogMel(16000, preset="kaldi")

    def theirs(batch):
        return torch.stack([fbank(clip[None], num_mel_bins=80) for clip in batch])

    assert (ours(clips[0]) - theirs(clips[0])).abs().mean() < 1e-2
    peers = {"torchaudio": Eager(theirs, clips)}
    compare(
        "Kaldi's filter bank, batch 32, eager", Eager(ours, clips), peers, seconds=0.05, clock=device_clock
    )


def test_foa_features(compare):
    settings = LogMelSettings(32000)
    clips = rotation(lambda: 0.1 * torch.randn(8, 4, 320000, device="cuda"))
    ours = Graphed(lambda x: foa_features(x, settings), clips)
    peers = {"torch.stft": Graphed(stock_features(settings, "cuda"), clips)}
    features = ours.function(clips[0])
    torch.testing.assert_close(features, peers["torch.stft"].function(clips[0]), rtol=0, atol=1e-2)
    comparison = compare("Ambisonics, batch 8, graphed", ours, peers, seconds=0.05, clock=device_clock)
    note_memory_share(comparison, clips[0].nbytes + features.nbytes)
