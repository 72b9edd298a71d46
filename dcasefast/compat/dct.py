"""The matrix that turns log-mel bands into cepstral coefficients."""

import numpy as np

from ..errors import InputError


def dct_matrix(coefficients: int, bands: int, dct_type: int = 2, norm: str | None = "ortho") -> np.ndarray:
    """The first rows of scipy.fft.dct as a float64 (coefficients, bands) matrix."""
    if dct_type not in (1, 2, 3, 4):
        raise InputError(f"dct_type must be 1, 2, 3 or 4, got {dct_type!r}")
    if norm not in (None, "ortho", "backward", "forward"):
        raise InputError(f"norm must be None, 'ortho', 'backward' or 'forward', got {norm!r}")
    if dct_type != 2 or norm not in (None, "ortho"):
        import scipy.fft

        return scipy.fft.dct(np.eye(bands), dct_type, axis=0, norm=norm)[:coefficients]
    # The usual case is spelled out because importing SciPy takes longer than a short script's whole work.
    order = np.arange(bands)[:coefficients, None]
    matrix = 2 * np.cos(np.pi * order * (np.arange(bands) + 0.5) / bands)
    return matrix if norm is None else matrix / np.sqrt(np.where(order == 0, 4, 2) * bands)
