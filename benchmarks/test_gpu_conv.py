"""Each pass of the tensor-core convolution beside cuDNN's, at CNN9's shapes for 32 clips of 10 s, in bf16."""

import pytest
import torch
from device_timing import Graphed, device_clock, needs_gpu, note_matrix_share, rotation

from dcasefast.ops.conv import conv_tensor_core as ops

pytestmark = needs_gpu


@pytest.mark.parametrize(
    ("block", "in_channels"), [(0, 64), (1, 64), (1, 128), (2, 128), (2, 256), (3, 256), (3, 512)]
)
def test_passes(compare, monkeypatch, block, in_channels):
    if not ops.has_tensor_cores(torch.device("cuda", 0)):
        pytest.skip("needs a Hopper GPU")
    channels, size = 64 << block, (640 >> block, 64 >> block)

    def random_map(depth):
        return torch.randn(32, *size, depth, device="cuda", dtype=torch.bfloat16).permute(0, 3, 1, 2)

    maps = rotation(lambda: (random_map(in_channels), random_map(channels)))
    filters = torch.randn(channels, in_channels, 3, 3, device="cuda") / 24
    norm = (*torch.rand(4, channels, device="cuda").add(0.5), 1e-5)
    pool = "avg" if channels == in_channels and block < 3 else "none"
    passes = {
        "forward with statistics": lambda m: ops.convolve_with_statistics(
            m[0], filters, None, None, None, 0.0
        ),
        "input gradient": lambda m: ops.convolve(m[1], filters, True),
        "filter gradient": lambda m: ops.filter_gradient(*m),
        "inference": lambda m: ops.infer(m[0], filters, *norm, True, pool),
    }
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    for name, run in passes.items():
        monkeypatch.setattr(ops, "faster", lambda key, on, ours, cudnn: ours)
        ours = Graphed(run, maps)
        monkeypatch.setattr(ops, "faster", lambda key, on, ours, cudnn: cudnn)
        case = f"{in_channels} to {channels} channels, {name}"
        comparison = compare(case, ours, {"cuDNN": Graphed(run, maps)}, seconds=0.03, clock=device_clock)
        note_matrix_share(comparison, 2 * 9 * in_channels * maps[0][1].numel())
