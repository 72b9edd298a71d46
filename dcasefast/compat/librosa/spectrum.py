"""The short-time Fourier transform and its inverse."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ... import _native
from ...errors import InputError
from ...features import Plan
from ...features.plan import HOST_QUEUE, MAX_FFT_SIZE
from ..peers import Unsupported, drop_in
from ._arrays import check_count, require_defaults
from .transform import padded_window, transform_for

# The spectra of this many samples' worth of frames stay in the cache.
_BLOCK_SAMPLES = 1 << 19


@drop_in("librosa:stft")
def stft(
    y: np.ndarray,
    *,
    n_fft: int = 2048,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    dtype: DTypeLike | None = None,
    pad_mode: Any = "constant",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The short-time Fourier transform.

    Args:
        y: Samples, (..., samples).
        n_fft: The length of a frame.
        hop_length: Samples between frames; by default a quarter of the window.
        win_length: The length of the window; by default `n_fft`.
        window: A name, a tuple for `scipy.signal.get_window`, a function of the length, or the values.
        center: Whether frame t is centred on sample t * hop_length.
        dtype: The result's type. complex128, the default for float64 samples, is computed in double.
        pad_mode: How `numpy.pad` fills the ends for centring.
        out: An array to write the result into.

    Returns:
        The complex spectrum, (..., 1 + n_fft // 2, frames).

    Example:
        ```python
        magnitudes = np.abs(librosa.stft(y, n_fft=1024))
        ```
    """
    if out is not None:
        dtype = out.dtype
    elif dtype is None:
        dtype = np.complex128 if getattr(y, "dtype", None) == np.dtype(np.float64) else np.complex64
    if (dtype := np.dtype(dtype)).kind != "c":
        raise InputError(f"{'dtype' if out is None else 'out'} must be complex, got {dtype}")
    transform = transform_for(window, n_fft, win_length, hop_length, center, pad_mode, None, False)
    spectrum = transform(y, exact=dtype != np.complex64)
    if out is None:
        return spectrum.astype(dtype, copy=False)
    if out.shape[:-1] != spectrum.shape[:-1] or out.shape[-1] < spectrum.shape[-1]:
        raise InputError(f"out has shape {out.shape}, but the spectrum needs {spectrum.shape}")
    out[..., : spectrum.shape[-1]] = spectrum
    return out if out.shape == spectrum.shape else out[..., : spectrum.shape[-1]]


def spectrogram(
    *,
    y: Any = None,
    S: np.ndarray | None = None,
    n_fft: Any = 2048,
    hop_length: int | None = 512,
    power: float = 1,
    win_length: int | None = None,
    window: Any = "hann",
    center: bool = True,
    pad_mode: Any = "constant",
) -> tuple[np.ndarray, int]:
    """`S` or else |stft(y)| ** power, and its n_fft. All of librosa's spectral features start with this."""
    if S is not None:
        return S, n_fft if n_fft is not None and n_fft // 2 + 1 == S.shape[-2] else 2 * (S.shape[-2] - 1)
    transform = transform_for(window, n_fft, win_length, hop_length, center, pad_mode, float(power), False)
    is_double = getattr(y, "dtype", None) == np.dtype(np.float64)
    return transform(y, exact=is_double).astype(np.float64 if is_double else np.float32, copy=False), n_fft


