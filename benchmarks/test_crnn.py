"""CRNNs on the CPU at Wang's input size, in float32, beside the fastest stock PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from test_cnn import CLASSES, inference, stock_models

import dcasefast

CLIP = (3, 240, 64)  # 10 s: log-mel and two deltas


def training_step(model, x):
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    targets = F.one_hot(torch.arange(len(x)) % CLASSES, CLASSES).float()

    def step():
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(model(x).clip_logits, targets).backward()
        optimiser.step()

    return step


def compare_with_stock(compare, work, name, batch, compiled=False):
    x = torch.randn(batch, *CLIP)
    peers = {kind: work(model, x) for kind, model in stock_models(name, compiled, in_channels=3).items()}
    ours = work(dcasefast.create_model(name, CLASSES, in_channels=3), x)
    compare(f"{name} {work.__name__.replace('_', ' ')}, {batch} x 3 x 240 x 64", ours, peers, 1.5)


@pytest.mark.parametrize(("name", "batch"), [("crnn-cnn9-avg", 8), ("crnn-resnet50", 4)])
def test_training_step(compare, name, batch):
    compare_with_stock(compare, training_step, name, batch, compiled=True)


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("crnn-resnet50-fine", 1),
        ("crnn-xception", 2),
        ("resnext101", 4),
        ("crnn-small", 32),
        ("crnn-desed", 8),
    ],
)
@pytest.mark.parametrize("work", [training_step, inference])
def test_other_models(compare, work, name, batch):
    compare_with_stock(compare, work, name, batch)
