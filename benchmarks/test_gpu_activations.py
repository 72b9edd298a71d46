"""Fused networks whose batch norms end in other activations than ReLU."""

import copy

import pytest
import torch
from device_timing import HALF_TYPES, Eager, Graphed, device_clock, needs_gpu, passes

import dcasefast

pytestmark = needs_gpu


@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_large_100"])
def test_forward_and_backward(compare, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    stock = pytest.importorskip("timm").create_model(name, in_chans=1, num_classes=10)
    stock.to("cuda", memory_format=torch.channels_last)
    fused = dcasefast.nn.fuse(copy.deepcopy(stock), verbose=False)
    batches = [torch.randn(32, 1, 640, 64, device="cuda") for _ in range(4)]
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(fused(batches[0]), stock(batches[0]), rtol=1e-2, atol=1e-2)

    for calls in (Eager, Graphed):
        ours = calls(passes(copy.deepcopy(fused), torch.bfloat16), batches)
        peers = {
            f"stock {label}": calls(passes(copy.deepcopy(stock), dtype), batches)
            for label, dtype in HALF_TYPES.items()
        }
        compare(f"{name}, forward and backward, {calls.__name__.lower()}", ours, peers, clock=device_clock)
