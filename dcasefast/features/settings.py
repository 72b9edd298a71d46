"""Everything that decides a log-mel spectrogram's values, as one checked and storable value."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.settings import check_settings, refuse_unknown, setting, settings_of
from ..errors import InputError
from .filters import make_window, mel_filters
from .plan import MAX_FFT_SIZE, PAD_MODES, Log, Plan, Preparation, kaldi_padding

MAX_MELS = 4096
_DEFAULT_FMAX = 14000.0
_NOT_NEGATIVE = (0, math.inf)
_LOG_OPTIONS = ("floor", "ceiling", "log_offset", "gain", "bias")
# Stored only where they are set, so that front ends without them keep their digests.
_SPARSELY_STORED = ("framing", "remove_dc", "preemphasis")


def _checked_window(window: Any) -> str | tuple[float, ...]:
    if isinstance(window, str):
        return window
    taps = np.asarray(window.tolist() if hasattr(window, "tolist") else window)
    if taps.ndim != 1 or taps.size == 0 or taps.dtype.kind not in "fiu" or not np.isfinite(taps).all():
        raise InputError("window must be a name or a one-dimensional array of finite numbers")
    return tuple(taps.astype(np.float64).tolist())


@dataclasses.dataclass(frozen=True)
class LogMelSettings:
    """The settings of `dcasefast.logmel` as one checked, hashable value.

    Its fields are that function's keyword arguments. A bad one raises `InputError`, which names it.

    Example:
        >>> settings = LogMelSettings(32000, hop_length=320)
        >>> settings.frame_rate
        100.0
        >>> LogMelSettings.from_dict(settings.to_dict()) == settings
        True
    """

    sample_rate: int = setting(dataclasses.MISSING, "Samples in a second.", within=(1, 10**9), flag=True)
    n_fft: int = setting(1024, "Samples in a frame.", within=(2, MAX_FFT_SIZE), flag=True)
    hop_length: int = setting(500, "Samples between frames.", within=(1, 10**9), flag=True)
    n_mels: int = setting(64, "Mel bands.", within=(1, MAX_MELS), flag=True)
    fmin: float = setting(50.0, "The lowest frequency, in Hz.", within=_NOT_NEGATIVE, flag=True)
    fmax: float | None = setting(
        None, "The highest frequency, in Hz.", above=0, default_text="14000 or Nyquist", flag=True
    )
    win_length: int | None = setting(
        None,
        "Samples in the window, which is centred in the frame.",
        within=(1, MAX_FFT_SIZE),
        default_text="n_fft",
    )
    window: str | tuple[float, ...] = setting(
        "hann", "A name that scipy.signal.get_window knows, povey, or an array.", convert=_checked_window
    )
    periodic: bool = setting(True, "False gives the symmetric form of a named window.")
    center: bool = setting(True, "Pad half a frame at each end.")
    pad_mode: str = setting("reflect", "What the padding holds, as in numpy.pad.", choices=PAD_MODES)
    drop_last_frame: bool = setting(False, "Give one frame fewer.")
    mel_scale: str = setting("slaney", "The formula of the mel scale.", choices=("slaney", "htk", "kaldi"))
    mel_norm: str | None = setting(
        "slaney", "Triangles of unit area, or with none of peak 1.", choices=("slaney", None)
    )
    power: float = setting(2.0, "The exponent of the magnitude.", above=0)
    log: str | None = setting(
        "db", "The logarithm. Decibels are 20 / power * log10.", choices=("db", "ln", None)
    )
    floor: float | None = setting(
        None, "The lower limit of the logarithm's argument.", above=0, default_text="1e-5 ** power"
    )
    ceiling: float | None = setting(None, "The upper limit of the logarithm's argument.", above=0)
    log_offset: float = setting(0.0, "Added before the logarithm.", within=_NOT_NEGATIVE)
    top_db: float | None = setting(
        None,
        "Raise values to at most this far below their own clip's and channel's peak.",
        within=_NOT_NEGATIVE,
    )
    gain: float = setting(1.0, "Multiplies the logarithm, after top_db.", above=0)
    bias: float = setting(0.0, "Added to the logarithm, after gain.")
    deltas: bool = setting(False, "Add the first and second deltas as channels.", flag=True)
    delta_width: int = setting(9, "Frames in a delta's least-squares slope, an odd number.", within=(3, 999))
    framing: str = setting(
        "stft",
        "With kaldi a frame is win_length samples, then zeros, and center puts it in the middle of its hop.",
        choices=("stft", "kaldi"),
    )
    remove_dc: bool = setting(False, "Subtract each frame's mean from it.")
    preemphasis: float = setting(
        0.0, "Within a frame, subtract this share of the sample before from each.", within=(0, 1)
    )

    def __post_init__(self) -> None:
        check_settings(self)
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
        if self._padding[0] < 0:
            raise InputError(
                f"hop_length is {self.hop_length}, but with Kaldi's centred frames it must not exceed "
                f"win_length, {self._window_length}"
            )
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

    @property
    def _padding(self) -> tuple[int, int]:
        """Samples added before and after a clip."""
        before = after = 0
        if self.center and self.framing == "kaldi":
            before, after = kaldi_padding(self._window_length, self.hop_length)
        elif self.center:
            before = after = self.n_fft // 2
        return before, after - self.hop_length * self.drop_last_frame

    def frame_count(self, samples: int) -> int:
        """The number of frames that a clip of so many samples gives."""
        return self.plan.frame_count(samples)

    @functools.cached_property
    def plan(self) -> Plan:
        """The kernel's part of the work: everything but top_db and the deltas."""
        length = self._window_length
        taps = (
            make_window(self.window, length, self.periodic) if isinstance(self.window, str) else self.window
        )
        frame_length = length if self.framing == "kaldi" else self.n_fft
        offset = (frame_length - length) // 2
        window = np.pad(taps, (offset, self.n_fft - length - offset))
        preparation: Preparation | None = Preparation(frame_length, self.remove_dc, self.preemphasis)
        if preparation == Preparation(self.n_fft):  # it would change nothing
            preparation = None
        mel_range = self.fmin, self.highest_frequency
        filters = mel_filters(
            self.sample_rate, self.n_fft, self.n_mels, *mel_range, self.mel_scale, self.mel_norm
        )
        empty = np.count_nonzero(~filters.any(axis=1))
        # AST and BEATs were trained on 128 of Kaldi's bands, of which one is empty.
        if empty > (self.n_mels // 128 if self.mel_scale == "kaldi" else 0):
            raise InputError(
                f"{empty} of the {self.n_mels} mel bands hold no FFT bin: lower n_mels or raise n_fft"
            )
        scale = 20 / self.power if self.log == "db" else math.log(10)
        log = Log(scale * self.gain, self._floor, self.log_offset, self.ceiling or math.inf, self.bias)
        framing = self.hop_length, self._padding, self.pad_mode
        return Plan(window, *framing, filters, self.power, log if self.log else None, preparation)

    def __reduce__(self) -> tuple[Any, ...]:
        return LogMelSettings.from_dict, (self.to_dict(),)

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON. `framing`, `remove_dc` and `preemphasis` are left out at defaults."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name in _SPARSELY_STORED:
            if values[name] == getattr(LogMelSettings, name):
                del values[name]
        return values if isinstance(self.window, str) else values | {"window": list(self.window)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "LogMelSettings":
        """The settings that `to_dict` gave. Fields that are left out take their defaults."""
        refuse_unknown(values, settings_of(cls))
        if "sample_rate" not in values:
            raise InputError("the log-mel settings need a sample_rate")
        return cls(**values)
