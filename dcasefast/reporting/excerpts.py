"""A stretch of a recording as a picture and as sound, both as data URLs."""

import base64
import dataclasses
import io
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from ..data.audio import AudioError, AudioReader
from ..data.audio.conversion import converted
from ..features import LogMelSettings, logmel

_LONGEST_SECONDS, _LONGEST_PLAYING_SECONDS = 10.0, 20.0
# A model that listens above this is played slowly, so that its highest frequency comes out at the second.
_ULTRASONIC_HZ, _SLOWED_TOP_HZ = 24000, 16000
_PLAYING_RATES = (16000, 22050, 32000, 44100)
_PEAK, _LARGEST_GAIN = 0.5, 100
_RANGE_DB, _SHADES, _MOST_COLUMNS = 80, 64, 1200


class Excerpt(NamedTuple):
    picture: str
    sound: str
    seconds: float  # fewer than were asked for, where the recording ends


def slowdown(front_end: LogMelSettings) -> int:
    top = front_end.highest_frequency
    return math.ceil(top / _SLOWED_TOP_HZ) if top > _ULTRASONIC_HZ else 1


def longest_excerpt(front_end: LogMelSettings) -> float:
    return min(_LONGEST_SECONDS, _LONGEST_PLAYING_SECONDS / slowdown(front_end))


def make_excerpt(
    path: Path, start: float, stop: float, front_end: LogMelSettings, channel: int | None = None
) -> Excerpt:
    """What the model hears from `start` to `stop` seconds, mixed to mono. Only that part is read."""
    with AudioReader(path, channel=channel) as reader:
        rate = reader.source_rate
        blocks = reader.source_blocks(round(start * rate), max(1, round((stop - start) * rate)))
        blocks_at_rate = list(converted(blocks, rate, front_end.sample_rate))
    if not blocks_at_rate:
        raise AudioError(path, f"has no samples at {start:.2f} s")
    wave = np.concatenate(blocks_at_rate)
    return Excerpt(
        _spectrogram(wave[:, 0], front_end), _sound(wave, front_end), len(wave) / front_end.sample_rate
    )


def picture_url(shares: np.ndarray, colours: str) -> str:
    """A PNG with a pixel for each value from 0 to 1, in one of Matplotlib's colour maps."""
    from matplotlib import colormaps
    from PIL import Image

    image = Image.fromarray((shares.clip(0, 1) * (_SHADES - 1)).round().astype(np.uint8))
    image.putpalette(colormaps[colours](np.linspace(0, 1, _SHADES), bytes=True)[:, :3].tobytes())
    image.save(file := io.BytesIO(), "PNG")
    return _data_url("image/png", file)


def _spectrogram(wave: np.ndarray, front_end: LogMelSettings) -> str:
    """The model's own bands, in plain decibels."""
    scale = {
        "log": "db",
        "floor": None,
        "ceiling": None,
        "log_offset": 0,
        "top_db": None,
        "gain": 1,
        "bias": 0,
    }
    framing = {"center": True, "drop_last_frame": False, "deltas": False, "framing": "stft"}
    settings = dataclasses.replace(front_end, **scale, **framing)  # type: ignore[arg-type]
    levels = logmel(np.pad(wave, (0, 1)), settings)
    levels = np.maximum.reduceat(levels, np.arange(0, len(levels), math.ceil(len(levels) / _MOST_COLUMNS)))
    floor = max(levels.max() - _RANGE_DB, np.percentile(levels, 5))
    return picture_url((levels.T[::-1] - floor) / max(levels.max() - floor, 1), "magma")


def _sound(wave: np.ndarray, front_end: LogMelSettings) -> str:
    """MP3, which every browser plays, at one loudness: field recordings are often too quiet to hear."""
    rate = front_end.sample_rate / slowdown(front_end)
    playing_rate = next((own for own in _PLAYING_RATES if own >= rate), _PLAYING_RATES[-1])
    wave = np.concatenate(list(converted([wave], rate, playing_rate)))
    wave = wave * (_PEAK / max(np.abs(wave).max(), _PEAK / _LARGEST_GAIN))
    soundfile.write(file := io.BytesIO(), wave, playing_rate, format="MP3")
    return _data_url("audio/mpeg", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
