import numpy as np
import pytest
import torch

from dcasefast import InputError, Recipe
from dcasefast.data.clips import ClipTable, Events
from dcasefast.ops.mixup_batch import Bank
from dcasefast.training.batches.sampling import Sampler
from dcasefast.training.batches.scaler import fit_scaler
from dcasefast.training.settings import BatchSettings, StepSettings
from tests.support.plans import frame_targets

FRAMES = 16


def bank_of(lengths, targets, features=None):
    lengths = np.array(lengths)
    return Bank(
        torch.zeros(lengths.sum(), 1, 8) if features is None else features,
        torch.from_numpy(np.stack([lengths.cumsum() - lengths, lengths], 1)),
        torch.ones(2, 1, 8),
        torch.tensor(np.array(targets), dtype=torch.float32),
    )


def test_a_block_depends_only_on_the_seed_and_its_index():
    bank = bank_of([40] * 7, np.eye(3)[[0, 0, 0, 0, 1, 1, 2]])
    used = Sampler(bank, BatchSettings(), FRAMES)
    blocks = [used.block(index) for index in (0, 1, 2, 1)]
    assert (
        blocks[1].tobytes()
        == blocks[3].tobytes()
        == Sampler(bank, BatchSettings(), FRAMES).block(1).tobytes()
    )
    assert blocks[1].tobytes() != blocks[2].tobytes()
    assert blocks[1].tobytes() != Sampler(bank, BatchSettings(seed=1), FRAMES).block(1).tobytes()


def test_a_balanced_batch_holds_every_class_and_the_negatives():
    labels = np.array([0] * 50 + [1] * 3 + [2] + [4] * 5)  # class 3 has no clip, and 4 stands for no label
    bank = bank_of([40] * len(labels), np.eye(5)[labels, :4])
    sampler = Sampler(bank, BatchSettings(batch_size=5), FRAMES)
    clips = np.concatenate([sampler.block(index)["clips"][:, 0] for index in range(2)])
    assert all(set(batch) == {0, 1, 2, 4} for batch in labels[clips].reshape(-1, 5))
    assert np.ptp(np.bincount(clips)[:50]) <= 1


def test_unbalanced_passes_hold_each_clip_once_in_a_new_order():
    sampler = Sampler(bank_of([40] * 30, np.eye(2)[[0] * 29 + [1]]), BatchSettings(balanced=False), FRAMES)
    clips = np.concatenate([sampler.block(index)["clips"][:, 0] for index in range(2)])
    passes = clips[: len(clips) // 30 * 30].reshape(-1, 30)
    assert (np.sort(passes) == np.arange(30)).all()
    assert len(np.unique(passes, axis=0)) == len(passes)


def test_crops_and_masks_stay_in_bounds_and_reach_both_ends():
    lengths = np.array([1, 5, FRAMES, 60])
    recipe = BatchSettings(time_mask=0.25, mel_mask=0.5)
    examples = Sampler(bank_of(lengths, np.eye(4)), recipe, FRAMES).block(0)
    for clip, last in enumerate([0, 4, 0, 60 - FRAMES]):
        assert set(examples["offsets"][examples["clips"] == clip]) == set(range(last + 1))
    for name, size in (("time_masks", FRAMES), ("mel_masks", 8)):
        assert (examples[name].min(), examples[name].max(), np.diff(examples[name]).max()) == (0, size, 4)


def test_mixup_weights_follow_beta_and_can_be_turned_off():
    bank = bank_of([40] * 4, np.eye(4))
    # The larger of w and 1 - w is uniform on [0.5, 1] for Beta(1, 1).
    weights = Sampler(bank, BatchSettings(mixup=1), FRAMES).block(0)["weight"]
    np.testing.assert_allclose(np.quantile(weights, [0, 0.5, 1]), [0.5, 0.75, 1], atol=0.02)
    plain = Sampler(bank, BatchSettings(mixup=0, time_mask=0, mel_mask=0, level_shift=0), FRAMES).block(0)
    assert (plain["weight"] == 1).all() and not plain["level"].any()
    assert not np.diff(plain["time_masks"]).any() and not np.diff(plain["mel_masks"]).any()


def test_crops_hold_the_sound_of_a_mostly_silent_clip_unless_times_are_known():
    features = torch.full((400, 1, 8), -100.0)
    features[[70, 330]] = -20
    bank = bank_of([200, 200], np.eye(2), features)

    def share_with_sound(bank):
        examples = Sampler(bank, BatchSettings(), FRAMES).block(0)
        distance = np.array([70, 130])[examples["clips"]] - examples["offsets"]
        return ((distance >= 0) & (distance < FRAMES)).mean()

    assert share_with_sound(bank) == 1
    assert share_with_sound(bank._replace(frame_targets=torch.zeros(400, 2))) < 0.2


def test_the_scaler_matches_numpy_and_bounds_a_dead_band():
    features = np.random.default_rng(0).normal(-60, [3, 5, 8, 0], (40_000, 1, 4)).astype(np.float32)
    mean, std = fit_scaler(np.split(features, [100]))
    np.testing.assert_allclose(mean, features.mean(0, np.float64), rtol=1e-6)
    np.testing.assert_allclose(std[0, :3], features.std(0, np.float64)[0, :3], rtol=1e-6)
    assert std[0, 3] == pytest.approx(0.4, rel=0.02)


def test_frame_targets_keep_short_events_and_stay_in_their_clip():
    events = Events(*map(np.array, ([0, 0, 0, 1], [0.29, 0.4, 9, 0.101], [0.31, 7, 10, 0.102], [0, 1, 0, 0])))
    table = ClipTable(["a", "b"], ["x", "y"], np.ones((2, 2)), np.ones(2, bool), events)
    targets = frame_targets(table, np.array([43, 20]), 100)
    assert [np.flatnonzero(column).tolist() for column in targets.T] == [[29, 30, 53], [40, 41, 42]]


def test_the_rate_rises_to_its_peak_and_ends_near_zero():
    rates = np.array([StepSettings(learning_rate=0.5).rate_at(step, 100) for step in range(100)])
    assert rates.argmax() == 9 and rates.max() == 0.5 and 0 < rates[-1] < 1e-3
    assert StepSettings().rate_at(0, 1) == StepSettings.learning_rate


def test_tags_get_crops_as_long_as_their_clips():
    lengths = np.array([300, 385, 4000])
    assert BatchSettings().crop_frames(8, lengths) == 384
    assert BatchSettings().crop_frames(8, lengths * 100) == 640
    assert BatchSettings(crop_seconds=0.01).crop_frames(32, lengths) == 32


@pytest.mark.parametrize(
    "setting",
    [
        {"steps": 0},
        {"steps": 1.5},
        {"seed": -1},
        {"mixup": float("nan")},
        {"precision": "int8"},
        {"epochs": 3},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Recipe(**setting)
