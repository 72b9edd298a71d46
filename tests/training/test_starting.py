import dataclasses

import numpy as np
import pytest
import soundfile
import torch

import dcasefast
from dcasefast import InputError, Recipe
from dcasefast.data.clips import ClipTable
from dcasefast.decoding.settings import Decoding
from dcasefast.models.run import Run, load_run, save_run
from dcasefast.training.plan import make_plan
from dcasefast.training.starting import Start
from tests.support.plans import data_of
from tests.support.tones import FRONT_END, RATE, tone, write_tones

CLASSES = ["High", "other", "low", "more"]


def random_run(name="cnn5-avg", window_frames=32, **options):
    torch.manual_seed(0)
    model = dcasefast.create_model(name, len(CLASSES), **options).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 100
    scaler = np.full((1, 8), -25, "f"), np.full((1, 8), 10, "f")
    return Run(name, model, FRONT_END, *scaler, CLASSES, False, 16, window_frames, Decoding.uniform(4))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    save_run(random_run("crnn-small"), folder)
    return folder


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("cnn5-avg", {}, {"head": "frame", "frames_per_step": 2}),
        ("cnn5-avg", {"frames_per_step": 4}, {"frames_per_step": 4}),
        ("cnn5-avg", {"head": "accdoa"}, {"head": "accdoa"}),
        ("crnn-small", {}, {}),
    ],
)
def test_the_classes_of_one_name_start_with_the_scores_that_they_had(name, old, new):
    run, model = random_run(name, **old), dcasefast.create_model(name, 3, **new).eval()
    fresh = model.fc.weight.clone()
    Start(None, run).copy_to(model, ["low", "new", "high"])
    features = torch.randn(2, 1, 16, 8)
    ours, theirs = model(features).frame_logits, run.model(features).frame_logits
    torch.testing.assert_close(ours[..., [0, 2]], theirs[..., [2, 0]], atol=1e-4, rtol=1e-4)
    assert torch.equal(model.fc.weight[1], fresh[1])


@pytest.mark.parametrize("old", [{"head": "accdoa"}, {"head": "doa"}, {"frames_per_step": 4}])
def test_another_head_takes_the_trunk(old):
    run, model = random_run(**old), dcasefast.create_model("cnn5-avg", 4, head="frame", frames_per_step=1)
    Start(None, run).copy_to(model, CLASSES)
    assert torch.equal(model.conv4.weight, run.model.conv4.weight) and not model.unfolding.widen.weight.any()


def test_the_model_front_end_and_scaler_follow_the_starting_run(start, tmp_path):
    audio, labels = write_tones(tmp_path)
    settings = {"steps": 1, "batch_size": 4, "crop_seconds": 0.25, "device": "cpu", "valid_fold": 3}
    first = dcasefast.train(audio, labels, tmp_path / "first", init=start, **settings)
    old, new = load_run(start), load_run(first)
    assert (new.model_name, new.front_end, new.single_label) == ("crnn-small", FRONT_END, True)
    assert np.array_equal([old.mean, old.std], [new.mean, new.std])
    torch.testing.assert_close(new.model.gru.weight_hh_l0, old.model.gru.weight_hh_l0, atol=4e-4, rtol=0)

    dcasefast.train(audio, labels, tmp_path / "second", init=first, **settings)
    with pytest.raises(InputError, match="was trained on 6 of the validation clips"):
        dcasefast.train(audio, labels, tmp_path / "third", init=first, **settings | {"valid_fold": 1})
    new.model.fc.bias.data += 1
    save_run(new, first)
    with pytest.raises(InputError, match="other weights to start from"):
        dcasefast.train(audio, labels, tmp_path / "second", init=first, **settings)


def test_only_a_setting_that_contradicts_the_starting_run_is_refused(start):
    table = ClipTable(["a", "b"], ["x", "y"], np.eye(2, dtype="f"), np.ones(2, bool))

    def adapt(recipe):
        return make_plan(recipe, data_of(table), Start.of(Recipe(init=start)))

    assert adapt(Recipe(sample_rate=RATE, learning_rate=0.001)).learning_rate == 0.001
    assert adapt(Recipe(front_end=FRONT_END)).learning_rate < 0.001
    for recipe, cause in (
        (Recipe(model="cnn9-avg"), "model crnn-small, not cnn9-avg"),
        (Recipe(n_mels=64), "n_mels 8, not 64"),
        (Recipe(front_end=dataclasses.replace(FRONT_END, fmin=0)), "fmin 50"),
    ):
        with pytest.raises(InputError, match=cause):
            adapt(recipe)


def test_any_run_embeds_recordings_and_their_windows(start, tmp_path):
    wave, window = np.concatenate([tone("low", 0.6), tone("high", 0.6)]), 32 * FRONT_END.hop_length
    soundfile.write(tmp_path / "long.wav", wave, RATE, "FLOAT")
    soundfile.write(tmp_path / "short.wav", wave[:window], RATE, "FLOAT")
    (tmp_path / "broken.wav").write_text("not audio")
    predictor = dcasefast.load_model(start, device="cpu")
    found = predictor.embed(tmp_path, tmp_path / "out" / "vectors.npz", windows=True)
    assert found.filenames == ["long.wav"] * 3 + ["short.wav"] and list(found.failed) == ["broken.wav"]
    np.testing.assert_allclose(found.times, [[0, 0.512], [0.512, 1.024], [0.688, 1.2], [0, 0.512]])
    frames = torch.from_numpy(dcasefast.logmel(wave, **FRONT_END.to_dict()) + 25) / 10
    with torch.no_grad():
        steps = predictor.runs[0].model.embed(
            torch.stack([frames[at : at + 33] for at in (0, 32, 43)])[:, None]
        )
    np.testing.assert_allclose(found.vectors[:3], steps.amax(1) + steps.mean(1), atol=1e-5)

    whole = predictor.embed(wave, sample_rate=RATE)
    np.testing.assert_allclose(whole.vectors, found.vectors[None, :3].mean(1), atol=1e-5)
    assert whole.times.tolist() == [[0, 1.2]]
    saved = np.load(tmp_path / "out" / "vectors.npz", allow_pickle=False)
    assert saved["filenames"].tolist() == found.filenames and np.array_equal(saved["vectors"], found.vectors)
    assert dict(saved["failed"].tolist()) == found.failed
    with pytest.raises(InputError, match="overwrite=True"):
        predictor.embed(tmp_path, tmp_path / "out" / "vectors.npz")
    with pytest.raises(InputError, match="one run"):
        dcasefast.load_model(start, start).embed(tmp_path)
