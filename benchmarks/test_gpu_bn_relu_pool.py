"""Batch norm, ReLU and pooling, forward and backward, at CNN9's shapes for 32 clips of 10 s."""

import copy

import pytest
import torch
from device_timing import Graphed, device_clock, needs_gpu, note_memory_share, rotation

from dcasefast.ops.bn_relu_pool import bn_relu_pool, bn_relu_pool_plain

pytestmark = needs_gpu


def random_map(shape, dtype):
    return torch.randn(shape, device="cuda", dtype=dtype).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("block", "pool"), [(0, "avg"), (0, "max"), (1, "none"), (1, "avg"), (2, "none"), (3, "none")]
)
def test_forward_and_backward(compare, block, pool):
    batch, channels, height, width = shape = (32, 64 << block, 640 >> block, 64 >> block)
    out_shape = shape if pool == "none" else (batch, channels, height // 2, width // 2)
    layer = torch.nn.BatchNorm2d(channels).cuda()

    def passes(function, dtype):
        def run(maps):
            torch.autograd.grad(function(maps[0], bn, pool), [maps[0], *bn.parameters()], maps[1])

        bn = copy.deepcopy(layer)
        return Graphed(
            run, rotation(lambda: (random_map(shape, dtype).requires_grad_(), random_map(out_shape, dtype)))
        )

    torch.compiler.reset()
    peers = {
        "stock bf16": passes(bn_relu_pool_plain, torch.bfloat16),
        "stock fp16": passes(bn_relu_pool_plain, torch.float16),
        "torch.compile": passes(torch.compile(bn_relu_pool_plain, dynamic=False), torch.bfloat16),
    }
    ours = passes(bn_relu_pool, torch.bfloat16)
    comparison = compare(f"{shape}, pool {pool}", ours, peers, seconds=0.05, clock=device_clock)
    # Four passes read the map and one writes its gradient. The output moves once, and its gradient twice.
    y, grad_out = ours.inputs[0]
    note_memory_share(comparison, 5 * y.nbytes + 3 * grad_out.nbytes)
