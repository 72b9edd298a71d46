"""Uses a fused model and its float64 original in the same way, and compares all that comes of it."""

import copy
import random

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from dcasefast.nn import fuse
from dcasefast.ops.backend import kernels_for
from tests.support.conv_reference import batch_norm


def launches(device="cpu"):
    return sum(kernels_for(torch.device(device)).launch_counts().values())


def block(channels=8, outputs=8, size=3, **options):
    conv = nn.Conv2d(channels, outputs, size, **{"padding": size // 2, "bias": False} | options)
    return nn.Sequential(conv, batch_norm(outputs), nn.ReLU())


def weighted_sum(out):
    return (out * torch.arange(out.numel(), device=out.device).view(out.shape).sin().to(out)).sum()


def step(model, x):
    out = model(x)
    weighted_sum(out).backward()
    return out


def _outcome(model, x, use):
    random.seed(0), torch.manual_seed(1)
    x = x.detach().requires_grad_()
    result = use(model, x)
    found = [result, x.grad, [one.grad for one in model.parameters()], dict(model.state_dict())]
    return tree_map_only(torch.Tensor, lambda one: one.detach().cpu().double(), found)


def assert_equals_stock(stock, x, use=step, prepare=lambda model: fuse(model, verbose=False)):
    """Compares the result, gradients and state after use(model, x). Returns whether our kernels ran."""
    fused = prepare(copy.deepcopy(stock))
    expected = _outcome(copy.deepcopy(stock).double(), x.double(), use)
    before = launches(x.device)
    torch.testing.assert_close(_outcome(fused, x, use), expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    return launches(x.device) > before
