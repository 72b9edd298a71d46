"""Other people's models on the CPU: after `fuse`, as they were, and as they were in channels last."""

import copy
import importlib.util
from pathlib import Path

import pytest
import torch

from dcasefast.nn import fuse


def panns_like():
    path = Path(__file__).parents[1] / "tests" / "support" / "panns_like.py"
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    module.__spec__.loader.exec_module(module)
    return module


def timm_model(name, channels):
    return pytest.importorskip("timm").create_model(name, in_chans=channels, num_classes=10)


CASES = {
    "PANNs block, 64 to 128": (lambda: panns_like().Block(64, 128), (4, 64, 500, 32)),
    "PANNs-style Cnn10": (lambda: panns_like().Tagger((64, 128, 256, 512), 64), (2, 1, 1001, 64)),
    "resnet50 on log-mel": (lambda: timm_model("resnet50", 1), (4, 1, 640, 64)),
    "resnet50 on 1 s": (lambda: timm_model("resnet50", 1), (1, 1, 101, 64)),
    "resnet50 on a 64 x 64 patch": (lambda: timm_model("resnet50", 1), (1, 1, 64, 64)),
    "resnet50 on images": (lambda: timm_model("resnet50", 3), (4, 3, 224, 224)),
    "resnet18 on log-mel": (lambda: timm_model("resnet18", 1), (4, 1, 640, 64)),
}


def work(model, x, training):
    model.train(training)

    def step():
        model.zero_grad()
        model(x).square().mean().backward()

    return step if training else torch.no_grad()(lambda: model(x))


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("case", CASES)
def test_fuse(compare, case, training):
    create, shape = CASES[case]
    model, x = create(), torch.randn(shape)
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    peers = {
        "stock": work(model, x, training),
        "channels last": work(last, x.contiguous(memory_format=torch.channels_last), training),
    }
    name = f"{case}, {'forward and backward' if training else 'inference'}, {' x '.join(map(str, shape))}"
    compare(name, work(fuse(copy.deepcopy(model), verbose=False), x, training), peers, seconds=0.5)