@drop_in("librosa:istft")
def istft(
    stft_matrix: np.ndarray,
    *,
    hop_length: int | None = None,
    win_length: int | None = None,
    n_fft: int | None = None,
    window: Any = "hann",
    center: bool = True,
    dtype: DTypeLike | None = None,
    length: int | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The inverse of `stft`, whose framing arguments it shares. complex128 and `out` need librosa itself.

    Args:
        stft_matrix: A complex64 spectrum, (..., 1 + n_fft // 2, frames).
        length: How many samples to give; by default all that the frames cover.

    Returns:
        float32 samples, (..., samples).

    Example:
        ```python
        restored = librosa.istft(librosa.stft(y), length=len(y))
        ```
    """
    require_defaults(out=out)
    is_single = stft_matrix.dtype == np.complex64 and (dtype is None or np.dtype(dtype) == np.float32)
    if not is_single or stft_matrix.ndim < 2 or stft_matrix.size == 0:
        raise Unsupported("the spectrum is not a filled complex64 array, or the result not float32")
    *batch, bins, frames = stft_matrix.shape
    n_fft = 2 * (bins - 1) if n_fft is None else n_fft
    if n_fft // 2 + 1 != bins or n_fft > MAX_FFT_SIZE:
        raise Unsupported(f"n_fft does not match the bins, or is above {MAX_FFT_SIZE}")
    win_length = n_fft if win_length is None else win_length
    hop = win_length // 4 if hop_length is None else hop_length
    check_count("hop_length", hop)
    taps = window if isinstance(window, str) else padded_window(window, win_length, n_fft).tobytes()
    inverse, margin = _inverse(taps, win_length, n_fft, hop), n_fft // 2 if center else 0
    if length:
        frames = min(frames, math.ceil((length + 2 * margin) / hop))
    samples = np.empty((*batch, length or n_fft + hop * (frames - 1) - 2 * margin), np.float32)
    if samples.size:
        inverse.fill(samples.reshape(-1, samples.shape[-1]), stft_matrix[..., :frames], margin)
    return samples


class _Inverse:
    """The gradient of the STFT kernel is an overlap-add of inverse transforms, but for two constants."""

    def __init__(self, window: str | bytes, win_length: int, n_fft: int, hop: int) -> None:
        taps = padded_window(window, win_length, n_fft) if isinstance(window, str) else np.frombuffer(window)
        self.n_fft, self.hop = n_fft, hop
        self.plan = Plan(taps * (2 / n_fft), hop, power=None)
        self.squares = np.pad(taps**2, (0, -n_fft % hop)).reshape(-1, hop)
        self.usual_gains = self.gains(len(self.squares))

    def gains(self, frames: int) -> np.ndarray:
        """What undoes the summed squares of so many windows, one hop to a row."""
        sums = np.zeros((frames + len(self.squares) - 1, self.hop))
        for row, squares in enumerate(self.squares):
            sums[row : row + frames] += squares
        return (1 / np.where(sums > np.finfo(np.float32).tiny, sums, 1)).astype(np.float32)

    def fill(self, samples: np.ndarray, spectrum: np.ndarray, margin: int) -> None:
        """Writes (clips, samples), of which the first lies `margin` into the first frame."""
        frames, hop = spectrum.shape[-1], self.hop
        block_frames = max(_BLOCK_SAMPLES // self.n_fft, 8 * len(self.squares))
        if frames <= 2 * block_frames:
            self._fill_block(samples, spectrum, margin)
            return
        for row, index in zip(samples, np.ndindex(spectrum.shape[:-2]), strict=True):
            for begin in range(0, len(row), block_frames * hop):
                block, position = row[None, begin : begin + block_frames * hop], begin + margin
                first = min(max(0, (position - self.n_fft) // hop), frames - 1)
                last = math.ceil((position + block.size) / hop)
                self._fill_block(block, spectrum[index][:, first:last], position - first * hop)

    def _fill_block(self, samples: np.ndarray, spectrum: np.ndarray, margin: int) -> None:
        frames = spectrum.shape[-1]
        bins = spectrum.swapaxes(-1, -2).copy().reshape(len(samples), frames, -1)
        # Every other bin stands for its mirror image too.
        bins[..., 0] *= 0.5
        if self.n_fft % 2 == 0:
            bins[..., -1] *= 0.5
        kernels = _native.cpu_kernels()
        handle = self.plan.on_host(kernels).handle
        # A complex spectrum's gradient depends only on the shape of the waveform.
        kernels.logmel_backward(
            HOST_QUEUE, handle, samples, None, -margin, bins.view(np.float32), False, samples
        )

        overlap = len(self.squares)
        if frames < overlap:
            gains = self.gains(frames)
        else:
            repeats = np.ones(2 * overlap - 1, int)
            repeats[overlap - 1] = frames - overlap + 1
            gains = self.usual_gains.repeat(repeats, axis=0)
        gains = gains.ravel()[margin : margin + samples.shape[-1]]
        samples[:, : len(gains)] *= gains


_inverse = functools.lru_cache(maxsize=16)(_Inverse)
