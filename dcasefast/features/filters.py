"""Windows and mel filters, in float64."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import InputError

# Computed here because importing scipy.signal takes longer than everything else in a short script.
_COSINE_WINDOWS = {
    "boxcar": (1.0,),
    "hann": (0.5, 0.5),
    "hamming": (0.54, 0.46),
    "blackman": (0.42, 0.5, 0.08),
}

# Kaldi's mels are HTK's up to a factor, which cancels in the filters.
_HTK_SCALES = ("htk", "kaldi")
# Slaney's scale is linear up to the knee and logarithmic above it.
_KNEE_HZ, _KNEE_MEL = 1000.0, 15.0
_MELS_PER_LOG = 27 / np.log(6.4)


def make_window(name: str, length: int, periodic: bool = True) -> NDArray[np.float64]:
    """A window by its name.

    Args:
        name: A name that `scipy.signal.get_window` knows, or "povey": Kaldi's Hann window to the power 0.85.
        length: The number of values.
        periodic: False gives the symmetric form.

    Returns:
        `length` float64 values.

    Example:
        >>> make_window("hann", 4).round(3).tolist()
        [0.0, 0.5, 1.0, 0.5]
    """
    if name == "povey":
        return make_window("hann", length, periodic) ** 0.85
    if name not in _COSINE_WINDOWS:
        import scipy.signal

        try:
            return np.asarray(scipy.signal.get_window(name, length, fftbins=periodic), dtype=np.float64)
        except ValueError as error:
            raise InputError(f"window {name!r}: {error}") from None
    if length == 1:
        return np.ones(1)
    phase = 2 * np.pi * np.arange(length) / (length if periodic else length - 1)
    return np.sum([(-1) ** k * a * np.cos(k * phase) for k, a in enumerate(_COSINE_WINDOWS[name])], axis=0)


def hz_to_mel(hz: ArrayLike, scale: str = "slaney") -> NDArray[np.float64]:
    hz = np.asarray(hz, dtype=np.float64)
    if scale in _HTK_SCALES:
        return 2595 * np.log10(1 + hz / 700)
    above = _KNEE_MEL + _MELS_PER_LOG * np.log(np.maximum(hz, _KNEE_HZ) / _KNEE_HZ)
    return np.where(hz < _KNEE_HZ, hz * _KNEE_MEL / _KNEE_HZ, above)


def mel_to_hz(mel: ArrayLike, scale: str = "slaney") -> NDArray[np.float64]:
    mel = np.asarray(mel, dtype=np.float64)
    if scale in _HTK_SCALES:
        return 700 * (10 ** (mel / 2595) - 1)
    above = _KNEE_HZ * np.exp((mel - _KNEE_MEL) / _MELS_PER_LOG)
    return np.where(mel < _KNEE_MEL, mel * _KNEE_HZ / _KNEE_MEL, above)


def mel_filters(
    sample_rate: float,
    n_fft: int,
    n_mels: int,
    fmin: float,
    fmax: float,
    scale: str = "slaney",
    norm: str | None = "slaney",
) -> NDArray[np.float64]:
    """Triangular filters, evenly spaced on a mel scale.

    Args:
        sample_rate: In Hz.
        n_fft: The size of the Fourier transform.
        n_mels: The number of filters.
        fmin: Where the first triangle starts, in Hz.
        fmax: Where the last one ends, in Hz.
        scale: "slaney", "htk", or "kaldi", which is HTK's with sides that are straight in mels, not in Hz.
        norm: "slaney" divides each by half its width in Hz. With None their peak is 1.

    Returns:
        A float64 (n_mels, 1 + n_fft // 2) matrix.

    Example:
        >>> mel_filters(16000, 400, 80, 0, 8000).shape
        (80, 201)
    """
    mels = np.linspace(hz_to_mel(fmin, scale), hz_to_mel(fmax, scale), n_mels + 2)
    edges = mel_to_hz(mels, scale)
    hz = np.arange(n_fft // 2 + 1) * (sample_rate / n_fft)
    filters = _triangles(hz_to_mel(hz, scale), mels) if scale == "kaldi" else _triangles(hz, edges)
    return filters * 2 / (edges[2:, None] - edges[:-2, None]) if norm == "slaney" else filters


def _triangles(bins: NDArray[np.floating], edges: NDArray[np.float64]) -> NDArray[np.float64]:
    lower, centre, upper = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    return np.maximum(0, np.minimum((bins - lower) / (centre - lower), (upper - bins) / (upper - centre)))
