"""Activations, gates and timm's and torchvision's layers: a fused model gives what stock layers give."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dcasefast.nn import fusion_report
from dcasefast.ops.conv.route import Kernel
from tests.support.beside_stock import assert_equals_stock, step
from tests.support.conv_reference import batch_norm


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def infer(model, x):
    with torch.no_grad():
        return model.eval()(x)


def check(model, *shape):
    """Returns whether our kernels ran in training and in inference."""
    x = torch.randn(shape, device=next(model.parameters()).device)
    return [assert_equals_stock(model, x, use) for use in (step, infer)] == [True, True]


def patterns(model):
    return list(fusion_report(model).fused.values())


@pytest.mark.parametrize(
    ("activation", "pattern"),
    [
        (nn.SiLU(inplace=True), "conv-BN-SiLU"),
        (nn.Hardswish(), "conv-BN-Hardswish"),
        (nn.ReLU6(), "conv-BN-ReLU6"),
        (nn.GELU(), "conv-BN-GELU"),
        (nn.LeakyReLU(0.3), "conv-BN-LeakyReLU"),
        (nn.GELU("tanh"), "conv-BN"),
        (nn.Hardtanh(0, 1), "conv-BN"),
        (nn.Sigmoid(), "conv-BN"),
    ],
)
def test_activations(backend, activation, pattern):
    depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8), batch_norm(8), activation
    model = nn.Sequential(
        *depthwise, nn.Conv2d(8, 8, 3, padding=1), batch_norm(8), activation, nn.MaxPool2d(2)
    )
    assert patterns(model) == [pattern] * 2
    assert check(model.to(backend.device), 2, 8, 5, 4)


class Gated(nn.Module):
    def __init__(self, gate, width=8):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), batch_norm(8), nn.SiLU())
        self.reduce, self.expand, self.gate = nn.Conv2d(8, 3, 1, bias=False), nn.Conv2d(3, width, 1), gate
        self.last = nn.Sequential(nn.Conv2d(8, 8, 1), batch_norm(8))

    def scores(self, means):
        return self.expand(self.reduce(means).relu())

    def forward(self, x):
        return self.last(self.gate(self, self.first(x))).view(-1)


def squeezed(self, x):
    return x * F.hardsigmoid(4 * self.scores(x.mean((2, 3), keepdim=True)))


def usual(self, x):
    return F.hardsigmoid(self.scores(F.adaptive_avg_pool2d(x, 1))) * x


@pytest.mark.parametrize(
    ("gate", "width", "is_folded"),
    [
        (usual, 8, True),
        (usual, 1, True),
        (lambda self, x: x * self.scores(x.mean((2, 3), keepdim=True)).sigmoid(), 8, True),
        (lambda self, x: x * self.scores(x.mean(3, keepdim=True)).sigmoid(), 8, False),
        (lambda self, x: x * self.scores(F.adaptive_avg_pool2d(x, (1, None))).sigmoid(), 8, False),
        (lambda self, x: x + self.scores(x.mean((2, 3), keepdim=True)).sigmoid(), 8, False),
        (lambda self, x: usual(self, x) + x, 8, False),
        (squeezed, 8, False),
    ],
)
def test_gates(gate, width, is_folded):
    model = Gated(gate, width)
    assert patterns(model)[0] == ("conv-BN-SiLU-SE" if is_folded else "conv-BN-SiLU")
    assert check(model, 3, 8, 5, 4)


def test_a_convolution_without_a_batch_norm():
    separable = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), nn.Conv2d(8, 64, 1), batch_norm(64)
    model = nn.Sequential(*separable, nn.AdaptiveAvgPool2d(1), nn.Conv2d(64, 64, 1), nn.Flatten())
    assert fusion_report(model).routes["0"].kernel is Kernel.DEPTHWISE
    assert check(model, 2, 8, 6, 5)
    model[0].bias = nn.Parameter(torch.randn(8))
    assert check(model, 2, 8, 6, 5)


@pytest.fixture
def layers():
    return pytest.importorskip("timm.layers")


@pytest.mark.parametrize(("size", "groups"), [(3, 8), (5, 8), (4, 1), (3, 2)])
def test_same_padding(layers, size, groups):
    model = nn.Sequential(
        layers.Conv2dSame(8, 8, size, 2, groups=groups), layers.BatchNormAct2d(8, act_layer="silu")
    )
    assert patterns(model) == ["conv-BN-SiLU"]
    assert check(model, 2, 8, 8, 7)
    model[0].dilation = (2, 2)
    assert check(model, 2, 8, 8, 7)


def test_all_that_is_in_timms_batch_norm_runs(layers):
    model = nn.Sequential(
        nn.Conv2d(8, 8, 1), layers.BatchNormAct2d(8, momentum=None), layers.BatchNormAct2d(8)
    )
    for name, module in (("act", nn.PReLU()), ("drop", nn.Dropout2d(0.5)), ("act", nn.Softmax(1))):
        setattr(model[1], name, module)
        assert check(model, 2, 8, 4, 4)
    model[1].act.register_forward_hook(lambda *call: -call[2])
    assert not check(model, 2, 8, 4, 4)


def test_changes_to_timms_code_are_noticed(layers, monkeypatch):
    model = nn.Sequential(layers.Conv2dSame(8, 8, 3, 2, groups=8), layers.BatchNormAct2d(8))
    assert check(model, 2, 8, 8, 8)
    with monkeypatch.context() as patch:
        patch.setattr("timm.layers.padding.get_same_padding", lambda *_: 4)
        check(model, 2, 8, 8, 8)
    forward = layers.BatchNormAct2d.forward
    monkeypatch.setattr(layers.BatchNormAct2d, "forward", lambda self, x: -forward(self, x))
    assert not check(model, 2, 8, 8, 8)


@pytest.mark.parametrize("name", ["tf_mobilenetv3_small_075", "test_efficientnet", "regnety_002"])
def test_timms_networks(name):
    model = pytest.importorskip("timm").create_model(name, in_chans=1, num_classes=3)
    routes = fusion_report(model).routes
    assert {name for name, route in routes.items() if route.kernel is Kernel.STOCK} <= {"conv_head"}
    assert assert_equals_stock(model, torch.randn(2, 1, 64, 41), infer)


class Optional(nn.Module):
    """Written as timm's ConvNormAct and RegNet's stages are."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(8, 8, 1), batch_norm(8)

    def forward(self, x):
        for child in self.children():
            x = child(x)
        gain = getattr(self, "gain", None)
        return x if gain is None else x * gain


def test_optional_attributes_and_children_are_guarded():
    def change_between_calls(model, x):
        results = [model(x)]
        for name, value in (("gain", 2.0), ("gain", torch.tensor(3.0)), ("last", nn.Tanh()), ("gain", None)):
            setattr(model, name, value)
            results.append(model(x))
        return results

    assert assert_equals_stock(Optional(), torch.randn(2, 8, 4, 4), change_between_calls)


def test_torchvisions_blocks():
    models = pytest.importorskip("torchvision.models.efficientnet")
    settings = models.MBConvConfig(4, 5, 1, 8, 8, 1)
    model = nn.Sequential(*(models.MBConv(settings, 0.0, nn.BatchNorm2d) for _ in range(2)))
    assert patterns(model) == ["conv-BN-SiLU", "conv-BN-SiLU-SE", "conv-BN"] * 2
    assert check(model, 2, 8, 6, 5)
