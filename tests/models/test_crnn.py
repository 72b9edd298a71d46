import copy
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dcasefast import InputError, create_model
from dcasefast.models.crnn import attention_pool
from dcasefast.models.run import load_run, save_run
from dcasefast.models.trunks import _drop_half
from dcasefast.training.plan import plan_of
from dcasefast.training.recipe import Recipe
from dcasefast.training.setup import new_run, seeded_model

# Steps in 240 frames, and the trunk's parameters: timm's counts less their 1000-class layer.
LAYOUTS = {
    "crnn-resnet50": (120, 25_557_032 - 2_049_000),
    "crnn-resnet50-fine": (240, 25_557_032 - 2_049_000),
    "crnn-xception": (120, 22_855_952 - 2_049_000),
    "crnn-xception-fine": (240, 22_855_952 - 2_049_000),
    "resnext101": (7, 44_177_704 - 2_049_000),
    "crnn-cnn9-avg": (30, 4_686_144 + 2 * 64 * 9),
}
BACKBONES = ["crnn-resnet50", "crnn-xception", "resnext101"]


def seeded(name, classes=3, **options):
    if "res" in name or "xception" in name:
        pytest.importorskip("timm")
    torch.manual_seed(0)
    return create_model(name, classes, in_channels=3, **options)


