"""Plain noise and silence as examples of no class. Recordings from one place hold few kinds of background."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from ...data.store.file_features import waveform_features
from ...models.run import Run
from ...ops.mixup_batch import Bank, Batch
from ..settings import BatchSettings
from .feeding import Batches
from .sampling import Sampler
from .source import BatchSource

# Power falls with these powers of the frequency: from blue noise, through white and pink, to brown.
_SLOPES = np.linspace(-0.5, 2, 6)
_DECIBELS = np.linspace(-80, -10, 8)
_CORNER_HERTZ = 20
_MOST_FRAMES = 256
_NOISE_STREAM = 4


class WithNoise:
    """Replaces `noise_share` of the examples. Which ones does not depend on the number of ranks."""

    def __init__(self, source: BatchSource, settings: BatchSettings, run: Run) -> None:
        self._source, self.device = source, source.device
        clips = _noises(settings, min(run.min_frames, _MOST_FRAMES))
        # Further spans stand for the examples that stay. A span's target says which kind it is.
        places = torch.arange(round(len(clips) / settings.noise_share))
        frames = torch.full_like(places, clips.shape[1])
        spans = torch.stack([places % len(clips) * frames, frames], 1)
        bank = Bank(clips.flatten(0, 1), spans, run.scaler(), (places < len(clips)).float()[:, None])
        plain = dataclasses.replace(
            settings,
            mixup=0,
            background_share=0,
            balanced=False,
            crops="random",
            crop_loudness=0,
            seed=(settings.seed + (_NOISE_STREAM << 56)) % 2**63,
        )
        self._clip_target = _target(settings, run).to(self.device)
        self._noise = Batches(bank, Sampler(bank, plain, run.min_frames), self.device)

    @property
    def lengths(self) -> Tensor | None:
        return self._source.lengths

    def prepare(self, step: int) -> None:
        self._source.prepare(step)
        self._noise.prepare(step)

    def make(self) -> Batch:
        batch, noise = self._source.make(), self._noise.make()
        is_noise = noise.clip_targets > 0
        return Batch(
            torch.where(is_noise[:, :, None, None], noise.inputs, batch.inputs),
            torch.where(is_noise, self._clip_target, batch.clip_targets),
            batch.frame_targets.masked_fill(is_noise[:, :, None], 0),
        )


def _target(settings: BatchSettings, run: Run) -> Tensor:
    """The background class if there is one. Otherwise none, which to a classifier is all classes alike."""
    if settings.background_class is not None and run.model.head == "clip":
        return torch.tensor([float(name == settings.background_class) for name in run.classes])
    return torch.tensor(1 / len(run.classes) if run.single_label else 0.0)


def _noises(settings: BatchSettings, frames: int) -> Tensor:
    """(clips, frames, channels, mels): each colour at each level, and silence."""
    front_end, rng = settings.front_end, np.random.default_rng([settings.seed, _NOISE_STREAM])
    samples = frames * front_end.hop_length + front_end.n_fft
    hertz = _CORNER_HERTZ + np.fft.rfftfreq(samples, 1 / front_end.sample_rate)
    waves = [np.zeros((settings.audio_channels, samples))] * 2
    for slope in _SLOPES:
        wave = np.fft.irfft(np.fft.rfft(rng.standard_normal(waves[0].shape)) * hertz ** (-slope / 2), samples)
        waves += [wave / wave.std() * 10 ** (level / 20) for level in _DECIBELS]
    features = [waveform_features(wave.astype(np.float32), front_end, settings.intensity) for wave in waves]
    return torch.from_numpy(np.stack([one[:frames] for one in features])).contiguous()
