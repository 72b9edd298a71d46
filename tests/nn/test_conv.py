"""The public units, whichever kernels they choose."""

import copy

import pytest
import torch
from torch import nn

from dcasefast import InputError
from dcasefast.nn import ConvBNReLUPool, conv_unit
from tests.support.conv_reference import assert_matches_stock, batch_norm, chain, fused_chain, stock_chain

POOLS = ("none", "avg", "none", "max")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(mock=False))]


def mixed_chain(mode="train"):
    """A first layer, a wide one, one for torch's convolution, and a wide one again."""
    layers = chain((1, 8, 8, 8, 8), mode=mode)
    layers[2][0] = nn.Conv2d(8, 8, 1, bias=mode != "train")
    return layers


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_chain_matches_stock_layers(backend, mode):
    with backend.launches("bn_relu_pool_backward"):
        assert_matches_stock(
            backend.device,
            fused_chain(POOLS),
            stock_chain(POOLS),
            mixed_chain(mode),
            torch.randn(2, 1, 13, 10),
        )


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"padding": 0},
        {"dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
        {"padding": "same"},
    ],
    ids=str,
)
@pytest.mark.parametrize("in_channels", [2, 8])
def test_any_convolution(backend, in_channels, options):
    conv = nn.Conv2d(in_channels, 8, 3, bias=False, **{"padding": 1} | options)
    layers, x = nn.ModuleList([nn.ModuleList([conv, batch_norm(8)])]), torch.randn(2, in_channels, 7, 6)
    assert_matches_stock(
        backend.device, fused_chain(["avg"]), stock_chain(["avg"]), layers, x.requires_grad_()
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_compiles_whole_with_changing_lengths(device, mode):
    torch.manual_seed(0)
    torch.compiler.reset()
    compiled = torch.compile(fused_chain(POOLS), fullgraph=True, backend="aot_eager", dynamic=None)
    for frames in (12, 17):
        assert_matches_stock(
            device, compiled, stock_chain(POOLS), mixed_chain(mode), torch.randn(2, 1, frames, 10)
        )


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    layers, x = chain((1, 8, 8), momentum=None, bias=True).cuda(), torch.randn(2, 1, 8, 8, device="cuda")
    fused_chain(POOLS[:2])(layers, x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        fused_chain(POOLS[:2])(layers, x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layers[0][1].num_batches_tracked == 2


def test_other_dtypes_run_as_stock_layers():
    layers, x = mixed_chain("eval"), torch.randn(2, 1, 12, 10)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(
            fused_chain(POOLS)(layers, x), stock_chain(POOLS)(layers, x), atol=0.02, rtol=0.05
        )
    layers, x = layers.double(), x.double()
    torch.testing.assert_close(fused_chain(POOLS)(layers, x), stock_chain(POOLS)(layers, x))


def test_torch_func_transforms_run_as_stock_layers():
    layers, x = mixed_chain("eval"), torch.randn(3, 1, 1, 12, 10)
    ours, stock = (
        torch.vmap(torch.func.grad(lambda x, run=run: run(layers, x).sum()))(x)
        for run in (fused_chain(POOLS), stock_chain(POOLS))
    )
    torch.testing.assert_close(ours, stock)


def test_a_hook_on_a_convolution_runs():
    module, seen = ConvBNReLUPool(8, 8), []
    module.conv.register_forward_hook(lambda _, __, out: seen.append(out.shape))
    module(torch.randn(2, 8, 6, 4))
    assert seen == [(2, 8, 6, 4)]


@pytest.mark.parametrize("kernel_size", [1, 3, 5, 7])
def test_the_module_holds_stock_layers(kernel_size):
    module, x = ConvBNReLUPool(6, 8, kernel_size, "max"), torch.randn(2, 6, 9, 8)
    stock = nn.Sequential(*copy.deepcopy([module.conv, module.bn]), nn.ReLU(), nn.MaxPool2d(2))
    torch.testing.assert_close(module(x), stock(x), atol=2e-5, rtol=0)
    assert list(module.state_dict())[:2] == ["conv.weight", "bn.weight"]


def test_bad_settings_are_named():
    with pytest.raises(InputError, match="pool must be"):
        conv_unit(torch.randn(1, 1, 4, 4), nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), "mean")
    with pytest.raises(InputError, match="kernel_size must be odd"):
        ConvBNReLUPool(1, 8, 4)
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        ConvBNReLUPool(8, 8)(torch.randn(2, 6, 4, 4))
