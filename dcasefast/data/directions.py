"""Directions as (azimuth, elevation) in degrees, and as vectors: x to the front, y to the left, z up."""

import numpy as np
from numpy.typing import ArrayLike


def to_vectors(angles: ArrayLike, axis: int = -1) -> np.ndarray:
    """Unit vectors for the pairs of angles along `axis`."""
    azimuth, elevation = np.moveaxis(np.radians(angles), axis, 0)
    flat = np.cos(elevation)
    return np.stack([flat * np.cos(azimuth), flat * np.sin(azimuth), np.sin(elevation)], axis)


def to_angles(vectors: np.ndarray, axis: int = -1) -> np.ndarray:
    x, y, z = np.moveaxis(vectors, axis, 0)
    return np.degrees(np.stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))], axis))
