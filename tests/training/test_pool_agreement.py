"""A default pair becomes one network if both of its networks agree about the unlabelled clips."""

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file
from sklearn.metrics import cohen_kappa_score

import dcasefast
from dcasefast.data.store import FeatureStore
from dcasefast.training import pool_agreement
from dcasefast.training.data import unlabelled_table
from dcasefast.training.pool_agreement import cohens_kappa
from tests.support.default_recipe import SMALL
from tests.support.stopping import Stopped, stop_after
from tests.support.tiny_runs import thin_models
from tests.support.tones import PITCHES, RATE, tone, write_tones


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    return write_tones(tmp_path_factory.mktemp("tones"))


@pytest.fixture
def options(tmp_path, monkeypatch):
    thin_models(monkeypatch)
    monkeypatch.setattr(pool_agreement, "_FEWEST_WINDOWS", 6)
    (tmp_path / "pool").mkdir()
    for index, name in enumerate(2 * list(PITCHES)):
        soundfile.write(tmp_path / "pool" / f"{index}.wav", tone(name, 0.6, 50 + index), RATE)
    return {"valid_fold": 3, "unlabelled": tmp_path / "pool", "steps": 5, "report": False, **SMALL}


def networks_of(result):
    return len(dcasefast.load_model(result).runs[0].model.learners())


@pytest.mark.parametrize("seed", range(5))
def test_kappa_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    first, other = rng.choice(6, (2, 200), p=rng.dirichlet(np.ones(6)))
    second = np.where(rng.random(200) < rng.random(), first, other)
    assert cohens_kappa(first, second, 7) == pytest.approx(cohen_kappa_score(first, second))


def test_naming_one_class_throughout_is_no_agreement():
    assert cohens_kappa(np.ones(9, int), np.ones(9, int), 3) == 0


def test_a_pool_of_the_classes_leaves_the_taught_network(tones, tmp_path, options):
    options |= {"steps": 150}
    settled = dcasefast.train(*tones, tmp_path / "settled", **options)
    asked = dcasefast.train(*tones, tmp_path / "asked", model="compact-pair", **options)
    assert settled.record["pool_agreement"] == 1 and asked.record["pool_agreement"] is None
    assert (networks_of(settled), networks_of(asked)) == (1, 2)
    assert settled.metrics["accuracy"] == 1
    of_pair = load_file(asked.run / "model.safetensors")
    for name, tensor in load_file(settled.run / "model.safetensors").items():
        assert torch.equal(tensor, of_pair[f"members.0.{name}"])
    assert (
        dcasefast.train(*tones, tmp_path / "settled", **options | {"report": True}).record == settled.record
    )


def test_networks_that_disagree_stay_a_pair(tones, tmp_path, options, monkeypatch):
    choices = iter(np.array([[0, 0, 1, 1, 2, 2], [0, 1, 1, 2, 2, 2]]))
    monkeypatch.setattr(pool_agreement, "_best_classes", lambda *_: next(choices))
    result = dcasefast.train(*tones, tmp_path / "run", **options)
    assert result.record["pool_agreement"] == pytest.approx(0.5) and networks_of(result) == 2


def test_a_few_clips_decide_nothing(tones, tmp_path, options, monkeypatch):
    monkeypatch.setattr(pool_agreement, "_FEWEST_WINDOWS", 7)
    result = dcasefast.train(*tones, tmp_path / "run", **options)
    assert result.record["pool_agreement"] is None and networks_of(result) == 2


def test_a_resumed_run_is_settled_and_validated_as_it_is_kept(tones, tmp_path, options, monkeypatch):
    monkeypatch.setattr(pool_agreement, "_LEAST_AGREEMENT", -1)
    monkeypatch.setattr(
        "dcasefast.training.trainer.validate", lambda run, *_: {"accuracy": 1 / len(run.model.learners())}
    )
    with pytest.raises(Stopped):
        dcasefast.train(*tones, tmp_path / "run", progress=stop_after(3), checkpoint_seconds=0, **options)
    result = dcasefast.train(*tones, tmp_path / "run", **options)
    assert networks_of(result) == 1 and result.metrics == {"accuracy": 1}


def test_a_starting_runs_pair_stays_a_pair(tones, tmp_path, options, monkeypatch):
    monkeypatch.setattr(pool_agreement, "_LEAST_AGREEMENT", -1)
    start = dcasefast.train(*tones, tmp_path / "start", model="compact-pair", **options)
    assert networks_of(dcasefast.train(*tones, tmp_path / "run", init=str(start.run), **options)) == 2


def test_every_fold_of_a_cross_validation_is_settled(tones, tmp_path, options, monkeypatch):
    monkeypatch.setattr(pool_agreement, "_LEAST_AGREEMENT", -1)
    result = dcasefast.train(*tones, tmp_path / "run", **options | {"valid_fold": "all"})
    assert [networks_of(fold) for fold in result.folds.values()] == [1, 1, 1]


def test_a_long_recording_gives_several_windows(tmp_path, monkeypatch):
    (tmp_path / "audio").mkdir()
    for name, seconds in (("long.wav", 2), ("short.wav", 0.2)):
        soundfile.write(tmp_path / "audio" / name, tone("low", seconds, 0), RATE)
    dcasefast.extract(tmp_path / "audio", tmp_path / "store")
    store, pool = FeatureStore(tmp_path / "store"), unlabelled_table(["long.wav", "short.wav"])
    long, short = (store.verified(name) for name in pool.filenames)
    windows = pool_agreement._sampled_windows(pool, store, 40, 0)
    for found, expected in zip(windows, [long[:40], long[40:80], long[80:120], short], strict=True):
        np.testing.assert_array_equal(found, expected)
    monkeypatch.setattr(pool_agreement, "_MOST_WINDOWS", 3)
    assert len(pool_agreement._sampled_windows(pool, store, 40, 0)) == 3
