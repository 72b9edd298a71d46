"""librosa.feature's measures of each frame: the shape of its spectrum, its level and its zero crossings."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ... import _native
from ...errors import InputError
from ..peers import Unsupported, drop_in
from ._arrays import check_count, is_at_least, require_defaults, require_floats
from .levels import Reference, power_to_db
from .spectrum import spectrogram
from .transform import transform_for

# A float32 FFT leaves noise 140 dB below a frame's peak. A frame whose measure may rest on such bins, like
# a pure tone's, is transformed again in double. These are the results below which that happens.
_LEAST_SPREAD = 0.02  # the bandwidth, as a share of all bins
_LEAST_FLATNESS = 1e-4  # for magnitudes
_LEAST_VALLEY = 1e-5  # as a share of the highest band's peak


class _Spectra(NamedTuple):
    """A magnitude spectrogram, or the samples and framing that give one."""

    y: Any
    S: Any
    n_fft: int
    hop_length: int
    win_length: int | None
    window: Any
    center: bool
    pad_mode: Any

    @property
    def fft_size(self) -> int:
        return self.n_fft if self.S is None else spectrogram(S=self.S, n_fft=self.n_fft)[1]

    @property
    def dtype(self) -> type:
        return np.float64 if (self.y if self.S is None else self.S).dtype == np.float64 else np.float32

    @property
    def result_dtype(self) -> type:
        """Of the measures that librosa 0.11 gives in double."""
        return self.dtype if is_at_least((1, 0)) else np.float64

    def describe(
        self,
        kernel: str,
        width: int,
        *options: Any,
        is_doubtful: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """The kernel's `width` values for each frame, as float64 (..., width, frames)."""

        def run(magnitudes: np.ndarray) -> np.ndarray:
            *batch, bins, frames = magnitudes.shape
            out = np.empty((*batch, width, frames), magnitudes.dtype)
            if not getattr(_native.cpu_kernels(), kernel)(
                magnitudes.reshape(-1, bins, frames), out, *options
            ):
                raise InputError("the spectrogram must be finite and not negative")
            return out

        if self.S is not None:
            require_floats(self.S, "S", 2)
            return run(self.S).astype(np.float64, copy=False)
        transform = transform_for(
            self.window, self.n_fft, self.win_length, self.hop_length, self.center, self.pad_mode, 1.0, False
        )
        values = np.concatenate([run(block) for block in transform.blocks(self.y)], -1, dtype=np.float64)
        if is_doubtful is not None and (doubtful := is_doubtful(values)).any():
            exact = [run(block).T for block in transform.exact_blocks(self.y, doubtful)]
            values.swapaxes(-1, -2)[doubtful] = np.concatenate(exact)
        return values

    def moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each frame's sum, and the mean and the variance of its bins' numbers."""
        least = (_LEAST_SPREAD * self.fft_size / 2) ** 2
        values = self.describe(
            "spectral_moments",
            3,
            is_doubtful=lambda found: (found[..., 2, :] < least) & (found[..., 0, :] > 0),
        )
        return values[..., 0:1, :], values[..., 1:2, :], values[..., 2:3, :]


@drop_in("librosa.feature:spectral_centroid")
def spectral_centroid(
    *,
    y: np.ndarray | None = None,
    sr: float = 22050,
    S: np.ndarray | None = None,
    n_fft: int = 2048,
    hop_length: int = 512,
    freq: np.ndarray | None = None,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    pad_mode: Any = "constant",
) -> np.ndarray:
    """Each frame's mean frequency, weighted by magnitude. Frames are those of `stft`.

    Args:
        y: Samples, (..., samples).
        sr: Their rate.
        S: A magnitude spectrogram to use instead of `y`.
        freq: Other frequencies for the bins, which need librosa itself.

    Returns:
        Frequencies in Hz, (..., 1, frames).

    Example:
        ```python
        brightness = librosa.feature.spectral_centroid(y=y, sr=22050).mean()
        ```
    """
    require_defaults(freq=freq)
    spectra = _Spectra(y, S, n_fft, hop_length, win_length, window, center, pad_mode)
    _, mean, _ = spectra.moments()
    return (mean * (sr / spectra.fft_size)).astype(spectra.result_dtype, copy=False)


@drop_in("librosa.feature:spectral_bandwidth")
def spectral_bandwidth(
    *,
    y: np.ndarray | None = None,
    sr: float = 22050,
    S: np.ndarray | None = None,
    n_fft: int = 2048,
    hop_length: int = 512,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    pad_mode: Any = "constant",
    freq: np.ndarray | None = None,
    centroid: np.ndarray | None = None,
    norm: bool = True,
    p: float = 2,
) -> np.ndarray:
    """Each frame's standard deviation of frequency. The inputs are those of `spectral_centroid`.

    Args:
        centroid: Other centres to measure from, which need librosa itself.
        norm: Whether each frame's magnitudes are scaled to sum to 1.
        p: The order of the deviation. Any but 2 needs librosa itself.

    Returns:
        Bandwidths in Hz, (..., 1, frames).

    Example:
        ```python
        spread = librosa.feature.spectral_bandwidth(y=y, sr=22050)
        ```
    """
    require_defaults(freq=freq, centroid=centroid)
    if p != 2:
        raise Unsupported("p is not 2")
    spectra = _Spectra(y, S, n_fft, hop_length, win_length, window, center, pad_mode)
    total, _, variance = spectra.moments()
    deviation = np.sqrt(variance if norm else variance * total)
    return (deviation * (sr / spectra.fft_size)).astype(spectra.result_dtype, copy=False)


@drop_in("librosa.feature:spectral_rolloff")
def spectral_rolloff(
    *,
    y: np.ndarray | None = None,
    sr: float = 22050,
    S: np.ndarray | None = None,
    n_fft: int = 2048,
    hop_length: int = 512,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    pad_mode: Any = "constant",
    freq: np.ndarray | None = None,
    roll_percent: float = 0.85,
) -> np.ndarray:
    """The frequency below which most of each frame lies. The inputs are those of `spectral_centroid`.

    Args:
        roll_percent: That share of the summed magnitudes, between 0 and 1.

    Returns:
        Frequencies in Hz, (..., 1, frames).

    Example:
        ```python
        upper_edge = librosa.feature.spectral_rolloff(y=y, sr=22050, roll_percent=0.95)
        ```
    """
    require_defaults(freq=freq)
    if not 0 < roll_percent < 1:
        raise InputError(f"roll_percent must lie between 0 and 1, got {roll_percent}")
    spectra = _Spectra(y, S, n_fft, hop_length, win_length, window, center, pad_mode)
    bins = spectra.describe("spectral_rolloff", 1, roll_percent)
    return bins.astype(spectra.result_dtype, copy=False) * float(sr / spectra.fft_size)


@drop_in("librosa.feature:spectral_flatness")
def spectral_flatness(
    *,
    y: np.ndarray | None = None,
    S: np.ndarray | None = None,
    n_fft: int = 2048,
    hop_length: int = 512,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    pad_mode: Any = "constant",
    amin: float = 1e-10,
    power: float = 2.0,
) -> np.ndarray:
    """Each frame's geometric over its arithmetic mean. The inputs are those of `spectral_centroid`.

    Args:
        amin: The least value of a bin, after `power`.
        power: The exponent of the magnitudes.

    Returns:
        Values from 0 for a tone to 1 for a flat spectrum, (..., 1, frames).

    Example:
        ```python
        noisiness = librosa.feature.spectral_flatness(y=y)
        ```
    """
    if not amin > 0:
        raise InputError(f"amin must be positive, got {amin}")
    if not (power > 0 and amin > np.finfo(np.float32).tiny):
        raise Unsupported("power is not positive, or amin is next to zero")
    spectra = _Spectra(y, S, n_fft, hop_length, win_length, window, center, pad_mode)
    flatness = spectra.describe(
        "spectral_flatness",
        1,
        amin,
        power,
        is_doubtful=lambda found: found[..., 0, :] < _LEAST_FLATNESS**power,
    )
    return flatness.astype(spectra.dtype, copy=False)


@functools.lru_cache(maxsize=16)
def _octave_bands(
    sr: float, n_fft: int, fmin: float, n_bands: int, quantile: float
) -> list[tuple[int, int, int]]:
    """Each band's first and past-the-last bin, and how many bins make its peak and its valley."""
    check_count("n_bands", n_bands)
    if not (0 < quantile < 1 and 0 < fmin * 2.0 ** (n_bands - 1) < sr / 2):
        raise InputError("quantile must lie between 0 and 1, and every band must start between 0 and sr / 2")
    hz, edges = np.arange(n_fft // 2 + 1) * (sr / n_fft), [0, *(fmin * 2.0 ** np.arange(n_bands + 1))]
    bands = []
    for band in range(n_bands + 1):
        inside = np.flatnonzero((hz >= edges[band]) & (hz <= edges[band + 1]))
        if len(inside) < 2:
            raise Unsupported("a band holds fewer than two bins")
        # A band borrows the bin below it and gives up its highest, but the last runs to the end.
        begin, end = max(int(inside[0]) - 1, 0), len(hz) if band == n_bands else int(inside[-1]) + 1
        count = max(1, round(quantile * (end - begin)))
        if band < n_bands:
            end -= 1
        bands.append((begin, end, min(count, end - begin)))
    return bands


def _has_deep_valley(extremes: np.ndarray) -> np.ndarray:
    return extremes.min(axis=-2) < _LEAST_VALLEY * extremes.max(axis=-2)


@drop_in("librosa.feature:spectral_contrast")
def spectral_contrast(
    *,
    y: np.ndarray | None = None,
    sr: float = 22050,
    S: np.ndarray | None = None,
    n_fft: int = 2048,
    hop_length: int = 512,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    pad_mode: Any = "constant",
    freq: np.ndarray | None = None,
    fmin: float = 200.0,
    n_bands: int = 6,
    quantile: float = 0.02,
    ref: Reference = 1.0,
    top_db: float | None = 80.0,
    linear: bool = False,
) -> np.ndarray:
    """How far each octave's peaks stand above its valleys. The inputs are those of `spectral_centroid`.

    Args:
        fmin: Where the first octave starts. One more band lies below it.
        n_bands: The number of octaves.
        quantile: The share of a band's bins that make its peak, and its valley.
        ref: As in `power_to_db`.
        top_db: As in `power_to_db`.
        linear: Whether to subtract magnitudes instead of decibels.

    Returns:
        (..., n_bands + 1, frames).

    Example:
        ```python
        contrast = librosa.feature.spectral_contrast(y=y, sr=22050)
        ```
    """
    require_defaults(freq=freq)
    spectra = _Spectra(y, S, n_fft, hop_length, win_length, window, center, pad_mode)
    bands = _octave_bands(sr, spectra.fft_size, fmin, n_bands, quantile)
    extremes = spectra.describe("spectral_extremes", 2 * len(bands), bands, is_doubtful=_has_deep_valley)
    extremes = extremes.astype(spectra.result_dtype, copy=False)
    valleys, peaks = extremes[..., 0::2, :], extremes[..., 1::2, :]
    if linear:
        return peaks - valleys
    return power_to_db(peaks, ref=ref, top_db=top_db) - power_to_db(valleys, ref=ref, top_db=top_db)


def _measure_frames(
    kernel: str, y: np.ndarray, length: int, hop: int, margin: int, *options: Any
) -> np.ndarray:
    """The kernel's value for each frame, (..., 1, frames). What lies in the margins adds nothing."""
    check_count("frame_length", length)
    check_count("hop_length", hop)
    if y.shape[-1] + 2 * margin < length:
        raise InputError(f"frame_length={length} is too large for input signal of length={y.shape[-1]}")
    rows = np.ascontiguousarray(y).reshape(-1, y.shape[-1])
    out = np.empty((len(rows), 1 + (y.shape[-1] + 2 * margin - length) // hop), y.dtype)
    getattr(_native.cpu_kernels(), kernel)(rows, -margin, length, hop, out, *options)
    return out.reshape(*y.shape[:-1], 1, -1)


@drop_in("librosa.feature:rms")
def rms(
    *,
    y: np.ndarray | None = None,
    S: np.ndarray | None = None,
    frame_length: int = 2048,
    hop_length: int = 512,
    center: bool = True,
    pad_mode: Any = "constant",
    dtype: DTypeLike = np.float32,
) -> np.ndarray:
    """Each frame's root mean square.

    Args:
        y: Samples, (..., samples).
        S: A magnitude spectrogram to use if there is no `y`.
        frame_length: The samples in a frame. `hop_length`, `center` and `pad_mode` are as in `stft`.
        dtype: The result's type.

    Returns:
        (..., 1, frames).

    Example:
        ```python
        loudest = librosa.feature.rms(y=y).argmax()
        ```
    """
    if y is None and S is None:
        raise InputError("rms needs y or S")
    values: Any = S if y is None else y
    require_floats(values, "S" if y is None else "y", 2 if y is None else 1)
    values = values.astype(np.promote_types(values.dtype, dtype), copy=False)
    if y is not None:
        margin = frame_length // 2 if center else 0
        if margin and pad_mode != "constant":
            values, margin = np.pad(values, [(0, 0)] * (y.ndim - 1) + [(margin, margin)], pad_mode), 0
        power = _measure_frames("frame_mean_squares", values, frame_length, hop_length, margin)
    elif values.shape[-2] != frame_length // 2 + 1:
        raise InputError(f"S has {values.shape[-2]} bins, which does not fit frame_length={frame_length}")
    else:
        # All but the outermost bins stand for their mirror images too.
        inner = values[..., 1 : (frame_length + 1) // 2, :]
        sums = 2 * np.einsum("...ft,...ft->...t", inner, inner) + values[..., 0, :] ** 2
        if frame_length % 2 == 0:
            sums += values[..., -1, :] ** 2
        power = sums[..., None, :] / frame_length**2
    if y is not None and not math.isfinite(power.max()) and is_at_least((1, 0)):
        raise InputError("the waveform is not finite everywhere")
    return np.sqrt(power).astype(dtype, copy=False)


@drop_in("librosa.feature:zero_crossing_rate")
def zero_crossing_rate(
    y: np.ndarray, *, frame_length: int = 2048, hop_length: int = 512, center: bool = True, **kwargs: Any
) -> np.ndarray:
    """The share of each frame's samples whose sign differs from that of the one before.

    Args:
        y: Samples, (..., samples).
        frame_length: The samples in a frame. `hop_length` and `center` are as in `stft`.
        **kwargs: `threshold`, within which a sample counts as zero, and `pad`, which counts a frame's first
            sample as a crossing. The other options of `librosa.zero_crossings` need librosa itself.

    Returns:
        (..., 1, frames).

    Example:
        ```python
        rate = librosa.feature.zero_crossing_rate(y)
        ```
    """
    require_floats(y, "y")
    threshold, pad = kwargs.pop("threshold", 1e-10), kwargs.pop("pad", False)
    if kwargs or not threshold >= 0:
        raise Unsupported(f"{', '.join(kwargs) or 'a negative threshold'} is given")
    if not np.isfinite(y).all():
        raise InputError("the waveform is not finite everywhere")
    margin = frame_length // 2 if center else 0
    crossings = _measure_frames("frame_crossings", y, frame_length, hop_length, margin, threshold)
    dtype = y.dtype if is_at_least((1, 1)) else np.float64
    return (crossings.astype(dtype) + bool(pad)) / frame_length
