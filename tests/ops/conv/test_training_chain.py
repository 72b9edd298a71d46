import copy
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from dcasefast.nn import conv_chain, fuse
from dcasefast.ops.conv.chain_passes import TorchConvolution
from dcasefast.ops.conv.units import run_units
from tests.support.conv_reference import (
    POOLS,
    Bottleneck,
    Shortcut,
    assert_matches_stock,
    chain,
    fused_chain,
    pair,
    stock_chain,
)

pytestmark = pytest.mark.backends("cuda")


LAYERS = {
    "bottleneck": lambda: [pair(8, 6, 1), pair(6, 6, 3), pair(6, 8, 1)],
    "basic": lambda: [pair(8, 8, 3), pair(8, 8, 3, groups=2, dilation=2, padding=2)],
    "from the first layer": lambda: [pair(3, 8, 3), pair(8, 3, 1)],
    "strided": lambda: [pair(8, 8, 3, stride=(1, 2)), pair(8, 5, 1, stride=2, padding=1)],
}


@pytest.mark.parametrize(
    ("name", "added", "relu", "pool"),
    [
        ("bottleneck", "input", True, "none"),
        ("bottleneck", "other", True, "none"),
        ("basic", "input", False, "none"),
        ("from the first layer", "input", True, "none"),
        ("from the first layer", None, False, "avg"),
        ("strided", None, True, "max"),
    ],
)
def test_matches_stock_layers(backend, name, added, relu, pool):
    def residual(x, other):
        return {"input": x, "other": other, None: None}[added]

    def fused(layers, x, other):
        pools = ["none"] * (len(layers) - 1) + [pool]
        units = [(*own, pool) for own, pool in zip(layers, pools, strict=True)]
        out = run_units(x, units, relu, residual(x, other))
        assert out.grad_fn.name() == "_ChainBackward"
        return out

    def stock(layers, x, other):
        y = layers[-1][1](layers[-1][0](stock_chain(["none"] * (len(layers) - 1))(layers[:-1], x)))
        y = y + residual(x, other) if added else y
        return POOLS[pool](y.relu() if relu else y)

    layers = nn.ModuleList(LAYERS[name]())
    x, other = torch.randn(2, 2, layers[0][0].in_channels, 5, 7)
    inputs = x.requires_grad_(), other.requires_grad_(added == "other")
    assert_matches_stock(backend.device, fused, stock, layers, *inputs)


def gradients(function, layers, x):
    own, kept = copy.deepcopy(layers), []
    hooks = saved_tensors_hooks(lambda each: (kept.append(each.shape), each.detach())[1], lambda each: each)
    with torch.autocast(x.device.type, torch.bfloat16), hooks:
        out = function(own, x)
    return kept, torch.autograd.grad(out.square().sum(), [x, *own.parameters()])


def test_makes_the_first_activation_again_and_equals_the_compiled_operators(backend):
    layers, run = chain([1, 64, 64]).to(backend.device), fused_chain(["none", "avg"])
    x = torch.randn(1, 1, 5, 7, device=backend.device, requires_grad=True)
    kept, found = gradients(run, layers, x)
    _, expected = gradients(torch.compile(run, fullgraph=True, backend="aot_eager"), layers, x)
    assert kept.count((1, 64, 5, 7)) == 1
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_fused_residual_block_is_one_node(backend):
    x = torch.randn(2, 16, 3, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    found = assert_matches_stock(
        backend.device, lambda own, x: fuse(own, verbose=False)(x), lambda own, x: own(x), Bottleneck(), x
    )
    inputs = {type(node).__name__ for node, _ in found["output"].grad_fn.next_functions if node}
    assert inputs == {"AccumulateGrad"}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_blocks_under_autocast_err_no_more_than_stock_layers(backend, dtype):
    def run(model, x):
        x = x.requires_grad_()
        with torch.autocast("cuda", dtype, enabled=x.dtype == dtype):
            out = model(x)
        return out, *torch.autograd.grad(out.double().square().sum() / 100, [x, *model.parameters()])

    model = nn.Sequential(Shortcut(), Bottleneck()).cuda()
    x = torch.randn(8, 16, 60, 16, device="cuda").to(dtype)
    exact, stock = run(copy.deepcopy(model).double(), x.double()), run(model, x.clone())
    for true, theirs, ours in zip(exact, stock, run(fuse(model, verbose=False), x.clone()), strict=True):
        assert (ours - true).norm() < 3 * (theirs - true).norm()


def test_a_retained_graph_and_checkpointing_give_the_same_gradients(backend):
    layers = chain([2, 6, 6]).to(backend.device)
    x = torch.randn(2, 2, 4, 5, device=backend.device, requires_grad=True)
    run, wanted = functools.partial(fused_chain(["none", "max"]), layers), [x, *layers.parameters()]
    loss = run(x).square().sum()
    first = torch.autograd.grad(loss, wanted, retain_graph=True)
    for again in (loss, checkpoint(run, x, use_reentrant=False).square().sum()):
        torch.testing.assert_close(torch.autograd.grad(again, wanted), first)


def test_the_backward_pass_frees_each_map_once_it_is_used(backend, monkeypatch):
    layers, maps, alive = chain([6, 6, 6, 6]).to(backend.device), [], []

    def pack(tensor):
        alias = tensor.detach()
        if alias.shape == (2, 6, 4, 5):
            maps.append(weakref.ref(alias))
        return alias

    def count_maps(*arguments, backward=TorchConvolution.backward):
        alive.append(sum(one() is not None for one in maps))
        return backward(*arguments)

    monkeypatch.setattr(TorchConvolution, "backward", count_maps)
    with saved_tensors_hooks(pack, lambda alias: alias):
        out = fused_chain(3 * ["none"])(layers, torch.randn(2, 6, 4, 5, device=backend.device))
    out.sum().backward()
    assert alive == [5, 3, 1]  # each unit's x, and the x and y of those before it


def test_more_filters_than_one_launch_copies(backend):
    layers, pools = nn.ModuleList(pair(5, 5, 1) for _ in range(33)).to(backend.device), 33 * ["none"]
    x = torch.randn(1, 5, 2, 3, device=backend.device)
    out = fused_chain(pools)(layers, x)
    used = out.grad_fn.saved_tensors[1::6]
    torch.testing.assert_close(used, tuple(conv.weight for conv, _ in layers), rtol=0, atol=0)


def test_leaves_other_units_to_their_own_operators(backend):
    x = torch.randn(2, 6, 4, 4, device=backend.device)
    for options in ({"mode": "eval"}, {"bias": True}, {"momentum": None}, {"affine": False}):
        units = [(*own, "none") for own in chain([6, 6], **options).to(backend.device)]
        out = conv_chain(x, units)
        assert out.shape == x.shape and out.grad_fn.name() != "_ChainBackward"
