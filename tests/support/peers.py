"""Compares a drop-in's tensors with its peer's."""

import torch


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_same(actual, expected, tolerance=5e-6):
    """`tolerance` is a share of the largest value."""
    limit = tolerance * float(expected.detach().abs().max())
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=limit)
