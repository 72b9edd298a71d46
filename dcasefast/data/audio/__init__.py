"""Finding and decoding recordings."""

from .reader import AudioError, AudioReader, load_audio

__all__ = ["AudioError", "AudioReader", "load_audio"]
