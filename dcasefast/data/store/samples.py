"""A waveform in the shape of features, so that the store and the batch kernel can hold it."""

from collections.abc import Iterator

import numpy as np

from ..audio import AudioReader


def sample_blocks(reader: AudioReader, hop_length: int) -> Iterator[np.ndarray]:
    """(rows, channels, hop_length) blocks: a row for each centred frame, the last filled up with zeros."""
    channels = 1 if reader.mono else reader.source_channels
    rest = np.empty((channels, 0), np.float32)
    for block in reader.blocks():
        samples = np.concatenate([rest, np.atleast_2d(block)], 1)
        whole, rest = np.split(samples, [samples.shape[1] // hop_length * hop_length], 1)
        yield whole.reshape(channels, -1, hop_length).swapaxes(0, 1)
    yield np.pad(rest, ((0, 0), (0, hop_length - rest.shape[1])))[None]
