"""The default front end for recordings of a given rate: it covers their band, and no more."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...features import front_end_from
from ...features.presets import DEFAULT_SAMPLE_RATE
from ..clips import ClipTable
from .reader import AudioError, read_sample_rate

HIGHEST_USUAL_RATE = 50000
_FILES_PER_CLASS, _MOST_FILES = 9, 2000
_FRAMES_PER_SECOND, _WINDOW_SECONDS = 64, 0.032
_ULTRASONIC_FFT, _ULTRASONIC_HOP = 2048, 1000
# Below this rate, the lowest band falls with the rate: such recordings are made for infrasound.
_TELEPHONE_RATE = 8000
_FFT_DOUBLINGS = 8
_IN_SAMPLES = {"n_fft", "hop_length", "win_length", "window"}


def recorded_rate(root: Path, tables: Sequence[ClipTable]) -> int | None:
    """The highest of the classes' usual sample rates, from the headers of a few files of each."""
    usual_rates = []
    for table in tables:
        count = max(1, min(_FILES_PER_CLASS, _MOST_FILES // max(len(table.classes), 1)))
        for column in table.targets.T:
            members = sorted(table.filenames[row] for row in np.flatnonzero(column))
            rates = []
            for name in members[:: max(1, len(members) // count)][:count]:
                with contextlib.suppress(AudioError):  # reading its audio will say what is wrong
                    rates.append(read_sample_rate(root / name))
            if rates:
                usual_rates.append(sorted(rates)[len(rates) // 2])
    return max(usual_rates, default=None)


def band_settings(rate: int | None, asked: Mapping[str, Any]) -> dict[str, Any]:
    """Front-end settings for recordings at `rate`, to go under those that were `asked` for.

    Rates from 32 to 48 kHz get none, and so does a front end that the user chose.
    """
    if "preset" in asked or "front_end" in asked:
        return {}
    if "sample_rate" in asked:
        is_ultrasonic = asked["sample_rate"] > HIGHEST_USUAL_RATE
        return _fitting({"fmax": asked["sample_rate"] / 2}, asked) if is_ultrasonic else {}
    if rate is None or DEFAULT_SAMPLE_RATE <= rate <= HIGHEST_USUAL_RATE:
        return {}
    if rate < DEFAULT_SAMPLE_RATE:
        if asked.keys() & _IN_SAMPLES:  # they were meant at the usual rate
            return {}
        n_fft = 2 ** round(math.log2(max(_WINDOW_SECONDS * rate, 2)))
        hop = max(1, rate // _FRAMES_PER_SECOND)
        fmin = front_end_from().fmin * min(1, rate / _TELEPHONE_RATE)
        return _fitting({"sample_rate": rate, "n_fft": n_fft, "hop_length": hop, "fmin": fmin}, asked)
    if (asked.get("fmax") or math.inf) <= DEFAULT_SAMPLE_RATE / 2:
        return {}
    settings = {
        "sample_rate": rate,
        "n_fft": _ULTRASONIC_FFT,
        "hop_length": _ULTRASONIC_HOP,
        "fmax": rate / 2,
    }
    return _fitting(settings, asked)


def _fitting(settings: dict[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, with a longer FFT if the mel bands need one. Nothing if they conflict with `asked`."""
    n_fft = settings.get("n_fft", 1024)
    for doublings in range(_FFT_DOUBLINGS):
        candidate = settings | {"n_fft": n_fft << doublings}
        with contextlib.suppress(InputError):
            front_end_from(**candidate | dict(asked))
            return candidate
    return {}
