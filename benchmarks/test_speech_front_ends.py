"""Kaldi's features and transformers' extractors beside their peers, on one core."""

import functools
import time

import numpy as np
import pytest
import torch

import dcasefast
from dcasefast import compat

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel")
SECONDS = pytest.mark.parametrize("seconds", [1, 10, 60])


def core_clock(function):
    """The thread's own time. On a busy machine a slow peer is interrupted more often than a quick call is."""
    start = time.thread_time()
    function()
    return time.thread_time() - start


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 10


@SECONDS
@pytest.mark.parametrize(
    ("name", "options"), [("fbank", {"num_mel_bins": 80}), ("mfcc", {}), ("spectrogram", {})], ids=str
)
def test_kaldi(compare, threads, name, options, seconds):
    samples = noise(seconds * 16000)
    ours, theirs = (
        functools.partial(getattr(library.compliance.kaldi, name), torch.from_numpy(samples)[None], **options)
        for library in (compat.torchaudio, pytest.importorskip("torchaudio"))
    )
    peers = {"torchaudio": theirs}
    if name == "fbank":
        peers["asrfront"] = functools.partial(pytest.importorskip("asrfront.sensevoice").fbank_raw, samples)
    threads(1)
    assert (ours() - theirs()).abs().median() < 1e-4
    compare(f"kaldi.{name}, {seconds} s", ours, peers, clock=core_clock)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_the_preset_on_a_padded_batch(compare, threads, backward):
    fbank = pytest.importorskip("torchaudio").compliance.kaldi.fbank
    batch = torch.from_numpy(noise(16, 160000)).requires_grad_(backward)
    lengths = np.linspace(32000, 160000, 16).astype(int).tolist()

    def theirs():
        clips = [fbank(clip[None, :n], num_mel_bins=80) for clip, n in zip(batch, lengths, strict=True)]
        return torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)

    def timed(function):
        return (lambda: torch.autograd.grad(function().sum(), batch)) if backward else function

    threads(1)
    compare(
        f"preset kaldi, 16 clips of 2 to 10 s, {'forward and backward' if backward else 'forward'}",
        timed(lambda: dcasefast.logmel(batch, 16000, preset="kaldi", lengths=lengths)),
        {"torchaudio": timed(theirs)},
        clock=core_clock,
    )


@SECONDS
@pytest.mark.parametrize("name", ["Whisper", "AST", "SeamlessM4T", "Clap"])
def test_extractor(compare, threads, name, seconds):
    def prepared(library):
        extractor = getattr(library, f"{name}FeatureExtractor")()
        rate = extractor.sampling_rate
        return functools.partial(extractor, noise(seconds * rate), sampling_rate=rate, return_tensors="pt")

    theirs = prepared(pytest.importorskip("transformers"))
    threads(1)
    compare(
        f"{name}FeatureExtractor, {seconds} s",
        prepared(compat.transformers),
        {"transformers": theirs},
        clock=core_clock,
    )
