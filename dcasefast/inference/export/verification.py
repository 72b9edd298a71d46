"""Compares an exported model, under ONNX Runtime, with the predictor that it came from."""

import math

import numpy as np
import onnxruntime

from ...data.directions import to_vectors
from ...data.store.file_features import waveform_features
from ..predictor import Predictor
from ..streaming.scoring import score_features


def largest_difference(
    session: onnxruntime.InferenceSession, predictor: Predictor, waves: np.ndarray
) -> float:
    """Over all scores for a batch of waveforms. A direction counts as a vector as long as its score."""
    clips, steps, *angles = session.run(None, {"waveform": waves})
    differences: list[np.ndarray] = []
    for row, wave in enumerate(waves):
        expected = predictor.mean(
            [
                score_features(run, [waveform_features(wave, run.front_end, run.intensity)])[0]
                for run in predictor.runs
            ]
        )
        if expected.steps.shape != steps[row].shape:
            return math.inf
        differences += clips[row] - expected.clip, steps[row] - expected.steps
        if expected.angles is not None:
            apart = to_vectors(angles[0][row], 1) - to_vectors(expected.angles, 1)
            differences.append(apart * expected.steps[:, None])
    return float(np.max([np.abs(difference).max() for difference in differences]))


def probes(predictor: Predictor) -> list[np.ndarray]:
    """Two waveforms shorter than a crop, and one that spans several windows and ends within a step."""
    runs, rng = predictor.runs, np.random.default_rng(0)
    frame = max(run.front_end.n_fft + run.front_end.hop_length for run in runs)
    short = min(run.min_frames * run.front_end.hop_length for run in runs) // 3
    long = max(run.window_frames * run.front_end.hop_length for run in runs) * 5 // 3
    return [
        _noise_and_sweep(rng, count, runs[0].audio_channels, frame + samples)
        for count, samples in ((2, short), (1, long))
    ]


def _noise_and_sweep(rng: np.random.Generator, count: int, channels: int, samples: int) -> np.ndarray:
    time = np.linspace(0, 1, samples)
    shape = (count, channels) if channels > 1 else (count,)
    swell = 10 ** (np.sin(time * rng.uniform(10, 40, (*shape, 1))) - 2)
    sweep = rng.uniform(0.01, 0.1, (*shape, 1)) * np.sin(np.pi / 2 * samples * time**2)
    return np.asarray(swell * rng.standard_normal((*shape, samples)) + sweep, np.float32)
