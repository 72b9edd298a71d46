"""Log-mel spectrograms of NumPy arrays, and the checks that tensors share with them."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _native
from ..errors import InputError
from .plan import HOST_QUEUE, as_waveform
from .settings import LogMelSettings

_MOST_CHANNELS = 64
_CLIPS_NAMED = 5


def logmel(
    waveform: ArrayLike, settings: LogMelSettings, lengths: ArrayLike | None = None
) -> NDArray[np.float32]:
    """`dcasefast.logmel` for an array, with the settings as one value.

    Args:
        waveform: (..., samples) of floats or int16.
        settings: The front end.
        lengths: Each clip's own number of samples in a padded batch.

    Returns:
        A float32 (..., frames, mels) array, or with deltas (..., 3, frames, mels).

    Example:
        >>> logmel(np.zeros(32000, np.float32), LogMelSettings(32000)).shape
        (65, 64)
    """
    samples = as_waveform(waveform)
    check_layout(samples.shape)
    plan, batch = settings.plan, samples.shape[:-1]
    own_lengths = None if lengths is None else checked_lengths(lengths, samples.shape)
    shape = (plan.frame_count(samples.shape[-1]), plan.width)
    out = np.empty(batch + ((3, *shape) if settings.deltas else shape), np.float32)
    levels = out[..., 0, :, :] if settings.deltas else out
    if not plan.fill(levels, samples, -plan.padding[0], own_lengths):
        warn_of_spoilt_clips(np.isfinite(levels).all(axis=(-2, -1)))
    if settings.deltas or settings.top_db is not None:
        counts = None if own_lengths is None else plan.frame_counts(own_lengths)
        finish(out.reshape(math.prod(batch), settings.channels, *shape), settings, counts)
    return out


def finish(
    maps: NDArray[np.float32], settings: LogMelSettings, frame_counts: NDArray[np.int64] | None = None
) -> None:
    """Applies top_db to channel 0 of (clips, channels, frames, mels), and fills the rest with deltas."""
    _native.cpu_kernels().logmel_finish(
        HOST_QUEUE, maps, frame_counts, settings.value_range, settings.delta_reach
    )


def check_layout(shape: Sequence[int]) -> None:
    """Refuses (samples, channels), as soundfile returns it, which would pass for a batch of tiny clips."""
    if len(shape) > 1 and 0 < shape[-1] <= _MOST_CHANNELS < shape[-2]:
        raise InputError(
            f"the waveform's shape is {tuple(shape)}, but samples must be the last axis: transpose it"
        )


def lengths_shape(given: Sequence[int], waveform: Sequence[int]) -> tuple[int, ...]:
    """The shape from which `lengths` broadcasts to the clips: a recording's channels share its length."""
    batch = tuple(waveform[:-1])
    if tuple(given) != batch[: len(given)]:
        raise InputError(f"lengths has shape {tuple(given)}, but the waveform holds {batch} clips")
    return (*given, *[1] * (len(batch) - len(given)))


def checked_lengths(lengths: ArrayLike, shape: Sequence[int]) -> NDArray[np.int64]:
    """One length for each clip of a waveform of this shape, as a flat array."""
    values = np.asarray(lengths)
    if values.size and (values.dtype.kind not in "iu" or values.min() < 0 or values.max() > shape[-1]):
        raise InputError(f"lengths must be whole numbers of samples from 0 to {shape[-1]}")
    return (
        np.broadcast_to(values.reshape(lengths_shape(values.shape, shape)), shape[:-1])
        .astype(np.int64)
        .ravel()
    )


def warn_of_spoilt_clips(is_finite: Any) -> None:
    spoilt = [tuple(index) if len(index) != 1 else index[0] for index in np.argwhere(~is_finite).tolist()]
    if spoilt:
        names = ", ".join(map(str, spoilt[:_CLIPS_NAMED])) + ", ..." * (len(spoilt) > _CLIPS_NAMED)
        where = f"clip {names}" if is_finite.ndim else "the waveform"
        warnings.warn(
            f"NaN or infinity in {where}: the frames around it are not finite", RuntimeWarning, stacklevel=4
        )
