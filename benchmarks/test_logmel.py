"""dcasefast.logmel beside its peers: one clip, threads, streaming, the gradient and other FFT sizes."""

import numpy as np
import pytest
import torch

import dcasefast
from dcasefast.features import make_settings

torchaudio = pytest.importorskip("torchaudio")

PAPER = {"sample_rate": 32000}
SPEECH = {"sample_rate": 16000, "n_fft": 400, "hop_length": 160, "n_mels": 80, "fmin": 0}
MUSIC = {"sample_rate": 22050, "n_fft": 2048, "hop_length": 512, "n_mels": 128, "fmin": 0}
FRONT_ENDS = pytest.mark.parametrize("options", [PAPER, SPEECH, MUSIC], ids=["1024", "400", "2048"])


def noise(options, seconds, *batch):
    samples = round(seconds * options["sample_rate"])
    return 0.1 * np.random.default_rng(0).standard_normal((*batch, samples), dtype=np.float32)


def librosa_names(options):
    s = make_settings(**options)
    sizes = {"n_fft": s.n_fft, "hop_length": s.hop_length, "n_mels": s.n_mels}
    return {"sr": s.sample_rate, "fmin": s.fmin, "fmax": s.highest_frequency, "pad_mode": "reflect", **sizes}


def torchaudio_logmel(options, center=True):
    s = make_settings(**options)
    sizes = s.sample_rate, s.n_fft, None, s.hop_length, s.fmin, s.highest_frequency
    mel = torchaudio.transforms.MelSpectrogram(
        *sizes, n_mels=s.n_mels, center=center, norm="slaney", mel_scale="slaney"
    )
    return torch.nn.Sequential(mel, torchaudio.transforms.AmplitudeToDB())


def label(options, text):
    return f"FFT {make_settings(**options).n_fft}, {text}"


@pytest.mark.parametrize(
    ("options", "seconds"), [*((o, s) for o in (PAPER, SPEECH, MUSIC) for s in (10, 0.25)), (PAPER, 300)]
)
def test_one_core(compare, threads, options, seconds):
    librosa, auvux = pytest.importorskip("librosa"), pytest.importorskip("auvux.dsp")
    threads(1)
    auvux.set_num_threads(1)
    array, names = noise(options, seconds), librosa_names(options)
    tensor, stock = torch.from_numpy(array), torchaudio_logmel(options)
    peers = {
        "librosa": lambda: (
            librosa.power_to_db(librosa.feature.melspectrogram(y=array, **names), top_db=None).T
        ),
        "torchaudio": lambda: stock(tensor).T,
    }
    if names["n_fft"].bit_count() == 1:  # auvux-dsp takes no other size
        in_decibels, as_power = auvux.MelSpectrogram(**names, output="db"), auvux.MelSpectrogram(**names)
        peers["auvux-dsp"] = lambda: in_decibels(array).T
    for peer in peers.values():
        np.testing.assert_allclose(peer(), dcasefast.logmel(array, **options), atol=0.01)
    if "auvux-dsp" in peers:
        peers["auvux-dsp, no log"] = lambda: as_power(array)
    compare(label(options, f"{seconds} s array"), lambda: dcasefast.logmel(array, **options), peers, 0.2)
    module = dcasefast.nn.LogMel(**options)
    compare(
        label(options, f"{seconds} s tensor"),
        lambda: module(tensor),
        {"torchaudio": peers["torchaudio"]},
        0.2,
    )


def test_two_cores(compare, threads):
    threads(2)
    batch = noise(PAPER, 10, 32)

    def on(cores):
        dcasefast.set_num_threads(cores)
        return dcasefast.logmel(batch, **PAPER)

    compare(label(PAPER, "32 x 10 s, two cores"), lambda: on(2), {"one core": lambda: on(1)}, 1)


@FRONT_ENDS
def test_streaming(compare, threads, options):
    threads(1)
    array, s = noise(options, 0.025), make_settings(**options)
    tensor, stock = torch.from_numpy(array), torchaudio_logmel(options, center=False)
    held = torch.zeros(s.n_fft)

    def push_to_torchaudio():
        nonlocal held
        held = torch.cat((held, tensor))
        if len(held) >= s.n_fft:
            levels = stock(held)
            held = held[levels.shape[-1] * s.hop_length :]

    for kind, chunk in (("array", array), ("tensor", tensor)):
        stream = dcasefast.LogMelStream(**options)
        case = label(options, f"25 ms {kind} chunk")
        compare(
            case, lambda push=stream.push, chunk=chunk: push(chunk), {"torchaudio": push_to_torchaudio}, 0.2
        )


def with_gradient(module, waveform):
    return lambda: torch.autograd.grad(module(waveform).sum(), waveform)


@FRONT_ENDS
@pytest.mark.parametrize(("batch", "seconds"), [(1, 10), (16, 1), (1, 1)])
def test_forward_and_backward(compare, threads, options, batch, seconds):
    threads(1)
    waveform = torch.from_numpy(noise(options, seconds, batch)).requires_grad_()
    ours, stock = (
        with_gradient(m, waveform) for m in (dcasefast.nn.LogMel(**options), torchaudio_logmel(options))
    )
    compare(label(options, f"{batch} x {seconds} s with gradient"), ours, {"torchaudio": stock}, 0.2)


@pytest.mark.parametrize("n_fft", [441, 882, 1023, 1102, 1200, 4096, 16381, 16384])
def test_fft_sizes(compare, threads, n_fft):
    threads(1)
    options = {"sample_rate": 44100, "n_fft": n_fft, "hop_length": n_fft // 4, "n_mels": 40}
    tensor, stock = torch.from_numpy(noise(options, 5)), torchaudio_logmel(options)
    module = dcasefast.nn.LogMel(**options)
    compare(label(options, "5 s tensor"), lambda: module(tensor), {"torchaudio": lambda: stock(tensor)}, 0.15)
