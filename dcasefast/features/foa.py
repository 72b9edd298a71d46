"""Log-mels and intensity vectors of first-order Ambisonics, for NumPy arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _native
from ..errors import InputError
from .plan import HOST_QUEUE, Plan, as_waveform
from .settings import LogMelSettings
from .streaming import LogMelStream

FOA_CHANNELS, FOA_AXES = 4, 3
FOA_MAPS = FOA_CHANNELS + FOA_AXES


def foa_features(waveform: ArrayLike, settings: LogMelSettings) -> NDArray[np.float32]:
    """Log-mels and intensity vectors of first-order Ambisonics.

    The maps are the channels' log-mels, then the x, y and z of each bin's intensity, Re(conj(W) (X, Y, Z))
    over half the channels' summed power, through the mel filters.

    Args:
        waveform: (..., 4, samples), with the channels in the order W, Y, Z, X.
        settings: The front end, without `deltas`, `top_db` or Kaldi's steps within a frame.

    Returns:
        A float32 (..., 7, frames, mels) array.

    Example:
        >>> foa_features(np.zeros((4, 32000), np.float32), LogMelSettings(32000)).shape
        (7, 65, 64)
    """
    samples, plan = as_waveform(waveform), settings.plan
    check_foa_settings(settings)
    return _frames(plan, samples, -plan.padding[0], plan.frame_count(samples.shape[-1]))


class FoaStream(LogMelStream):
    """`foa_features` of audio that arrives in (..., 4, samples) chunks. It is used as `LogMelStream` is.

    Args:
        settings: The front end, as for `foa_features`.

    Example:
        >>> FoaStream(LogMelSettings(32000)).push(np.zeros((4, 3200), np.float32)).shape
        (7, 6, 64)
    """

    def __init__(self, settings: LogMelSettings) -> None:
        check_foa_settings(settings)
        super().__init__(settings)

    def _compute(self, start: int, frames: int) -> Any:
        return _frames(self.settings.plan, self._samples, start, frames)


def check_foa_settings(settings: LogMelSettings) -> None:
    if settings.deltas or settings.top_db is not None:
        raise InputError("intensity vectors cannot be combined with deltas or top_db")
    if settings.plan.preparation:
        raise InputError(
            "intensity vectors cannot be combined with Kaldi's framing, remove_dc or preemphasis"
        )


def count_maps(settings: LogMelSettings, audio_channels: int, intensity: bool) -> int:
    """The channels of the features of audio with this many channels."""
    if not intensity:
        return audio_channels * settings.channels
    check_foa_settings(settings)
    if audio_channels != FOA_CHANNELS:
        raise InputError(f"intensity vectors need audio_channels {FOA_CHANNELS}, got {audio_channels}")
    return FOA_MAPS


def count_recordings(shape: Sequence[int]) -> int:
    if len(shape) < 2 or shape[-2] != FOA_CHANNELS:
        raise InputError(f"first-order Ambisonics must be (..., 4, samples), got shape {tuple(shape)}")
    return math.prod(shape[:-2])


def _frames(plan: Plan, samples: NDArray[Any], start: int, frames: int) -> NDArray[np.float32]:
    recordings, kernels = count_recordings(samples.shape), _native.cpu_kernels()
    out = np.empty((recordings, FOA_MAPS, frames, plan.width), np.float32)
    channels = samples.reshape(recordings * FOA_CHANNELS, samples.shape[-1])
    kernels.foa_features(HOST_QUEUE, plan.on_host(kernels).handle, channels, start, out)
    return out.reshape(samples.shape[:-2] + out.shape[1:])
