"""The log-mel front end as a module."""

import dataclasses
from typing import Any

from torch import Tensor, nn

from ..features import LogMelSettings, make_settings
from ..ops.logmel import logmel


class LogMel(nn.Module):
    """`dcasefast.logmel` with fixed settings. Call it as `module(waveform, lengths=None)`.

    It has no parameters or buffers: it runs where its input is, and in float32 whatever the model is cast to.

    Args:
        sample_rate: The rate of the audio in Hz, or a whole `LogMelSettings`.
        preset: As for `dcasefast.logmel`.
        **options: As for `dcasefast.logmel`.

    Example:
        >>> import torch
        >>> LogMel(16000, preset="kaldi")(torch.zeros(4, 16000)).shape
        torch.Size([4, 98, 80])
    """

    def __init__(
        self, sample_rate: int | LogMelSettings, *, preset: str | None = None, **options: Any
    ) -> None:
        super().__init__()
        if isinstance(sample_rate, LogMelSettings):
            self.settings = make_settings(preset=preset, **(dataclasses.asdict(sample_rate) | options))
        else:
            self.settings = make_settings(sample_rate, preset, **options)

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        return logmel(waveform, self.settings, lengths)

    def extra_repr(self) -> str:
        shown = ("sample_rate", "n_fft", "hop_length", "n_mels")
        return ", ".join(f"{name}={getattr(self.settings, name)}" for name in shown)
