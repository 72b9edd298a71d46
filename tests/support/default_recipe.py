"""Small data for the tests of the default recipe and its teachers."""

import soundfile
import torch

from dcasefast.ops.mixup_batch import Bank
from dcasefast.training.batches.remix import identity_scaler
from dcasefast.training.sources import read_training_data
from tests.support.tones import PITCHES, tone

SMALL = {"n_mels": 16, "batch_size": 8, "device": "cpu"}


def clips_of(folder, seconds, rate, label="{name}"):
    """Training data of six clips. `label` is what follows a file's name in its row."""
    rows = ["filename,label" + ",onset,offset" * label.count(",0.1,")]
    for index, name in enumerate(2 * list(PITCHES)):
        soundfile.write(folder / f"{index}.wav", tone(name, seconds, index, rate), rate)
        rows.append(f"{index}.wav,{label.format(name=name)}")
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")
    return read_training_data(folder, folder / "labels.csv", None, None, None)


def ramp_bank(clips=4, length=100):
    """Each frame's features and targets are its place in its clip."""
    places = torch.arange(float(length)).repeat(clips)
    spans = torch.stack([torch.arange(clips) * length, torch.full((clips,), length)], 1)
    features = places[:, None, None].repeat(1, 1, 8)
    return Bank(features, spans, identity_scaler(1, 8), torch.ones(clips, 1), places[:, None])
