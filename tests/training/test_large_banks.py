"""Banks that stay in their store's shards, and what changes when one may not fit in memory."""

import tracemalloc

import numpy as np
import pytest
import torch

from dcasefast import InputError, Recipe
from dcasefast.data.clips import ClipTable, Events
from dcasefast.data.store import FeatureStore, shard_map
from dcasefast.data.store.catalog import Entry, write_index, write_manifest
from dcasefast.data.store.feature_store import shard_path
from dcasefast.data.store.writers import ShardWriter
from dcasefast.features import LogMelSettings
from dcasefast.ops.mixup_batch import Bank, mixup_batch_plain, plan_tensor
from dcasefast.training.batches import feeding as batches
from dcasefast.training.batches import scaler
from dcasefast.training.batches.banks import make_batches, mapped_bank, store_scaler
from dcasefast.training.batches.sampling import Sampler
from dcasefast.training.settings import BatchSettings
from dcasefast.training.waiting import WaitClock
from tests.support.plans import frame_targets, untrained_run

MELS, FRAMES, CPU = 12, 16, torch.device("cpu")
FRONT_END = LogMelSettings(8000, n_fft=256, hop_length=80, n_mels=MELS)


def recipe_of(**settings):
    return BatchSettings(**{"front_end": FRONT_END, "batch_size": 8} | settings)


def empty_store(folder):
    write_manifest(folder, {"layout": "store", "mono": False, "settings": FRONT_END.to_dict()})
    return folder


def write_store(folder, clips, writers=3):
    """Spreads the clips over shards, with others of five channels between them."""
    shards = [ShardWriter(empty_store(folder), "", 0) for _ in range(writers)]
    for index, (name, features) in enumerate(clips.items()):
        writer = shards[index % writers]
        for key, block in ((name, features), (f"other {name}", np.full((1, 5, MELS), np.nan))):
            writer.record(key, writer.write(key, [block]))
    for writer in shards:
        writer.close()
    return FeatureStore(folder)


def table_of(names, classes=3):
    rng, count = np.random.default_rng(0), len(names)
    labels, onsets = rng.integers(classes, size=count), rng.uniform(0, 0.3, count)
    events = Events(np.arange(count), onsets, onsets + 0.1, labels)
    return ClipTable(
        names, list("abcdef")[:classes], np.eye(classes, dtype="f")[labels], np.ones(count, bool), events
    )


def run_for(settings, objective, table, scaling):
    return untrained_run(
        Recipe(model="crnn-small", **vars(settings)), objective, table.classes, FRAMES, scaling
    )


def batches_of(table, store, recipe, objective, device=CPU):
    scaling = store_scaler(recipe, table.filenames, store, FRAMES)
    run = run_for(recipe, objective, table, scaling)
    return run, make_batches(recipe, table, store, run, objective, device)


