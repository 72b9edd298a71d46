"""The log-mel functions that take arrays and tensors alike."""

import sys
from typing import Any

from . import features


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def logmel(
    x: Any, sample_rate: int, *, preset: str | None = None, lengths: Any = None, **options: Any
) -> Any:
    """The log-mel spectrogram of a NumPy array or a tensor, as float32 of the same kind on the same device.

    (..., samples) becomes (..., 1 + samples // hop_length, n_mels). Samples are floats, or int16, which is
    divided by 32768. `options` are the fields of features.LogMelSettings, and change the defaults
    (n_fft=1024, hop_length=500, n_mels=64, fmin=50, fmax=14000 or Nyquist, decibels) or those of the named
    `preset`. `lengths` gives each clip's own number of samples in a padded batch.
    """
    if _is_tensor(x):
        from .ops.logmel import logmel_with_options

        return logmel_with_options(x, sample_rate, preset, lengths, options)
    return features.logmel(x, features.make_settings(sample_rate, preset, **options), lengths)


class LogMelStream(features.LogMelStream):
    """dcasefast.logmel for audio that arrives in chunks, as arrays or as tensors.

    The results of `push(chunk)` and `finish()`, joined in time, equal the whole recording's features.
    """

    def __init__(self, sample_rate: int, *, preset: str | None = None, **options: Any) -> None:
        super().__init__(features.make_settings(sample_rate, preset, **options))

    def _operations_for(self, chunk: Any) -> Any:
        if not _is_tensor(chunk):
            return super()._operations_for(chunk)
        from .ops.logmel_stream import operations_for

        return operations_for(chunk.device)
