"""Training batches from a feature store: from the page cache against DataLoader, and from a cold disk."""

import functools
import itertools
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from comparison import OURS, wall_clock
from torch.utils.data import DataLoader, Dataset, RandomSampler

from dcasefast import Recipe
from dcasefast.data.clips import ClipTable, Events
from dcasefast.data.store import FeatureStore
from dcasefast.data.store.catalog import write_manifest
from dcasefast.data.store.writers import ShardWriter
from dcasefast.training.batches.banks import make_batches
from tests.support.plans import untrained_run

MELS, CLASSES, BATCH = 64, 10, 32
MEAN, STD = np.full((1, MELS), 0.5, "f"), np.full((1, MELS), 0.3, "f")
STORE_BYTES = 2_000_000_000
NEIGHBOURS = {641: 25, 65: 32}  # the defaults for a large store, by a clip's frames


def write_store(folder, frames):
    """2 GB of clips, with tags and three events each. The classes lie mixed, as they do in AudioSet."""
    rng, clips = np.random.default_rng(0), STORE_BYTES // (4 * MELS * frames)
    write_manifest(folder, {"layout": "store", "mono": True, "settings": {"sample_rate": 32000}})
    names, noise = [f"{index:07}.wav" for index in range(clips)], rng.random((frames + 99, 1, MELS), "f")
    writer = ShardWriter(folder, "", 0)
    for index, name in enumerate(names):
        writer.record(name, writer.write(name, [noise[index % 100 :][:frames]]))
    writer.close()
    labels, onsets = rng.integers(CLASSES, size=clips), rng.uniform(0, frames / 64, 3 * clips)
    events = Events(np.arange(clips).repeat(3), onsets, onsets + 1, labels.repeat(3))
    targets = np.eye(CLASSES, dtype="f")[labels]
    table = ClipTable(names, list("abcdefghij"), targets, np.ones(clips, bool), events)
    return table, FeatureStore(folder)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """A function from a clip's frames to the table and the store."""
    folder = tmp_path_factory.mktemp("stores")
    yield functools.cache(lambda frames: write_store(folder / str(frames), frames))
    shutil.rmtree(folder)


def our_source(table, store, frames, objective="tag", **settings):
    recipe = Recipe(model="crnn-small", batch_size=BATCH, objective=objective, **settings)
    run = untrained_run(recipe, objective, table.classes, frames, (MEAN, STD))
    return make_batches(recipe.settings(), table, store, run, objective, torch.device("cpu"))


def our_batches(source, first=0):
    for step in itertools.count(first):
        source.prepare(step)
        yield source.make()


class StockClips(Dataset):
    """Crops two clips, mixes, scales, shifts and masks them, in four passes and with two arrays."""

    def __init__(self, open_features, targets, frames):
        self.open_features, self.targets, self.frames = open_features, targets, frames
        self.features = None

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, clip):
        if self.features is None:  # in the worker, as HDF5 needs
            self.features, self.rng = self.open_features(), np.random.default_rng(os.getpid())
        rng, frames = self.rng, self.frames
        partner, *luck = rng.random(12).tolist()
        partner, weight = int(partner * len(self)), float(rng.beta(0.4, 0.4))
        first, second = (int(share * (self.features.shape[1] - frames + 1)) for share in luck[:2])
        mixed = self.features[clip, first : first + frames] * (weight / STD)
        mixed += self.features[partner, second : second + frames] * ((1 - weight) / STD)
        mixed += 0.6 * luck[2] - 0.3 - MEAN / STD
        for index, (view, widest) in enumerate([(mixed, 0.15), (mixed.T, 0.125)] * 2):
            width = int(luck[3 + index] * widest * len(view))
            start = int(luck[7 + index] * (len(view) - width))
            view[start : start + width] = 0
        return mixed[None], weight * self.targets[clip] + (1 - weight) * self.targets[partner]


