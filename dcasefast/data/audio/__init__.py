"""Finding and decoding recordings."""

from .reader import AudioError, AudioReader, load_audio, read_sample_rate

__all__ = ["AudioError", "AudioReader", "load_audio", "read_sample_rate"]
