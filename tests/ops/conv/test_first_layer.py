import pytest
import torch

from dcasefast.nn import conv_unit
from dcasefast.ops.conv.first_layer import first_layer_plain
from tests.support.conv_reference import POOLS, TOLERANCE, assert_matches_stock, unit

KERNELS = ("first_layer_forward", "first_layer_backward")


def check(backend, layers, x, pool, autocast=None, **options):
    def fused(layers, x):
        with torch.autocast(backend.device.type, autocast, enabled=autocast is not None):
            return conv_unit(x, *layers, pool)

    def stock(layers, x):
        return first_layer_plain(x, *layers, pool)

    with backend.launches(*KERNELS, *["first_layer_statistics"] * layers[1].training):
        return assert_matches_stock(backend.device, fused, stock, layers, x, **options)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(
    ("shape", "channels", "size"),
    [
        ((2, 1, 6, 8), 64, 3),
        ((2, 1, 7, 5), 21, 5),
        ((1, 3, 5, 9), 70, 3),
        ((2, 4, 3, 4), 8, 5),
        ((3, 2, 2, 2), 1, 3),
    ],
)
def test_matches_stock_layers(backend, shape, channels, size, pool, mode):
    check(backend, unit(shape[1], channels, size, mode), torch.randn(shape, requires_grad=True), pool)


@pytest.mark.parametrize(("pool", "size"), [("none", 3), ("avg", 5), ("max", 3)])
def test_a_map_of_many_tiles(backend, pool, size):
    check(backend, unit(1, 16, size), torch.randn(2, 1, 35, 67, requires_grad=True), pool)


@pytest.mark.backends("cpu")
@torch.no_grad()
def test_a_map_that_is_written_past_the_cache(backend):
    (conv, bn), x = unit(1, 80, mode="eval"), torch.randn(1, 1, 420, 63)
    torch.testing.assert_close(conv_unit(x, conv, bn), bn(conv(x)).relu())


def test_frozen_batch_norm_and_no_input_gradient(backend):
    check(backend, unit(1, 16, mode="frozen"), torch.randn(2, 1, 6, 6), "avg")


@pytest.mark.parametrize("size", [3, 5])
def test_raw_decibels(backend, size):
    x = (torch.randn(2, 1, 20, 16) * 3 - 80).requires_grad_()
    check(backend, unit(1, 16, size), x, "avg", tolerance=3e-5)


def test_the_first_of_equal_maxima_takes_the_gradient(backend):
    x = torch.randn(2, 1, 10, 8)
    x[:, :, 2:] = 1.5
    check(backend, unit(1, 8), x.requires_grad_(), "max")


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_batch_norm_options(backend, options):
    check(backend, unit(2, 8, **options), torch.randn(2, 2, 5, 6), "avg")


def test_convolution_bias(backend):
    x = torch.randn(2, 1, 6, 6)
    check(backend, unit(1, 8, mode="eval", bias=True), x, "avg")
    found = check(backend, unit(1, 8, bias=True), x, "avg", skip=["gradient of 0.bias"])
    assert not found["gradient of 0.bias"].any()


def test_any_strides(backend):
    x = torch.randn(6, 5, 3, 4).permute(3, 2, 0, 1)[::2]
    check(backend, unit(3, 8).to(memory_format=torch.channels_last), x.requires_grad_(), "none")


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("pool", "channels", "size"), [("none", 64, 3), ("avg", 16, 5), ("max", 5, 3)])
def test_autocast_changes_only_the_output(backend, pool, channels, size, dtype):
    x = torch.randn(2, 1, 6, 9, requires_grad=True)
    found = check(backend, unit(1, channels, size), x, pool, autocast=dtype, tolerance=TOLERANCE[dtype])
    assert found["output"].dtype == dtype


@pytest.mark.backends("cuda")
def test_half_precision_parameters(backend):
    found = check(
        backend, unit(1, 8).half(), torch.randn(2, 1, 6, 6).half(), "avg", tolerance=TOLERANCE[torch.float16]
    )
    assert found["output"].dtype == found["gradient of 0.weight"].dtype == torch.float16


def test_opcheck(backend):
    conv, bn = unit(2, 4).to(backend.device)
    x = torch.randn(2, 2, 4, 5, device=backend.device)
    arguments = (x, conv.weight.detach(), bn.running_mean, bn.running_var, bn.num_batches_tracked, 0.1)
    torch.library.opcheck(torch.ops.dcasefast.first_layer_statistics, arguments)
    norm = (*torch.ops.dcasefast.first_layer_statistics(*arguments), bn.weight, bn.bias, bn.eps)
    torch.library.opcheck(
        torch.ops.dcasefast.first_layer, (x.requires_grad_(), conv.weight, *norm, "avg", x.dtype)
    )
