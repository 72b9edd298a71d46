"""Notices a recording whose channels cancel in the mono mix, as when one of them is wired the wrong way."""

import math

import numpy as np

# Power is measured in windows of about 50 ms, from this many evenly spaced samples of each.
_WINDOW = 128
_PICKS_PER_SECOND = 2560
_FEWEST_PICKS = 32
_PICKS_AT_ONCE = 1 << 15
# The power of the channels' sum over the sum of their powers is 1 for unrelated channels.
_CANCELLED = 0.2
# A smaller loss counts if nothing is left to stand out of the mix's steady noise.
_CANCELLED_INTO_NOISE = 0.5
_STANDS_OUT = 2.0
# Two steps of a 16-bit sample: below that there is only rounding.
_SILENT_POWER = 2.0**-28


class CancellationMeter:
    """Compares the mix with the channels, at their loudest moments and over the whole recording."""

    def __init__(self, rate: int) -> None:
        self._stride = rate // _PICKS_PER_SECOND | 1
        self._waiting: list[np.ndarray] = []
        self._waiting_picks = self._next_pick = self._windows = 0
        self._mix_peak = self._mix_total = self._channels_peak = self._channels_total = 0.0

    def add(self, block: np.ndarray) -> None:
        """Takes the next raw (samples, channels) block."""
        picks = block[self._next_pick :: self._stride].T.astype(np.float32, order="C")
        if block.dtype.kind == "i":
            picks *= 2.0 ** (1 - 8 * block.itemsize)
        self._next_pick = (self._next_pick - len(block)) % self._stride
        self._waiting.append(picks)
        self._waiting_picks += picks.shape[1]
        if self._waiting_picks >= _PICKS_AT_ONCE:
            self._measure(_WINDOW)

    def cancels(self) -> bool:
        """The verdict, after the last block."""
        if self._waiting_picks >= _WINDOW:
            self._measure(_WINDOW)
        elif not self._windows and self._waiting_picks >= _FEWEST_PICKS:
            self._measure(self._waiting_picks)
        if not _SILENT_POWER < self._channels_peak < math.inf:
            return False
        if self._mix_total < _CANCELLED * self._channels_total:
            return True
        is_steady = self._windows > 1 and self._mix_peak < _STANDS_OUT * self._mix_total / self._windows
        return self._mix_peak < (_CANCELLED_INTO_NOISE if is_steady else _CANCELLED) * self._channels_peak

    def _measure(self, window: int) -> None:
        picks = np.concatenate(self._waiting, axis=1)
        count, self._waiting_picks = divmod(picks.shape[1], window)
        self._waiting = [picks[:, count * window :]]
        windows = picks[:, : count * window].reshape(len(picks), count, window)
        with np.errstate(over="ignore", invalid="ignore"):
            windows -= windows.mean(axis=2, keepdims=True)
            mixed = windows.sum(axis=0)
            mix = np.einsum("ws,ws->w", mixed, mixed) / window
            channels = np.einsum("cws,cws->w", windows, windows) / window
            self._mix_total += float(mix.sum())
            self._channels_total += float(channels.sum())
        self._mix_peak = max(self._mix_peak, float(mix.max()))
        self._channels_peak = max(self._channels_peak, float(channels.max()))
        self._windows += count
