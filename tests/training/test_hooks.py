"""A user's loss, transform and callbacks in `train`; early stopping; TensorBoard; cross-validation."""

import functools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dcasefast
from dcasefast import InputError
from dcasefast.cli import main
from dcasefast.inference.predictor import members_of
from dcasefast.models.run import load_run
from dcasefast.training import trainer
from dcasefast.training.fingerprints import fingerprint
from tests.support.own_trunk import OWN, tiny, tiny_trunk  # noqa: F401
from tests.support.pips import write_pips
from tests.support.tones import QUICK_FLAGS, write_tones


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    return write_tones(tmp_path_factory.mktemp("tones"))


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr(trainer, "draw_curves", lambda *_: None)


def assert_same_weights(first, second):
    weights = [one if isinstance(one, dict) else load_run(one).model.state_dict() for one in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def interrupt_after(step):
    def callback(state):
        if state.step > step:
            raise KeyboardInterrupt

    return {"callbacks": callback, "checkpoint_seconds": 0}


@pytest.mark.parametrize("has_times", [False, True])
def test_the_usual_loss_as_ones_own_trains_the_same_model(tones, tmp_path, has_times):
    clips = write_pips(tmp_path / "pips") if has_times else tones
    usual = torch.nn.BCEWithLogitsLoss() if has_times else F.cross_entropy
    runs = [
        dcasefast.train(*clips, tmp_path / name, steps=3, loss=loss, **OWN)
        for name, loss in (("plain", None), ("own", usual), ("other", F.mse_loss))
    ]
    assert_same_weights(runs[0], runs[1])
    assert runs[2].record["curve"] != runs[0].record["curve"]
    assert not runs[1].record["recipe"]["cuda_graph"]


@pytest.mark.parametrize("fused", [True, False])
def test_a_trunk_that_views_its_maps_and_has_spare_layers_trains(tones, tmp_path, fused):
    @dcasefast.register_model("viewing")
    class Viewing(torch.nn.Module):
        def __init__(self, in_channels):
            super().__init__()
            self.layers, self.spare = tiny(in_channels), torch.nn.Linear(2, 2)

        def forward(self, x):
            maps = self.layers(x)
            return maps.view(len(x), -1).view(maps.shape)

    settings = OWN | {"model": "viewing", "fused": fused}
    losses = dcasefast.train(*tones, tmp_path, steps=12, learning_rate=0.02, **settings).record["curve"][
        "loss"
    ]
    assert losses[-1] < losses[0]


def noisy(strength):
    return lambda batch: batch.inputs + strength * torch.randn_like(batch.inputs)


def test_a_random_transform_resumes_exactly_and_only_as_itself(tones, tmp_path):
    train = functools.partial(dcasefast.train, *tones, steps=5, cuda_graph=False, **OWN)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", transform=noisy(1), **interrupt_after(2))
    for other in ({"transform": noisy(2)}, {}, {"transform": noisy(1), "loss": F.mse_loss}):
        with pytest.raises(InputError, match=r"holds a run with (transform <lambda>|loss None)"):
            train(tmp_path / "cut", **other)
    assert_same_weights(*(train(tmp_path / name, transform=noisy(1)) for name in ("cut", "whole")))


def test_fingerprints_follow_code_and_values_but_not_identity():
    def defined(text):
        exec(text, variables := {"__name__": "__main__", "torch": torch})
        return variables["loss"]

    module = "class L(torch.nn.Module):\n def forward(s, a): return a * {}\nloss = torch.nn.Sequential(L())"
    makers = [
        lambda value: defined(f"def loss(a, b): return a * {value}"),
        lambda value: defined(
            f"GAMMA = {value}\ndef helper(): return GAMMA\ndef loss(a, b): return helper()"
        ),
        lambda value: defined(f"@torch.no_grad()\ndef loss(a, b={value}): return a"),
        lambda value: defined(module.format(value)),
        lambda value: torch.nn.BCEWithLogitsLoss(pos_weight=torch.full((3,), value)),
        lambda value: functools.partial(F.cross_entropy, label_smoothing=value),
        noisy,
    ]
    for make in makers:
        assert fingerprint(make(0.1)) == fingerprint(make(0.1)) != fingerprint(make(0.2))


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ({"loss": torch.nn.CrossEntropyLoss}, "module instance"),
        ({"loss": torch.nn.Bilinear(3, 3, 1)}, "would not update"),
        ({"loss": torch.nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"transform": lambda batch: None}, "must return new inputs"),
        ({"transform": lambda batch: batch.inputs[:, :, 1:]}, "keep the form of inputs"),
        ({"callbacks": ["stop"]}, "functions"),
    ],
)
def test_a_hook_that_cannot_work_is_named(tones, tmp_path, hook, cause):
    with pytest.raises(InputError, match=cause):
        dcasefast.train(*tones, tmp_path, steps=1, **OWN, **hook)


def test_a_callback_stops_the_training_and_leaves_a_whole_run(tones, tmp_path):
    states, weights = [], {}

    def watch(state):
        states.append((state.step, bool(state.validation), state.model.training))
        state.model.eval()
        if state.step == 3:
            weights.update(state.model.state_dict())
            state.stop()

    result = dcasefast.train(*tones, tmp_path, valid_fold=1, steps=10, callbacks=[watch], **OWN)
    assert states == [(1, False, True), (2, True, True), (3, False, True)]
    assert [one["step"] for one in result.record["validations"]] == [2, 3]
    assert result.record["curve"]["step"] == [1, 2, 3]
    assert_same_weights(result, weights)
    assert dcasefast.train(*tones, tmp_path, valid_fold=1, steps=10, **OWN).record["steps_done"] == 3


