"""Mixup on waveforms: the batch kernel mixes samples, and the front end runs on its result."""

import torch
import torch.nn.functional as F

from ...models.run import Run
from ...ops.logmel import logmel
from ...ops.mixup_batch import Batch
from ..losses import Examples
from .feeding import Batches
from .remix import Remix


class WaveformBatches:
    """Batches of features from batches of samples, whose frames are rows of one hop."""

    def __init__(self, samples: Batches, run: Run, remix: Remix) -> None:
        self._samples, self._front_end, self._remix = samples, run.front_end, remix
        self.device = samples.device

    @property
    def lengths(self) -> torch.Tensor | None:
        return self._samples.lengths

    def prepare(self, step: int) -> None:
        self._samples.prepare(step)
        self._remix.prepare(step)

    def make(self) -> Batch:
        batch, front_end = self._samples.make(), self._front_end
        count, _, frames, _ = batch.inputs.shape
        waves = batch.inputs.flatten(1)
        if front_end.frame_count(waves.shape[1]) < frames:  # without centring
            waves = F.pad(waves, (0, front_end.n_fft))
        features = logmel(waves, front_end)[..., :frames, :].reshape(count, -1, frames, front_end.n_mels)
        return Batch(*self._remix(Examples(features, *batch[1:]))[:3])
