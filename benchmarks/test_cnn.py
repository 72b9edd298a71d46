"""Whole networks on the CPU, in float32, beside the fastest stock PyTorch and the inference engines."""

import collections
import copy
import math
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import engines
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparison import OURS, wall_clock

import dcasefast
from dcasefast import _native

CLASSES = 10
CLIP = (640, 64)  # 10 s


def create(name, fused=True, **options):
    torch.manual_seed(0)
    return dcasefast.create_model(name, num_classes=CLASSES, fused=fused, **options)


def stock_models(name, compiled=False, **options):
    models = {
        "eager": create(name, False, **options),
        "channels last": create(name, False, **options).to(memory_format=torch.channels_last),
    }
    if compiled:
        models["compiled"] = torch.compile(copy.deepcopy(models["channels last"]), dynamic=False)
    return models


def training_step(model, x):
    optimiser = torch.optim.Adam(model.parameters(), amsgrad=True, fused=True)
    targets = torch.arange(len(x)) % CLASSES

    def step():
        optimiser.zero_grad()
        F.cross_entropy(model(x).clip_logits, targets).backward()
        optimiser.step()

    return step


def inference(model, x):
    model.eval()
    return torch.no_grad()(lambda: model(x))


def label(work):
    return work.__name__.replace("_", " ")


def compare_with_stock(compare, work, name, shape, compiled=False, seconds=0.3):
    x = torch.randn(shape[0], 1, *shape[1:])
    peers = {kind: work(model, x) for kind, model in stock_models(name, compiled).items()}
    case = f"{name} {label(work)}, {' x '.join(map(str, shape))}"
    return compare(case, work(create(name), x), peers, seconds)


@pytest.mark.parametrize("name", ["cnn9-avg", "cnn5-avg", "cnn13-avg"])
def test_training_step(compare, name):
    compare_with_stock(compare, training_step, name, (4, *CLIP), compiled=True)


class Trunk(torch.nn.Module):
    def __init__(self, units):
        super().__init__()
        self.layers = torch.nn.Sequential()
        for conv, bn, pool in units:
            self.layers.extend([conv, bn, torch.nn.ReLU(), *[torch.nn.AvgPool2d(2)] * (pool == "avg")])

    def forward(self, x):
        return self.layers(x)


def settled_clock(function):
    """Each library's idle threads spin for a while after a call, on the cores that the next one needs."""
    time.sleep(0.1)
    calls = max(1, round(0.1 / wall_clock(function)))
    return (
        wall_clock(lambda: [function() for _ in range(calls)]) / calls if calls > 1 else wall_clock(function)
    )


@pytest.mark.parametrize("batch", [1, 8])
def test_inference(compare, tmp_path, batch):
    """Ours and PyTorch run the whole model; the engines are spared its head."""
    x, threads = torch.randn(batch, 1, *CLIP), torch.get_num_threads()
    model = create("cnn9-avg").eval()
    trunk = Trunk(model.units()).eval()
    peers = {
        "onnxruntime": engines.onnx_runtime(trunk, x, tmp_path, threads),
        "ncnn": engines.ncnn(model.units(), x, tmp_path, threads),
    }
    with torch.no_grad():
        expected = dcasefast.nn.conv_chain(x, model.units()).numpy()
    for run in peers.values():
        np.testing.assert_allclose(run(), expected, atol=1e-3 * expected.max())
    peers |= {kind: inference(stock, x) for kind, stock in stock_models("cnn9-avg", compiled=True).items()}
    compare(
        f"cnn9-avg inference, {batch} x 640 x 64, with engines",
        inference(model, x),
        peers,
        1.5,
        settled_clock,
    )


@pytest.mark.parametrize("work", [training_step, inference])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("cnn9-avg", (1, 64, 40)),
        ("cnn9-max", (1, 101, 128)),
        ("cnn9-avg", (1, 3840, 64)),
        ("cnn9-avg", (64, 64, 40)),
        ("cnn5-avg", (1, 64, 40)),
        ("cnn13-avg", (1, 64, 40)),
    ],
    ids=str,
)
def test_other_shapes(compare, work, name, shape):
    compare_with_stock(compare, work, name, shape)


def rise_in_memory(kind):
    """The megabytes that two steps add to this process's peak, Adam included, and the time of one."""

    def megabytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    model = create("cnn9-avg") if kind == OURS else stock_models("cnn9-avg")[kind]
    step = training_step(model, torch.randn(8, 1, *CLIP))
    before = megabytes("VmRSS")
    step()
    seconds = wall_clock(step)
    return megabytes("VmHWM") - before, seconds


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory(record):
    def in_new_process(kind):
        code = f"from test_cnn import *; print(*rise_in_memory({kind!r}))"
        return [
            float(word)
            for word in subprocess.check_output(
                [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            ).split()
        ]

    ours, seconds = in_new_process(OURS)
    stock = min(in_new_process(kind)[0] for kind in ("eager", "channels last"))
    record(
        "cnn9-avg peak memory, 8 x 640 x 64",
        seconds,
        megabytes=ours,
        stock_megabytes=stock,
        share=ours / stock,
    )


def sgemm_rate():
    """The best of NumPy's and torch's matrix products, in floating-point operations per second."""
    a, b = np.ones((2, 2048, 2048), np.float32)
    products = (
        lambda: np.matmul(a, a, out=b),
        lambda: torch.mm(*[torch.from_numpy(a)] * 2, out=torch.from_numpy(b)),
    )
    return 2 * len(a) ** 3 / min(settled_clock(product) for product in products for _ in range(3))


@pytest.mark.parametrize(("work", "batch"), [(inference, 1), (training_step, 4)])
def test_share_of_sgemm(compare, monkeypatch, work, batch):
    """Each wide layer's whole kernel time, against two multiply-adds for each output and input channel."""
    times, operations = collections.defaultdict(list), {}
    kernels = _native.cpu_kernels()

    def timed(name, kernel):
        def run(queue, source, filters, *rest):
            layer = (name, *filters.shape[1::-1])
            times[layer].append(wall_clock(lambda: kernel(queue, source, filters, *rest)))
            pixels = batch * math.prod(CLIP) * (64 / len(filters)) ** 2
            operations[layer] = (8 if name == "backward" else 4) * pixels * math.prod(filters.shape[:2])

        return run

    for name in ("inference", "forward", "backward"):
        monkeypatch.setattr(kernels, f"winograd_{name}", timed(name, getattr(kernels, f"winograd_{name}")))
    run = work(create("cnn9-avg"), torch.randn(batch, 1, *CLIP))
    result = compare(f"cnn9-avg {label(work)}, {batch} x 640 x 64, share of sgemm", run, seconds=1.5)
    rate = sgemm_rate()
    result.columns["sgemm_gflops"] = rate / 1e9
    for layer, seconds in times.items():
        result.columns["{} {} to {}".format(*layer)] = round(
            operations[layer] / statistics.median(seconds) / rate, 2
        )
