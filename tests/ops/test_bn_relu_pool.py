import copy

import pytest
import torch
from torch import nn

from dcasefast.ops.bn_relu_pool import bn_relu_pool
from tests.support.conv_reference import POOLS, TOLERANCE, assert_matches_stock, batch_norm

KERNELS = ("bn_relu_pool_forward", "bn_relu_pool_backward")


def check(backend, bn, y, *residual, pool="none", relu=True, tolerance=None):
    def fused(bn, y, *residual):
        return bn_relu_pool(y, bn, pool, relu, *residual)

    def stock(bn, y, *residual):
        out = sum(residual, bn(y))
        return POOLS[pool](out.relu() if relu else out)

    inputs = [x.requires_grad_() for x in (y, *residual)]
    with backend.launches(*KERNELS, *["bn_statistics"] * bn.training):
        return assert_matches_stock(
            backend.device, fused, stock, bn, *inputs, tolerance=tolerance or TOLERANCE[y.dtype]
        )


@pytest.mark.parametrize("mode", ["train", "eval", "frozen"])
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("shape", [(2, 16, 4, 6), (3, 21, 5, 7), (1, 1, 3, 2), (2, 72, 2, 3)])
def test_matches_stock_layers(backend, shape, pool, mode):
    check(backend, batch_norm(shape[1], mode), torch.randn(shape), pool=pool)


@pytest.mark.parametrize("pool", POOLS)
def test_a_map_that_is_split_between_threads(backend, pool):
    check(backend, batch_norm(24), torch.randn(2, 24, 11, 67), pool=pool)


@pytest.mark.backends("cpu")
def test_a_map_that_is_written_past_the_cache(backend):
    check(backend, batch_norm(528), torch.randn(1, 63, 65, 528).permute(0, 3, 1, 2), relu=False)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("channels", [16, 5])
def test_half_precision_maps(backend, channels, pool, dtype):
    found = check(backend, batch_norm(channels), torch.randn(2, channels, 5, 6).to(dtype), pool=pool)
    assert found["output"].dtype == dtype


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_half_precision_parameters(backend, mode):
    found = check(backend, batch_norm(8, mode).half(), torch.randn(2, 8, 4, 4).half(), pool="avg")
    assert found["gradient of weight"].dtype == found["running_var"].dtype == torch.float16


@pytest.mark.parametrize("relu", [True, False])
@pytest.mark.parametrize(("pool", "channels"), [("none", 16), ("none", 19), ("avg", 8)])
def test_residual(backend, pool, channels, relu):
    y, residual = torch.randn(2, 2, channels, 5, 4)
    check(backend, batch_norm(channels), y, residual, pool=pool, relu=relu)


@pytest.mark.parametrize("pool", POOLS)
def test_without_relu(backend, pool):
    check(backend, batch_norm(9), torch.randn(2, 9, 5, 4), pool=pool, relu=False)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_batch_norm_options(backend, options, mode):
    bn = batch_norm(6, **options)
    bn(torch.randn(2, 6, 3, 3))
    check(backend, bn.train(mode == "train"), torch.randn(2, 6, 4, 5), pool="avg")


def test_a_large_mean_costs_no_more_than_its_own_rounding(backend):
    bn, y = batch_norm(8, momentum=1.0), torch.randn(3, 8, 9, 10) + 3000
    found = check(backend, bn, y, pool="avg", relu=False, tolerance=3e-4)
    torch.testing.assert_close(
        found["running_var"].cpu(), y.double().var((0, 2, 3)).float(), rtol=1e-5, atol=0
    )


def test_the_first_of_equal_maxima_takes_the_gradient(backend):
    check(backend, batch_norm(8), torch.randint(3, (2, 8, 6, 6)).float(), pool="max")


@pytest.mark.parametrize("pool", POOLS)
def test_nan_reaches_the_output_and_stays_in_its_window(backend, pool):
    bn, y = batch_norm(4, "eval"), torch.randn(1, 4, 4, 4)
    y[0, range(4), [0, 0, 1, 1], [0, 1, 0, 1]] = torch.nan
    expected = POOLS[pool](bn(y).relu())
    out = bn_relu_pool(y.to(backend.device), bn.to(backend.device), pool)
    torch.testing.assert_close(out.cpu(), expected, equal_nan=True)


def test_any_strides(backend):
    bn = batch_norm(6).to(backend.device)
    whole = torch.randn(5, 12, 8, 2, device=backend.device)
    gradients = []
    for run in (lambda y: bn_relu_pool(y, bn, "avg"), lambda y: POOLS["avg"](bn(y).relu())):
        leaf = whole.clone().requires_grad_()
        run(leaf.permute(3, 1, 0, 2)[:, ::2, :, 1:]).sum().backward()  # an expanded gradient, too
        gradients.append(leaf.grad)
    torch.testing.assert_close(*gradients)


def test_what_the_kernels_do_not_take_behaves_like_stock_layers(backend):
    bn = batch_norm(4).to(backend.device)

    def run(*shape, pool="none"):
        return bn_relu_pool(torch.randn(shape, device=backend.device), bn, pool)

    assert run(0, 4, 6, 6, pool="avg").shape == (0, 4, 3, 3)
    with pytest.raises(ValueError, match="more than 1 value"):
        run(1, 4, 1, 1)
    with pytest.raises(RuntimeError, match="too small"):
        run(2, 4, 1, 6, pool="max")
    with pytest.raises(RuntimeError, match="running_mean"):
        run(2, 5, 2, 2)
    bn.register_forward_hook(lambda _, __, out: torch.ones_like(out))
    assert run(2, 4, 2, 2).eq(1).all()


def test_a_subclass_keeps_its_own_forward(backend):
    class Negated(nn.BatchNorm2d):
        def forward(self, x):
            return -super().forward(x)

    bn, y = Negated(4).to(backend.device), torch.randn(2, 4, 3, 3, device=backend.device)
    assert torch.equal(bn_relu_pool(y, bn), copy.deepcopy(bn)(y).relu())


@pytest.mark.parametrize(("pool", "with_residual"), [("max", False), ("none", True)])
def test_opcheck(backend, pool, with_residual):
    bn, y = batch_norm(4).to(backend.device), torch.randn(2, 4, 4, 5, device=backend.device)
    running = (bn.running_mean, bn.running_var, bn.num_batches_tracked, 0.1)
    torch.library.opcheck(torch.ops.dcasefast.bn_statistics, (y, *running))
    norm = (*torch.ops.dcasefast.bn_statistics(y, *running), bn.weight, bn.bias, bn.eps)
    residual = torch.randn_like(y).requires_grad_() if with_residual else None
    torch.library.opcheck(
        torch.ops.dcasefast.bn_relu_pool, (y.requires_grad_(), *norm, True, True, pool, residual)
    )
