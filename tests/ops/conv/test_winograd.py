import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from dcasefast.nn import conv_unit
from tests.support.conv_reference import (
    POOLS,
    assert_matches_stock,
    chain,
    fused_chain,
    relative_error,
    results,
    stock_chain,
    unit,
)

pytestmark = pytest.mark.backends("cpu")


def check(backend, layers, x, pools, **options):
    options["tolerance"] = 1e-5 * len(layers)
    with backend.launches("winograd_forward", "winograd_backward"):
        found = assert_matches_stock(
            backend.device, fused_chain(pools), stock_chain(pools), layers, x, **options
        )
    with backend.launches("winograd_inference"), torch.no_grad():
        expected = stock_chain(pools)(copy.deepcopy(layers).eval().double(), x.double())
        assert relative_error(fused_chain(pools)(layers.eval(), x), expected) < 1e-5
    return found


def check_linear(backend, shape, channels, size, layout=torch.contiguous_format):
    """Without ReLU no rounding error can flip a mask, so any size can be held to the tolerance."""
    layers, x = (
        unit(shape[1], channels, size).to(memory_format=layout),
        torch.randn(shape, requires_grad=True),
    )
    with backend.launches("winograd_forward", "winograd_backward"):
        return assert_matches_stock(
            backend.device,
            lambda layers, x: conv_unit(x, *layers, relu=False),
            lambda layers, x: layers[1](layers[0](x)),
            layers,
            x,
        )


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((5, 8, 70, 50), 70),
        ((1, 130, 12, 8), 200),
        ((3, 70, 3, 3), 65),
        ((2, 16, 8, 5), 16),
        ((2, 9, 3, 37), 3),
        ((2, 20, 8, 8), 9),
    ],
)
def test_one_layer(backend, threads, shape, channels, size):
    check_linear(backend, shape, channels, size)


@pytest.mark.parametrize("size", [3, 5])
def test_channels_last_filters(backend, size):
    found = check_linear(backend, (2, 83, 6, 7), 70, size, torch.channels_last)
    assert found["gradient of 0.weight"].is_contiguous(memory_format=torch.channels_last)


def test_wide_filters_on_many_tiles(backend):
    check_linear(backend, (3, 260, 37, 30), 200, 3)


@pytest.mark.parametrize("mode", ["train", "eval", "frozen"])
@pytest.mark.parametrize(
    "pools", [("none", "avg", "none"), ("max", "none", "max"), ("avg", "max", "avg")], ids="-".join
)
@pytest.mark.parametrize(("channels", "size"), [((1, 16, 70, 8), 3), ((6, 9, 16, 7), 3), ((2, 66, 8, 8), 5)])
def test_chains(backend, channels, size, pools, mode):
    x = torch.randn(2, channels[0], 23, 19, requires_grad=channels[0] > 4)
    check(backend, chain(channels, size, mode), x, pools)


@given(data=st.data())
def test_random_chains(backend, data):
    torch.manual_seed(0)
    channels = [
        data.draw(st.integers(1, 20)),
        *data.draw(st.lists(st.integers(5, 40), min_size=2, max_size=3)),
    ]
    pools = [data.draw(st.sampled_from(list(POOLS))) for _ in channels[1:]]
    least = 2 ** sum(pool != "none" for pool in pools) + 2
    shape = (2, channels[0], data.draw(st.integers(least, 20)), data.draw(st.integers(least, 20)))
    check(
        backend,
        chain(channels, data.draw(st.sampled_from([3, 5]))),
        torch.randn(shape),
        pools,
    )


def test_input_gradient_through_a_first_layer(backend):
    check(backend, chain((1, 8, 8)), torch.randn(2, 1, 9, 8, requires_grad=True), ("none", "avg"))


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}], ids=str)
def test_batch_norm_options(backend, options):
    check(backend, chain((1, 8, 8), **options), torch.randn(2, 1, 9, 8), ("none", "avg"))


