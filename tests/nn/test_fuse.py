import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dcasefast import InputError
from dcasefast.nn import fuse, fusion_report
from tests.support.beside_stock import launches
from tests.support.panns_like import Block, Tagger

GAIN = 1.0


class Layers(nn.Module):
    """Layers for the forward methods below."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.other_conv, self.other_bn = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)
        self.relu, self.pool, self.maybe = nn.ReLU(inplace=True), nn.MaxPool2d(2), Maybe()
        self.scale, self.calls, self.seen = 1.0, 0, []

    def unit(self, x):
        return self.bn(self.conv(x))


class Maybe(nn.Module):
    last = None

    def forward(self, x):
        self.last = x.mean()
        return None


def model_of(forward):
    torch.manual_seed(0)
    model = type("Model", (Layers,), {"forward": forward})()
    for bn in (model.bn, model.other_bn):
        nn.init.normal_(bn.weight), nn.init.normal_(bn.bias)
    return model


def observe(model, x, **kwargs):
    """All that a caller can see of one call."""
    random.seed(0), torch.manual_seed(1), model.zero_grad()
    leaf = x.clone().requires_grad_()
    given = leaf.clone()
    out = model(given, **kwargs)
    if out.requires_grad:
        (out * torch.randn(out.shape).to(out)).sum().backward()
    gradients = [parameter.grad for parameter in (leaf, *model.parameters())]
    return out, out.is_contiguous(), given, gradients, model.state_dict()


def assert_alike(fused, stock, x, **kwargs):
    """Returns whether any of our kernels ran."""
    before = launches(x.device)
    torch.testing.assert_close(observe(fused, x, **kwargs), observe(stock, x, **kwargs), rtol=1e-3, atol=1e-3)
    return launches(x.device) > before


def pair(model):
    return fuse(copy.deepcopy(model), verbose=False), model


def projected(self, x):
    y = self.unit(x)
    y += self.other_bn(self.other_conv(x))
    return self.relu(y)


def reused(self, x):
    y = self.unit(x)
    return F.relu(y) * y


def input_changed_before_the_sum(self, x):
    y = self.unit(x * 1)
    return F.relu(y + self.relu(x))


def added_into_the_input(self, x):
    x += self.unit(x * 1)
    return F.relu(x)


def changed_through_a_view(self, x):
    y = self.unit(x)
    y.view(y.size(0), -1).mul_(2)
    return y


def changed_through_an_alias(self, x):
    y = self.unit(x)
    F.dropout(y, training=False).view(2, -1).mul_(3)
    return y + 1


def changes_a_copy_of_a_size(self, x):
    shape, count = x.shape, x.size(1)
    longer, doubled = shape, count
    longer += (1,)
    doubled *= 2
    return self.unit(x).reshape(longer).reshape(shape) * count + doubled


def changed_after_a_bare_sum(self, x):
    y = self.unit(x) + x
    y *= 2
    return y


@pytest.mark.parametrize(
    ("forward", "patterns"),
    [
        (lambda self, x: self.pool(self.relu(self.unit(x))), ["conv-BN-ReLU-maxpool"]),
        (lambda self, x: F.avg_pool2d(self.unit(x).relu(), [2, 2], 2), ["conv-BN-ReLU-avgpool"]),
        (lambda self, x: F.max_pool2d(self.unit(x), 2), ["conv-BN-maxpool"]),
        (lambda self, x: F.avg_pool2d(torch.relu(x + self.unit(x)), 2), ["conv-BN-add-ReLU-avgpool"]),
        (lambda self, x: F.relu(self.unit(x) + x.mean((2, 3), keepdim=True)), ["conv-BN"]),
        (lambda self, x: F.relu(x.mean((2, 3), keepdim=True) + self.unit(x)), ["conv-BN-add-ReLU"]),
        (lambda self, x: F.relu(x.size(0) + self.unit(x)), ["conv-BN-add-ReLU"]),
        (lambda self, x: F.relu(torch.add(self.unit(x), x, alpha=2)), ["conv-BN"]),
        (lambda self, x: F.relu(self.unit(x) + self.bn(self.other_conv(x))), ["conv-BN", "conv-BN-add-ReLU"]),
        (lambda self, x: F.relu(self.unit(F.relu(self.unit(x)))).view(x.shape[0], -1), ["conv-BN-ReLU"]),
        (lambda self, x: F.avg_pool2d(F.relu(self.unit(x)), (1, 2)), ["conv-BN-ReLU"]),
        (lambda self, x: F.avg_pool2d(F.relu(self.unit(x)), 2, 1), ["conv-BN-ReLU"]),
        (lambda self, x: F.avg_pool2d(F.relu(self.unit(x)), 2, divisor_override=1), ["conv-BN-ReLU"]),
        (lambda self, x: F.max_pool2d(F.relu(self.unit(x)), 2, ceil_mode=True), ["conv-BN-ReLU"]),
        (lambda self, x: F.dropout(F.leaky_relu(self.unit(x)), 0.5, self.training), ["conv-BN-LeakyReLU"]),
        (projected, ["conv-BN-add-ReLU", "conv-BN"]),
        (reused, ["conv-BN"]),
        (input_changed_before_the_sum, ["conv-BN"]),
        (added_into_the_input, ["conv-BN"]),
        (changed_through_a_view, ["conv-BN"]),
        (changed_through_an_alias, ["conv-BN"]),
        (changed_after_a_bare_sum, ["conv-BN-add"]),
        (changes_a_copy_of_a_size, ["conv-BN"]),
        (lambda self, x: self.unit(x) * (-2) ** x.size(0), ["conv-BN"]),
        (lambda self, x: self.unit(x) * (2 if self.training is True else 3), ["conv-BN"]),
    ],
)
def test_chains_are_found_and_keep_every_result(forward, patterns):
    fused, stock = pair(model_of(forward))
    assert list(fusion_report(fused).fused.values()) == patterns
    x = torch.randn(2, 8, 7, 5)
    for training in (True, False, True):
        assert assert_alike(fused.train(training), stock.train(training), x)


@pytest.mark.parametrize("forward", [projected, lambda self, x: self.unit(x.contiguous()).view(2, -1)])
def test_channels_last_callers_get_the_layout_of_stock_layers(forward):
    x = torch.randn(2, 8, 7, 5).contiguous(memory_format=torch.channels_last)
    assert assert_alike(*pair(model_of(forward)), x)
    assert assert_alike(*pair(model_of(projected).to(memory_format=torch.channels_last)), x.contiguous())


@pytest.mark.parametrize(
    "options", [{"stride": (2, 3)}, {"stride": 2, "bias": False}, {"padding": 1}, {"groups": 2}], ids=str
)
@pytest.mark.parametrize("height", [7, 700])
def test_pointwise_convolutions_of_any_kind(options, height):
    torch.manual_seed(0)
    fused, stock = pair(nn.Sequential(nn.Conv2d(6, 8, 1, **options), nn.BatchNorm2d(8), nn.ReLU()))
    for training in (True, False):
        assert assert_alike(fused.train(training), stock.train(training), torch.randn(2, 6, height, 5))


def counts_its_calls(self, x):
    self.calls += 1
    return F.relu(self.unit(x)) * self.calls


def keeps_a_list(self, x):
    self.seen.append(1)
    return F.relu(self.unit(x)) * len(self.seen)


def frozen(self, x):
    with torch.no_grad():
        return F.relu(self.unit(x))


def reads_what_a_child_set(self, x):
    self.maybe(x)
    return F.relu(self.unit(x)) * (2 if self.maybe.last is None else self.maybe.last)


@pytest.mark.parametrize(
    "forward",
    [
        counts_its_calls,
        keeps_a_list,
        frozen,
        reads_what_a_child_set,
        lambda self, x: F.relu(self.unit(x)) * random.random(),
        lambda self, x: F.relu(self.unit(x)) * torch.rand(1),
        lambda self, x: F.relu(self.unit(x)) * (2 if torch.is_grad_enabled() else 3),
        lambda self, x: F.relu(self.unit(x)) * (2 if isinstance(x, torch.Tensor) else 3),
        lambda self, x: F.relu(self.unit(x)) * (2 if self.maybe(x) is None else 3),
        lambda self, x: F.relu(self.unit(x)) * (2 if x.sum() > 0 else 3),
        lambda self, x: F.relu(self.unit(x)) * (2 if x.dtype is torch.float32 else 3),
        lambda self, x: F.relu(self.unit(x)) * (2 if x.is_floating_point() is True else 3),
        lambda self, x: F.relu(self.unit(x)) * (2 if self.conv.weight.grad is None else 3),
        lambda self, x: F.relu(self.unit(x)) * {4: 2}.get(x.dim(), 3),
        lambda self, x: F.relu(self.unit(x)) * (2 if f"{x.device}" == "cpu" else 3),
    ],
)
def test_what_a_graph_cannot_repeat_is_left_alone_and_reported(forward):
    fused, stock = pair(model_of(forward))
    report = fusion_report(fused)
    assert not report.fused and "left alone: the model" in str(report)
    for _ in range(2):
        assert not assert_alike(fused, stock, torch.randn(2, 8, 4, 4))


def test_later_changes_to_the_model_are_noticed(monkeypatch):
    fused, stock = pair(model_of(lambda self, x: self.pool(self.relu(self.unit(x))) * self.scale * GAIN))
    x = torch.randn(2, 8, 6, 6)
    for change in (
        lambda model: None,
        lambda model: setattr(model, "scale", 3.0),
        lambda model: monkeypatch.setitem(globals(), "GAIN", 5.0),
        lambda model: setattr(model.pool, "stride", 1),
        lambda model: setattr(model, "relu", nn.SiLU()),
        lambda model: setattr(model, "bn", model.other_bn),
        lambda model: model.bn.eval(),
    ):
        change(fused), change(stock)
        assert assert_alike(fused, stock, x)
    hooks = [model.bn.register_forward_hook(lambda *call: call[2] * 2) for model in (fused, stock)]
    assert not assert_alike(fused, stock, x)
    for hook in hooks:
        hook.remove()
    assert assert_alike(fused, stock, x)


@pytest.mark.parametrize("pool_type", ["avg", "max", "avg+max"])
def test_a_panns_block_follows_its_arguments(backend, pool_type):
    fused, stock = pair(Block(1, 8).to(backend.device))
    x = torch.randn(2, 1, 6, 5, device=backend.device)
    for pool_size in ((2, 2), (1, 1)):
        assert assert_alike(fused, stock, x, pool_size=pool_size, pool_type=pool_type)
    with pytest.raises(ValueError, match="no such pooling"):
        fused(x, pool_type="median")


def test_a_whole_tagger_keeps_its_parameters_and_says_what_was_fused(capsys):
    torch.manual_seed(0)
    stock = Tagger((8, 16), 12)
    model = copy.deepcopy(stock)
    parameters, text = list(model.parameters()), repr(model)
    assert fuse(model) is model and fuse(model, verbose=False) is model
    assert capsys.readouterr().err == "dcasefast: fused 2 x conv-BN-ReLU, 2 x conv-BN-ReLU-avgpool\n"
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and repr(model) == text
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        same.load_state_dict(stock.state_dict())
        assert isinstance(same, Tagger) and assert_alike(same, stock, torch.randn(2, 1, 9, 12))
    assert not assert_alike(*pair(stock.double()), torch.randn(2, 1, 9, 12).double())


def test_the_children_of_an_untraceable_model_are_fused():
    class Flattening(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Sequential(nn.Conv2d(2, 8, 5, padding=2), nn.BatchNorm2d(8), nn.ReLU())

        def forward(self, x):
            return self.trunk(x).view(len(x), -1)

    fused, stock = pair(Flattening())
    report = fusion_report(fused)
    assert report.fused == {"trunk.0": "conv-BN-ReLU"} and list(report.untraced) == [""]
    assert assert_alike(fused, stock, torch.randn(2, 2, 4, 4))


def test_an_fx_graph_is_left_alone_and_reported():
    fused, stock = pair(torch.fx.symbolic_trace(model_of(lambda self, x: F.relu(self.unit(x)))))
    assert "torch.fx" in fusion_report(fused).untraced[""]
    assert not assert_alike(copy.deepcopy(fused), stock, torch.randn(2, 8, 4, 4))


def test_a_fused_model_compiles_whole():
    fused, stock = pair(Block(1, 8))
    x = torch.randn(2, 1, 6, 6)
    torch.testing.assert_close(torch.compile(fused, fullgraph=True, backend="eager")(x), stock(x))


def test_resnet50_is_fused_throughout():
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    fused, stock = pair(timm.create_model("resnet50", in_chans=1, num_classes=3, zero_init_last=False).eval())
    report = fusion_report(fused)
    assert str(report) == "fused 33 x conv-BN-ReLU, 16 x conv-BN-add-ReLU, 4 x conv-BN"
    x, before = torch.randn(2, 1, 64, 40), launches()
    ours, theirs = observe(fused, x), observe(stock, x)
    assert launches() - before >= 2 * 53
    for got, wanted in zip([ours[0], *ours[3]], [theirs[0], *theirs[3]], strict=True):
        assert (got - wanted).norm() < 1e-2 * wanted.norm()


def test_only_modules_are_taken():
    with pytest.raises(InputError, match=r"torch\.nn\.Module"):
        fuse({})
