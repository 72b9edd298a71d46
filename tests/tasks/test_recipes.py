"""Recipe files, and the settings that the tasks add to training and scoring."""

import dataclasses

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F

import dcasefast
from dcasefast import InputError, Recipe
from dcasefast.data.clips import ClipTable, Events
from dcasefast.data.directions import to_angles, to_vectors
from dcasefast.data.store import FeatureStore
from dcasefast.decoding.settings import Decoding
from dcasefast.features import LogMelSettings, make_settings
from dcasefast.inference.streaming.scoring import score_features
from dcasefast.inference.streaming.windows import segment_starts
from dcasefast.models import DirectionOutputs
from dcasefast.ops.mixup_batch import Batch
from dcasefast.tasks import list_recipes, load_recipe
from dcasefast.training.batches.scaler import fit_scaler
from dcasefast.training.losses import doa_loss
from dcasefast.training.setup import seeded_model
from tests.support.command_line import run_command
from tests.support.decoded import decoded_rows
from tests.support.plans import frame_targets, run_and_step, untrained_run

SMALL = LogMelSettings(8000, n_fft=256, hop_length=125, n_mels=8)


@pytest.mark.parametrize("name", [name for name in list_recipes() if "2019" in name and "accdoa" not in name])
def test_the_recipes_follow_kongs_code(name):
    recipe, is_second = load_recipe(name).training.settings(), name.endswith("2")
    assert recipe.front_end == make_settings(32000, "kong")
    assert (recipe.steps, recipe.batch_size, recipe.amsgrad) == (20000 if is_second else 5000, 32, True)
    assert not any([recipe.mixup, recipe.time_mask, recipe.mel_mask, recipe.level_shift, recipe.weight_decay])
    rates = [recipe.rate_at(step, recipe.steps) for step in (0, 199, 200, 450)]
    assert rates == pytest.approx([1e-3] * 4 if is_second else [1e-3, 1e-3, 9e-4, 8.1e-4])
    assert recipe.crop_frames(8) == recipe.crop_frames(32) == (320 if is_second else 640)


def test_task_4_takes_the_maximum_over_mels_except_in_cnn5():
    with torch.device("meta"):
        recipes = [load_recipe("dcase2019-task4", model=name).training for name in ("cnn5-avg", "cnn13-avg")]
        assert [seeded_model(recipe.settings(), "tag", 10).mel_pool for recipe in recipes] == ["avg", "max"]


def test_a_recipe_is_listed_copied_and_edited(tmp_path, capsys):
    copy = tmp_path / "mine.toml"
    assert run_command("recipes") == 0 and "dcase2019-task5         Urban" in capsys.readouterr().out
    assert run_command("recipes", "dcase2019-task5", "--out", copy) == 0
    assert "exists" in run_command("recipes", "dcase2019-task2", "--out", copy)
    copy.write_text(copy.read_text().replace('level = "fine"', 'level = "coarse"'), "utf-8-sig")
    recipe = load_recipe(copy, preset="panns", steps=5000, seed=3)
    assert (recipe.name, recipe.task.level) == ("mine", "coarse")
    assert recipe.overrides == {"preset": "panns", "seed": 3}
    expected = load_recipe("dcase2019-task5").training.replace(
        front_end=make_settings(32000, "panns"), seed=3
    )
    assert recipe.training.settings() == expected.settings()


