"""A user's own loop on `dcasefast.batches`, beside `train` and beside the source that `train` draws from."""

import itertools
import time

import pytest
import torch
import torch.nn.functional as F

import dcasefast
from dcasefast.data.synthetic import write_soundscapes

STEPS, BATCH = 20, 32


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-loop")
    labels = write_soundscapes(folder, count=60, seconds=10)
    return {
        "audio": folder / "audio",
        "labels": labels,
        "features": folder / "store",
        "device": "cpu",
        "n_mels": 64,
    }


@pytest.mark.parametrize(("objective", "seconds"), [("tag", 2), ("tag", 10), ("event", 2), ("event", 10)])
def test_batches_alone(compare, data, objective, seconds):
    settings = {"objective": objective, "crop_seconds": seconds, "batch_size": BATCH, "steps": 10**6}
    ours = iter(dcasefast.batches(**data, **settings))
    source, steps = dcasefast.batches(**data, **settings)._source, itertools.count()

    def as_train_does():
        source.prepare(next(steps))
        return source.make()

    compare(f"{objective}, {BATCH} x {seconds} s", lambda: next(ours), {"train's source": as_train_does}, 0.5)


@pytest.mark.parametrize("model", ["compact", "crnn-small", "cnn9-avg"])
def test_whole_steps(compare, data, tmp_path, model):
    """Both times are the median step's."""
    settings = {"model": model, "batch_size": 16, "crop_seconds": 1, "steps": STEPS, "tune_on": "nothing"}
    settings["optimiser"] = "adamw"
    runs = itertools.count()

    def own_loop():
        batches, times = dcasefast.batches(**data, **settings), []
        network = batches.create_model()
        optimiser = torch.optim.AdamW(network.parameters(), fused=True)
        for batch in batches:
            optimiser.zero_grad()
            logits = network(batch.inputs).frame_logits
            F.binary_cross_entropy_with_logits(logits, batch.frame_targets).backward()
            optimiser.step()
            times.append(time.perf_counter())
        return torch.tensor(times, dtype=torch.float64).diff().median().item()

    def train():
        times, out = [], tmp_path / str(next(runs))
        dcasefast.train(
            **data, **settings, out=out, report=False, callbacks=lambda _: times.append(time.perf_counter())
        )
        return torch.tensor(times, dtype=torch.float64).diff().median().item()

    compare(f"a step of {model}", own_loop, {"train": train}, seconds=0, clock=lambda job: job())


@pytest.mark.parametrize("frames", [128, 640])
def test_augment(compare, frames):
    inputs, targets = torch.randn(BATCH, 1, frames, 64), torch.rand(BATCH, 10)

    def stock():
        weights, levels = torch.rand(2, BATCH, 1)
        mixed = torch.lerp(inputs.roll(1, 0), inputs, weights[..., None, None])
        mixed.add_(40).div_(15).add_(levels[..., None, None])
        for axis, size in ((2, frames), (3, 64)):
            begins, places = torch.randint(size, (BATCH, 2, 1)), torch.arange(size)
            covered = ((begins <= places) & (places < begins + size // 16)).any(1)
            mixed.masked_fill_(covered[:, None].unsqueeze(5 - axis), 0)
        return mixed, torch.lerp(targets.roll(1, 0), targets, weights)

    def ours():
        return dcasefast.augment(inputs, targets, mean=-40, std=15)

    compare(f"augment, {BATCH} x {frames} frames", ours, {"stock": stock})