def stock_batches(dataset, workers):
    sampler = RandomSampler(dataset, num_samples=10**9)
    return iter(DataLoader(dataset, BATCH, sampler=sampler, num_workers=workers))


def stock_files(table, store, folder):
    """The same features as one contiguous HDF5 data set and as one `.npy` file."""
    h5py = pytest.importorskip("h5py")
    shape = (len(table), *store[table.filenames[0]][:, 0].shape)
    array = np.lib.format.open_memmap(folder / "features.npy", "w+", "f", shape)
    for index, name in enumerate(table.filenames):
        array[index] = store[name][:, 0]
    with h5py.File(folder / "features.h5", "w") as file:
        file["features"] = array
    os.sync()
    return {
        "HDF5": lambda: h5py.File(folder / "features.h5")["features"],
        ".npy": lambda: np.load(folder / "features.npy", mmap_mode="r").view(np.ndarray),
    }


def drawing(source, count):
    return lambda: sum(1 for _ in itertools.islice(source, count))


def test_against_a_data_loader(compare, threads, stores, tmp_path):
    """Naming `neighbours` makes this store be read as one larger than memory is."""
    threads(2)
    table, store = stores(641)
    table, steps = table.select(np.arange(4096)), 128
    loaders = {
        f"{kind}, {workers} workers": drawing(
            stock_batches(StockClips(source, table.targets, 640), workers), steps
        )
        for kind, source in stock_files(table, store, tmp_path).items()
        for workers in (0, 2)
    }
    for case, neighbours in (("10 s clips", None), ("10 s clips, streamed", NEIGHBOURS[641])):
        ours = drawing(our_batches(our_source(table, store, 640, neighbours=neighbours)), steps)
        add_rate(compare(case, ours, loaders, seconds=1), steps)
    shutil.rmtree(tmp_path)


def add_rate(comparison, steps):
    comparison.columns["clips_per_second"] = round(steps * BATCH / comparison.seconds[OURS])


@pytest.mark.parametrize("neighbours", [None, NEIGHBOURS[641]])
@pytest.mark.parametrize(
    ("case", "frames", "objective"),
    [("10 s with frame targets", 640, "event"), ("2 s around a loud frame", 128, "tag")],
)
def test_other_examples(compare, threads, stores, case, frames, objective, neighbours):
    threads(2)
    source, steps = our_source(*stores(641), frames, objective, neighbours=neighbours), 256
    add_rate(compare(case + ", streamed" * bool(neighbours), drawing(our_batches(source), steps)), steps)


def evict(store):
    for path in store.folder.glob("shards/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def megabytes_from_disk():
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0]) / 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="empties the page cache of files")
@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize(("frames", "steps"), [(641, 128), (65, 512)])
def test_a_cold_store(compare, threads, stores, frames, steps, balanced):
    """So few steps that no clip comes twice, as none does while it is cached from a store beyond memory."""
    threads(2)
    (table, store), starts, megabytes = stores(frames), itertools.count(0, 1 << 20), {}

    def contender(name, neighbours, reads_ahead=True):
        source = our_source(table, store, frames - 1, neighbours=neighbours, balanced=balanced)
        if not reads_ahead:
            source._shards.read_ahead = lambda *_: None

        def seconds():
            evict(store)
            before, taken = (
                megabytes_from_disk(),
                wall_clock(drawing(our_batches(source, next(starts)), steps)),
            )
            source._planner.submit(source._shards.let_go).result()
            megabytes[name] = round(megabytes_from_disk() - before)
            return taken

        return name, seconds

    _, ours = contender(OURS, NEIGHBOURS[frames])
    peers = dict([contender("full shuffle", 1), contender("full shuffle, no read-ahead", 1, False)])
    case = f"cold, {frames // 64} s clips, {'balanced' if balanced else 'unbalanced'}"
    add_rate(compare(case, ours, peers, 0, lambda seconds: seconds(), megabytes_read=megabytes), steps)
