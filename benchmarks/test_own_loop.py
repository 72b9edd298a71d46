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
    return {"audio": folder / "audio", "labels": labels, "features": folder / "store", "device": "cpu"}


@pytest.mark.parametrize(("objective", "seconds"), [("tag", 2), ("tag", 10), ("event", 2), ("event", 10)])
def test_batches_alone(compare, data, objective, seconds):
    settings = {"objective": objective, "crop_seconds": seconds, "batch_size": BATCH, "steps": 10**6}
    ours = iter(dcasefast.batches(**data, **settings))
    source, steps = dcasefast.batches(**data, **settings)._source, itertools.count()

    def as_train_does():
        source.prepare(next(steps))
        return source.make()

    compare(f"{objective}, {BATCH} x {seconds} s", lambda: next(ours), {"train's source": as_train_does}, 0.5)


@pytest.mark.parametrize("model", ["crnn-small", "cnn9-avg"])
def test_whole_steps(compare, data, tmp_path, model):
    """Both times are of the steps alone, after the first, which chooses kernels."""
    settings = {"model": model, "batch_size": 16, "crop_seconds": 1, "steps": STEPS, "tune_on": "nothing"}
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
