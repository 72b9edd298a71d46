"""A chain's plan is made once, and serves no call that differs from the one that it was made for."""

import contextlib
import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from dcasefast.nn import conv_chain
from dcasefast.ops.conv import chain_plan, units
from dcasefast.ops.conv.conv_tensor_core import has_tensor_cores
from dcasefast.ops.conv.route import Kernel, taken
from tests.support.conv_reference import chain, fused_chain, pair, stock_chain

pytestmark = pytest.mark.backends("cuda")
POOLS = ["none", "avg"]


def results(run, layers, x):
    out = run(layers, x)
    wanted = [tensor for tensor in (x, *layers.parameters()) if tensor.requires_grad]
    gradients = torch.autograd.grad(out.float().square().sum(), wanted, materialize_grads=True)
    return out, gradients, [buffer.clone() for buffer in layers.buffers()]


def small_chain(device):
    layers = nn.ModuleList([pair(6, 5, 1), pair(5, 6, 3)]).to(device)
    return layers, torch.randn(2, 6, 5, 6, device=device, requires_grad=True)


def replace_data(tensor, values):
    tensor.data = values


def spread(tensor):
    """The same values, in every other element."""
    return torch.stack([tensor.detach()] * 2, -1)[..., 0]


CHANGES = {
    "eval": lambda conv, bn: bn.eval(),
    "eps": lambda conv, bn: setattr(bn, "eps", 0.5),
    "momentum": lambda conv, bn: setattr(bn, "momentum", 0.7),
    "no momentum": lambda conv, bn: setattr(bn, "momentum", None),
    "NumPy's flag": lambda conv, bn: setattr(bn, "training", np.False_),
    "no tracking": lambda conv, bn: setattr(bn, "track_running_stats", False),
    "stride": lambda conv, bn: setattr(conv, "stride", (2, 1)),
    "stride as a list": lambda conv, bn: setattr(conv, "stride", [2, 1]),
    "padding": lambda conv, bn: setattr(conv, "padding", (2, 2)),
    "dilation": lambda conv, bn: setattr(conv, "dilation", (2, 1)),
    "padding mode": lambda conv, bn: setattr(conv, "padding_mode", "reflect"),
    "bias": lambda conv, bn: setattr(conv, "bias", nn.Parameter(torch.ones_like(bn.bias))),
    "no affine": lambda conv, bn: setattr(bn, "weight", None),
    "frozen": lambda conv, bn: conv.requires_grad_(False),
    "hook": lambda conv, bn: conv.register_forward_hook(lambda *arguments: arguments[2].square()),
    "norm's hook": lambda conv, bn: bn.register_forward_pre_hook(lambda _, inputs: inputs[0].square()),
    "forward": lambda conv, bn: setattr(bn, "forward", torch.tanh),
    "class": lambda conv, bn: setattr(
        bn, "__class__", type("Own", (type(bn),), {"forward": nn.Tanh.forward})
    ),
    "storage": lambda conv, bn: replace_data(conv.weight, conv.weight.detach().flip(0)),
    "smaller filters": lambda conv, bn: replace_data(conv.weight, conv.weight.detach()[:, :, :2].clone()),
    "channels last": lambda conv, bn: conv.to(memory_format=torch.channels_last),
    "strided weight": lambda conv, bn: replace_data(bn.weight, spread(bn.weight)),
    "strided bias": lambda conv, bn: replace_data(bn.bias, spread(bn.bias)),
    "strided buffer": lambda conv, bn: setattr(bn, "running_var", spread(bn.running_var)),
    "new parameter": lambda conv, bn: setattr(bn, "bias", nn.Parameter(bn.bias.detach() + 1)),
    "strided filters": lambda conv, bn: replace_data(conv.weight, spread(conv.weight)),
    "new buffer": lambda conv, bn: setattr(bn, "running_mean", bn.running_mean + 1),
}


