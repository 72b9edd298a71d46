"""Trunks of the user's own, and timm's."""

import json
import sys

import pytest
import torch
from torch import nn

import dcasefast
from dcasefast import InputError, create_model, register_model
from dcasefast.errors import UnknownModel
from dcasefast.models import registry
from dcasefast.models.run import load_run
from dcasefast.nn import fusion_report
from tests.support.tiny_runs import save_random_run


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))


def unit(before, after, kernel=3, stride=1, padding=1):
    return nn.Sequential(nn.Conv2d(before, after, kernel, stride, padding), nn.BatchNorm2d(after), nn.ReLU())


@pytest.mark.parametrize(
    ("stride", "kernel", "padding"), [(1, 3, 1), (2, 3, 1), (3, 9, 0), (5, 5, 0), (7, 7, 3), (2, 3, 5)]
)
@pytest.mark.parametrize("name", ["mine", "crnn-mine"])
def test_width_and_stride_are_found_however_the_trunk_pads(name, stride, kernel, padding):
    register_model("mine")(lambda in_channels: unit(in_channels, 6, kernel, (stride, 2), padding))
    model = create_model(name, 4, in_channels=2)
    assert (model.trunk.width, model.frames_per_step, model.training) == (6, stride, True)
    for frames in (2 * stride, 50, 53):
        clip, by_frame = model(torch.randn(2, 2, frames, 64))
        assert (clip.shape, by_frame.shape) == ((2, 4), (2, frames // stride * stride, 4))


@pytest.mark.parametrize(("kernel", "padding"), [(9, 0), (1, 0), (3, 5)])
def test_an_output_frame_lies_over_its_input_frames(kernel, padding):
    def centre_tap(in_channels):
        conv = nn.Conv2d(in_channels, 1, (kernel, 1), padding=(padding, 0), bias=False)
        nn.init.dirac_(conv.weight)
        return conv

    register_model("mine")(centre_tap)
    features = torch.randn(1, 1, 30, 64)
    torch.testing.assert_close(create_model("mine", 2).trunk(features), features)


def test_a_trunk_that_joins_scales_gets_whole_output_frames():
    class TwoScales(nn.Module):
        def forward(self, x):
            return nn.functional.avg_pool2d(x, 2) + x[:, :, ::2, ::2]

    register_model("mine")(lambda in_channels: TwoScales())
    assert create_model("mine", 2)(torch.randn(1, 1, 11, 64)).frame_logits.shape == (1, 10, 2)


def test_the_trunk_is_fused_and_measuring_leaves_its_statistics_alone():
    register_model("mine")(lambda in_channels: unit(in_channels, 16))
    models = []
    for fused in (True, False):
        torch.manual_seed(0)
        models.append(create_model("mine", 3, fused=fused))
    assert not models[0].trunk.net[1].num_batches_tracked
    features = torch.randn(2, 1, 16, 64)
    torch.testing.assert_close(models[0](features), models[1](features), rtol=1e-4, atol=1e-5)
    assert fusion_report(models[0]).routes
    assert type(models[1].trunk.net) is nn.Sequential


class Awkward(nn.Module):
    """It depends on the mel bands, ties weights, and holds tensors that its state dict lacks."""

    def __init__(self, in_channels, n_mels):
        super().__init__()
        self.register_buffer("tilt", torch.linspace(1, 2, n_mels), persistent=False)
        self.offset = torch.full((n_mels,), 0.5)
        self.first, self.second = nn.LazyConv2d(4, 3, 2, 1), unit(4, 4)
        self.again = self.second

    def forward(self, x):
        return self.again(self.second(self.first(x * self.tilt + self.offset)))


def test_a_run_gives_back_all_that_the_trunk_holds(tmp_path):
    register_model("awkward")(Awkward)
    save_random_run(tmp_path, "awkward")
    state = torch.get_rng_state()
    run = load_run(tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    net = run.model.trunk.net
    torch.testing.assert_close(net.tilt, torch.linspace(1, 2, run.front_end.n_mels))
    assert net.offset.mean() == 0.5
    assert net.again is net.second


def test_loading_says_what_to_import_and_imports_nothing(tmp_path, monkeypatch):
    module = tmp_path / "lab_trunks.py"
    module.write_text(
        "import dcasefast, torch\n"
        "dcasefast.register_model('lab')(lambda in_channels: torch.nn.Conv2d(in_channels, 4, 2, 2))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    __import__("lab_trunks")
    run = save_random_run(tmp_path / "run", "lab")
    del sys.modules["lab_trunks"], registry._MODELS["lab"]
    with pytest.raises(UnknownModel, match=r"needs the model 'lab'.* --import lab_trunks"):
        dcasefast.load_model(run)
    assert "lab_trunks" not in sys.modules

    from dcasefast.cli import app

    app(
        ["export", str(run), "--out", str(tmp_path / "m.onnx"), "--import", str(module)],
        standalone_mode=False,
    )
    del sys.modules["lab_trunks"]
    assert (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), "before any global pooling"),
        (nn.AdaptiveAvgPool2d(1), "no time stride"),
        (nn.AvgPool2d((128, 1)), "no time stride of up to 64"),
        (nn.Conv2d(3, 4, 3), r"fails on features of shape \(1, 1, 192, 64\)"),
        (nn.MaxPool2d(2, return_indices=True), "returns a tuple"),
        (None, "must return a torch.nn.Module"),
    ],
)
def test_what_is_not_a_trunk_is_refused(net, cause):
    register_model("mine")(lambda in_channels: net)
    with pytest.raises(InputError, match=cause):
        create_model("mine", 2)


@pytest.mark.parametrize(
    ("name", "build", "cause"),
    [
        ("cnn9-avg", unit, "dcasefast has a model called cnn9-avg"),
        ("small", unit, "called crnn-small"),
        ("timm/x", unit, "letters"),
        (unit, unit, "as in @register_model"),
        ("mine", nn.ReLU(), "not an instance"),
    ],
)
def test_bad_registrations_are_refused(name, build, cause):
    with pytest.raises(InputError, match=cause):
        register_model(name)(build)


@pytest.mark.parametrize(
    "name", ["timm/test_efficientnet", "crnn-timm/test_resnet.r160_in1k", "timm/efficientvit_b0"]
)
def test_timm_networks_save_and_load(tmp_path, name):
    pytest.importorskip("timm")
    run = load_run(save_random_run(tmp_path, name, min_frames=64, window_frames=64))
    assert run.model.frames_per_step == 32
    assert run.model(torch.randn(2, 1, 70, run.front_end.n_mels)).frame_logits.shape == (2, 64, 3)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("timm/resnet_18", "try resnet18"),
        ("timm/resnet18.nope", "resnet18.a1_in1k"),
        ("timm/local-dir:folder", "timm has no model"),
        ("timm/test_vit", "for any number of frames"),
    ],
)
def test_a_run_can_name_only_the_convolutional_networks_of_timm(tmp_path, name, cause):
    pytest.importorskip("timm")
    path = save_random_run(tmp_path) / "run.json"
    settings = json.loads(path.read_text())
    settings["model"]["name"] = name
    path.write_text(json.dumps(settings))
    with pytest.raises(InputError, match=cause):
        load_run(tmp_path)