def drawn(source, step):
    source.prepare(step)
    return [part.cpu().clone() for part in source.make()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Clips of two maps, whose table is in another order than the store."""
    rng = np.random.default_rng(0)
    clips = {f"{index:02}": rng.normal(index, 2, (rng.integers(1, 60), 2, MELS)) for index in range(20)}
    return table_of(list(clips)[::-1]), write_store(tmp_path_factory.mktemp("store"), clips)


@pytest.mark.parametrize("neighbours", [None, 4])
def test_batches_from_shards_equal_those_from_a_copy(data, neighbours):
    (table, store), recipe = data, recipe_of(audio_channels=2, neighbours=neighbours)
    run, source = batches_of(table, store, recipe, "event")
    features, starts, lengths = store.bank(table.filenames)
    np.testing.assert_allclose(run.mean[0], features.mean((0, 1)), rtol=1e-5)
    arrays = (
        features,
        np.c_[starts, lengths],
        run.scaler().numpy(),
        table.targets,
        frame_targets(table, lengths, 100),
    )
    copy = Bank(*map(torch.from_numpy, arrays))
    sampler = Sampler(copy, recipe, FRAMES, table.filenames)
    for step in (0, 511, 512, 5000, 1):
        plan = sampler.block(step // 512).reshape(512, -1)[step % 512]
        torch.testing.assert_close(
            drawn(source, step), list(mixup_batch_plain(copy, plan_tensor(plan), FRAMES))
        )


def test_a_shard_that_is_cut_short_is_named(tmp_path):
    write_store(tmp_path, {"a": np.zeros((40, 1, MELS))}, writers=1)
    (shard,) = tmp_path.glob("shards/*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match=f"{shard.name} is missing or cut short"):
        FeatureStore(tmp_path).mapped(["a"])


def test_a_terabyte_costs_no_memory_and_its_last_frame_is_reached(tmp_path):
    frames, clips = 1 << 24, 1400
    path, size = shard_path(empty_store(tmp_path), "0-0"), frames * MELS * 4
    path.parent.mkdir()
    with path.open("wb") as file:  # sparse
        file.seek(clips * size - 4 * MELS)
        file.write(np.full(MELS, 7, "f").data)
    names = [f"{index:04}" for index in range(clips)]
    write_index(
        tmp_path, "0-0", "", [(name, Entry(at * size, frames, 1, MELS), "") for at, name in enumerate(names)]
    )
    table, store, recipe = table_of(names), FeatureStore(tmp_path), recipe_of()
    run = run_for(recipe, "event", table, [np.ones((1, MELS), "f")] * 2)
    tracemalloc.start()
    try:
        for objective in ("event", "tag"):
            assert drawn(make_batches(recipe, table, store, run, objective, CPU), 10**7)[0].isfinite().all()
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    bank, _ = mapped_bank(recipe, names, store, FRAMES)
    assert bank.features_of(torch.tensor([-2, -1]) + clips * frames)[:, 0, 0].tolist() == [0, 7]
    path.unlink()


def test_a_sampled_scaler_sees_every_part_of_the_clips(tmp_path, monkeypatch):
    monkeypatch.setattr(scaler, "_SAMPLED_STRETCHES", 500)
    monkeypatch.setattr(scaler, "_STRETCH_BYTES", 8 * MELS)
    ramp = np.linspace(0, 10, 40)[:, None, None] + np.zeros((1, MELS))
    store = write_store(tmp_path, {f"{index:03}": ramp + index / 50 for index in range(500)})
    whole, sampled = (
        store_scaler(recipe_of(neighbours=count), store.filenames[:500], store, FRAMES) for count in (None, 1)
    )
    assert not np.array_equal(whole, sampled)
    np.testing.assert_allclose(sampled, whole, rtol=0.05)


def plain_bank(features, length, targets):
    spans = torch.stack([torch.arange(len(targets)) * length, torch.full((len(targets),), length)], 1)
    return Bank(features, spans, torch.ones(2, 1, 1), torch.tensor(targets))


@pytest.mark.parametrize("balanced", [False, True])
def test_neighbours_come_in_one_block_and_not_in_one_batch(balanced):
    count, rng = 3 * 4096, np.random.default_rng(0)
    stored_at = rng.permutation(count)
    bank = plain_bank(torch.zeros(count, 1, 1), 1, np.eye(4, dtype="f")[stored_at % 4])
    sampler = Sampler(bank, recipe_of(neighbours=16, balanced=balanced), 1, [f"{at:05}" for at in stored_at])
    blocks = np.stack([stored_at[sampler.block(index)["clips"][:, 0]] for index in range(6)])
    assert (np.sort(blocks.reshape(2, -1)) == np.arange(count)).all()
    assert all(len(np.unique(block // 16)) == 4096 // 16 for block in blocks)
    assert len(np.intersect1d(blocks[0], blocks[3])) < 0.45 * 4096
    assert np.mean([len(set(batch)) for batch in blocks.reshape(-1, 8) // 16]) > 7.8
    assert not balanced or all(set(batch) == {0, 1, 2, 3} for batch in blocks.reshape(-1, 8) % 4)


def test_a_rare_class_is_drawn_evenly_from_outside_the_pieces():
    labels = np.random.default_rng(0).choice(3, 20_000, p=[0.7, 0.28, 0.02])
    bank = plain_bank(torch.zeros(len(labels), 1, 1), 1, np.eye(3, dtype="f")[labels])
    clips = Sampler(bank, recipe_of(neighbours=16), 1).block(1000)["clips"][:, 0]
    assert np.ptp(np.bincount(labels[clips])) <= 1
    is_rare, draws = labels[clips] == 2, np.bincount(clips, minlength=len(labels))
    assert len(np.unique(clips[~is_rare] // 16)) <= 4096 // 16 + 2 and draws[labels != 2].max() == 2
    assert draws[labels == 2].min() >= 2 and draws[labels == 2].max() <= 5


def sparse_sounds(length):
    """Eight clips that are quiet but for one frame in each hundred."""
    features = torch.full((8 * length, 1, 1), -100.0)
    features[70::100] = -20
    return plain_bank(features, length, np.eye(8, dtype="f"))


@pytest.mark.parametrize("length", [200, 3000])
def test_crops_of_a_large_bank_hold_a_sound_from_anywhere_in_the_clip(length):
    offsets = Sampler(sparse_sounds(length), recipe_of(neighbours=2), FRAMES).block(0)["offsets"]
    assert ((70 - offsets) % 100 < FRAMES).all() and len(np.unique(offsets // 100)) == length // 100


@pytest.mark.parametrize("neighbours", [None, 2])
def test_a_rank_gets_its_rows_of_the_same_plan_and_reads_ahead_for_them(neighbours):
    bank, asked, rows = sparse_sounds(3000), np.zeros(4 * 8 * 3000, bool), np.array([6, 7, 0])

    def read_ahead(begins, ends):
        for begin, end in zip(begins, ends, strict=True):
            asked[begin:end] = True

    sampler = Sampler(bank, recipe_of(neighbours=neighbours), FRAMES)
    own = sampler.block(3, rows, read_ahead)
    assert own.tobytes() == sampler.block(3).reshape(-1, 8)[:, rows].tobytes()
    assert asked.reshape(-1, 4)[(3000 * own["clips"] + own["offsets"])[..., None] + np.arange(FRAMES)].all()


def test_reading_ahead_joins_near_ranges_and_splits_long_ones(data, monkeypatch):
    shards, requests, kilo = data[1].mapped(["00"]).shards, [], 1024
    monkeypatch.setattr(shard_map, "_GAP_BYTES", 128 * kilo)
    monkeypatch.setattr(shard_map._libc, "madvise", lambda *request: requests.append(request[:2]))
    shards.read_ahead(kilo * np.array([1024, 0, 64, 65]), kilo * np.array([1224, 8, 100, 70]))
    start = shards.memory.ctypes.data
    assert [((at - start) / kilo, size / kilo) for at, size in requests] == [
        (0, 100),
        (1024, 128),
        (1152, 72),
    ]


@pytest.mark.parametrize("crops", ["random", "start", "segments"])
def test_a_bank_is_uploaded_in_parts_and_gives_the_same_batches(data, monkeypatch, crops):
    monkeypatch.setattr(batches, "_UPLOAD_BYTES", 1000)
    _, source = batches_of(*data, recipe_of(audio_channels=2, crops=crops, segment_hop_seconds=0.07), "event")
    expected = drawn(source, 3)
    source._bank = batches._upload(source._bank, CPU)
    assert source._bank.places is None
    torch.testing.assert_close(drawn(source, 3), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0, 0.4], ids=["fed from the host", "resident"])
def test_a_busy_gpu_gets_each_batch_in_turn_and_does_not_wait(data, monkeypatch, share):
    monkeypatch.setattr(batches, "_BANK_MEMORY_SHARE", share)
    recipe, gpu = recipe_of(audio_channels=2, crops="start", neighbours=2), torch.device("cuda", 0)
    (_, on_host), (_, on_gpu) = (batches_of(*data, recipe, "event", device) for device in (CPU, gpu))
    steps, seen, clock = range(500, 530), [], WaitClock(gpu)
    on_gpu.prepare(steps[0])
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    begin.record()
    for step in steps:
        with clock.waiting():
            on_gpu.prepare(step)
        torch.cuda._sleep(40_000_000)  # the batch must outlast the host's work on the next ones
        seen.append([part.clone() for part in (*on_gpu.make(), on_gpu.lengths)])
    end.record()
    end.synchronize()
    assert clock.take_seconds() < 0.2 * begin.elapsed_time(end) / 1e3
    for step, parts in zip(steps, seen, strict=True):
        expected = [*drawn(on_host, step), on_host.lengths]
        torch.testing.assert_close([part.cpu() for part in parts], expected, rtol=1e-4, atol=1e-4)