@pytest.mark.backends("cpu", "cuda")  # on a CPU, its routes are kept in the same way
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_equals_stock_layers(backend, change):
    layers, x = small_chain(backend.device)
    fused_chain(POOLS)(layers, x)
    stock = copy.deepcopy(layers)
    for own in (layers, stock):
        CHANGES[change](*own[1])
    found, expected = results(fused_chain(POOLS), layers, x), results(stock_chain(POOLS), stock, x)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_other_inputs_endings_and_modes_get_plans_of_their_own(backend):
    (layers, x), device = small_chain(backend.device), backend.device
    calls = [
        lambda run: run(x),
        lambda run: run(x[:1, :, 1:]),
        lambda run: run(x, relu=False),
        lambda run: run(x, pool="max"),
        lambda run: run(x, residual=x),
        lambda run: run(x, residual=x.flip(0)),
        lambda run: run(x, residual=x[:1]),
        lambda run: run(x, residual=1.0),
        lambda run: torch.autocast(device.type, torch.bfloat16)(run)(x),
        lambda run: torch.no_grad()(run)(x),
    ]

    def run(x, pool="none", relu=True, residual=None):
        return units.run_units(x, [(*layers[0], "none"), (*layers[1], pool)], relu, residual)

    fresh = []
    for call in calls:
        chain_plan._plans.clear()
        fresh.append(call(run))
    for call, expected in 2 * list(zip(calls, fresh, strict=True)):
        torch.testing.assert_close(found := call(run), expected, rtol=0, atol=0)
        assert found.requires_grad == expected.requires_grad
    with FlopCounterMode(display=False):
        run(x)
    assert taken[layers[0][0]].kernel is Kernel.STOCK
    run(x)
    assert taken[layers[0][0]].kernel is not Kernel.STOCK


def test_a_plan_for_autocast_does_not_hide_the_error_without_it(backend):
    layers, x = small_chain(backend.device)
    with torch.autocast(backend.device.type, torch.bfloat16):
        fused_chain(POOLS)(layers, x.bfloat16())
    with pytest.raises(RuntimeError, match="type"):
        fused_chain(POOLS)(layers, x.bfloat16())


def test_a_plan_keeps_no_layer_or_tensor_alive(backend):
    layers, x = small_chain(backend.device)
    fused_chain(POOLS)(layers, x).sum().backward()
    layers[1][1].forward = layers[1][1].forward  # a plan also records that a chain ends here
    fused_chain(POOLS)(layers, x).sum().backward()
    nn.utils.parametrizations.weight_norm(layers[0][0])
    fused_chain(POOLS)(layers, x).sum().backward()
    alive = [weakref.ref(one) for one in (x, *layers.modules(), *layers.parameters(), *layers.buffers())]
    del layers, x
    gc.collect()
    assert not any(one() is not None for one in alive)


def test_a_repeated_call_chooses_no_routes_and_gives_the_same_bits(backend, monkeypatch):
    """It also takes its scratch memory from one workspace, where the first call allocates each piece."""
    chain_plan._plans.clear()
    layers = chain([1, 64, 64]).to(backend.device)
    x = torch.randn(1, 1, 3, 6, device=backend.device, requires_grad=True)
    run = torch.autocast(backend.device.type, torch.bfloat16)(fused_chain(POOLS))
    first = results(run, copy.deepcopy(layers), x)
    (plan,) = chain_plan._plans.values()
    assert plan.native.forward_workspace > 0 and plan.native.backward_workspace > 0
    assert (plan.steps[1].kernel is Kernel.TENSOR_CORES) == has_tensor_cores(backend.device)
    monkeypatch.setattr(units, "plan_routes", None)
    monkeypatch.setattr(chain_plan, "choose_route", None)
    torch.testing.assert_close(results(run, layers, x), first, rtol=0, atol=0)


def test_saved_tensors_may_come_back_with_other_strides(backend):
    (layers, x), found = small_chain(backend.device), []
    for hooks in (contextlib.nullcontext(), saved_tensors_hooks(spread, lambda tensor: tensor)):
        with hooks:
            found.append(results(fused_chain(POOLS), copy.deepcopy(layers), x))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_weight_that_is_resized_before_the_backward_pass_is_refused(backend):
    layers, x = small_chain(backend.device)
    out = conv_chain(x, [(*own, "none") for own in layers])
    replace_data(layers[1][1].weight, torch.ones(2, device=backend.device))
    with pytest.raises(ValueError, match="weight has the wrong dtype or size"):
        out.sum().backward()
