"""A user's own loop, as it is and with `dcasefast.graphed`. Stock layers get the same one line."""

import pytest
import torch
import torch.nn.functional as F
from device_timing import HALF_TYPES, Eager, device_clock, needs_gpu

import dcasefast

pytestmark = needs_gpu


def create(name, fused):
    torch.manual_seed(0)
    if name == "resnet50":
        model = pytest.importorskip("timm").create_model(name, in_chans=1, num_classes=10).cuda()
        model = dcasefast.nn.fuse(model, verbose=False) if fused else model
    else:
        model = dcasefast.create_model(name, 10, fused=fused).cuda()
    return model if fused else model.to(memory_format=torch.channels_last)


def loop(name, fused, dtype, graphed, batches):
    model = create(name, fused)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(features, labels):
        optimiser.zero_grad()
        with torch.autocast("cuda", dtype):
            out = model(features)
            loss = F.cross_entropy(getattr(out, "clip_logits", out), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    run = dcasefast.graphed(step, model, optimiser) if graphed else step
    for batch in 2 * batches:
        run(*batch)
    return Eager(lambda batch: run(*batch), batches)


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("name", ["cnn9-avg", "resnet50"])
def test_own_step(compare, monkeypatch, name, graphed):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    batches = [(torch.randn(32, 1, 640, 64).cuda(), torch.randint(10, (32,)).cuda()) for _ in range(4)]
    peers = {
        f"stock {label}": loop(name, False, dtype, graphed, batches) for label, dtype in HALF_TYPES.items()
    }
    ours = loop(name, True, torch.bfloat16, graphed, batches)
    compare(f"{name} step, batch 32, {'graphed' if graphed else 'eager'}", ours, peers, clock=device_clock)
