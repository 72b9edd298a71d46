import copy

import pytest
import torch
from torch import nn

from dcasefast.nn import ConvBNReLUPool, conv_unit, fuse, fusion_report
from dcasefast.ops.conv.route import Kernel
from tests.support.beside_stock import assert_equals_stock, block

OURS = {
    Kernel.FIRST_LAYER: "first_layer_forward",
    Kernel.WINOGRAD: "winograd_forward",
    Kernel.MATMUL: "conv_matmul_forward",
    Kernel.POINTWISE: "pointwise_forward",
    Kernel.DEPTHWISE: "depthwise_forward",
    Kernel.PIXELWISE: "conv_patches_forward",
    Kernel.PATCHES: "conv_patches_forward",
}


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("channels", "size", "options", "side", "kernel"),
    [
        (3, 5, {}, 8, Kernel.FIRST_LAYER),
        (8, 3, {"padding": "same"}, 8, Kernel.WINOGRAD),
        (8, 5, {}, 2, Kernel.TORCH),
        (32, 1, {}, 8, Kernel.PIXELWISE),
        (32, 1, {"stride": 2}, 16, Kernel.MATMUL),
        (8, 5, {"groups": 8, "stride": 2}, 8, Kernel.DEPTHWISE),
        (8, 3, {"groups": 8, "stride": 3}, 8, Kernel.TORCH),
        (3, 7, {"stride": 2}, 8, Kernel.PATCHES),
        (32, 3, {"stride": 2, "padding": "valid"}, 17, Kernel.MATMUL),
        (64, 1, {}, 4, Kernel.POINTWISE),
        (64, 1, {"stride": 2}, 7, Kernel.POINTWISE),
        (8, 1, {}, 2, Kernel.PRODUCT),
        (8, 1, {"stride": 2}, 48, Kernel.TORCH),
        (32, 7, {}, 8, Kernel.TORCH),
        (32, 3, {"stride": 2, "groups": 2}, 16, Kernel.PATCHES),
        (32, 3, {"stride": 2, "dilation": 2}, 20, Kernel.TORCH),
        (32, 3, {"stride": 2, "padding_mode": "reflect"}, 16, Kernel.TORCH),
    ],
)
def test_a_unit_and_a_fused_model_run_the_reported_kernel(backend, channels, size, options, side, kernel):
    stock, x = block(channels, channels, size, **options), torch.randn(2, channels, side, side)
    fused = fuse(copy.deepcopy(stock), verbose=False)
    for run in (fused, lambda x: conv_unit(x, fused[0], fused[1])):
        before = backend.kernels.launch_counts()
        run(x)
        after = backend.kernels.launch_counts()
        ran = {name for name in OURS.values() if after.get(name, 0) > before.get(name, 0)}
        assert ran == ({OURS[kernel]} if kernel in OURS else set())
        assert fusion_report(fused).routes["0"].kernel is kernel
    assert assert_equals_stock(stock, x)


def test_the_report_follows_the_latest_call():
    module = ConvBNReLUPool(64, 64, kernel_size=1)
    assert fusion_report(module).routes["conv"].kernel is Kernel.PIXELWISE
    module(torch.randn(1, 64, 4, 4))
    assert fusion_report(module).routes["conv"].kernel is Kernel.POINTWISE
    with torch.autocast("cpu"):
        module(torch.randn(1, 64, 40, 40))
    assert "dtype" in fusion_report(module).routes["conv"].why


def test_the_report_says_why_a_convolution_has_no_route():
    class Activated(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    layers = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), Activated(8), nn.ConvTranspose2d(8, 8, 1)
    report = fusion_report(nn.Sequential(block(), *layers))
    assert report.table().splitlines() == [
        "0.0  Winograd: 3x3 or 5x5 with stride 1",
        "1    stock layer: no nn.BatchNorm2d follows it",
        "2    stock layer: it is followed by Activated, a subclass of nn.BatchNorm2d",
        "4    stock layer: it is a ConvTranspose2d, not a plain nn.Conv2d",
    ]
    assert "not fused: 1: no nn.BatchNorm2d follows it" in str(report)
