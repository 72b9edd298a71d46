"""Everything that decides a log-mel spectrogram's values, as one checked and storable value."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import InputError
from .filters import make_window, mel_filters
from .plan import MAX_FFT_SIZE, PAD_MODES, Log, Plan

MAX_MELS = 4096
_DEFAULT_FMAX = 14000.0
_INTEGER_RANGES = {
    "sample_rate": (1, 10**9),
    "n_fft": (2, MAX_FFT_SIZE),
    "hop_length": (1, 10**9),
    "n_mels": (1, MAX_MELS),
    "win_length": (1, MAX_FFT_SIZE),
    "delta_width": (3, 999),
}
_NON_NEGATIVE = ("fmin", "log_offset", "top_db")
_POSITIVE = ("fmax", "power", "floor", "ceiling", "gain")
_CHOICES = {
    "pad_mode": PAD_MODES,
    "mel_scale": ("slaney", "htk"),
    "mel_norm": ("slaney", None),
    "log": ("db", "ln", None),
    "periodic": (True, False),
    "center": (True, False),
    "drop_last_frame": (True, False),
    "deltas": (True, False),
}
_LOG_OPTIONS = ("floor", "ceiling", "log_offset", "gain", "bias")


@dataclasses.dataclass(frozen=True)
class LogMelSettings:
    """The keyword arguments of dcasefast.logmel. docs/features.md describes each."""

    sample_rate: int
    n_fft: int = 1024
    hop_length: int = 500
    n_mels: int = 64
    fmin: float = 50.0
    fmax: float | None = None
    win_length: int | None = None
    window: str | tuple[float, ...] = "hann"
    periodic: bool = True
    center: bool = True
    pad_mode: str = "reflect"
    drop_last_frame: bool = False
    mel_scale: str = "slaney"
    mel_norm: str | None = "slaney"
    power: float = 2.0
    log: str | None = "db"
    floor: float | None = None
    ceiling: float | None = None
    log_offset: float = 0.0
    top_db: float | None = None
    gain: float = 1.0
    bias: float = 0.0
    deltas: bool = False
    delta_width: int = 9

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _checked(field.name, value))
        self._check_combinations()
        self.plan  # noqa: B018  (building it finds the remaining faults now, not at the first clip)

    def _check_combinations(self) -> None:
        if self.highest_frequency > self.sample_rate / 2:
            raise InputError(
                f"fmax is {self.fmax:g} Hz, above the {self.sample_rate / 2:g} Hz that sample_rate "
                f"{self.sample_rate} can hold"
            )
        if self.fmin >= self.highest_frequency:
            raise InputError(
                f"fmin is {self.fmin:g} Hz, but must be below fmax, {self.highest_frequency:g} Hz"
            )
        if not isinstance(self.window, str) and self.win_length not in (None, len(self.window)):
            raise InputError(f"win_length is {self.win_length}, but window has {len(self.window)} values")
        if self._window_length > self.n_fft:
            raise InputError(f"win_length is {self._window_length}, but must not exceed n_fft, {self.n_fft}")
        if self.delta_width % 2 == 0:
            raise InputError(f"delta_width must be odd, got {self.delta_width}")
        if self.top_db is not None and self.log != "db":
            raise InputError(f"top_db needs log='db', got log={self.log!r}")
        if self.ceiling is not None and self.ceiling <= self._floor:
            raise InputError(f"ceiling is {self.ceiling:g}, but must be above floor, {self._floor:g}")
        for name in _LOG_OPTIONS:
            if self.log is None and getattr(self, name) != getattr(LogMelSettings, name):
                raise InputError(f"{name} belongs to the logarithm, but log is None")

    @property
    def highest_frequency(self) -> float:
        """fmax, or its default."""
        return min(_DEFAULT_FMAX, self.sample_rate / 2) if self.fmax is None else self.fmax

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.hop_length

    @property
    def channels(self) -> int:
        """Feature maps for each channel of audio."""
        return 3 if self.deltas else 1

    @property
    def value_range(self) -> float:
        """How far below its clip's peak a value may lie; negative without top_db."""
        return -1.0 if self.top_db is None else self.top_db * self.gain

    @property
    def delta_reach(self) -> int:
        """Frames to each side of a delta."""
        return self.delta_width // 2

    @property
    def _window_length(self) -> int:
        return (self.win_length or self.n_fft) if isinstance(self.window, str) else len(self.window)

    @property
    def _floor(self) -> float:
        return 1e-5**self.power if self.floor is None else self.floor

    def frame_count(self, samples: int) -> int:
        return self.plan.frame_count(samples)

    @functools.cached_property
    def plan(self) -> Plan:
        """The kernel's part of the work: everything but top_db and the deltas."""
        length = self._window_length
        taps = (
            make_window(self.window, length, self.periodic) if isinstance(self.window, str) else self.window
        )
        window = np.pad(taps, ((self.n_fft - length) // 2, (self.n_fft - length + 1) // 2))
        mel_range = self.fmin, self.highest_frequency
        filters = mel_filters(
            self.sample_rate, self.n_fft, self.n_mels, *mel_range, self.mel_scale, self.mel_norm
        )
        if empty := np.count_nonzero(~filters.any(axis=1)):
            raise InputError(
                f"{empty} of the {self.n_mels} mel bands hold no FFT bin: lower n_mels or raise n_fft"
            )
        margin = self.n_fft // 2 if self.center else 0
        padding = margin, margin - self.hop_length * self.drop_last_frame
        scale = 20 / self.power if self.log == "db" else math.log(10)
        log = Log(scale * self.gain, self._floor, self.log_offset, self.ceiling or math.inf, self.bias)
        return Plan(
            window, self.hop_length, padding, self.pad_mode, filters, self.power, log if self.log else None
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return LogMelSettings.from_dict, (self.to_dict(),)

    def to_dict(self) -> dict[str, Any]:
        """Every field, ready for JSON."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return values if isinstance(self.window, str) else values | {"window": list(self.window)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "LogMelSettings":
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in values if name not in names]:
            raise InputError(f"{unknown[0]!r} is not a log-mel setting; they are {', '.join(names)}")
        if "sample_rate" not in values:
            raise InputError("the log-mel settings need a sample_rate")
        return cls(**values)


def _checked(name: str, value: Any) -> Any:
    """`value` as the plain Python type that the setting is stored in."""
    if name == "window":
        return value if isinstance(value, str) else _checked_window(value)
    if name in _CHOICES:
        if value not in _CHOICES[name]:
            raise InputError(f"{name} must be one of {', '.join(map(repr, _CHOICES[name]))}, got {value!r}")
        return _CHOICES[name][_CHOICES[name].index(value)]
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, got {value!r}")
    number = float(value)
    if name in _INTEGER_RANGES:
        lowest, highest = _INTEGER_RANGES[name]
        if not number.is_integer() or not lowest <= number <= highest:
            raise InputError(f"{name} must be a whole number from {lowest} to {highest}, got {value}")
        return int(number)
    if (name in _POSITIVE and number <= 0) or (name in _NON_NEGATIVE and number < 0):
        raise InputError(f"{name} must be {'positive' if name in _POSITIVE else 'at least 0'}, got {value}")
    return number


def _checked_window(window: Any) -> tuple[float, ...]:
    taps = np.asarray(window.tolist() if hasattr(window, "tolist") else window)
    if taps.ndim != 1 or taps.size == 0 or taps.dtype.kind not in "fiu" or not np.isfinite(taps).all():
        raise InputError("window must be a name or a one-dimensional array of finite numbers")
    return tuple(taps.astype(np.float64).tolist())
