"""WAV files, written byte by byte."""

import struct

import numpy as np

RATE = 8000


def noise(*shape):
    """Values that 16 bits hold exactly."""
    return (np.random.default_rng(0).integers(-20000, 20000, shape) / 32768).astype(np.float32)


def wav_bytes(data, size=None, bits=16, frame_bytes=2, after=b""):
    fmt = struct.pack("<HHIIHH", 1, 1, RATE, RATE * frame_bytes, frame_bytes, bits)
    size = len(data) if size is None else size
    head = b"RIFF" + struct.pack("<I", (size + 36) % 2**32) + b"WAVEfmt \x10\0\0\0" + fmt
    return head + b"data" + struct.pack("<I", size) + data + after


def pcm16(samples):
    return (samples * 32768).astype("<i2").tobytes()
