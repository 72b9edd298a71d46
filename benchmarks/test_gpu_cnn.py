"""Whole models on 10 s clips. Stock PyTorch has channels last, cudnn.benchmark and fused Adam."""

import gc

import pytest
import torch
import torch.nn.functional as F
from device_timing import HALF_TYPES, Eager, Graphed, device_clock, needs_gpu, rotation

import dcasefast

pytestmark = needs_gpu


@pytest.fixture(autouse=True)
def _tuned(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.compiler.reset()


def input_shape(name):
    """Wang et al.'s networks take 240 frames of log-mel with two deltas."""
    return (3, 240, 64) if name.startswith("crnn") else (1, 640, 64)


def create(name, fused):
    torch.manual_seed(0)
    model = dcasefast.create_model(name, 10, in_channels=input_shape(name)[0], fused=fused).cuda()
    return model if fused else model.to(memory_format=torch.channels_last)


def training_step(name, fused, dtype=torch.bfloat16, compiled=False):
    """fp16 goes without its gradient scaler, which only favours it."""
    model = create(name, fused)
    optimiser = torch.optim.Adam(model.parameters(), 1e-4, fused=True, capturable=True)

    def loss_of(features, labels):
        with torch.autocast("cuda", dtype, cache_enabled=False):
            return F.cross_entropy(model(features).clip_logits, labels)

    loss = torch.compile(loss_of) if compiled else loss_of

    def step(batch):
        loss(*batch).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def on_one_thread(step):
    def run(batch):
        with torch.autograd.set_multithreading_enabled(False):
            step(batch)

    return run


def peak_megabytes(step, batch):
    """What a step allocates on top of the weights and the optimiser's state."""
    step(batch)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(batch)
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def random_batches(name):
    return [
        (torch.randn(32, *input_shape(name), device="cuda"), torch.randint(10, (32,), device="cuda"))
        for _ in range(4)
    ]


# Those with a target come first, in case the time runs out.
@pytest.mark.parametrize(
    "name", ["cnn9-avg", "crnn-resnet50", "crnn-resnet50-fine", "compact", "cnn5-avg", "cnn13-avg"]
)
def test_training_step(compare, name):
    if "resnet" in name:
        pytest.importorskip("timm")
    batches = random_batches(name)
    peers = {}
    for label, dtype in HALF_TYPES.items():
        peers[f"stock {label}"] = Eager(training_step(name, False, dtype), batches)
        peers[f"stock {label}, graphed"] = Graphed(training_step(name, False, dtype), batches)
    for label, dtype in HALF_TYPES.items() if name == "cnn9-avg" else ():
        peers[f"torch.compile {label}, graphed"] = Graphed(training_step(name, False, dtype, True), batches)
    peers["dcasefast, eager"] = Eager(training_step(name, True), batches)
    peers["dcasefast, eager on one thread"] = Eager(on_one_thread(training_step(name, True)), batches)
    compare(
        f"{name} training step, batch 32",
        Graphed(training_step(name, True), batches),
        peers,
        seconds=0.4,
        clock=device_clock,
        peak_mb=peak_megabytes(peers["dcasefast, eager"].function, batches[0]),
        stock_peak_mb=peak_megabytes(peers["stock bf16"].function, batches[0]),
    )


@pytest.mark.parametrize("batch", [64, 1])
def test_waveform_to_scores(compare, batch):
    transforms = pytest.importorskip("torchaudio").transforms
    mel = transforms.MelSpectrogram(
        32000, 1024, None, 500, 50, 14000, 0, 64, norm="slaney", mel_scale="slaney"
    )
    stock_features = torch.nn.Sequential(mel, transforms.AmplitudeToDB()).cuda()

    def scorer(fused, features, dtype):
        model = create("cnn9-avg", fused).eval()

        @torch.inference_mode()
        def score(waveforms):
            maps = features(waveforms).unsqueeze(1)
            with torch.autocast("cuda", dtype):
                return model(maps).clip_logits.sigmoid()

        return Eager(score, clips)

    clips = rotation(lambda: torch.randn(batch, 320000, device="cuda"))[:8]
    peers = {
        f"stock {label}": scorer(False, lambda x: stock_features(x).mT, dtype)
        for label, dtype in HALF_TYPES.items()
    }
    ours = scorer(True, dcasefast.nn.LogMel(sample_rate=32000), torch.bfloat16)
    compare(f"cnn9-avg waveform to scores, batch {batch}", ours, peers, clock=device_clock)
