import copy
import random

import pytest
import torch
from torch import nn

from dcasefast.ops.backend import runs_cuda_source
from dcasefast.ops.conv.conv_matmul import conv_matmul, linear


@pytest.fixture
def cpu_backend(backend):
    if runs_cuda_source(backend.device):
        pytest.skip("a CPU kernel")
    return backend


def check(conv, shape, learns=(True, True)):
    x = torch.randn(shape).requires_grad_(learns[0])
    conv.weight.requires_grad_(learns[1])
    exact, exact_x = copy.deepcopy(conv).double(), x.detach().double().requires_grad_(learns[0])
    found, expected = conv_matmul(x, conv), exact(exact_x)
    grad = torch.randn(found.shape)
    found.backward(grad)
    expected.backward(grad.double())
    for ours, truth in ((found, expected), (x.grad, exact_x.grad), (conv.weight.grad, exact.weight.grad)):
        assert (ours is None) == (truth is None)
        if truth is not None:
            assert ours.shape == truth.shape and (ours - truth).norm() <= 1e-6 * truth.norm()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("shape", "outputs", "size", "stride", "padding"),
    [
        ((2, 300, 25, 9), 290, 1, 1, 0),  # past a block along every axis
        ((3, 40, 61, 9), 33, 1, 1, 0),  # threads share the pixels of the filters' gradient
        ((2, 64, 30, 4), 128, 3, (1, 2), 1),
        ((1, 33, 9, 1), 35, 3, 2, 1),  # taps that only ever see padding
    ],
)
def test_values_and_gradients_match_float64(cpu_backend, threads, shape, outputs, size, stride, padding):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with cpu_backend.launches("conv_matmul_forward", "conv_matmul_backward"):
            check(nn.Conv2d(shape[1], outputs, size, stride, padding, bias=False), shape)
    finally:
        torch.set_num_threads(before)


def test_any_geometry(cpu_backend):
    draw = random.Random(0)
    for learns in [(True, True), (True, False), (False, True)] * 12:
        size, stride, padding = ([draw.randint(low, 3) for _ in "hw"] for low in (1, 1, 0))
        conv = nn.Conv2d(draw.randint(1, 70), draw.randint(1, 70), size, stride, padding, bias=False)
        check(conv, (draw.randint(1, 3), conv.in_channels, draw.randint(3, 9), draw.randint(3, 9)), learns)


def test_linear_matches_float64(cpu_backend):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 50, 21), (37, 21), (37,))]
    exact = [one.detach().double().requires_grad_() for one in inputs]
    with cpu_backend.launches("conv_matmul_forward"):
        found, expected = linear(*inputs), nn.functional.linear(*exact)
    gradients = [
        torch.autograd.grad(out.square().sum(), by) for out, by in ((found, inputs), (expected, exact))
    ]
    for ours, truth in zip((found, *gradients[0]), (expected, *gradients[1]), strict=True):
        assert (ours - truth).norm() <= 1e-6 * truth.norm()


def test_the_operator_passes_opcheck():
    inputs = torch.randn(2, 32, 5, 4, requires_grad=True), torch.randn(40, 32, 3, 3, requires_grad=True)
    torch.library.opcheck(torch.ops.dcasefast.conv_matmul.default, (*inputs, 1, 2, 1, 1))
