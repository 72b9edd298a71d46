"""Runs units of convolution, batch norm, ReLU and pooling beside their float64 stock layers."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn

from dcasefast.nn import conv_chain

POOLS = {"none": lambda x: x, "avg": lambda x: F.avg_pool2d(x, 2), "max": lambda x: F.max_pool2d(x, 2)}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def batch_norm(channels, mode="train", **options):
    """Scales of both signs, and statistics that are not the defaults. Modes: train, eval, frozen."""
    bn = nn.BatchNorm2d(channels, **options)
    with torch.no_grad():
        if bn.affine:
            bn.weight.uniform_(0.5, 1.5)[1::3].neg_()
            bn.bias.normal_(0, 0.3)
        if bn.track_running_stats:
            bn.running_mean.normal_(0, 0.3)
            bn.running_var.uniform_(0.5, 2)
    return bn.train(mode == "train").requires_grad_(mode != "frozen")


def unit(in_channels, channels, size=3, mode="train", bias=False, **options):
    conv = nn.Conv2d(in_channels, channels, size, padding=size // 2, bias=bias)
    return nn.ModuleList([conv, batch_norm(channels, mode, **options)])


def chain(channels, size=3, mode="train", **options):
    return nn.ModuleList(unit(a, b, size, mode, **options) for a, b in itertools.pairwise(channels))


def fused_chain(pools):
    return lambda layers, x: conv_chain(x, [(*pair, pool) for pair, pool in zip(layers, pools, strict=True)])


def stock_chain(pools):
    def run(layers, x):
        for (conv, bn), pool in zip(layers, pools, strict=True):
            x = POOLS[pool](bn(conv(x)).relu())
        return x

    return run


def relative_error(actual, expected):
    return float(
        (actual.detach().cpu().double() - expected.detach()).norm() / expected.detach().norm().clamp(1e-30)
    )


def results(function, layers, inputs, grad_out):
    """The output, every gradient and every buffer after one forward and backward pass."""
    out = function(layers, *inputs)
    out.backward(grad_out.to(out))
    found = {"output": out, **dict(layers.named_buffers())}
    wanted = [*layers.named_parameters(), *((f"input {i}", x) for i, x in enumerate(inputs))]
    return found | {f"gradient of {name}": x.grad for name, x in wanted if x.requires_grad}


@torch.no_grad()
def _move_off_the_kink(stock, layers, inputs):
    """Shifts biases a little so that rounding cannot flip a ReLU. Returns the output's shape."""

    def shift(name, out):
        bias = layers.get_submodule(name).bias
        steps = torch.linspace(0, 0.01, 8, dtype=out.dtype)
        chosen = steps[torch.stack([(out + step).abs().amin((0, 2, 3)) for step in steps]).argmax(0)]
        bias += chosen.to(bias)
        return out + chosen[:, None, None]

    trial = copy.deepcopy(layers).double()
    for name, bn in trial.named_modules():
        if isinstance(bn, nn.BatchNorm2d) and bn.affine:
            bn.register_forward_hook(lambda _, __, out, name=name: shift(name, out))
    return stock(trial, *inputs).shape


def assert_matches_stock(device, fused, stock, layers, *inputs, tolerance=1e-5, skip=()):
    """Compares fused(layers, *inputs) on `device` with stock(...) in float64, and returns its results."""

    def leaves(**where):
        return [x.detach().to(**where).requires_grad_(x.requires_grad) for x in inputs]

    shape = _move_off_the_kink(stock, layers, leaves(dtype=torch.float64))
    grad_out = torch.randn(shape).bfloat16()  # exact in every dtype
    expected = results(stock, copy.deepcopy(layers).double(), leaves(dtype=torch.float64), grad_out)
    actual = results(fused, copy.deepcopy(layers).to(device), leaves(device=device), grad_out)
    assert all(actual[name].shape == expected[name].shape for name in expected)
    errors = {
        name: relative_error(actual[name], expected[name].double()) for name in expected if name not in skip
    }
    too_large = {name: f"{error:.1e}" for name, error in errors.items() if not error <= tolerance}
    assert not too_large, too_large
    return actual


def pair(in_channels, channels, size, **options):
    conv = nn.Conv2d(in_channels, channels, size, **{"padding": size // 2, "bias": False} | options)
    return nn.ModuleList([conv, batch_norm(channels)])


class Shortcut(nn.Module):
    """A block that halves its map, and so adds a convolution of its input."""

    def __init__(self):
        super().__init__()
        self.first, self.second = pair(16, 8, 1), pair(8, 16, 3, stride=2)
        self.shortcut = pair(16, 16, 1, stride=2)

    def forward(self, x):
        y = self.second[1](self.second[0](self.first[1](self.first[0](x)).relu()))
        y += self.shortcut[1](self.shortcut[0](x))
        return y.relu()


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([pair(16, 8, 1), pair(8, 8, 3), pair(8, 16, 1)])

    def forward(self, x):
        y = x
        for index, (conv, bn) in enumerate(self.layers):
            y = bn(conv(y))
            if index == 2:
                y += x
            y = y.relu()
        return y
