"""Whatever a forward method does, the fused model gives the stock result."""

import copy
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from dcasefast.nn import fuse, fusion_report
from tests.support.beside_stock import assert_equals_stock, block, step

COUNT = 0
OUTSIDE = nn.LeakyReLU(0.5)


def double(x):
    return 2 * x


def rounds(x):
    yield x


class Counter(nn.Module):
    def forward(self, x):
        global COUNT
        COUNT += 1
        return x


class Meddler(nn.Module):
    def __init__(self, owner):
        super().__init__()
        self.owner = [owner]

    def forward(self, x):
        self.owner[0].scale += 1
        return x


class Swapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.ReLU(), nn.Tanh()

    def forward(self, x):
        self.first, self.second = self.second, self.first
        return x


class Backwards(nn.ModuleList):
    turns = 0

    def __iter__(self):
        self.turns += 1
        return iter(list(super().__iter__())[:: (-1) ** self.turns])


class Called(nn.Identity):
    def __call__(self, x):
        return -x


class Result(nn.Module):
    def forward(self, x):
        return {"second": x, "first": isinstance(x, torch.Tensor)}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, _ = block()
        self.inner, self.other = block(), block(size=1)
        self.counter, self.meddler, self.swapper, self.called = Counter(), Meddler(self), Swapper(), Called()
        self.backwards, self.result = Backwards([nn.Tanh(), nn.Softplus()]), Result()
        self.scale, self.reads, self.function, self.bound = 1.0, 0, double, self.unit
        self.tied = self.conv.weight

    def unit(self, x):
        return F.relu(self.bn(self.conv(x)))

    @property
    def gain(self):
        return self.scale * 2

    @property
    def growing(self):
        self.reads += 1
        return self.reads

    @functools.cached_property
    def cached(self):
        return self.scale


def loops_backwards(self, x):
    for layer in self.backwards:
        x = layer(self.unit(x))
    return x


def matches(self, x):
    match x.shape:
        case (_, _, _, _):
            return self.unit(x)
    return -self.unit(x)


def unpacks_keys(self, x):
    key, _ = self.result(x)
    return self.unit(x) * self.result(x)[key]


def unpacks_a_shape(self, x):
    batch, channels, _, _ = x.shape
    return self.unit(x).view(batch, channels, -1)


def edits_a_layer(self, x):
    self.conv.padding = (self.reads % 2, 1)
    self.reads += 1
    return self.unit(x)


def freezes(self, x):
    self.bn.eval()
    return self.unit(x)


def decays(self, x):
    self.conv.weight.data.mul_(0.5)
    return self.unit(x) + self.bn.running_mean[:, None, None]


def hooks_for_one_call(self, x):
    with self.conv.register_forward_hook(lambda _, __, out: -out):
        return self.unit(x)


def recovers(self, x):
    try:
        return self.unit(x[:, 1:])
    except RuntimeError:
        return self.unit(x)


def keeps_an_alias(self, x):
    y = self.bn(self.conv(x))
    alias = y.detach()
    return F.relu(y, inplace=True) + alias


def writes_a_slice(self, x):
    y = self.bn(self.conv(x))
    y[:, :2] = 0
    return y.relu()


def writes_out(self, x):
    y = self.unit(x).detach()
    torch.add(y, 1, out=y).view(-1).mul_(2)
    return y * x


def recurses(self, x, depth=1):
    return self.unit(self(x, depth - 1) if depth else x)


def pick(condition):
    return 2 if condition else 3


FORWARDS = {
    "a global that a child changes": lambda self, x: self.unit(self.counter(x)) * COUNT,
    "an attribute that a child changes": lambda self, x: self.unit(self.meddler(x)) * self.scale,
    "a layer that a child replaces": lambda self, x: self.unit(self.swapper(x)) + self.swapper.first(x),
    "a child's own __call__": lambda self, x: self.called(self.unit(x)),
    "a property": lambda self, x: self.unit(x) * self.gain,
    "a property that counts": lambda self, x: self.unit(x) * self.growing,
    "a cached property": lambda self, x: self.unit(x) * self.cached,
    "a bound method": lambda self, x: self.bound(x),
    "the same function": lambda self, x: self.unit(x) * pick(self.function is double),
    "an equal function": lambda self, x: self.unit(x) * pick(self.function == double),
    "equal methods": lambda self, x: self.unit(x) * pick(self.bound == self.unit),
    "a function's name": lambda self, x: self.unit(x) * pick(self.function.__name__ == "double"),
    "the same tensor": lambda self, x: self.unit(x) * pick(x.contiguous() is x),
    "the same weight": lambda self, x: self.unit(x) * pick(self.tied is self.conv.weight),
    "a true result": lambda self, x: self.unit(x) * pick(x.equal(x) is True),
    "a flag": lambda self, x: self.unit(x) * pick(x.requires_grad is True),
    "a device's index": lambda self, x: self.unit(x) * pick(x.device.index is None),
    "a device's type as a key": lambda self, x: self.unit(x) * {"cpu": 2}.get(x.device.type, 3),
    "a named result": lambda self, x: self.unit(x).max(1).values,
    "a class name": lambda self, x: self.unit(x) * pick(self.conv.__class__.__name__ == "Conv2d"),
    "a child's class": lambda self, x: self.inner(x) * pick(type(self.inner) is nn.Sequential),
    "its own class": lambda self, x: self.unit(x) * pick(self.__class__.__base__ is Model),
    "a module as text": lambda self, x: self.unit(x) * pick("Conv2d" in f"{self.conv}"),
    "a shape as text": lambda self, x: self.unit(x) * pick("Size" in f"{x.shape!r}"),
    "a random number": lambda self, x: self.unit(x) * torch.normal(0.0, 1.0, (1,)).item(),
    "a generator": lambda self, x: sum(rounds(self.unit(x))),
    "a shared layer": lambda self, x: self.unit(self.unit(x)),
    "a child's forward": lambda self, x: self.inner.forward(self.bn.forward(self.conv.forward(x))),
    "by keyword": lambda self, x: torch.relu(input=self.bn(input=self.conv(input=x))),
    "checkpointed": lambda self, x: checkpoint(self.inner, self.unit(x), use_reentrant=False),
    "dropout after a transposed sum": lambda self, x: F.dropout(x.transpose(2, 3) + self.unit(x).tanh()),
    "a view of a sliced input": lambda self, x: (
        self.unit(x.contiguous(memory_format=torch.channels_last)[..., 1:]).permute(0, 2, 3, 1).view(-1)
    ),
    "indices": lambda self, x: F.max_pool2d(self.unit(x), 2, return_indices=True)[0].view(-1),
    "a number as the residual": lambda self, x: F.relu(x.size(0) + self.bn(self.conv(x))),
    "ties in a maximum": lambda self, x: F.max_pool2d(
        F.relu(self.other[1](self.other[0](x - x.detach())) + 1), 2
    ),
    **{
        forward.__name__.replace("_", " "): forward
        for forward in (
            *(loops_backwards, matches, unpacks_keys, unpacks_a_shape, edits_a_layer, freezes, decays),
            *(hooks_for_one_call, recovers, keeps_an_alias, writes_a_slice, writes_out, recurses),
        )
    },
}


