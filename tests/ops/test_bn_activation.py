import copy
import math

import pytest
import torch
from torch import nn

from dcasefast.ops.backend import runs_cuda_source
from dcasefast.ops.bn_activation import bn_activation, bn_activation_plain
from tests.support.conv_reference import batch_norm

ACTIVATIONS = [("ReLU6", 0.0), ("LeakyReLU", 0.1), ("Hardswish", 0.0), ("SiLU", 0.0), ("GELU", 0.0)]


def results(function, y, bn, activation, bias):
    y, bias = y.detach().requires_grad_(), bias.detach().requires_grad_()
    out = function(y, bn, activation, bias)
    weights = (torch.arange(out.numel()) % 7 - 3).view(out.shape).to(out)
    gradients = torch.autograd.grad(out, [y, bn.weight, bn.bias, bias], weights)
    found = out, gradients[0], torch.cat(gradients[1:]), bn.running_mean, bn.running_var
    return [one.detach().cpu().double() for one in found]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation[0])
def test_values_and_gradients_match_float64(backend, activation):
    torch.manual_seed(0)
    cases = [(36, True, torch.float32, 1e-5), (19, False, torch.float32, 1e-5)]
    if runs_cuda_source(backend.device):
        cases += [(36, True, torch.float16, 3e-3), (19, True, torch.bfloat16, 2e-2)]
    for channels, training, dtype, tolerance in cases:
        bn, y, bias = (
            batch_norm(channels).train(training),
            torch.randn(2, channels, 5, 7),
            torch.randn(channels),
        )
        bn.weight.data *= 3
        y = y.to(dtype)
        exact = results(
            bn_activation_plain, y.double(), copy.deepcopy(bn).double(), activation, bias.double()
        )
        with backend.launches("bn_activation"):
            device = backend.device
            found = results(bn_activation, y.to(device), bn.to(device), activation, bias.to(device))
        for ours, truth in zip(found, exact, strict=True):
            assert (ours - truth).norm() <= tolerance * truth.norm()


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation[0])
def test_each_value_and_slope_is_torchs(backend, activation):
    ends = torch.tensor([-1e9, -200, -3, 0, 3, 6, 200, 1e9, math.nan])
    y = torch.cat([torch.linspace(-12, 12, 501), ends]).view(1, 1, 1, -1).to(backend.device).requires_grad_()
    # The variance and eps add up to exactly one.
    bn = nn.BatchNorm2d(1, eps=0.5).eval().to(backend.device)
    bn.running_var.fill_(0.5)
    found, expected = (function(y, bn, activation) for function in (bn_activation, bn_activation_plain))
    torch.testing.assert_close(found, expected, rtol=2e-6, atol=2e-6, equal_nan=True)
    slopes = (torch.autograd.grad(out.sum(), y)[0][..., :-1] for out in (found, expected))
    torch.testing.assert_close(*slopes, rtol=2e-6, atol=2e-6)


def test_the_operator_passes_opcheck():
    y, (mean, weight, bias) = torch.randn(2, 5, 3, 3, requires_grad=True), torch.randn(3, 5)
    inputs = y, mean, torch.ones(5), weight.requires_grad_(), bias, 1e-5, False, "SiLU", 0.0, None
    torch.library.opcheck(torch.ops.dcasefast.bn_activation.default, inputs)
