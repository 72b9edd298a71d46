"""The depthwise and patch kernels, alone and in chains, beside stock layers in float64."""

import copy
import random

import pytest
import torch
from torch import nn

from dcasefast.ops.activations import NONE, RELU, activate_plain
from dcasefast.ops.batch_norm import pool_plain
from dcasefast.ops.conv.convolution import Excite, Stage
from dcasefast.ops.conv.stage_chain import excite_plain
from dcasefast.ops.conv.units import run_stages
from tests.support.conv_reference import batch_norm

pytestmark = pytest.mark.backends("cpu")
SILU, GELU = ("SiLU", 0.0), ("GELU", 0.0)


class Chain(nn.Module):
    def __init__(self, *stages, adds_input=False):
        super().__init__()
        self.stages, self.adds_input = stages, adds_input
        parts = [part for stage in stages for part in (*stage, *(stage.excite or ()))]
        self.layers = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))

    def forward(self, x):
        residual = x if self.adds_input else None
        if x.dtype == torch.float32:
            return run_stages(x, self.stages, residual)
        for stage in self.stages:
            x = stage.conv(x) if stage.bn is None else stage.bn(stage.conv(x))
            if stage is self.stages[-1] and self.adds_input:
                x = x + residual
            x = pool_plain(activate_plain(x, stage.activation), stage.pool)
            x = excite_plain(x, stage.excite) if stage.excite else x
        return x


def stage(inputs, outputs, size=1, stride=1, activation=SILU, excite=False, pool="none", **options):
    conv = nn.Conv2d(inputs, outputs, size, stride, **{"padding": size // 2, "bias": False} | options)
    gate = Excite(nn.Conv2d(outputs, 5, 1), SILU, nn.Conv2d(5, outputs, 1), ("Sigmoid", 0.0))
    return Stage(conv, batch_norm(outputs), pool, activation, gate if excite else None)


def inverted_residual(narrow, wide, size, stride=1, excite=True, activation=SILU, **options):
    return Chain(
        stage(narrow, wide, activation=activation),
        stage(wide, wide, size, stride, activation, excite, groups=wide, **options),
        stage(wide, narrow, activation=NONE),
        adds_input=stride == 1 and "padding" not in options,
    )


def check(model, shape, wants_x=True, tolerance=2e-5, second_derivative=False):
    """In training, in evaluation with gradients, and in inference."""
    given = torch.randn(shape)
    results = []
    for one in (model, copy.deepcopy(model).double()):
        x = given.to(one.layers[0].weight.dtype).detach().requires_grad_(wants_x)
        inputs, found = [value for value in (x, *one.parameters()) if value.requires_grad], []
        for training in (True, False):
            out = one.train(training)(x)
            weights = torch.arange(out.numel(), dtype=torch.float64).view(out.shape).square().sin().to(out)
            gradients = torch.autograd.grad(out, inputs, weights, create_graph=second_derivative)
            if second_derivative:
                total = sum(gradient.square().sum() for gradient in gradients)
                gradients = torch.autograd.grad(total, inputs, materialize_grads=True)
            # A gradient that a batch norm cancels is rounding error, so the parameters' count together.
            found += out, gradients[0], torch.cat([gradient.flatten() for gradient in gradients])
        with torch.no_grad():
            found += one(x), torch.cat([buffer.flatten() for buffer in one.buffers()])
        results.append(found)
    for index, (ours, truth) in enumerate(zip(*results, strict=True)):
        assert ours.shape == truth.shape and (ours - truth).norm() <= tolerance * truth.norm(), index


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("shape", "wide", "size", "stride"),
    [
        ((1, 24, 29, 27), 88, 3, 1),  # threads share an image, which is expanded in one piece
        ((2, 20, 19, 53), 40, 5, 2),  # rows longer than a piece
        ((5, 168, 4, 10), 300, 5, 1),  # filters that multiply the whole map at once
        ((7, 16, 9, 3), 150, 3, (1, 2)),
    ],
)
def test_inverted_residuals(backend, threads, shape, wide, size, stride):
    names = "depthwise_forward", "depthwise_backward", "conv_patches_forward", "conv_patches_backward"
    with backend.launches(*names, "squeeze_forward", "squeeze_backward", "excite_forward", "excite_backward"):
        check(inverted_residual(shape[1], wide, size, stride), shape)


def test_inference_stores_no_expanded_map(backend):
    before = backend.kernels.launch_counts().get("conv_patches_forward", 0)
    with torch.no_grad():
        inverted_residual(8, 48, 3).eval()(torch.randn(2, 8, 6, 6))
    assert backend.kernels.launch_counts()["conv_patches_forward"] == before + 1


def test_any_depthwise_geometry(backend):
    draw = random.Random(0)
    for _ in range(20):
        size, stride = draw.choice([3, 5]), (draw.randint(1, 2), draw.randint(1, 2))
        padding = draw.randint(0, size), draw.randint(0, size)
        sides = (draw.randint(max(size + 2 - 2 * pad, 1), 23) for pad in padding)
        model = inverted_residual(6, draw.randint(2, 70), size, stride, False, GELU, padding=padding)
        with backend.launches("depthwise_forward", "depthwise_backward"):
            check(model, (draw.randint(4, 5), 6, *sides))


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "stride", "groups"),
    [(1, 40, 7, 2, 1), (3, 17, 3, (1, 2), 1), (20, 9, 3, 2, 1), (24, 24, 3, 1, 6), (48, 60, 3, 2, 2)],
)
def test_first_layers_and_groups(backend, threads, inputs, outputs, size, stride, groups):
    for wants_x in (True, False):
        model = Chain(stage(inputs, outputs, size, stride, groups=groups, bias=wants_x))
        with backend.launches("conv_patches_forward", "conv_patches_backward"):
            check(model, (2, inputs, 37, 30), wants_x)


@pytest.mark.parametrize("activation", [NONE, RELU, ("ReLU6", 0.0), ("LeakyReLU", 0.2), ("Hardswish", 0.0)])
def test_activations_with_corners(backend, activation):
    model = inverted_residual(8, 20, 3, activation=activation)
    for one in model.stages:
        one.bn.weight.data *= 3
    check(model, (2, 8, 5, 6))


def test_stages_of_every_kind_in_a_row(backend):
    bare = Stage(nn.Conv2d(12, 12, 3, padding=1, groups=12, bias=False), None, "none", NONE)
    model = Chain(
        stage(2, 12, 3, 2, excite=True),
        bare,
        stage(12, 16, activation=RELU, pool="max"),
        stage(16, 16, 3, groups=4, excite=True),
        stage(16, 12),
        stage(12, 12, 3),
        bare,
        stage(12, 12, 3, dilation=2, activation=GELU, excite=True),
    )
    check(model, (3, 2, 25, 21), tolerance=1e-4)


@pytest.mark.parametrize("frozen", [(0,), (1, 2), (0, 1, 2, 3), (4, 5, 6, 7)])
def test_frozen_layers(frozen):
    model = inverted_residual(8, 24, 3)
    for index in frozen:
        model.layers[index].requires_grad_(False)
    check(model, (2, 8, 5, 6), wants_x=False)


def test_second_derivatives():
    check(inverted_residual(8, 24, 5, 2), (2, 8, 8, 7), tolerance=1e-4, second_derivative=True)


def test_a_large_mean_costs_no_precision():
    model = Chain(stage(20, 20, 3, groups=20, padding=0), stage(20, 8))
    x = torch.randn(2, 20, 30, 30) + 100
    torch.testing.assert_close(
        model(x).double(), copy.deepcopy(model).double()(x.double()), rtol=0, atol=2e-3
    )
