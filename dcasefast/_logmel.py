"""The log-mel functions that take arrays and tensors alike."""

import sys
from typing import Any

from . import features


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def logmel(
    x: Any, sample_rate: int, *, preset: str | None = None, lengths: Any = None, **options: Any
) -> Any:
    """The log-mel spectrogram of a NumPy array or a tensor. A tensor's has a gradient.

    Args:
        x: (..., samples) of floats, or of int16, which is divided by 32768. Leading axes are clips or
            channels, each treated alone.
        sample_rate: The rate of `x`, in Hz. Nothing is resampled.
        preset: A published front end: "kong", "panns", "wang", "desed", "whisper" or "kaldi".
        lengths: Each clip's own number of samples in a padded batch. A clip gets the frames that it would
            get alone, and silence after them.
        **options: Fields of `features.LogMelSettings`. They change the preset, or the defaults: `n_fft=1024`,
            `hop_length=500`, `n_mels=64`, `fmin=50`, `fmax=14000` or Nyquist, decibels.

    Returns:
        float32 (..., frames, n_mels), or with `deltas=True` (..., 3, frames, n_mels), of the same kind as `x`
        and on its device. By default there are `1 + samples // hop_length` frames.

    Raises:
        InputError: For a bad setting, or a waveform of another type or laid out as (samples, channels).

    Example:
        >>> import numpy as np
        >>> clips = np.zeros((8, 160000), np.float32)
        >>> logmel(clips, 16000, preset="kaldi").shape
        (8, 998, 80)
    """
    if is_tensor(x):
        from .ops.logmel import logmel_with_options

        return logmel_with_options(x, sample_rate, preset, lengths, options)
    return features.logmel(x, features.make_settings(sample_rate, preset, **options), lengths)


class LogMelStream(features.LogMelStream):
    """dcasefast.logmel for audio that arrives in chunks, as arrays or as tensors.

    The results of `push(chunk)` and `finish()`, joined in time, equal the whole recording's features. Chunks
    are (..., samples) of any length. They are copied, so the caller may reuse its buffer.

    Args:
        sample_rate: The rate of the chunks, in Hz.
        preset: As for `logmel`.
        **options: As for `logmel`, except `top_db` and `pad_mode="wrap"`, which need the whole recording.

    Example:
        >>> import numpy as np
        >>> stream = LogMelStream(32000)
        >>> parts = [stream.push(np.zeros(8000, np.float32)) for _ in range(4)]
        >>> np.concatenate([*parts, stream.finish()]).shape
        (65, 64)
    """

    def __init__(self, sample_rate: int, *, preset: str | None = None, **options: Any) -> None:
        super().__init__(features.make_settings(sample_rate, preset, **options))

    def _operations_for(self, chunk: Any) -> Any:
        if not is_tensor(chunk):
            return super()._operations_for(chunk)
        from .ops.logmel_stream import operations_for

        return operations_for(chunk.device)
