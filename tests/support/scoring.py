"""Untrained runs in memory, their inputs, and the tables that they write."""

import csv

import numpy as np
import torch

import dcasefast
from dcasefast.decoding.settings import Decoding
from dcasefast.models.run import Run
from tests.support.tones import FRONT_END


def random_run(seed=0, name="cnn9-avg", head="clip", single_label=False, window_frames=640):
    torch.manual_seed(seed)
    model = dcasefast.create_model(name, 3, head=head).eval()
    model.fc.weight.data *= 0.2
    mean, std = np.linspace(-30, -20, 8, dtype="f")[None], np.linspace(8, 12, 8, dtype="f")[None]
    classes, decoding = ["a", "b", "c"], Decoding.uniform(3)
    return Run(name, model, FRONT_END, mean, std, classes, single_label, 16, window_frames, decoding)


def noise_features(frames, seed=0):
    return np.random.default_rng(seed).normal(-25, 10, (frames, 1, 8)).astype(np.float32)


def read_table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
