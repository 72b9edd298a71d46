"""Batch norm, ReLU and pooling on the CPU, forwards and backwards, at CNN9's shapes for 10 s clips."""

import pytest
import torch

from dcasefast.ops.batch_norm import pool_plain
from dcasefast.ops.bn_relu_pool import bn_relu_pool
from dcasefast.ops.conv.first_layer import first_layer

SHAPES = [(64, 640, 64), (128, 320, 32), (256, 160, 16), (512, 80, 8)]


def random_map(*shape):
    batch, channels, *sides = shape
    return torch.randn(1, *sides, channels).repeat(batch, 1, 1, 1).permute(0, 3, 1, 2)


def both_passes(function, x, *layers, pool):
    grad_out = random_map(*function(x, *layers, pool).shape)
    wanted = [value for value in (x, *torch.nn.ModuleList(layers).parameters()) if value.requires_grad]
    return lambda: torch.autograd.grad(function(x, *layers, pool), wanted, grad_out)


def stock(y, bn, pool):
    """The reference, but with the in-place ReLU that a tuned model has."""
    return pool_plain(bn(y).relu_(), pool)


@pytest.mark.parametrize(
    ("shape", "pool"),
    [
        (shape, pool)
        for shape in SHAPES
        for pool in ("none", "avg", "max")
        if pool == "none" or shape[0] < 512
    ],
    ids=str,
)
@pytest.mark.parametrize("batch", [8, 32])
def test_bn_relu_pool(compare, batch, shape, pool):
    y, bn = random_map(batch, *shape).requires_grad_(), torch.nn.BatchNorm2d(shape[0])
    peers = {"channels last": both_passes(stock, y, bn, pool=pool)}
    compare(
        f"{' x '.join(map(str, y.shape))}, pool {pool}", both_passes(bn_relu_pool, y, bn, pool=pool), peers
    )


@pytest.mark.parametrize(
    ("size", "pool", "input_gradient"), [(3, "none", False), (3, "none", True), (5, "avg", False)]
)
def test_first_layer(compare, size, pool, input_gradient):
    x = random_map(8, 1, 640, 64).requires_grad_(input_gradient)
    conv = torch.nn.Conv2d(1, 64, size, padding="same", bias=False).to(memory_format=torch.channels_last)
    bn = torch.nn.BatchNorm2d(64)
    peers = {
        "channels last": both_passes(
            lambda x, conv, bn, pool: stock(conv(x), bn, pool), x, conv, bn, pool=pool
        )
    }
    case = f"first layer {size}x{size}, pool {pool}" + ", with the input's gradient" * input_gradient
    compare(case, both_passes(first_layer, x, conv, bn, pool=pool), peers)
