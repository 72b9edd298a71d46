"""A detector whose answers are known: class i is active wherever mel band i is loud."""

import numpy as np
import soundfile
import torch

from dcasefast.decoding.settings import Decoding
from dcasefast.features import LogMelSettings
from dcasefast.models.base import Model
from dcasefast.models.run import Run

RATE = 2000
PITCHES = {"low": 250, "high": 750}
FRONT_END = LogMelSettings(RATE, n_fft=32, hop_length=20, n_mels=2, fmin=0)


class Loudness(Model):
    def __init__(self, frames_per_step, context_frames):
        super().__init__(head="frame", mel_pool="avg", fused=False)
        self.frames_per_step, self.context_frames = frames_per_step, context_frames
        self.gain = torch.nn.Parameter(torch.ones(()))

    def embed(self, features):
        return torch.nn.functional.avg_pool2d(features[:, 0], (self.frames_per_step, 1))

    def step_logits(self, steps):
        return self.gain * steps


def loudness_run(front_end=FRONT_END, frames_per_step=1, recurrent=False, window_frames=100, classes=PITCHES):
    model = Loudness(frames_per_step, None if recurrent else frames_per_step).eval()
    mean, std = np.full((1, 2), -24, np.float32), np.full((1, 2), 4, np.float32)
    return Run(
        "loudness", model, front_end, mean, std, list(classes), False, 4, window_frames, Decoding.uniform(2)
    )


def write_calls(path, seconds, calls=(), rate=RATE, subtype="PCM_16"):
    """`calls` are (onset, offset, label). Their edges are soft, so that they stay in their band."""
    wave = np.random.default_rng(int(seconds * rate)).normal(0, 1e-3, round(seconds * rate))
    for onset, offset, label in calls:
        time = np.arange(round(onset * rate), round(offset * rate)) / rate
        edge = np.clip(np.minimum(time - onset, offset - time) / 0.01, 0, 1)
        wave[round(onset * rate) :][: len(time)] += 0.3 * edge * np.sin(2 * np.pi * PITCHES[label] * time)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, rate, subtype)
    return path
