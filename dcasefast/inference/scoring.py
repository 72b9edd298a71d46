"""Clip and step scores for the features of recordings of any length."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.file_features import silent_frame
from ..models import CNN, DirectionCNN
from ..models.run import Run
from .device import autocast, convolution_search

# Frames in one pass through the model, which bounds its memory.
_BATCH_FRAMES = {"cpu": 4096, "cuda": 32768}


class Scores(NamedTuple):
    clip: np.ndarray  # (classes,)
    steps: np.ndarray  # (steps, classes)
    frames_per_step: int
    angles: np.ndarray | None = None  # (steps, 2, classes): azimuth and elevation in degrees

    def steps_at(self, frames: np.ndarray) -> np.ndarray:
        """The step that each of these frames lies in. The last step holds to the end of the recording."""
        return np.minimum(frames // self.frames_per_step, len(self.steps) - 1)

    def at(self, frames: np.ndarray) -> np.ndarray:
        """The scores at these frames."""
        return self.steps[self.steps_at(frames)]


def segment_starts(length: int, frames: int, hop: int) -> list[int]:
    """Where segments of `frames` begin: `hop` apart, and then one that ends with the recording."""
    last = max(length - frames, 0)
    return [*range(0, last, hop), last]


@torch.no_grad()
def score_features(run: Run, recordings: Sequence[np.ndarray], precision: str = "fp32") -> list[Scores]:
    """Scores for each unscaled (frames, channels, mels) array, from the run's model in evaluation mode."""
    if not (hop := run.segment_hop_frames):
        return _score_whole(run, recordings, precision)
    size = run.window_frames
    starts = [segment_starts(len(features), size, hop) for features in recordings]
    segments = [one[at : at + size] for one, own in zip(recordings, starts, strict=True) for at in own]
    scores = iter(_score_whole(run, segments, precision))
    return [_join_segments(own, [next(scores) for _ in own]) for own in starts]


def _score_whole(run: Run, recordings: Sequence[np.ndarray], precision: str) -> list[Scores]:
    model, device = run.model, next(run.model.parameters()).device
    with convolution_search(False), autocast(device, precision):
        embeddings = _embed(model, run.scaler().to(device), [_filled(run, one) for one in recordings])
    scores = []
    for features, steps in zip(recordings, embeddings, strict=True):
        clip, local = _apply_heads(run, steps.float())
        own = math.ceil(len(features) / model.frames_per_step)
        angles = None
        if isinstance(model, DirectionCNN):
            angles = model.step_angles(steps[:own].float()).cpu().numpy()
        scores.append(Scores(clip, local[:own], model.frames_per_step, angles))
    return scores


def _filled(run: Run, features: np.ndarray) -> np.ndarray:
    """At least `min_frames`, made as in training."""
    if run.pad_with_silence and len(features) < run.min_frames + run.model.frames_per_step:
        filled = np.empty((run.min_frames, *features.shape[1:]), np.float32)
        filled[: len(features)] = features[: run.min_frames]
        if len(features) < run.min_frames:
            filled[len(features) :] = silent_frame(run.front_end, run.audio_channels, run.intensity)
        return filled
    if len(features) < run.min_frames:
        return np.resize(features, (run.min_frames, *features.shape[1:]))
    return features


def _join_segments(starts: list[int], segments: list[Scores]) -> Scores:
    """The mean of their clip scores. Each step comes from the last segment that holds it."""
    stride, last = segments[0].frames_per_step, segments[-1]
    firsts = np.array(starts) // stride
    steps = np.arange(firsts[-1] + len(last.steps))
    holders = np.searchsorted(firsts, steps, "right") - 1
    places = holders, np.minimum(steps - firsts[holders], len(last.steps) - 1)
    angles = None if last.angles is None else np.array([one.angles for one in segments])[places]
    clip = np.mean([one.clip for one in segments], 0)
    return Scores(clip, np.array([one.steps for one in segments])[places], stride, angles)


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
