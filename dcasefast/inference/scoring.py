"""Clip and step scores for the features of recordings of any length."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..models import CNN
from ..models.run import Run
from .device import autocast, convolution_search

# Frames in one pass through the model, which bounds its memory.
_BATCH_FRAMES = {"cpu": 4096, "cuda": 32768}


class Scores(NamedTuple):
    clip: np.ndarray  # (classes,)
    steps: np.ndarray  # (steps, classes)
    frames_per_step: int

    def at(self, frames: np.ndarray) -> np.ndarray:
        """The scores at these frames. The last step holds to the end of the recording."""
        return self.steps[np.minimum(frames // self.frames_per_step, len(self.steps) - 1)]


@torch.no_grad()
def score_features(run: Run, recordings: Sequence[np.ndarray], precision: str = "fp32") -> list[Scores]:
    """Scores for each unscaled (frames, channels, mels) array, from the run's model in evaluation mode."""
    model, device = run.model, run.model.fc.weight.device
    filled = [
        np.resize(features, (run.min_frames, *features.shape[1:]))
        if len(features) < run.min_frames
        else features
        for features in recordings
    ]
    with convolution_search(False), autocast(device, precision):
        embeddings = _embed(model, run.scaler().to(device), filled)
    scores = []
    for features, steps in zip(recordings, embeddings, strict=True):
        clip, local = _apply_heads(run, steps.float())
        own_steps = math.ceil(len(features) / model.frames_per_step)
        scores.append(Scores(clip, local[:own_steps], model.frames_per_step))
    return scores


def _embed(model: CNN, scaler: Tensor, recordings: Sequence[np.ndarray]) -> list[Tensor]:
    """What `model.embed` gives for each whole recording, from batches of pieces of equal length."""
    limit, context, stride = _BATCH_FRAMES[scaler.device.type], model.context_frames, model.frames_per_step
    # Each piece of a long recording brings along all the frames that its steps depend on.
    piece_frames = limit - 2 * context
    by_length = collections.defaultdict(list)
    for index, features in enumerate(recordings):
        for start in range(0, len(features) - stride + 1, piece_frames):
            before = min(start, context)
            piece = features[start - before : start + piece_frames + context]
            by_length[len(piece)].append((index, start, before // stride, piece))

    parts: list[dict[int, Tensor]] = [{} for _ in recordings]
    mean, scale = scaler.unsqueeze(2)
    for length, pieces in by_length.items():
        for first in range(0, len(pieces), limit // length):
            batch = pieces[first : first + limit // length]
            inputs = torch.from_numpy(np.stack([piece for *_, piece in batch])).to(scaler.device)
            embedded = model.embed(inputs.transpose(1, 2).contiguous().sub_(mean).mul_(scale))
            for (index, start, skipped, _), steps in zip(batch, embedded, strict=True):
                parts[index][start] = steps[skipped : skipped + piece_frames // stride]
    return [torch.cat([part[start] for start in sorted(part)]) for part in parts]


def _apply_heads(run: Run, steps: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """A recording's clip and step scores, from windows that overlap by at least half."""
    model, count = run.model, len(steps)
    window = min(run.window_frames // model.frames_per_step, count)
    starts = np.linspace(0, count - window, math.ceil(2 * (count - window) / window) + 1).round().astype(int)
    windows = model.clip_logits(torch.stack([steps[start : start + window] for start in starts]))
    logits = torch.cat([windows, model.step_logits(steps)])
    scores = (logits.softmax(1) if run.single_label else logits.sigmoid()).cpu().numpy()
    of_windows, of_steps = scores[: len(starts)], scores[len(starts) :]
    # A model that learnt from clip labels can be trusted about a step only where it hears the class at all.
    heard = np.zeros_like(of_steps)
    for start, of_window in zip(starts, of_windows, strict=True):
        np.maximum(heard[start : start + window], of_window, out=heard[start : start + window])
    return of_windows.mean(0) if run.single_label else of_windows.max(0), np.minimum(of_steps, heard)
