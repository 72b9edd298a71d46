"""`batches`, `augment` and `FeatureDataset`: our data in a user's own loop."""

import gc
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dcasefast
from dcasefast import FeatureDataset, InputError, augment
from dcasefast.data.labels import read_labels
from dcasefast.data.store import FeatureStore
from dcasefast.models.run import load_run
from tests.support.own_trunk import OWN, plain_loop, tiny_trunk  # noqa: F401
from tests.support.pips import write_pips
from tests.support.plans import frame_targets
from tests.support.ranks import run_ranks
from tests.support.tones import FRONT_END, write_tones


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    return write_tones(tmp_path_factory.mktemp("tones"))


@pytest.fixture(scope="module")
def pips(tmp_path_factory):
    return write_pips(tmp_path_factory.mktemp("pips"))


def assert_same(ours, theirs):
    torch.testing.assert_close([batch[:3] for batch in ours], [batch[:3] for batch in theirs], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("clips", "settings"),
    [
        ("tones", {}),
        ("tones", {"mixup_on": "waveforms"}),
        ("tones", {"neighbours": 2}),
        ("pips", {}),
        ("tones", {"model": "compact", "n_mels": 16}),
    ],
)
def test_they_are_the_batches_that_train_uses(request, tmp_path, clips, settings):
    clips, seen = request.getfixturevalue(clips), []
    settings = OWN | {"steps": 3, "valid_fold": 1, "seed": 5, "features": tmp_path / "store"} | settings
    run = dcasefast.train(*clips, tmp_path / "run", transform=lambda one: seen.append(one) or one, **settings)
    batches = dcasefast.batches(*clips, **settings)
    assert_same(list(batches), seen)
    assert seen[0].inputs.shape == (6, *batches.shape)
    np.testing.assert_array_equal(batches.mean, load_run(run).mean)


def test_a_second_loop_gets_new_batches_and_a_state_resumes_either(tones):
    def new(**settings):
        return dcasefast.batches(*tones, steps=3, **OWN | settings)

    first, given, states = new(), [], []
    for _ in range(2):
        for batch in first:
            given.append(batch)
            states.append(first.state_dict())
    assert_same(given, [first.at(step) for step in range(6)])
    assert not torch.equal(given[0].inputs, given[3].inputs)
    resumed = new()
    for done, end in ((1, 3), (3, 3), (4, 6)):
        resumed.load_state_dict(states[done - 1])
        assert_same(list(resumed), given[done:end])
    with pytest.raises(InputError, match="other audio, labels or settings"):
        new(seed=1).load_state_dict(states[0])


def test_a_plain_loop_learns_and_leaves_a_run(tones, tmp_path):
    batches = dcasefast.batches(*tones, valid_fold=3, steps=30, **OWN)
    model = batches.create_model()
    plain_loop(batches, model)
    assert batches.validate(model) == {"accuracy": 1}
    assert model.training
    run = batches.save(model, tmp_path / "run")
    found = dcasefast.load_model(run).predict(tones[0])
    assert found.scores.argmax(1).tolist() == [0, 1, 2] * 6

    model.eval()
    for clip in batches.validation:
        assert model(clip.inputs[None]).clip_logits.argmax() == clip.clip_targets.argmax()
    with pytest.raises(InputError, match="overwrite=True"):
        batches.save(model, run)
    batches.save(model, run, overwrite=True)
    with pytest.raises(InputError, match="not the tiny"):
        batches.save(torch.nn.Linear(1, 1), tmp_path / "other")


def test_ranks_divide_each_batch_under_distributed_data_parallel(tones, tmp_path):
    for process in run_ranks(2, "-m", "tests.support.own_trunk", tones[0].parent, tmp_path / "run"):
        assert not process.returncode, process.stderr
    first, second = (torch.load(tmp_path / f"run-{rank}.pt") for rank in (0, 1))
    whole = dcasefast.batches(*tones, valid_fold=3, steps=30, **OWN).at(7)
    assert_same([list(map(torch.cat, zip(first["batch"], second["batch"], strict=True)))], [whole[:2]])
    assert torch.equal(first["weight"], second["weight"])
    assert torch.equal(first["weight"], load_run(tmp_path / "run").model.fc.weight)
    assert first["accuracy"] == 1


def test_ranks_without_a_process_group_are_refused(tones, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="init_process_group"):
        dcasefast.batches(*tones, **OWN)


def test_a_temporary_store_lasts_while_it_is_read(tones):
    validation = dcasefast.batches(*tones, valid_fold=1, **OWN).validation
    folder = validation._store.folder
    gc.collect()
    assert validation[0].inputs.isfinite().all()
    del validation
    gc.collect()
    assert not folder.exists()


