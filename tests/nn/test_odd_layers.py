"""Whatever is done to layers, or around them, a fused model gives what stock layers give."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as global_hooks
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dcasefast.nn import conv_unit, fuse
from tests.support.beside_stock import assert_equals_stock, block, step, weighted_sum
from tests.support.conv_reference import Bottleneck


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Unit(nn.Sequential):
    def forward(self, x):
        return conv_unit(x, self[0], self[1])


def as_unit(model):
    model.__class__ = Unit
    return model


def parameter(like, *shape):
    return nn.Parameter(torch.randn(shape).to(like) / 4)


def prune_channels(conv, bn):
    conv.weight = parameter(conv.weight, 5, *conv.weight.shape[1:])
    bn.weight = bn.bias = None
    bn.running_mean, bn.running_var = bn.running_mean[:5], bn.running_var[:5]


def forget_statistics(conv, bn):
    bn.running_mean = bn.running_var = None


def negate(owner, method):
    inner = getattr(owner, method)
    setattr(owner, method, lambda *args: -inner(*args))


class Negated(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            out = function(*args, **kwargs or {})
        return -out if function is F.conv2d else out


def subclass_the_weight(conv, bn):
    weight = conv.weight.detach().as_subclass(Negated)
    del conv.weight
    conv.weight = weight


EDITS = {
    "larger filters": lambda conv, bn: setattr(
        conv, "weight", parameter(bn.weight, 8, conv.in_channels, 5, 5)
    ),
    "1x1 filters": lambda conv, bn: setattr(conv, "weight", parameter(bn.weight, 8, conv.in_channels, 1, 1)),
    "oblong filters": lambda conv, bn: setattr(
        conv, "weight", parameter(bn.weight, 8, conv.in_channels, 3, 1)
    ),
    "stale sizes": lambda conv, bn: vars(conv).update(kernel_size=(1, 1), in_channels=2, out_channels=3),
    "fewer channels": prune_channels,
    "a new bias": lambda conv, bn: setattr(conv, "bias", parameter(bn.weight, 8)),
    "one stride": lambda conv, bn: setattr(conv, "stride", 2),
    "a list of paddings": lambda conv, bn: setattr(conv, "padding", [2, 0]),
    "valid padding": lambda conv, bn: vars(conv).update(padding="valid", stride=(2, 1)),
    "stale reflection": lambda conv, bn: vars(conv).update(padding_mode="reflect", padding=(3, 3)),
    "no counter": lambda conv, bn: setattr(bn, "num_batches_tracked", None),
    "a float counter": lambda conv, bn: setattr(bn, "num_batches_tracked", torch.zeros(1)),
    "no statistics": forget_statistics,
    "untracked": lambda conv, bn: setattr(bn, "track_running_stats", False),
    "no weight": lambda conv, bn: setattr(bn, "weight", None),
    "no bias": lambda conv, bn: setattr(bn, "bias", None),
    "stale affine": lambda conv, bn: setattr(bn, "affine", False),
    "cumulative": lambda conv, bn: setattr(bn, "momentum", None),
    "a tensor's momentum": lambda conv, bn: setattr(bn, "momentum", torch.tensor(0.5)),
    "strided weight": lambda conv, bn: setattr(bn.weight, "data", torch.rand(16).to(bn.weight)[::2]),
    "strided mean": lambda conv, bn: setattr(bn, "running_mean", bn.weight.new_ones(16)[::2]),
    "transposed filters": lambda conv, bn: setattr(conv.weight, "data", conv.weight.data.transpose(2, 3)),
    "frozen filters": lambda conv, bn: conv.requires_grad_(False),
    "its own forward": lambda conv, bn: negate(conv, "forward"),
    "its own _conv_forward": lambda conv, bn: negate(conv, "_conv_forward"),
    "the norm's own forward": lambda conv, bn: negate(bn, "forward"),
    "a hook that views": lambda conv, bn: bn.register_forward_pre_hook(
        lambda _, x: x[0].view(-1).view_as(x[0])
    ),
    "a backward hook": lambda conv, bn: conv.register_full_backward_hook(lambda _, grads, __: (-grads[0],)),
    "a gradient hook": lambda conv, bn: conv.weight.register_hook(torch.neg),
    "a parametrization": lambda conv, bn: parametrize.register_parametrization(conv, "weight", nn.Tanh()),
    "pruning": lambda conv, bn: prune.l1_unstructured(conv, "weight", 0.5),
    "a tensor subclass": subclass_the_weight,
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize(("channels", "size"), [(2, 3), (8, 3), (64, 1)])
def test_edited_layers(name, channels, size):
    def use(model, x):
        first = step(model, x)
        EDITS[name](model[0], model[1])
        return first, step(model, x), step(model.eval(), x)

    stock, x = block(channels, 8, size), torch.randn(2, channels, 6, 5)
    assert assert_equals_stock(stock, x, use)
    assert assert_equals_stock(stock, x, use, as_unit)


class NegatingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        return -out if function is F.conv2d else out


def under_a_global_hook(model, x):
    with global_hooks.register_module_forward_hook(lambda m, _, out: -out if type(m) is nn.Conv2d else None):
        return step(model, x)


def under_a_mode(model, x):
    with NegatingMode():
        return model(x)


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def patched(owner, name):
    def use(model, x):
        first, inner = model(x), getattr(owner, name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, lambda *args, **kwargs: -inner(*args, **kwargs))
            return first, step(model, x)

    return use


def called_functionally(model, x):
    state = {name: value * 2 for name, value in model.state_dict(keep_vars=True).items()}
    return step(lambda x: torch.func.functional_call(model, state, x), x), state


def in_inference_mode(model, x):
    with torch.inference_mode():
        return model(x).clone(), model.eval()(x).clone()


def with_a_nan(model, x):
    with torch.no_grad():
        x[0, 0, 0, 0] = torch.nan
        return model.eval()(x)[1], model(x)[0, :, 0, 0], model.train()(x)


def raises(use):
    def caught(model, x):
        with pytest.raises(Exception) as error:
            use(model, x)
        return error.type is ValueError

    return caught


USES = {
    "a global hook": under_a_global_hook,
    "a function mode": under_a_mode,
    "counted operations": counted,
    "a patched Conv2d": patched(nn.Conv2d, "forward"),
    "a patched batch norm": patched(F, "batch_norm"),
    "functional_call": called_functionally,
    "inference mode": in_inference_mode,
    "a subclass in": lambda model, x: model(x.as_subclass(Negated)),
    "a parameter in": lambda model, x: step(model, nn.Parameter(x.detach())),
    "an expanded input": lambda model, x: step(model, x[:1, :, :1].expand(x.shape) + x[..., :1]),
    "an empty batch": lambda model, x: (step(model, x[:0]), model.eval()(x[:0])),
    "one pixel": lambda model, x: step(model.eval(), x[:1, :, :1, :1]),
    "a NaN": with_a_nan,
    "one pixel in training": raises(lambda model, x: model(x[:1, :, :1, :1])),
    "no batch axis": raises(lambda model, x: model(x[0])),
    "too few channels": raises(lambda model, x: model(x[:, 1:])),
    "whole numbers": raises(lambda model, x: model(x.long())),
    "forward-mode": lambda model, x: torch.func.jvp(model.eval(), (x.detach(),), (x.detach(),)),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("channels", [2, 8])
def test_odd_uses(name, channels):
    stock, x = block(channels), torch.randn(2, channels, 6, 5)
    with warnings.catch_warnings(action="ignore"):  # torch.func.jvp loads TorchScript, which is deprecated
        assert_equals_stock(stock, x, USES[name])
        assert_equals_stock(stock, x, USES[name], as_unit)


def pooled(*blocks):
    return nn.Sequential(*blocks, nn.MaxPool2d(2))


# Between them, every kernel that has a backward pass of its own.
MODELS = {
    "first layer": lambda: (pooled(block(2, bias=True)), (2, 2, 4, 5)),
    "chain": lambda: (pooled(block(2), block()), (2, 2, 4, 5)),
    "no ReLU": lambda: (block(bias=True)[:2], (2, 8, 4, 5)),
    "residual": lambda: (Bottleneck(), (2, 16, 3, 4)),
    "small 1x1": lambda: (block(64, 64, 1), (2, 64, 2, 2)),
    "strided": lambda: (block(32, 32, 1, stride=(1, 2)), (2, 32, 16, 7)),
}


def model_and_input(name, backend):
    model, shape = MODELS[name]()
    return model.to(backend.device), torch.randn(shape, device=backend.device)


def gradient_penalty(model, x):
    (gradient,) = torch.autograd.grad(weighted_sum(model(x).square()), x, create_graph=True)
    gradient.square().mean().backward()
    return gradient


def jacobian(model, x):
    def run(x):
        return model(x).square().mean((0, 2, 3))[:2]

    out, rows = run(x), torch.eye(2).to(x)
    mapped = torch.vmap(lambda row: torch.autograd.grad(out, x, row, retain_graph=True))(rows)
    return torch.autograd.functional.jacobian(run, x, vectorize=True), mapped


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("use", [gradient_penalty, jacobian])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_differentiated_and_vectorised_backward_passes(backend, name, use):
    model, x = model_and_input(name, backend)
    for training in (True, False):
        assert assert_equals_stock(model.train(training), x, use)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_statistics_as_stock_layers_do(backend, name, reentrant):
    def use(model, x):
        return step(lambda x: checkpoint(model, x, use_reentrant=reentrant), x)

    assert assert_equals_stock(*model_and_input(name, backend), use)


@pytest.mark.parametrize("name", MODELS)
def test_training_between_an_evaluation_and_its_backward_pass(backend, name):
    """Stock layers would differentiate by the updated statistics, so the truth is the other order."""
    stock, x = model_and_input(name, backend)
    fused = fuse(copy.deepcopy(stock), verbose=False)
    pending = weighted_sum(fused.eval()(x)) + weighted_sum(fused.train()(x))
    pending.backward()
    step(stock.eval(), x), step(stock.train(), x)
    found, expected = ([one.grad for one in model.parameters()] for model in (fused, stock))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_saved_tensors_may_come_back_in_another_layout(backend, name):
    def use(model, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda one: one.detach().contiguous(), lambda one: one):
            return step(model, x)

    assert assert_equals_stock(*model_and_input(name, backend), use)


@pytest.mark.parametrize("channels", [2, 8])
def test_the_input_of_a_frozen_convolution_may_be_overwritten(channels):
    def use(model, x):
        model[0].requires_grad_(False)
        out = model(own := x.detach().clone())
        own.zero_()
        weighted_sum(out).backward()

    assert assert_equals_stock(block(channels), torch.randn(2, channels, 4, 4), use)


def test_a_batch_norm_that_stock_layers_have_just_used():
    assert assert_equals_stock(block(), torch.randn(2, 8, 4, 4), lambda model, x: step(model, model[1](x)))


@pytest.mark.parametrize("name", MODELS)
def test_autocast_gives_the_dtype_and_values_of_stock_layers(name):
    stock, shape = MODELS[name]()
    fused, x = fuse(copy.deepcopy(stock), verbose=False), torch.randn(shape)
    with torch.autocast("cpu"):
        torch.testing.assert_close(fused(x), stock(x), rtol=0.05, atol=0.1)