@pytest.mark.parametrize("name", LAYOUTS)
def test_sizes_are_the_published_ones(name):
    steps, parameters = LAYOUTS[name]
    with torch.device("meta"):
        model = seeded(name, fused=False)
        for frames, expected in ((240, steps), (257, 257 // model.frames_per_step)):
            assert model.trunk(torch.empty(2, 3, frames, 64)).shape[:3] == (2, model.trunk.width, expected)
    assert sum(parameter.numel() for parameter in model.trunk.parameters()) == parameters


def test_the_desed_model_has_the_baselines_size():
    model = create_model("crnn-desed", 10).eval()
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_112_420
    assert model.embed(torch.randn(1, 1, 626, 128)).shape == (1, 156, 256)


def test_the_crnn_computes_what_the_paper_describes():
    model, features = seeded("crnn-small"), torch.randn(2, 3, 21, 40)
    exact = copy.deepcopy(model).double()
    states = exact.gru(exact.trunk(features.double()).mean(3).transpose(1, 2))[0]
    gated = torch.tanh(exact.gate_tanh(states)) * torch.sigmoid(exact.gate_sigmoid(states))
    scores, weights = exact.fc(gated).sigmoid(), exact.attention(gated).softmax(2).clamp(min=1e-7)
    expected = (scores * weights).sum(1) / weights.sum(1), scores.repeat_interleave(2, 1)
    torch.testing.assert_close(
        [logits.sigmoid().double() for logits in model(features)], list(expected), rtol=0, atol=1e-6
    )


def test_attention_is_exact_where_probabilities_round_to_zero_or_one():
    logits = torch.tensor([200.0, -200.0, 0.5]).expand(1, 6, 3).clone().requires_grad_()
    attention = (300 * torch.randn(1, 6, 3)).requires_grad_()
    pooled = attention_pool(logits, attention)
    torch.testing.assert_close(pooled, logits[:, 0])
    F.binary_cross_entropy_with_logits(pooled, torch.tensor([[0.0, 1, 1]]), reduction="sum").backward()
    torch.testing.assert_close(logits.grad.sum(1)[0, :2], torch.tensor([1.0, -1]))
    assert attention.grad.isfinite().all()


@pytest.mark.parametrize("head", ["clip", "frame"])
def test_padding_stays_out_of_pooling(head):
    model, features = seeded("crnn-small", head=head).eval(), torch.randn(3, 3, 20, 16)
    pooled, steps = model(features, torch.tensor([20, 7, 0])).clip_logits, model.embed(features)
    expected = [model.clip_logits(steps[row, :count]) for row, count in enumerate((10, 4, 1))]
    torch.testing.assert_close(pooled, torch.stack(expected))
    pooled.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_head_stays_in_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        outputs = seeded("crnn-small")(torch.randn(2, 3, 8, 16))
    assert {logits.dtype for logits in outputs} == {torch.float32}


def test_dropout_drops_half_and_keeps_the_mean():
    kept = _drop_half(torch.ones(9999, 8)[:, :7])
    assert kept.unique().tolist() == [0, 2] and (kept.mean(0) - 1).abs().max() < 0.05


def assert_agrees_with_float64(model, stock, features, tolerance):
    lengths = torch.tensor([features.shape[2], 5])
    results = []
    for each, inputs in ((model, features), (stock.double(), features.double())):
        outputs = each(inputs, lengths)
        (outputs.clip_logits.square().sum() + outputs.frame_logits.square().mean()).backward()
        results.append(outputs)
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-3, atol=1e-3)
    pairs = [(a.grad, b.grad) for a, b in zip(model.parameters(), stock.parameters(), strict=True)]
    floor = 1e-4 * max(truth.norm() for _, truth in pairs)  # batch norm cancels some gradients altogether
    assert max((ours - truth).norm() / (truth.norm() + floor) for ours, truth in pairs) < tolerance


@pytest.mark.parametrize("name", ["crnn-small", "crnn-small-fine", "crnn-cnn5-max", "crnn-desed"])
def test_fused_and_stock_models_agree(name):
    model, stock = seeded(name), seeded(name, fused=False)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    training = name != "crnn-desed"  # dropout
    assert_agrees_with_float64(model.train(training), stock.train(training), torch.randn(2, 3, 17, 24), 1e-2)


@pytest.mark.parametrize("name", BACKBONES)
def test_a_full_size_backbone_has_the_right_gradients_and_learns(name):
    model = seeded(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d) and not layer.weight.any():
            nn.init.constant_(layer.weight, 0.1)  # timm's zeros would hide each block's inner gradients
    with torch.device("meta"):
        stock = seeded(name, fused=False)
    stock.to_empty(device="cpu").load_state_dict(model.state_dict())
    features = torch.randn(2, 3, 64 if name == "resnext101" else 8, 64)
    assert_agrees_with_float64(model, stock, features, 0.03)  # ReLUs flip by rounding

    targets, losses = torch.eye(3)[:2], []
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(5):
        optimiser.zero_grad()
        losses.append(F.binary_cross_entropy_with_logits(model(features).clip_logits, targets))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.6 * losses[0]


def test_imagenet_weights_start_a_backbone_and_a_saved_run_needs_no_download(tmp_path, monkeypatch):
    timm = pytest.importorskip("timm")
    recipe = plan_of(Recipe(model="crnn-resnet50", imagenet=True, objective="tag", steps=1))
    try:
        model = seeded_model(recipe, "tag", 2).eval()
    except InputError as error:
        pytest.skip(str(error))
    published = timm.models.load_state_dict_from_hf("timm/resnet50.a1_in1k")
    torch.testing.assert_close(model.trunk.net.layer4[2].conv3.weight, published["layer4.2.conv3.weight"])
    torch.testing.assert_close(model.trunk.net.conv1.weight, published["conv1.weight"].sum(1, keepdim=True))

    scaler = np.zeros((1, 64), np.float32), np.ones((1, 64), np.float32)
    save_run(new_run(model, recipe, ["a", "b"], 8, scaler), tmp_path)

    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", offline)
    features = torch.randn(1, 1, 8, 64)
    torch.testing.assert_close(load_run(tmp_path).model(features), model(features), rtol=0, atol=0)
    with pytest.raises(InputError, match=r"resnet50\.a1_in1k cannot be downloaded: no network"):
        seeded_model(recipe, "tag", 2)


def test_a_backbone_without_timm_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"dcasefast\[backbones\]"):
        create_model("crnn-xception", 2)


@pytest.mark.parametrize(
    ("options", "cause"), [({"imagenet": True}, "no imagenet"), ({"head": "doa"}, "head")]
)
def test_what_a_model_lacks_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        create_model("crnn-small", 2, **options)