@pytest.mark.gpu
def test_batches_on_a_gpu_are_the_cpus_and_stay_as_they_are(tones, monkeypatch):
    monkeypatch.setattr("dcasefast.training.batches.feeding._fits", lambda *_: False)
    on_gpu, on_cpu = (
        list(dcasefast.batches(*tones, steps=3, **OWN | {"device": name})) for name in ("cuda", "cpu")
    )
    assert on_gpu[0].inputs.is_cuda
    torch.testing.assert_close([one.inputs.cpu() for one in on_gpu], [one.inputs for one in on_cpu])


def test_augment_mixes_inputs_and_targets_by_one_weight_and_keeps_time():
    inputs, of_frames = torch.randn(5, 2, 12, 8), torch.rand(5, 12, 5)
    mean, std = torch.randn(2, 8), torch.rand(2, 8) + 1
    plain = {"time_mask": 0, "mel_mask": 0, "level_shift": 0, "mixup": 2}
    batch = augment(inputs, torch.eye(5, dtype=torch.int64), of_frames, mean=mean, std=std.numpy(), **plain)
    weights = batch.clip_targets
    assert ((weights > 0).sum(1) == 2).all()
    mixed = torch.einsum("ab,bcfm->acfm", weights, inputs)
    torch.testing.assert_close(batch.inputs, (mixed - mean[:, None]) / std[:, None])
    torch.testing.assert_close(batch.frame_targets, torch.einsum("ab,bfc->afc", weights, of_frames))


def test_augment_masks_by_its_seed_or_torchs():
    def masked(**options):
        return augment(torch.ones(8, 1, 40, 16), torch.eye(8), mixup=0, level_shift=0, **options).inputs

    assert masked().unique().tolist() == [0, 1]
    assert torch.equal(masked(seed=1), masked(seed=1))
    torch.manual_seed(0)
    first, second = masked(), masked()
    torch.manual_seed(0)
    assert torch.equal(first, masked())
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"clip_targets": torch.arange(4)}, "one_hot"),
        ({"inputs": torch.ones(4, 6, 8)}, "channels, frames, mels"),
        ({"inputs": torch.ones(4, 1, 6, 8, requires_grad=True)}, "gradient"),
        ({"frame_targets": torch.ones(4, 5, 4)}, r"\(4, 6, 4\)"),
        ({"mean": torch.ones(3)}, r"shape \(1, 8\)"),
        ({"batch_size": 4}, "not a setting"),
    ],
)
def test_augment_names_what_is_wrong(change, cause):
    with pytest.raises(InputError, match=cause):
        augment(**{"inputs": torch.ones(4, 1, 6, 8), "clip_targets": torch.eye(4)} | change)


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
def test_workers_read_the_store_and_its_dataset(tones, tmp_path):
    dcasefast.extract(tones[0], tmp_path, FRONT_END)
    store, table = FeatureStore(tmp_path), read_labels(tones[1], tones[0])
    store[0]  # what has been read must not stop it from being pickled for spawned workers
    for name, item in zip(store.filenames, DataLoader(store, None, num_workers=2), strict=True):
        np.testing.assert_array_equal(item, store[name])
    clips = pickle.loads(pickle.dumps(FeatureDataset(store, table, frames=16, random_crops=False, std=2)))
    (batch,) = DataLoader(clips, len(clips), num_workers=2)
    np.testing.assert_array_equal(batch.clip_targets, table.targets)
    for name, inputs in zip(clips.filenames, batch.inputs, strict=True):
        rows = (max(len(store[name]) - 16, 0) // 2 + np.arange(16)) % len(store[name])
        np.testing.assert_array_equal(inputs[0], store[name][rows, 0] / 2)
    assert augment(*batch).inputs.shape == (18, 1, 16, 8)
    assert FeatureDataset(tmp_path)[-1].clip_targets.shape == (0,)


def test_a_random_crop_has_its_own_frames_targets(pips, tmp_path):
    dcasefast.extract(pips[0], tmp_path, FRONT_END)
    store, table = FeatureStore(tmp_path), read_labels(pips[1], pips[0])
    lengths = store.lengths(table.filenames)
    whole = np.split(frame_targets(table, lengths, FRONT_END.frame_rate), lengths.cumsum()[:-1])
    clips, starts = FeatureDataset(store, table, frames=10), set()
    random.seed(0)
    for index, _ in itertools.product(range(len(table)), range(5)):
        item = clips[index]
        starts.add(
            first := (store[table.filenames[index]][:, 0] == item.inputs[0, 0].numpy()).all(1).argmax()
        )
        np.testing.assert_array_equal(item.frame_targets, whole[index][first : first + 10])
        assert torch.equal(item.clip_targets, item.frame_targets.amax(0))
    assert len(starts) > 10


@pytest.mark.gpu
def test_augment_on_a_gpu_gives_the_cpus_batch():
    inputs, targets, options = torch.randn(4, 1, 20, 8), torch.eye(4), {"seed": 3, "mean": np.ones((1, 8))}
    on_gpu = augment(inputs.cuda(), targets.cuda(), **options)
    torch.testing.assert_close([part.cpu() for part in on_gpu[:2]], augment(inputs, targets, **options)[:2])
