"""What a GPU training step costs the host, measured without a GPU.

Ours is the GPU path up to each launch: the CUDA module checks its arguments, and then skips the kernel.
Torch's operators cannot be skipped, so they get layers and inputs too small to take time. Stock layers get
the smallest that there are, and ours the smallest that keep every convolution's kernel. The optimiser is left
out, since it is the same on both sides.
"""

import time

import pytest
import torch
from torch import nn

import dcasefast
from dcasefast import _native
from dcasefast.ops.conv import conv_tensor_core
from dcasefast.ops.conv.route import Kernel, taken


@pytest.fixture
def kernels(monkeypatch, threads):
    module = pytest.importorskip("dcasefast._cuda")
    monkeypatch.setattr(_native, "host_override", module)
    monkeypatch.setattr(conv_tensor_core, "has_tensor_cores", lambda device: True)
    threads(1)
    module.skip_launches(True)
    yield module
    module.skip_launches(False)


def thread_clock(function):
    start = time.thread_time()
    function()
    return time.thread_time() - start


def resize(conv, bn, inputs, outputs):
    conv.weight = nn.Parameter(torch.randn(outputs, inputs, *conv.kernel_size))
    bn.__init__(outputs)


def cnn9(fused):
    """40 mels leave the last block a map that is wide enough for the tensor cores."""
    model, width = dcasefast.create_model("cnn9-avg", 2, fused=fused), 64 if fused else 2
    for index, (conv, bn, _) in enumerate(model.units()):
        resize(conv, bn, width if index else 1, width)
    model.fc = nn.Linear(width, 2)
    return model, torch.randn(2, 1, 8, 40 if fused else 8)


def resnet50(fused):
    """With 64 mels, the tensor cores take the first two stages' 3x3 convolutions of stride 1."""
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet50", in_chans=1, num_classes=2, channels=(1, 1, 1, 1), stem_width=2)
    narrow = 5 if fused else 2  # with fewer channels, a 3x3 convolution counts as a first layer
    resize(model.conv1, model.bn1, 1, narrow)
    for index, stage in enumerate((model.layer1, model.layer2, model.layer3, model.layer4)):
        for block in stage:
            width = 64 if fused and index < 2 and block.conv2.stride == (1, 1) else narrow
            resize(block.conv1, block.bn1, narrow, width)
            resize(block.conv2, block.bn2, width, width)
            resize(block.conv3, block.bn3, width, narrow)
            if block.downsample:
                resize(*block.downsample, narrow, narrow)
    model.fc = nn.Linear(narrow, 2)
    if fused:
        return dcasefast.nn.fuse(model, verbose=False), torch.randn(1, 1, 1, 64)
    return model, torch.randn(2, 1, 1, 1)


def passes(model, x, mkldnn):
    parameters = list(model.parameters())

    def run():
        torch.backends.mkldnn.enabled = mkldnn
        for parameter in parameters:
            parameter.grad = None
        with torch.autocast("cpu", torch.bfloat16):
            out = model(x)
        getattr(out, "clip_logits", out).sum().backward()

    return run


@pytest.mark.parametrize(("create", "on_tensor_cores"), [(cnn9, 7), (resnet50, 6)])
def test_forward_and_backward(compare, kernels, monkeypatch, create, on_tensor_cores):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)  # so that it is put back
    model, x = create(fused=True)
    peers = {
        "stock": passes(*create(fused=False), mkldnn=False),
        "stock on oneDNN": passes(*create(fused=False), mkldnn=True),
    }
    case = f"{create.__name__}, forward and backward"
    comparison = compare(case, passes(model, x, mkldnn=False), peers, seconds=1, clock=thread_clock)
    comparison.columns["share_of_best_stock"] = 1 / comparison.worst_ratio
    routes = [taken[layer].kernel for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    assert Kernel.STOCK not in routes and routes.count(Kernel.TENSOR_CORES) == on_tensor_cores