def test_only_the_flags_that_are_given_override_a_recipe(tmp_path, monkeypatch):
    def show(root, recipe, out, **_):
        raise InputError(repr(recipe.overrides))

    monkeypatch.setattr("dcasefast.tasks.runner.train_task", show)
    flags = ["--batch-size", 16, "--valid-fold", 3, "--set", "train-on=both", "--set", "mixup=.5"]
    message = run_command("train", tmp_path, "--out", tmp_path, "--recipe", "dcase2019-task2", *flags)
    assert message == "error: {'batch_size': 16, 'train_on': 'both', 'mixup': 0.5, 'fold': 3}"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--labels for your own recordings, or --recipe"),
        (["--recipe", "task1"], "the recipes are dcase2018-task4, dcase2019-task1a"),
        (["--recipe", __file__], "is not TOML"),
        (["--recipe", "dcase2019-task2", "--labels", "a.csv"], "leave out --labels"),
        (["--recipe", "dcase2019-task2", "--set", "trainon=both"], "did you mean 'train_on'"),
        (["--recipe", "dcase2019-task2", "--set", "steps"], "expected --set NAME=VALUE"),
        (["--recipe", "dcase2019-task2", "--set", "steps=many"], "steps must be a whole number"),
        (["--recipe", "dcase2019-task2", "--set", "version=2"], "'version' is not a setting"),
        (["--recipe", "dcase2019-task2", "--valid-fold", "5"], "fold must be one of 1, 2, 3, 4, all"),
        (["--recipe", "dcase2019-task2", "--set", "objective=event"], "needs objective 'tag'"),
        (["--recipe", "dcase2019-task3", "--mixup", "1"], "needs mixup 0"),
        (["--recipe", "dcase2019-task3-accdoa", "--set", "array=mic"], "need Ambisonics"),
        (["--recipe", "dcase2019-task3-accdoa", "--set", "audio_channels=2"], "need audio_channels 4"),
    ],
)
def test_bad_recipes_are_named(tmp_path, arguments, cause):
    assert cause in run_command("train", tmp_path, "--out", tmp_path / "run", *arguments)
    assert not (tmp_path / "run").exists()


def kongs_decoding(scores):
    """His five steps on one class's frames, with loops."""
    runs, start = [], None
    for frame, score in enumerate([*scores, 0]):
        if score >= 0.5 and start is None:
            start = frame
        elif score < 0.5 and start is not None:
            runs += [[start, frame]] * int(max(scores[start:frame]) > 0.9)
            start = None
    joined = runs[:1]
    for start, end in runs[1:]:
        if start - joined[-1][1] <= 16:
            joined[-1][1] = end
        else:
            joined.append([start, end])
    return [(start / 64, end / 64) for start, end in joined if end - start > 16]


def test_two_threshold_decoding_is_kongs():
    scores = np.random.default_rng(0).choice([0.1, 0.1, 0.5, 0.7, 0.9, 0.95], (80, 40))
    expected = [
        (*times, label) for label, own in enumerate(scores.T) for times in kongs_decoding(own.repeat(8))
    ]
    kongs = Decoding.uniform(
        scores.shape[1], max_gap_seconds=0.25, peak_threshold=0.9, min_event_seconds=0.25
    )
    assert len(expected) > 40 and decoded_rows(scores, 1 / 8, 10, kongs) == sorted(expected)


def test_segments_cover_a_clip_to_its_last_frame():
    starts = [segment_starts(length, 320, 128) for length in (20, 320, 321, 448, 641)]
    assert starts == [[0], [0], [0, 1], [0, 128], [0, 128, 256, 321]]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """A table of two clips of 11 and 41 frames, and their store."""
    folder, rng = tmp_path_factory.mktemp("clips"), np.random.default_rng(0)
    for name, samples in (("short.wav", 1300), ("long.wav", 5000)):
        soundfile.write(folder / name, rng.normal(0, 0.1, samples), 8000)
    dcasefast.extract(folder, folder / "store", SMALL)
    table = ClipTable(["short.wav", "long.wav"], ["a", "b"], np.eye(2, dtype="f"), np.ones(2, bool))
    return table, FeatureStore(folder / "store")