def test_convolution_bias(backend):
    x, pools = torch.randn(2, 1, 9, 8), ("none", "avg")
    check(backend, chain((1, 8, 8), mode="eval", bias=True), x, pools)
    biases = ["gradient of 0.0.bias", "gradient of 1.0.bias"]
    found = check(backend, chain((1, 8, 8), bias=True), x, pools, skip=biases)
    assert not any(found[name].any() for name in biases)


def test_units_in_different_modes(backend):
    layers = chain((1, 8, 8, 8, 8, 8, 8))
    layers[:2].requires_grad_(False).eval()
    layers[2][0].requires_grad_(False)
    layers[3][0].requires_grad_(False)
    layers[5].eval()
    check(backend, layers, torch.randn(2, 1, 9, 8), ["none"] * 6)


def test_residual(backend):
    inputs = [torch.randn(2, 8, 6, 6, requires_grad=True) for _ in range(2)]
    with backend.launches("winograd_forward"):
        assert_matches_stock(
            backend.device,
            lambda layers, x, residual: conv_unit(x, *layers, "avg", residual=residual),
            lambda layers, x, residual: POOLS["avg"]((layers[1](layers[0](x)) + residual).relu()),
            unit(8, 8),
            *inputs,
        )


@pytest.mark.parametrize("shape", [(2, 70, 2, 2), (2, 16, 8, 2), (1, 9, 1, 7), (3, 5, 1, 1)])
def test_maps_smaller_than_a_tile(backend, shape):
    check_linear(backend, shape, 20, 3)


def test_results_repeat_bit_for_bit(backend, threads):
    layers, pools = chain((1, 32, 80, 130)), ("none", "max", "none")
    x, grad_out = torch.randn(3, 1, 50, 40), torch.randn(3, 130, 25, 20)
    first = results(fused_chain(pools), copy.deepcopy(layers), [x], grad_out)
    fused_chain(pools)(
        copy.deepcopy(layers), x * torch.nan
    ).sum().backward()  # leaves NaN in the reused memory
    again = results(fused_chain(pools), layers, [x], grad_out)
    assert all(torch.equal(first[name], again[name]) for name in first)


@torch.no_grad()
def test_every_change_of_the_parameters_is_noticed(backend):
    layers, x, pools = chain((1, 8, 8), mode="eval"), torch.randn(1, 1, 8, 8), ("none", "avg")
    for value in (layers[1][0].weight, layers[1][1].weight, layers[1][1].running_var):
        fused_chain(pools)(layers, x)
        value.data.numpy()[...] *= 2
        torch.testing.assert_close(fused_chain(pools)(layers, x), stock_chain(pools)(layers, x))


@torch.inference_mode()
def test_nan_stays_in_its_clip(backend):
    layers, x, pools = chain((1, 9, 9), mode="eval"), torch.randn(3, 1, 7, 7), ("none", "none")
    x[1, 0, 6, 6] = torch.nan
    assert fused_chain(pools)(layers, x).isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_two_graphs_at_once_and_a_second_backward_pass(backend):
    layers, pools = chain((1, 32, 32)), ("none", "avg")
    weight, x = layers[0][0].weight, torch.randn(2, 1, 48, 32)
    loss = fused_chain(pools)(layers, x).square().sum()
    first = torch.autograd.grad(loss, weight, retain_graph=True)[0]
    fused_chain(pools)(layers, -x).sum().backward()
    assert torch.equal(torch.autograd.grad(loss, weight)[0], first)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_opcheck(backend, mode):
    layers = chain((6, 8, 8) if mode == "eval" else (1, 8, 8), mode=mode)
    x = torch.randn(2, layers[0][0].in_channels, 6, 5, requires_grad=mode == "eval")
    names = ("running_mean", "running_var") * (mode == "eval") + ("weight", "bias")
    norms = [getattr(bn, name) for _, bn in layers for name in names]
    arguments = (x, [conv.weight for conv, _ in layers], norms, [1e-5, 1e-5], "none max", True)
    torch.library.opcheck(torch.ops.dcasefast.winograd_chain, arguments)
    if mode == "eval":
        with torch.no_grad():
            torch.library.opcheck(
                torch.ops.dcasefast.winograd_inference, tree_map_only(torch.Tensor, torch.detach, arguments)
            )
