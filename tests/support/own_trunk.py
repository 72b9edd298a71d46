"""A user's module that registers a tiny trunk. Run as ranks, it trains under DistributedDataParallel."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dcasefast
from dcasefast.models import registry
from tests.support.tones import QUICK

OWN = QUICK | {"model": "tiny"}


def tiny(in_channels):
    return nn.Sequential(
        *(nn.Conv2d(in_channels, 8, 3, 2, 1), nn.BatchNorm2d(8, momentum=0.5), nn.ReLU()),
        *(nn.Conv2d(8, 16, (3, 4), padding=(1, 0)), nn.BatchNorm2d(16, momentum=0.5), nn.ReLU()),
    )


@pytest.fixture(autouse=True)
def tiny_trunk(monkeypatch):
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))
    dcasefast.register_model("tiny")(tiny)


def plain_loop(batches, model):
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for batch in batches:
        optimiser.zero_grad()
        F.cross_entropy(model(batch.inputs).clip_logits, batch.clip_targets).backward()
        optimiser.step()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dcasefast.register_model("tiny")(tiny)
    torch.distributed.init_process_group("gloo")
    batches = dcasefast.batches(folder / "audio", folder / "labels.csv", valid_fold=3, steps=30, **OWN)
    model = nn.parallel.DistributedDataParallel(batches.create_model())
    plain_loop(batches, model)
    batches.save(model, sys.argv[2])
    seen = {"batch": tuple(batches.at(7)[:2]), "weight": model.module.fc.weight, **batches.validate(model)}
    torch.save(seen, f"{sys.argv[2]}-{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
