import os

import numpy as np
import pytest
import torch

import dcasefast
from dcasefast import InputError
from dcasefast.cli import main
from dcasefast.inference.streaming import scoring
from dcasefast.models.panns_import import read_class_names
from tests.support.panns_checkpoints import published_outputs, random_weights, save_checkpoint
from tests.support.tiny_runs import THINNING, thin_models
from tests.support.tones import write_tones

CLASS_FILE = 'index,mid,display_name\n0,/m/0,"Speech"\n2,/m/2,"High"\n1,/m/1,"Child speech, kid speaking"\n'


@pytest.fixture
def thin(monkeypatch):
    thin_models(monkeypatch)


def checkpoint(folder, kind, rate=32000, classes=3, name=None):
    weights = random_weights(kind, classes, rate, THINNING)
    return weights, save_checkpoint(folder / (name or f"{kind}_mAP=0.431.pth"), weights)


def bursts(seconds, rate):
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(0).standard_normal(len(time))
    return (noise * 0.2 * np.sin(2.3 * time) ** 8 + 0.1 * np.sin(900 * time**2) + noise / 1000).astype("f")


@pytest.mark.parametrize(
    ("name", "published"),
    [("cnn6", 4_837_455), ("cnn10", 5_219_279), ("cnn14", 80_753_615), ("cnn14-decision", 80_753_615)],
)
def test_the_sizes_are_the_published_ones(name, published):
    with torch.device("meta"):
        model = dcasefast.create_model(f"panns-{name}", 527)
    assert sum(parameter.numel() for parameter in model.parameters()) + 2 * 64 == published  # with bn0


@pytest.mark.parametrize(
    ("kind", "rate", "seconds"),
    [("Cnn6", 32000, 1.3), ("Cnn10", 8000, 2), ("Cnn14", 16000, 10), ("Cnn14_DecisionLevelMax", 32000, 3)],
)
def test_a_checkpoint_gives_the_published_outputs(thin, tmp_path, kind, rate, seconds):
    weights, path = checkpoint(tmp_path, kind, rate, classes=20)
    wave = bursts(seconds, rate)
    clip, other = published_outputs(kind, weights, wave, rate)
    assert np.ptp(clip) > 0.3
    run = dcasefast.import_panns(path, tmp_path / "run")
    for fused in (False, True):
        predictor = dcasefast.load_model(run, device="cpu", fused=fused)
        np.testing.assert_allclose(predictor.predict(wave, sample_rate=rate).scores[0], clip, atol=2e-5)
    if other.ndim == 1:
        np.testing.assert_allclose(predictor.embed(wave, sample_rate=rate).vectors[0], other, atol=1e-4)
    else:
        features = dcasefast.logmel(wave, **predictor.front_end.to_dict())[:, None]
        np.testing.assert_allclose(predictor.score([features])[0].steps, other, atol=2e-5)


@pytest.mark.parametrize("name", ["panns-cnn10", "panns-cnn14-decision"])
def test_a_long_recording_in_pieces_gives_the_steps_of_the_whole(thin, tmp_path, monkeypatch, name):
    monkeypatch.setitem(scoring._BATCH_FRAMES, "cpu", 256)
    _, path = checkpoint(tmp_path, "Cnn10" if "10" in name else "Cnn14", 8000)
    (run,) = dcasefast.load_model(
        dcasefast.import_panns(path, tmp_path / "run", model=name), device="cpu"
    ).runs
    features = dcasefast.logmel(bursts(10, 8000), **run.front_end.to_dict())[:, None]
    with torch.no_grad():
        clip, frames = run.model(torch.from_numpy((features - run.mean) / run.std).transpose(0, 1)[None])
    expected = frames[0, :: run.model.frames_per_step].minimum(clip).sigmoid()
    np.testing.assert_allclose(scoring.score_features(run, [features])[0].steps, expected, atol=1e-5)


def test_the_commands_import_predict_embed_and_fine_tune(thin, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    _, path = checkpoint(tmp_path, "Cnn14", 16000, name="Cnn14_16k_mAP=0.438.pth")
    (tmp_path / "names.csv").write_text(CLASS_FILE)
    write_tones(tmp_path)
    for line in (
        f"import-panns {path.name} --classes names.csv --out panns",
        "predict panns audio --out found",
        "embed panns audio --out vectors.npz",
        "train audio --labels labels.csv --init panns --steps 2 --batch-size 4 --crop-seconds 1 --out tuned",
    ):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(line.split())
    assert "panns-cnn14 with 3 classes, at 16000 Hz with hop 160" in capsys.readouterr().out
    header = (tmp_path / "found" / "scores.csv").read_text().splitlines()[0]
    assert header == 'filename,Speech,"Child speech, kid speaking",High'
    assert np.load("vectors.npz")["vectors"].shape == (18, 2048 // THINNING)
    before, after = (dcasefast.load_model(run, device="cpu").runs[0] for run in ("panns", "tuned"))
    assert after.front_end == before.front_end and after.classes == ["high", "low", "middle"]
    torch.testing.assert_close(after.model.fc.weight[0], before.model.fc.weight[2], atol=1e-3, rtol=0)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_code_is_never_run(tmp_path):
    for extra in (Payload(tmp_path / "made"), np.array([Payload(tmp_path / "made")])):
        torch.save({"model": {"a": torch.zeros(1)}, "sampler": extra}, tmp_path / "model.pth")
        with pytest.raises(InputError, match="more than tensors"):
            dcasefast.import_panns(tmp_path / "model.pth", tmp_path / "run")
    assert os.listdir(tmp_path) == ["model.pth"]


def test_what_does_not_fit_is_named(thin, tmp_path):
    weights, path = checkpoint(tmp_path, "Cnn14", 8000, classes=4, name="renamed.pth")
    (tmp_path / "names.csv").write_text(CLASS_FILE)
    for options, cause in (
        ({}, "same keys"),
        ({"model": "Cnn10"}, "is not a panns-cnn10: fc1.weight"),
        ({"model": "cnn14", "fmax": 3000}, "other mel filters"),
        ({"model": "cnn14", "classes": tmp_path / "names.csv"}, "names 3 classes"),
    ):
        with pytest.raises(InputError, match=cause):
            dcasefast.import_panns(path, tmp_path / "run", **options)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        dcasefast.import_panns(path, tmp_path / "run")
    save_checkpoint(path, weights | {"att_block.att.weight": torch.zeros(1)})
    with pytest.raises(InputError, match="att_block"):
        dcasefast.import_panns(path, tmp_path / "run", model="cnn14")
    with pytest.raises(InputError, match="holds other files"):
        dcasefast.import_panns(path, tmp_path)
    assert not (tmp_path / "run").exists()


def test_the_class_file_may_be_saved_in_another_way_but_not_lack_a_row(tmp_path):
    path = tmp_path / "names.csv"
    path.write_text("Classes\n\nIndex;MID;Display name\r\n1,0;/m/1;b, c\r\n;;\r\n0;/m/0;a\r\n", "utf-8-sig")
    assert read_class_names(path) == ["a", "b, c"]
    path.write_text(CLASS_FILE.replace("2,/m", "3,/m"))
    with pytest.raises(InputError, match="line 3"):
        read_class_names(path)
