"""The first layer, forward and backward, for 32 clips of 10 s."""

import copy

import pytest
import torch
from device_timing import HALF_TYPES, Graphed, device_clock, needs_gpu, note_memory_share, rotation
from torch import nn

from dcasefast.nn import conv_unit
from dcasefast.ops.bn_relu_pool import bn_relu_pool_plain

pytestmark = needs_gpu
BATCH = 32


def stock_unit(x, conv, bn, pool):
    return bn_relu_pool_plain(conv(x), bn, pool)


@pytest.mark.parametrize(("size", "pool"), [(3, "none"), (5, "avg")], ids=["cnn9", "cnn5"])
def test_forward_and_backward(compare, monkeypatch, size, pool):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    layers = nn.ModuleList([nn.Conv2d(1, 64, size, padding=size // 2, bias=False), nn.BatchNorm2d(64)]).cuda()
    out_size = (640, 64) if pool == "none" else (320, 32)

    def passes(function, own, dtype):
        def maps():
            grad_out = torch.randn(BATCH, *out_size, 64, device="cuda", dtype=dtype).permute(0, 3, 1, 2)
            return torch.randn(BATCH, 1, 640, 64, device="cuda"), grad_out

        def run(pair):
            with torch.autocast("cuda", dtype, cache_enabled=False):
                out = function(pair[0], *own, pool)
            torch.autograd.grad(out, list(own.parameters()), pair[1])

        return Graphed(run, rotation(maps))

    peers = {
        f"stock {label}": passes(
            stock_unit, copy.deepcopy(layers).to(memory_format=torch.channels_last), dtype
        )
        for label, dtype in HALF_TYPES.items()
    }
    ours = passes(conv_unit, layers, torch.bfloat16)
    comparison = compare(f"{size}x{size}, pool {pool}", ours, peers, seconds=0.05, clock=device_clock)
    # The input is read for the statistics and in each pass. The output and its gradient move once.
    x, grad_out = ours.inputs[0]
    note_memory_share(comparison, 3 * x.nbytes + 2 * grad_out.nbytes)