@pytest.mark.parametrize("crops", ["start", "segments"])
def test_training_and_scoring_cut_the_same_examples(clips, crops):
    table, store = clips
    short, long = (store[name] for name in table.filenames)
    if crops == "start":
        examples = [[np.concatenate([short, np.full((5, 1, 8), -100, "f")])], [long[:16]]]
    else:
        examples = [[np.concatenate([short, short[:5]])], [long[at : at + 16] for at in (0, 12, 24, 25)]]
    recipe = load_recipe("dcase2019-task2").training.replace(
        front_end=SMALL, crops=crops, crop_seconds=0.25, segment_hop_seconds=12 / 64
    )
    recipe = recipe.replace(batch_size=sum(map(len, examples)))
    run, step = run_and_step(recipe, table, store)
    inputs = [torch.from_numpy((np.stack(own) - run.mean) / run.std).transpose(1, 2) for own in examples]
    step._batches.prepare(0)
    batch = step._batches.make()
    for label, own in enumerate(inputs):
        drawn = batch.inputs[batch.clip_targets[:, label] == 1]
        assert len(drawn) == len(own) and (own[:, None] - drawn).abs().flatten(2).amax(2).amin(1).max() < 1e-4

    with torch.no_grad():
        expected = [run.model.eval()(own).clip_logits.sigmoid().mean(0) for own in inputs]
    scores = score_features(run, [short, long[:17] if crops == "start" else long])
    np.testing.assert_allclose([one.clip for one in scores], torch.stack(expected), atol=1e-5)
    assert [len(one.steps) for one in scores] == [2, 2 if crops == "start" else 5]


def test_audio_channels_share_a_scaler_and_intensity_maps_do_not():
    features = np.random.default_rng(0).normal(np.arange(7)[:, None], 1, (500, 7, 3)).astype("f")
    mean, std = fit_scaler([features], 4)
    np.testing.assert_allclose(std[:4], np.tile(features[:, :4].std((0, 1)), (4, 1)), rtol=1e-5)
    np.testing.assert_allclose(mean[4:], features[:, 4:].mean(0), rtol=1e-5)


def test_direction_targets_let_the_later_event_win():
    events = Events(np.array([0, 0]), np.array([1.0, 0.0]), np.array([3.0, 2.0]), np.array([1, 1]))
    table = ClipTable(["a"], ["x", "y"], np.array([[0, 1]]), np.ones(1, bool), events)
    table = dataclasses.replace(table, directions=np.array([[90, 0], [-180, 30]]))
    angles, vectors = (
        frame_targets(table, np.array([4]), 1, kind).reshape(4, 3, 2) for kind in ("doa", "accdoa")
    )
    assert angles[..., 1].tolist() == [[1, -180, 30], [1, -180, 30], [1, 90, 0], [0, 0, 0]]
    np.testing.assert_allclose(vectors[1:, :, 1], [[-(0.75**0.5), 0, 0.5], [0, 1, 0], [0, 0, 0]], atol=1e-6)
    assert not angles[..., 0].any() and not vectors[..., 0].any()
    np.testing.assert_allclose(to_angles(to_vectors([[-170, 40], [20, -5]])), [[-170, 40], [20, -5]])


def test_the_angle_loss_counts_active_cells_only():
    logits, targets = torch.randn(1, 2, 2), torch.zeros(1, 2, 3, 2)
    outputs = DirectionOutputs(None, logits, torch.full((1, 2, 2, 2), 10.0))
    for angle_error in (0, 180 + 30):
        detection = F.binary_cross_entropy_with_logits(logits, targets[:, :, 0])
        loss = doa_loss(outputs, Batch(None, None, targets.flatten(2)))
        assert loss == pytest.approx(detection + 0.01 * angle_error)
        targets[0, 1, :, 0] = torch.tensor([1, -170, 40])


@torch.no_grad()
def test_an_accdoa_vector_gives_the_score_and_the_direction():
    recipe = Recipe(front_end=SMALL, audio_channels=4, intensity=True)
    run = untrained_run(recipe, "accdoa", "ab", 8, (np.zeros((7, 8), "f"), np.ones((7, 8), "f")))
    model = run.model.eval()
    model.fc.weight.zero_()
    model.fc.bias.copy_(
        torch.from_numpy(to_vectors([[-120, 35], [10, -40]]).T * [0.8, 0.3]).flatten().atanh()
    )
    (scores,) = score_features(run, [np.zeros((16, 7, 8), "f")])
    np.testing.assert_allclose(scores.steps, [[0.8, 0.3]] * 2, atol=1e-5)
    np.testing.assert_allclose(scores.angles, [[[-120, 10], [35, -40]]] * 2, atol=1e-3)