def test_early_stopping_keeps_the_best_weights_by_clips_of_its_own(tones, tmp_path, monkeypatch):
    scores, step, judged, weights = [1.0, 1.0, 0.9, 0.6, 0.9, 0.7, 1.0], [0], set(), {}
    validate, prepare = trainer.validate, trainer.prepare

    def scripted(run, table, *others):
        if set(table.folds) == {"1"}:
            return validate(run, table, *others)
        judged.update(table.filenames)
        return {"accuracy": scores[step[0]]}

    def note(state):
        step[0] = state.step
        weights[state.step] = {name: own.clone() for name, own in state.model.state_dict().items()}

    trained = set()
    monkeypatch.setattr(trainer, "validate", scripted)
    monkeypatch.setattr(
        trainer, "prepare", lambda *parts: trained.update(parts[2].training.filenames) or prepare(*parts)
    )
    train = functools.partial(dcasefast.train, *tones, tmp_path, valid_fold=1, steps=20, patience=3, **OWN)
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[interrupt_after(5)["callbacks"], note], checkpoint_seconds=0)
    result = train(callbacks=note)
    assert (result.record["steps_done"], result.record["kept_step"]) == (6, 5)
    assert result.record["validations"][-1]["step"] == 5
    assert_same_weights(result, weights[5])
    assert judged
    assert not judged & trained
    assert judged | trained == {f"{index:02d}.wav" for index in range(6, 18)}


def test_tensorboard_gets_each_step_once_across_a_resume(tones, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train = functools.partial(
        dcasefast.train, *tones, tmp_path, valid_fold=1, steps=5, tensorboard=True, **OWN
    )
    with pytest.raises(KeyboardInterrupt):
        train(**interrupt_after(2))
    result = train()
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    losses = events.Scalars("training/loss")
    assert [event.step for event in losses] == [1, 2, 3, 4, 5]
    assert losses[-1].value == pytest.approx(np.mean(result.record["curve"]["loss"]))
    assert events.Scalars("validation/accuracy")[-1].value == pytest.approx(result.metrics["accuracy"])


def test_a_cross_validation_is_its_folds_runs_from_one_extraction(tones, tmp_path):
    train, out = functools.partial(dcasefast.train, *tones, steps=3, **OWN), tmp_path / "folds"
    shards = set()

    def interrupt_the_last(state):
        shards.add(frozenset((out / ".features" / "shards").iterdir()))
        if state.run.name == "fold3":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out, valid_fold="all", callbacks=interrupt_the_last)
    assert len(shards) == 1
    with pytest.raises(InputError, match=r"fold3.*has not finished"):
        dcasefast.load_model(out)
    result = train(out, valid_fold="all")
    assert_same_weights(result.folds["2"], train(tmp_path / "second", valid_fold=2))
    figures = [fold.metrics["accuracy"] for fold in result.folds.values()]
    assert result.metrics == {"accuracy": pytest.approx(np.mean(figures))}
    assert result.spread == {"accuracy": pytest.approx(np.std(figures, ddof=1))}
    assert json.loads((out / "cross-validation.json").read_text()) == result.record
    assert not (out / ".features").exists()
    each = [dcasefast.load_model(fold).predict(tones[0]).scores for fold in result.folds.values()]
    np.testing.assert_allclose(dcasefast.load_model(result).predict(tones[0]).scores, np.mean(each, 0), 1e-5)
    with pytest.raises(InputError, match="fold1 holds a run with seed"):
        train(out, valid_fold="all", seed=1)
    with pytest.raises(InputError, match="holds other files"):
        train(out, valid_fold=1)


def test_the_tenth_fold_is_in_the_ensemble(tmp_path):
    for number in range(1, 12):
        (tmp_path / f"fold{number}").mkdir()
    assert [run.name for run, _ in members_of(tmp_path)] == [f"fold{number}" for number in range(1, 12)]


@pytest.mark.parametrize(
    ("names", "flags", "rows"),
    [
        (("north/a", "south", "test"), [], ["north/a", "south"]),
        (("", "", "test"), ["--folds", 2], ["1", "2"]),
    ],
)
def test_the_command_lists_the_folds_and_never_a_test_fold(tones, tmp_path, capsys, names, flags, rows):
    sheet, text = tmp_path / "labels.csv", tones[1].read_text()
    for number, name in enumerate(names, 1):
        text = text.replace(f",{number}\n", f",{name or 'train'}\n")
    sheet.write_text(text)
    words = ["train", tones[0], "--labels", sheet, "--out", tmp_path / "out", "--valid-fold", "all", *flags]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, [*words, "--model", "tiny", "--steps", 1, *QUICK_FLAGS])))
    table = [line.split() for line in capsys.readouterr().out.splitlines()[-7:-2]]
    assert [row[0] for row in table] == ["fold", *rows, "mean", "standard"]
    assert [row[1] for row in table[1:3]] == ["6", "6"]
    assert sorted(path.name for path in (tmp_path / "out").glob("fold*")) == ["fold1", "fold2"]


@pytest.mark.gpu
def test_on_a_gpu_a_transform_runs_at_every_step_and_a_loss_module_moves_there(tones, tmp_path):
    devices, loss = [], torch.nn.CrossEntropyLoss(torch.ones(3))

    def transform(batch):
        devices.append(batch.inputs.device.type)
        return batch

    settings = OWN | {"device": "cuda", "steps": 3, "patience": 9}
    result = dcasefast.train(*tones, tmp_path, loss=loss, transform=transform, **settings)
    assert devices == ["cuda"] * 3
    assert len(result.record["stopping"]) == 3
