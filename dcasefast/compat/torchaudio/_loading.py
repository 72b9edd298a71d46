"""torchaudio.load."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ..peers import Unsupported, drop_in
from ..recordings import opened


@drop_in("torchaudio:load")
def load(
    uri: Any,
    frame_offset: int = 0,
    num_frames: int = -1,
    normalize: bool = True,
    channels_first: bool = True,
    format: str | None = None,
    buffer_size: int = 4096,
    backend: str | None = None,
) -> tuple[Tensor, int]:
    """Reads a recording at its own rate. It needs neither TorchCodec nor FFmpeg.

    Args:
        uri: A file's name, or an open binary file.
        frame_offset: The first sample to read.
        num_frames: How many samples to read at most; -1 for all.
        normalize: Has no effect, as in torchaudio; nor have `format`, `buffer_size` and `backend`.
        channels_first: Whether the channels are the first axis.

    Returns:
        float32 samples whose full scale is 1, (channels, samples), and their rate.

    Example:
        ```python
        waveform, sample_rate = torchaudio.load("call.wav")
        ```
    """
    return _load(
        False, uri, frame_offset, num_frames, normalize, channels_first, format, buffer_size, backend
    )


def _load(
    only_plain: bool,
    /,
    uri: Any,
    frame_offset: int = 0,
    num_frames: int = -1,
    normalize: bool = True,
    channels_first: bool = True,
    format: str | None = None,
    buffer_size: int = 4096,
    backend: str | None = None,
) -> tuple[Tensor, int]:
    if isinstance(uri, str) and "://" in uri:
        raise Unsupported("the source is a URL")
    with opened(uri, None, False, only_plain) as reader:
        samples = reader.read(max(frame_offset, 0), None if num_frames < 0 else num_frames)
    if reader.remark:
        warnings.warn(f"{uri}: {reader.remark}", stacklevel=4)
    if (normalize, format, buffer_size, backend) != (True, None, 4096, None):
        warnings.warn("load ignores normalize, format, buffer_size and backend", stacklevel=4)
    waveform = torch.from_numpy(samples)
    return waveform if channels_first else waveform.T, reader.source_rate


# What `patch` gives to torchaudio.
load_plain = functools.partial(_load, True)
