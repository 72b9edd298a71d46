"""The CRNNs' bidirectional GRU beside cuDNN's. Each step waits for the last, so latency is its limit."""

import pytest
import torch
from comparison import OURS
from device_timing import Graphed, device_clock, needs_gpu, rotation

from dcasefast.ops.gru import gru, gru_plain

pytestmark = needs_gpu


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("batch", "steps", "in_width"), [(32, 240, 2048), (48, 156, 128)])
def test_gru(compare, batch, steps, in_width, training):
    inputs = rotation(lambda: torch.randn(batch, steps, in_width, device="cuda", requires_grad=True))

    def passes(function, dtype):
        layer = torch.nn.GRU(in_width, 128, batch_first=True, bidirectional=True).cuda().train(training)

        @torch.set_grad_enabled(training)
        def run(x):
            with torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False):
                states = function(x, layer)
            if training:
                torch.autograd.grad(states.sum(), [x, *layer.parameters()])

        return Graphed(run, inputs)

    peers = {"cuDNN fp16": passes(gru_plain, torch.float16), "cuDNN float32": passes(gru_plain, None)}
    case = f"{batch} x {steps} steps x {in_width}, {'forward and backward' if training else 'inference'}"
    comparison = compare(case, passes(gru, torch.bfloat16), peers, seconds=0.05, clock=device_clock)
    comparison.columns["us_per_step"] = 1e6 * comparison.seconds[OURS] / steps
