"""Neighbouring residual blocks train as one autograd node on a GPU, and give what stock layers do."""

import pickle

import pytest
import torch
from torch import nn

from dcasefast.nn import fuse
from dcasefast.nn.fusion import sections
from tests.support.beside_stock import assert_equals_stock, step, weighted_sum
from tests.support.conv_reference import Bottleneck, Shortcut, assert_matches_stock

pytestmark = pytest.mark.backends("cuda")


def blocks(device="cpu"):
    return nn.Sequential(Shortcut(), Bottleneck()).to(device), torch.randn(2, 16, 4, 5).to(device)


def chain_nodes(out):
    seen, waiting = set(), [out.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sum(node.name() == "_ChainBackward" for node in seen)


@pytest.mark.parametrize("wants_x", [True, False])
def test_blocks_are_one_node(backend, wants_x):
    def fused(model, x):
        out = fuse(model, verbose=False)(x)
        assert chain_nodes(out) == 1
        return out

    model, x = blocks()
    assert_matches_stock(backend.device, fused, lambda own, x: own(x), model, x.requires_grad_(wants_x))


class Tapped(nn.Module):
    """The first block's output is needed outside the blocks."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = Shortcut(), Bottleneck(), Bottleneck()

    def forward(self, x):
        early = self.first(x)
        return self.third(self.second(early)) * early


def test_a_section_ends_at_a_map_that_others_read_and_at_its_limit(backend, monkeypatch):
    x = torch.randn(2, 16, 3, 3, device=backend.device)
    assert assert_equals_stock(Tapped().to(backend.device), x)
    assert chain_nodes(fuse(Tapped().to(backend.device), verbose=False)(x)) == 2
    monkeypatch.setattr(sections, "_MOST_UNITS", 6)
    model = nn.Sequential(Bottleneck(), Bottleneck(), Bottleneck()).to(backend.device)
    assert chain_nodes(fuse(model, verbose=False)(x)) == 2


def share(model):
    model[1].layers[0] = model[0].first


def share_weight(model):
    model[1].layers[2][1].weight = model[0].shortcut[1].weight


CHANGES = {
    "frozen": lambda model: model[0].shortcut.requires_grad_(False),
    "one in eval": lambda model: model[1].layers[1].eval(),
    "hook": lambda model: model[0].second[1].register_forward_hook(lambda *arguments: 2 * arguments[2]),
    "shared layers": share,
    "shared weight": share_weight,
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps(backend, change):
    def use(model, x):
        first = step(model, x)
        CHANGES[change](model)
        return first, step(model, x[:, :, 1:])

    assert assert_equals_stock(*blocks(backend.device), use)


def twice_backward(model, x):
    loss = weighted_sum(model(x))
    loss.backward(retain_graph=True)
    loss.backward()


def second_derivative(model, x):
    (gradient,) = torch.autograd.grad(weighted_sum(model(x)), x, create_graph=True)
    gradient.square().mean().backward()
    return gradient


def clipped_and_accumulated(model, x):
    """A chain's batch norms get their gradients in one piece of memory."""
    step(model, x)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    model[0].first.zero_grad(set_to_none=False)
    return step(model, x.flip(2))


def pickled(model, x):
    step(model, x)
    return step(pickle.loads(pickle.dumps(model)), x)


@pytest.mark.parametrize("use", [twice_backward, second_derivative, clipped_and_accumulated, pickled])
def test_other_uses(backend, use):
    assert assert_equals_stock(*blocks(backend.device), use)


@pytest.mark.gpu
def test_a_graph_replays_it_on_new_input(backend, monkeypatch):
    def run(x):
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            out = model(x)
        return out.detach(), *torch.autograd.grad(weighted_sum(out), list(model.parameters()))

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, x = blocks("cuda")
    model, x, other = fuse(model, verbose=False), x.half(), torch.randn_like(x).half()
    expected = run(other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run(x)
    graph.replay()
    x.copy_(other)
    graph.replay()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
