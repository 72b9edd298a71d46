"""Tuning and chroma."""

import functools
import warnings
from typing import Any

import numpy as np

from ... import _native
from ...errors import InputError
from ..peers import Unsupported, drop_in
from ._arrays import check_count, require_floats
from .spectrum import spectrogram

_A0_HZ = 27.5


def _checked(S: np.ndarray, is_given: bool) -> np.ndarray:
    require_floats(S, "S", 2)
    if is_given and not (S.min() >= 0 and S.max() < np.inf):
        raise Unsupported("S is negative or not finite somewhere")
    return S


def _tuning(
    S: np.ndarray,
    hz_per_bin: float,
    bins_per_octave: int,
    resolution: float = 0.01,
    fmin: float = 150.0,
    fmax: float = 4000.0,
    threshold: float = 0.1,
) -> float:
    """The commonest offset from equal temperament among the stronger half of the spectral peaks."""
    hz = np.arange(S.shape[-2]) * hz_per_bin
    begin, end = max(1, int(hz.searchsorted(fmin))), int(hz.searchsorted(fmax))
    if not (begin < end < len(hz) and threshold >= 0):
        raise Unsupported("the range from fmin to fmax is empty or holds the last bin")
    spectra = np.ascontiguousarray(S.swapaxes(-1, -2)).reshape(1, -1, len(hz)).swapaxes(-1, -2)
    out = np.empty((2, spectra.shape[-1] * ((end - begin + 1) // 2)), S.dtype)
    count = _native.cpu_kernels().spectral_peaks(spectra, begin, end, threshold, hz_per_bin, out)
    if count == 0:
        warnings.warn("Trying to estimate tuning from empty frequency set.", stacklevel=4)
        return 0.0
    pitches, heights = out[:, :count]
    # No height lies between the two middle ones, so the upper one selects what the median does.
    pitches = pitches.compress(heights >= np.partition(heights, count // 2)[count // 2])
    steps = bins_per_octave * np.log2(pitches / _A0_HZ)
    offsets = steps - np.floor(steps)
    offsets -= offsets >= 0.5
    counts, edges = np.histogram(offsets, np.linspace(-0.5, 0.5, int(np.ceil(1 / resolution)) + 1))
    return edges[counts.argmax()]


@drop_in("librosa:estimate_tuning")
def estimate_tuning(
    *,
    y: np.ndarray | None = None,
    sr: float = 22050,
    S: np.ndarray | None = None,
    n_fft: int | None = 2048,
    resolution: float = 0.01,
    bins_per_octave: int = 12,
    **kwargs: Any,
) -> float:
    """How far a recording is tuned from A440.

    Args:
        y: Samples, (..., samples).
        sr: Their rate.
        S: A magnitude or power spectrogram to use instead of `y`.
        resolution: The step of the result.
        bins_per_octave: The notes in an octave.
        **kwargs: The framing of `stft`; `fmin` and `fmax` of the peaks; their `threshold`, as a share of the
            frame's highest.

    Returns:
        A fraction of a note, from -0.5 to 0.5.

    Example:
        ```python
        cents = 100 * librosa.estimate_tuning(y=y, sr=22050)
        ```
    """
    peaks = {name: kwargs.pop(name) for name in ("fmin", "fmax", "threshold") if name in kwargs}
    if unknown := kwargs.keys() - {"hop_length", "win_length", "window", "center", "pad_mode"}:
        raise Unsupported(f"{', '.join(sorted(unknown))} is given")
    kwargs.setdefault("hop_length", None)
    magnitudes, size = spectrogram(y=y, S=S, n_fft=n_fft, **kwargs)
    return _tuning(_checked(magnitudes, S is not None), sr / size, bins_per_octave, resolution, **peaks)


@functools.lru_cache(maxsize=128)
def _chroma_filters(
    sr: float,
    n_fft: int,
    n_chroma: int,
    tuning: float,
    ctroct: float = 5.0,
    octwidth: float | None = 2,
    base_c: bool = True,
) -> np.ndarray:
    """A bell around each pitch class, (n_chroma, bins), under a wide bell over the octaves."""
    check_count("n_chroma", n_chroma)
    if n_fft < 4:
        raise Unsupported("n_fft is below 4")
    notes = n_chroma * np.log2(np.arange(1, n_fft // 2 + 2) * (sr / n_fft / _A0_HZ)) - tuning
    # 0 Hz stands one and a half octaves below the first bin.
    notes = np.concatenate([[notes[0] - 1.5 * n_chroma], notes])
    notes, widths = notes[:-1], np.maximum(np.diff(notes), 1)
    distances = notes - np.arange(n_chroma)[:, None]
    distances -= n_chroma * np.floor((distances + round(n_chroma / 2)) / n_chroma)
    weights = np.exp(-2 * (distances / widths) ** 2)
    weights /= np.linalg.norm(weights, axis=0)
    if octwidth is not None:
        weights *= np.exp(-0.5 * ((notes / n_chroma - ctroct) / octwidth) ** 2)
    if base_c:
        weights = np.roll(weights, -3 * (n_chroma // 12), axis=0)
    # Subnormal weights add nothing, and slow the product down.
    return np.where(weights < 1e-20, 0, weights).astype(np.float32)


@drop_in("librosa.feature:chroma_stft")
def chroma_stft(
    *,
    y: np.ndarray | None = None,
    sr: float = 22050,
    S: np.ndarray | None = None,
    norm: float | None = np.inf,
    n_fft: int = 2048,
    hop_length: int = 512,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    pad_mode: Any = "constant",
    tuning: float | None = None,
    n_chroma: int = 12,
    **kwargs: Any,
) -> np.ndarray:
    """The energy of each pitch class in each frame. Frames are those of `stft`.

    Args:
        y: Samples, (..., samples).
        sr: Their rate.
        S: A power spectrogram to use instead of `y`.
        norm: The order of the norm that each frame is scaled to, or None.
        tuning: The offset from A440, in pitch classes; by default from `estimate_tuning`.
        n_chroma: The number of pitch classes.
        **kwargs: `ctroct` and `octwidth`, the centre and width of the weight on the octaves; `base_c=False`
            starts the classes at A.

    Returns:
        (..., n_chroma, frames).

    Example:
        ```python
        chroma = librosa.feature.chroma_stft(y=y, sr=22050)
        ```
    """
    if unknown := kwargs.keys() - {"ctroct", "octwidth", "base_c"}:
        raise Unsupported(f"{', '.join(sorted(unknown))} is given")
    if norm is not None and not norm > 0:
        raise Unsupported("norm is not positive")
    framing = {"win_length": win_length, "window": window, "center": center, "pad_mode": pad_mode}
    power, n_fft = spectrogram(y=y, S=S, n_fft=n_fft, hop_length=hop_length, power=2, **framing)
    power = _checked(power, S is not None)
    if tuning is None:
        tuning = _tuning(power, sr / (2 * (power.shape[-2] - 1)), n_chroma)
    chroma = _chroma_filters(sr, n_fft, n_chroma, tuning, **kwargs) @ power
    if not np.isfinite(chroma).all():
        raise InputError("the spectrogram is not finite everywhere")
    if norm is None:
        return chroma
    lengths = np.linalg.norm(chroma.astype(np.float64), norm, axis=-2, keepdims=True)
    return (chroma / np.where(lengths < np.finfo(chroma.dtype).tiny, 1, lengths)).astype(chroma.dtype)