def model_of(forward):
    torch.manual_seed(0)
    return type("Odd", (Model,), {"forward": forward})()


def thrice(model, x):
    global COUNT
    COUNT = 0
    return step(model, x), step(model, x), step(model.eval(), x)


@pytest.mark.parametrize("name", FORWARDS)
def test_forward_methods(name):
    assert_equals_stock(model_of(FORWARDS[name]), torch.randn(2, 8, 5, 5), thrice)


@pytest.mark.parametrize(
    "name",
    ["a property", "a bound method", "an equal function", "a shared layer", "unpacks a shape", "decays"],
)
def test_harmless_ones_are_still_fused(name):
    assert "conv" in fusion_report(model_of(FORWARDS[name])).fused


def test_unpacking_counts_the_items():
    def forward(self, x):
        batch, _, _ = x.shape
        return self.unit(x) * batch

    with pytest.raises(ValueError, match="too many values"):
        fuse(model_of(forward), verbose=False)(torch.randn(2, 8, 4, 4))


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(F, "relu", lambda x, inplace=False: x.tanh()),
        lambda patch: patch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh()),
        lambda patch: patch.setattr(nn.ReLU, "__call__", lambda self, x: x.tanh()),
        lambda patch: patch.setattr(Model, "unit", lambda self, x: self.conv(x)),
        lambda patch: patch.setattr(Model, "gain", property(lambda self: 5.0)),
        lambda patch: patch.setattr(double, "__code__", (lambda x: 3 * x).__code__),
        lambda patch: patch.setattr(torch.backends.cudnn, "benchmark", True),
    ],
)
def test_code_that_changes_after_the_first_call(change):
    def use(model, x):
        first = step(model, x)
        with pytest.MonkeyPatch.context() as patch:
            change(patch)
            return first, step(model, x)

    def forward(self, x):
        return double(self.inner(self.unit(x))) * self.gain * pick(torch.backends.cudnn.benchmark)

    assert assert_equals_stock(model_of(forward), torch.randn(2, 8, 4, 4), use)


def test_a_copy_does_not_take_its_own_layer_for_a_global_one(monkeypatch):
    model = model_of(lambda self, x: OUTSIDE(self.bn(self.conv(x))))
    monkeypatch.setattr(sys.modules[__name__], "OUTSIDE", model.inner)
    x = torch.randn(2, 8, 4, 4)
    expected = fuse(model.eval(), verbose=False)(x)
    other = copy.deepcopy(model)
    nn.init.zeros_(other.inner[0].weight)
    torch.testing.assert_close(other(x), expected)


def test_only_one_convolution_is_channels_last():
    model = model_of(lambda self, x: self.unit(x).view(-1).sum() + self.inner(x).permute(0, 2, 3, 1).view(-1))
    model.inner.to(memory_format=torch.channels_last)
    assert assert_equals_stock(model, torch.randn(2, 8, 4, 4))


def test_a_parametrization_can_be_removed_after_fusing():
    model = model_of(lambda self, x: self.inner(x) * self.tied.sum())
    fuse(parametrize.register_parametrization(model, "tied", nn.Tanh()), verbose=False)
    x = torch.randn(2, 8, 4, 4)
    expected = model(x)
    torch.testing.assert_close(parametrize.remove_parametrizations(model, "tied")(x), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x),
    ],
)
def test_torchs_converters_take_a_fused_model(convert):
    stock, x = nn.Sequential(block(), block()).eval(), torch.randn(2, 8, 4, 4)
    torch.testing.assert_close(convert(fuse(copy.deepcopy(stock), verbose=False), x)(x), stock(x))
