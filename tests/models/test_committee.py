"""The compact models and their trios."""

import numpy as np
import pytest
import torch

from dcasefast import create_model
from dcasefast.models.compact import COMPACT_MODELS
from tests.support.tiny_runs import thin_models


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("head", "frames_per_step"), [("clip", None), ("frame", None), ("frame", 2)])
@torch.no_grad()
def test_a_trio_gives_the_mean_of_its_members_logits(monkeypatch, head, frames_per_step):
    thin_models(monkeypatch)
    trio = create_model("compact-trio", 4, head=head, frames_per_step=frames_per_step).eval()
    features, lengths = torch.randn(2, 1, 70, 32), torch.tensor([70, 30])
    own = [member(features, lengths) for member in trio.learners()]
    found = trio(features, lengths)
    assert len(own) == 3 and not torch.allclose(own[0].frame_logits, own[1].frame_logits)
    torch.testing.assert_close(found.frame_logits, sum(one.frame_logits for one in own) / 3)
    if head == "clip":
        torch.testing.assert_close(found.clip_logits, sum(one.clip_logits for one in own) / 3)
    assert trio.embed(features).shape[2] == trio.step_width == 3 * 32


@pytest.mark.parametrize("head", ["clip", "frame"])
def test_the_kernels_give_the_stock_layers_results_and_gradients(head):
    ours, stock = (create_model("compact", 3, head=head, fused=fused).train() for fused in (True, False))
    stock.load_state_dict(ours.state_dict())
    features = torch.randn(3, 1, 64, 32)
    logits = ours(features).frame_logits, stock.double()(features.double()).frame_logits
    torch.testing.assert_close(logits[0].double(), logits[1], rtol=0, atol=1e-4)
    for one in logits:
        one.square().mean().backward()
    for found, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() < 1e-3 * expected.grad.norm()


@pytest.mark.parametrize("name", COMPACT_MODELS)
@pytest.mark.parametrize("head", ["clip", "frame"])
def test_a_step_depends_on_no_frame_beyond_the_stated_context(monkeypatch, name, head):
    thin_models(monkeypatch)
    model = create_model(name, 3, head=head, fused=False).eval()
    size, step = model.frames_per_step, 10
    features = torch.randn(8, 1, 21 * size, 16, requires_grad=True)
    model.embed(features)[:, step].sum().backward()
    reached = np.flatnonzero(features.grad.abs().sum((0, 1, 3)))
    farthest = max(step * size - reached[0], reached[-1] + 1 - (step + 1) * size)
    assert model.context_frames - size < farthest <= model.context_frames
