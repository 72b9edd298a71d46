"""Depthwise networks on the CPU after `fuse`, beside stock PyTorch, torch.compile and ONNX Runtime."""

import copy
import statistics
import time

import pytest
import torch
from comparison import wall_clock
from engines import onnx_runtime
from test_fuse import timm_model, work

from dcasefast.nn import fuse

SPECTROGRAMS = (8, 1, 128, 312)
# The kernels were tuned on these.
TUNED = ["efficientnet_b0", "mobilenetv3_large_100", "resnet18"]
OTHERS = [
    ("tf_efficientnet_b2", (2, 1, 500, 160)),
    ("tf_efficientnetv2_b0", (4, 1, 313, 128)),
    ("mobilenetv2_100", (16, 1, 96, 64)),
    ("regnety_008", (4, 1, 640, 64)),
    ("torchvision/mobilenet_v3_small", (4, 3, 224, 224)),
    ("torchvision/efficientnet_b0", (1, 3, 101, 64)),
]


def create(name, channels):
    if name.startswith("torchvision/"):
        return pytest.importorskip("torchvision").models.get_model(name.partition("/")[2], num_classes=10)
    return timm_model(name, channels)


def prepare(name, shape):
    """The model, its input, and both in channels last."""
    model, x = create(name, shape[1]), torch.randn(shape)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # ONNX Runtime is timed on a trained model's values, in which no two layers are alike.
            torch.nn.init.uniform_(layer.weight, 0.5, 1), torch.nn.init.normal_(layer.bias, std=0.1)
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    return model, x, last, x.contiguous(memory_format=torch.channels_last)


def title(name, job, shape):
    return f"{name}, {job}, {' x '.join(map(str, shape))}"


def settled_clock(function):
    """ONNX Runtime's threads and torch's both spin for a while after a call, which would slow the other."""
    time.sleep(0.06)
    return statistics.median(wall_clock(function) for _ in range(3))


CASES = pytest.mark.parametrize(("name", "shape"), [(name, SPECTROGRAMS) for name in TUNED] + OTHERS)


@CASES
def test_training(compare, name, shape):
    model, x, last, last_x = prepare(name, shape)
    peers = {"stock": work(model, x, True), "channels last": work(last, last_x, True)}
    if name in TUNED:
        peers["torch.compile"] = work(torch.compile(copy.deepcopy(last), dynamic=False), last_x, True)
    ours = work(fuse(copy.deepcopy(model), verbose=False), x, True)
    compare(title(name, "forward and backward", shape), ours, peers, seconds=0.6)


@CASES
def test_inference(compare, tmp_path, name, shape):
    model, x, last, last_x = prepare(name, shape)
    peers = {"stock": work(model, x, False), "channels last": work(last, last_x, False)}
    peers["ONNX Runtime"] = onnx_runtime(model, x, tmp_path, torch.get_num_threads())
    ours = work(fuse(copy.deepcopy(model), verbose=False), x, False)
    compare(title(name, "inference", shape), ours, peers, seconds=1, clock=settled_clock)
