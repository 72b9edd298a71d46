"""The front ends of published systems."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from .._core.settings import Setting, settings_of
from ..errors import InputError
from .settings import LogMelSettings

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "kong": {"sample_rate": 32000, "periodic": False},
    "panns": {"sample_rate": 32000, "hop_length": 320},
    "wang": {"sample_rate": 16000, "hop_length": 664, "fmin": 0, "deltas": True},
    "desed": {
        "sample_rate": 16000,
        "n_fft": 2048,
        "hop_length": 256,
        "n_mels": 128,
        "fmin": 0,
        "window": "hamming",
        "periodic": False,
        "mel_scale": "htk",
        "mel_norm": None,
        "power": 1,
        "floor": 10 ** (-50 / 20),
        "ceiling": 10 ** (80 / 20),
    },
    # Whisper's (log10 + 4) / 4, at most 8 decades below the clip's peak.
    "whisper": {
        "sample_rate": 16000,
        "n_fft": 400,
        "hop_length": 160,
        "n_mels": 80,
        "fmin": 0,
        "drop_last_frame": True,
        "top_db": 80,
        "gain": 1 / 40,
        "bias": 1,
    },
    # torchaudio.compliance.kaldi.fbank(waveform, num_mel_bins=80)
    "kaldi": {
        "sample_rate": 16000,
        "n_fft": 512,
        "win_length": 400,
        "hop_length": 160,
        "n_mels": 80,
        "fmin": 20,
        "framing": "kaldi",
        "center": False,
        "pad_mode": "symmetric",
        "remove_dc": True,
        "preemphasis": 0.97,
        "window": "povey",
        "periodic": False,
        "mel_scale": "kaldi",
        "mel_norm": None,
        "log": "ln",
        "floor": 2.0**-23,
    },
}
DEFAULT_SAMPLE_RATE = 32000
# What chooses the front end of a job on recordings, which are resampled to its rate.
FRONT_END_SETTINGS = {
    "preset": Setting("preset", str, None, "A published front end.", choices=tuple(PRESETS), flag=True),
    **settings_of(LogMelSettings),
}
FRONT_END_SETTINGS["sample_rate"] = dataclasses.replace(
    FRONT_END_SETTINGS["sample_rate"],
    default=DEFAULT_SAMPLE_RATE,
    help="The rate that audio is resampled to.",
)


def front_end_from(
    sample_rate: int | None = None, preset: str | None = None, **options: Any
) -> LogMelSettings:
    """`make_settings`, where the rate defaults to the preset's, or else to 32 kHz."""
    if sample_rate is None:
        sample_rate = PRESETS.get(preset or "", {}).get("sample_rate", DEFAULT_SAMPLE_RATE)
    return make_settings(sample_rate, preset, **options)


def make_settings(sample_rate: int, preset: str | None = None, **options: Any) -> LogMelSettings:
    """The defaults or a preset, changed by `options`. Repeated calls share one object and its tables.

    Args:
        sample_rate: In Hz. It must be the preset's.
        preset: A key of `PRESETS`, or None for the defaults.
        **options: Fields of `LogMelSettings`.

    Returns:
        The checked settings.

    Example:
        >>> make_settings(16000, "kaldi", n_mels=128).frame_count(160000)
        998
    """
    try:
        return _cached_settings(sample_rate, preset, **options)
    except TypeError:  # something cannot be hashed: a window array, or a mistake that the checks will name
        pass
    plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in options.items()}
    if isinstance(plain.get("window"), list):
        plain["window"] = tuple(plain["window"])
    try:
        return _cached_settings(sample_rate, preset, **plain)
    except TypeError:
        return _cached_settings.__wrapped__(sample_rate, preset, **options)


@functools.lru_cache(maxsize=64)
def _cached_settings(sample_rate: int, preset: str | None, **options: Any) -> LogMelSettings:
    if preset is not None and preset not in PRESETS:
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, got {preset!r}")
    base = {"sample_rate": sample_rate} if preset is None else PRESETS[preset]
    if base["sample_rate"] != sample_rate:
        raise InputError(
            f"preset {preset!r} is for audio at {base['sample_rate']} Hz, but sample_rate is {sample_rate}: "
            "resample it, as load_audio does"
        )
    return LogMelSettings.from_dict({**base, **options})
