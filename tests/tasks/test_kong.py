"""Checkpoints in the layout of Kong's code, scored by a forward pass written from its description."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dcasefast
from dcasefast import InputError
from dcasefast.cli import main
from dcasefast.tasks import load_recipe
from dcasefast.tasks.kong import import_kong
from tests.support import dcase_layouts as layouts

h5py = pytest.importorskip("h5py")
MEAN, STD = np.linspace(-40, -20, 64, dtype="f"), np.linspace(8, 12, 64, dtype="f")


def write_files(folder, channels=1, heads=("fc",), classes=10):
    """CNN5's weights, as PyTorch 1.0 saved them, and a scaler."""
    torch.manual_seed(0)
    weights = {}
    for block, width in enumerate((64, 128, 256, 512), 1):
        weights[f"conv{block}.weight"] = torch.randn(width, channels, 5, 5) * (2 / 25 / channels) ** 0.5
        for name, least in (("weight", 0.8), ("bias", -0.1), ("running_mean", -0.1), ("running_var", 0.8)):
            weights[f"bn{block}.{name}"] = least + 0.2 * torch.rand(width)
        weights[f"bn{block}.num_batches_tracked"], channels = torch.tensor(5000), width
    for head in heads:
        weights |= {f"{head}.weight": torch.randn(classes, 512) / 20, f"{head}.bias": torch.randn(classes)}
    checkpoint = {"iteration": 5000, "model": weights, "optimizer": {"state": {}, "param_groups": []}}
    torch.save(checkpoint, folder / "5000_iterations.pth", _use_new_zipfile_serialization=False)
    with h5py.File(folder / "scaler.h5", "w") as file:
        file["mean"], file["std"] = MEAN, STD
    return weights, folder / "5000_iterations.pth", folder / "scaler.h5"


def kongs_steps(weights, wave, frames):
    x = torch.from_numpy((dcasefast.logmel(wave, 32000, preset="kong")[None, :, :frames] - MEAN) / STD)
    for block in range(1, 5):
        norm = [weights[f"bn{block}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        x = F.batch_norm(F.conv2d(x, weights[f"conv{block}.weight"], padding=2), *norm).relu()
        x = F.avg_pool2d(x, 2) if block < 4 else x
    return x[0].mean(2).T


def test_a_scene_checkpoint_scores_as_kongs_model_does(tmp_path):
    weights, checkpoint, scaler = write_files(tmp_path)
    options = {"scaler": scaler, "recipe": "dcase2019-task1a", "model": "cnn5-avg", "out": tmp_path / "run"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    with pytest.raises(SystemExit, match="0"):
        main(["import-kong", str(checkpoint), *flags, "--set", "crop_seconds=1"])
    wave = np.random.default_rng(0).normal(0, 0.1, (1, 32000)).astype("f")
    found = dcasefast.load_model(tmp_path / "run").predict(wave, sample_rate=32000)
    logits = F.linear(kongs_steps(weights, wave, 64).amax(0), weights["fc.weight"], weights["fc.bias"])
    np.testing.assert_allclose(found.scores[0], logits.softmax(0), atol=2e-3)
    assert found.classes[:3] == ["airport", "shopping_mall", "metro_station"]


def test_a_localisation_checkpoint_keeps_its_three_heads_and_is_scored(tmp_path):
    weights, *files = write_files(tmp_path, 4, ("event_fc", "elevation_fc", "azimuth_fc"), 11)
    recipe = load_recipe("dcase2019-task3", model="cnn5-avg", crop_seconds=0.25, fold=2)
    root = layouts.seld(tmp_path / "data", 1)
    (root / "foa_eval/split0_1.wav").unlink()
    result = import_kong(*files, recipe, tmp_path / "run", root=root)
    assert [path.name for path in result.submissions["development"].iterdir()] == ["split2_ir0_ov1_1.csv"]
    wave = np.random.default_rng(0).normal(0, 0.1, (4, 8000)).astype("f")
    features = dcasefast.logmel(wave, 32000, preset="kong").swapaxes(0, 1)
    (scores,) = dcasefast.load_model(result).score([features])
    for index, head in enumerate(("azimuth_fc", "elevation_fc")):
        angles = F.linear(kongs_steps(weights, wave, 17), weights[f"{head}.weight"], weights[f"{head}.bias"])
        np.testing.assert_allclose(scores.angles[:, index], angles, atol=1e-2)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_other_files_are_refused_and_no_code_runs(tmp_path):
    _, checkpoint, scaler = write_files(tmp_path)
    torch.save({"model": Touches(tmp_path / "ran")}, tmp_path / "code.pth")
    torch.save([1], tmp_path / "list.pth")
    for files, task, model, cause in (
        ((tmp_path / "code.pth", scaler), "1a", "cnn5-avg", "more than tensors"),
        ((tmp_path / "list.pth", scaler), "1a", "cnn5-avg", "no weights under 'model'"),
        ((scaler, checkpoint), "1a", "cnn5-avg", "damaged"),
        ((checkpoint, checkpoint), "1a", "cnn5-avg", "not an HDF5 file"),
        ((checkpoint, scaler), "1a", "cnn9-avg", "not a cnn9-avg.*conv_block1.conv1.weight is absent"),
        ((checkpoint, scaler), "5", "cnn5-avg", "with root"),
    ):
        with pytest.raises(InputError, match=cause):
            import_kong(*files, load_recipe(f"dcase2019-task{task}", model=model), tmp_path / "run")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "run").exists()
    with pytest.raises(InputError, match="holds other files"):
        import_kong(checkpoint, scaler, load_recipe("dcase2019-task1a", model="cnn5-avg"), tmp_path)
