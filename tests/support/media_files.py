"""Recordings and videos that FFmpeg writes."""

import av
import numpy as np

from dcasefast.data.audio import AudioReader


def read_whole(source, start=0, count=None):
    """(samples, channels) at the recording's own rate, and the reader's remark."""
    with AudioReader(source, mono=False) as reader:
        blocks = [np.zeros((0, reader.source_channels), np.float32), *reader.source_blocks(start, count)]
    return np.concatenate(blocks), reader.remark


def sweep(seconds, rate, channels=1):
    """(samples, channels) that a lossy codec keeps well, and in which no two moments are alike."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    start = 300 + 170 * np.arange(channels)
    return (0.3 * np.sin(2 * np.pi * (start * time + 400 * time**2 / seconds))).astype(np.float32)


def encode(path, samples, rate, codec, *, container=None, video=None, video_seconds=None, options=None):
    """`samples` of None gives a video without sound."""
    with av.open(str(path), "w", container, options) as file:
        if video:
            picture = file.add_stream(video, rate=25, width=16, height=16)
        if samples is not None:
            layout = {1: "mono", 2: "stereo", 6: "5.1"}[samples.shape[1]]
            settings = {"format": "fltp", "bit_rate": 64000} if codec == "libmp3lame" else {}
            sound = file.add_stream(codec, rate=rate, layout=layout, **settings)
        for index in range(round(25 * (video_seconds or len(samples) / rate)) if video else 0):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), index % 256, np.uint8))
            file.mux(picture.encode(frame))
        if video:
            file.mux(picture.encode(None))
        if samples is not None:
            for start in range(0, len(samples), 4096):
                frame = av.AudioFrame.from_ndarray(
                    samples[start : start + 4096].reshape(1, -1), "flt", layout
                )
                frame.sample_rate, frame.pts = rate, start
                file.mux(sound.encode(frame))
            file.mux(sound.encode(None))
    return path
