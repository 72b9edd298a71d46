import copy
import random
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import dcasefast
from dcasefast import InputError, InputWarning

OPTIMISERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 1e-2, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 1e-1, momentum=0.9, fused=True),
}


class Loop:
    """A small model with its optimiser and step. `calls` counts how often the step's Python has run."""

    def __init__(self, graphed, optimiser="adamw", device="cuda", extra=lambda loop: None):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.LeakyReLU()).to(device)
        self.optimiser = OPTIMISERS[optimiser](self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimiser, 6, 0.5)
        self.calls, self.extra = 0, extra
        self.step = dcasefast.graphed(self._step, self.model, self.optimiser) if graphed else self._step

    def _step(self, x, weight=1.0, clears=True, updates=True):
        self.calls += 1
        if clears:
            self.optimiser.zero_grad()
        loss = weight * (self.model(x) - 1).square().mean()
        loss.backward()
        if updates:
            self.optimiser.step()
        self.extra(self)
        return {"loss": loss.detach()}

    def run(self, count, size=5, **options):
        return [self.step(torch.randn(size, 4).cuda(), **options) for _ in range(count)]

    def state(self):
        return self.model.state_dict(), [parameter.grad for parameter in self.model.parameters()]


def assert_as_eager(program, **options):
    """Returns how often the graphed step's Python ran."""
    found = []
    for graphed in (False, True):
        loop = Loop(graphed, **options)
        found.append((program(loop), loop.state()))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)
    return loop.calls


def test_on_a_cpu_the_step_is_simply_called():
    model, given = nn.Linear(2, 2), object()
    assert dcasefast.graphed(lambda value, other: (value, other), model)(given, other=model) == (given, model)


@pytest.mark.parametrize("parts", [(), ("model",)])
def test_it_asks_for_the_steps_modules(parts):
    with pytest.raises(InputError, match="modules and optimisers"):
        dcasefast.graphed(print, *parts)


@pytest.mark.gpu
@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_replays_follow_the_schedule_and_pass_over_a_short_batch(optimiser):
    def program(loop):
        results = []
        for size in [5] * 8 + [2] + [5] * 6:
            results += loop.run(1, size)
            loop.schedule.step()
        assert type(loop.optimiser.param_groups[0]["lr"]) is float
        return results

    # The first call, three to warm up, the recording, and the short batch.
    assert assert_as_eager(program, optimiser=optimiser) == 6


CHANGES = {
    "mode": lambda loop: loop.model.eval(),
    "attribute": lambda loop: setattr(loop.model[2], "negative_slope", 0.5),
    "hook": lambda loop: loop.model[1].register_forward_hook(lambda *arguments: 2 * arguments[2]),
    "layer": lambda loop: loop.model.__setitem__(2, nn.Tanh()),
    "frozen": lambda loop: loop.model[0].requires_grad_(False),
    "storage": lambda loop: setattr(loop.model[0].weight, "data", 2 * loop.model[0].weight.data),
    "buffer": lambda loop: setattr(loop.model[1], "running_mean", torch.ones(3).cuda()),
    "betas": lambda loop: loop.optimiser.param_groups[0].update(betas=(0.5, 0.6)),
    "resumed": lambda loop: loop.optimiser.load_state_dict(copy.deepcopy(loop.optimiser.state_dict())),
}


@pytest.mark.gpu
@pytest.mark.parametrize("change", CHANGES)
def test_a_graph_does_not_outlive_a_change(change):
    def program(loop):
        results = loop.run(6)
        CHANGES[change](loop)
        return results + loop.run(7), loop.optimiser.state_dict()["state"]

    assert 5 < assert_as_eager(program) < 13


SCALES = {
    "list": (lambda value: [value], lambda scale: scale[0]),
    "dict": (lambda value: {"by": value}, lambda scale: scale["by"]),
    "ordered dict": (lambda value: OrderedDict(by=value), lambda scale: scale["by"]),
    "NumPy": (np.float32, float),
    "tensor on the CPU, changed in place": (torch.zeros(()).fill_, lambda scale: scale),
    "function": (lambda value: lambda: value, lambda scale: scale()),
    "tensor in a list": (lambda value: [torch.tensor([value]).cuda()], lambda scale: scale[0]),
    "tensor in a dict": (lambda value: {"by": (torch.tensor([value]).cuda(),)}, lambda scale: scale["by"][0]),
}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SCALES)
def test_a_graph_does_not_outlive_a_setting_of_any_kind(kind):
    make, read = SCALES[kind]
    model = nn.Linear(1, 1).cuda()
    step = dcasefast.graphed(lambda x: x * read(model.scale), model)
    for value in (2.0, 3.0):
        model.scale = make(value)
        assert [step(torch.ones(1)).item() for _ in range(5)] == 5 * [value]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_argument_may_be_changed_in_place(mode):
    step = dcasefast.graphed(lambda total, x: total.add_(x), nn.Linear(1, 1).cuda())
    total, x = torch.zeros(1).cuda(), torch.ones(1).cuda()
    with mode():
        results = [step(total, x) for _ in range(6)]
    assert total.item() == 6 and torch.cat(results).tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.gpu(mock=False)
def test_another_thread_may_pin_memory_during_the_recording():
    def pin(loop):
        # Ever larger, so that none comes from torch's cache.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.empty, 2 ** (20 + loop.calls), dtype=torch.uint8, pin_memory=True).result()

    assert assert_as_eager(lambda loop: loop.run(7), extra=pin) == 5


@pytest.mark.gpu
def test_other_numbers_and_accumulated_gradients_give_the_eager_results():
    def program(loop):
        results = []
        for _ in range(2):
            results += loop.run(6, weight=2.0) + loop.run(6, clears=False, updates=False)
        return results

    assert assert_as_eager(program) == 9


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_a_step_that_draws_on_the_host_is_never_recorded(draw):
    loop = Loop(True, extra=lambda _: draw())
    with pytest.warns(InputWarning, match="random numbers on the CPU"):
        loop.run(7)
    assert loop.calls == 7


@pytest.mark.gpu
def test_a_step_that_never_repeats_says_so(monkeypatch):
    monkeypatch.setattr("dcasefast.training.own_step._MOST_UNRECORDED_CALLS", 5)
    loop = Loop(True)
    with pytest.warns(InputWarning, match="keep differing"):
        for weight in range(5):
            loop.run(1, weight=weight)


@pytest.mark.gpu
def test_it_refuses_what_a_graph_would_get_wrong():
    with pytest.raises(InputError, match="call the scheduler after it"):
        Loop(True, extra=lambda loop: loop.schedule.step()).run(5)
    loop = Loop(True)
    with pytest.raises(InputError, match="got ndarray"):
        loop.step(np.ones((5, 4)))
    with pytest.raises(InputError, match="no gradient"):
        loop.step(torch.ones(5, 4, requires_grad=True))
    with pytest.raises(InputError, match="fused=True"):
        dcasefast.graphed(print, torch.optim.Adam(loop.model.parameters()))()
