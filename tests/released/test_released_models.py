"""fused.pt is a small model that version 0.2.1 fused, and torch.save pickled whole."""

from pathlib import Path

import torch
from torch import nn

from tests.support.beside_stock import launches


def test_a_pickled_fused_model_loads_and_is_still_fused():
    model = torch.load(Path(__file__).parent / "0.2.1" / "fused.pt", weights_only=False).eval()
    x, before = torch.randn(2, 1, 6, 5), launches()
    torch.testing.assert_close(model(x), nn.Sequential(*model)(x))
    assert launches() > before
