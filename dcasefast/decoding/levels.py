"""Scores as 16-bit levels.

Every threshold of up to four decimals lies between two levels, so it divides levels as it does the scores.
Sums of levels are exact, so they do not depend on how a recording was cut into pieces.
"""

import numpy as np

LEVELS = 60_000


def to_levels(scores: np.ndarray) -> np.ndarray:
    return np.multiply(scores, LEVELS, dtype=np.float64).astype(np.uint16)


def from_levels(levels: np.ndarray) -> np.ndarray:
    """The float32 score in the middle of each level."""
    scores = np.add(levels, 0.5, dtype=np.float32)
    scores /= LEVELS
    return np.minimum(scores, 1, out=scores)
