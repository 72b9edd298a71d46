"""Resampling filters, soxr's and torchaudio's, and the tables that the kernels read them from."""

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .plan import HOST_QUEUE

Floats = NDArray[np.float32]

BAND_OUTPUTS = 16  # as in csrc/common/resample.h
_BLOCK_MULTIPLE = 16  # as in csrc/cpu/resample_fft.h
# How many samples of the lower rate soxr HQ's response reaches to each side.
_SOXR_USUAL_REACH, _SOXR_LONGEST_REACH = 104, 200
# With a longer period, soxr rounds the ratio and its phase drifts.
_SOXR_LONGEST_PERIOD = 2048
_SOXR_LARGEST_RATIO = 32
# Samples of the lower rate in a block. Shorter blocks overlap too much, and longer ones leave the L1 cache.
_SHORTEST_BLOCK = 1280
_NEGLIGIBLE = 4e-7  # a few times the rounding errors of soxr
_PROBES_AT_ONCE = 64
# These two bound the memory of the filters that are kept. A usual one takes under 2 MB.
_MOST_WEIGHTS = 1 << 22
_FILTERS_KEPT = 16


class Sinc(NamedTuple):
    """The options of torchaudio's windowed sinc."""

    lowpass_filter_width: int = 6
    rolloff: float = 0.99
    beta: float | None = None  # of a Kaiser window; None is a Hann window
    # functional.resample rounds to float32 at each step. transforms.Resample, by default, only at the ends.
    in_float64: bool = False


class Bands(NamedTuple):
    """The kernels' ResampleBands."""

    weights: Floats
    up: int
    down: int
    lead: int


class Blocks(NamedTuple):
    """The kernels' ResampleBlocks."""

    inputs: int
    outputs: int
    input_hop: int
    output_hop: int
    lead: int


class Filter:
    """output[n] = sum over m of input[m] * (taps[centre + n * down - m * up] + head[m, n]).

    `up` and `down` have no common factor. A `band_limited` filter is symmetric, and passes nothing above
    the lower Nyquist frequency.
    """

    def __init__(
        self, up: int, down: int, taps: Floats, head: Floats | None = None, band_limited: bool = False
    ) -> None:
        self.up, self.down, self.taps, self.head = up, down, taps, head
        self.band_limited = band_limited
        self.centre = len(taps) // 2
        self.blocks = _choose_blocks(up, down, self.centre) if band_limited and suits_fft(down, up) else None
        self._fft_plans: dict[ModuleType, object] = {}

    @functools.cached_property
    def adjoint(self) -> "Filter":
        """The filter that takes the outputs' gradient to the inputs'."""
        head = None if self.head is None else np.ascontiguousarray(self.head.T)
        return Filter(self.down, self.up, self.taps[::-1], head, self.band_limited)

    @functools.cached_property
    def bands(self) -> Bands:
        # A short period is repeated until it fills its bands.
        repeats = BAND_OUTPUTS // math.gcd(self.up, BAND_OUTPUTS) if self.up < 4 * BAND_OUTPUTS else 1
        up, down, lead = self.up * repeats, self.down * repeats, self.centre // self.up
        outputs = np.arange(-(-up // BAND_OUTPUTS) * BAND_OUTPUTS).reshape(-1, 1, BAND_OUTPUTS)
        width = _band_width(self.up, self.down, self.centre)
        inputs = outputs[:, :, :1] * down // up - lead + np.arange(width)[:, None]
        # Indices past either end are clipped to the zeros there.
        weights = np.pad(self.taps, 1).take(
            1 + self.centre + outputs * self.down - inputs * self.up, mode="clip"
        )
        return Bands(weights, up, down, lead)

    def fill(self, out: Any, rows: Any, start: int = 0) -> None:
        """Writes (rows, outputs). The first lies at sample `start`, which is 0 only at a signal's start."""
        kernels = _native.cpu_kernels()
        head = None if start else self.head
        if self.blocks and hasattr(kernels, "resample_fft"):
            plan = self._fft_plans.get(kernels) or self._plan_fft(kernels, self.blocks)
            kernels.resample_fft(plan, rows, start, head, out)
        else:
            kernels.resample_bands(HOST_QUEUE, *self.bands, rows, start, head, out)

    def _plan_fft(self, kernels: ModuleType, blocks: Blocks) -> object:
        # What an impulse at input 0 gives, as a circular block of outputs.
        outputs = np.arange(-(self.centre // self.down), self.centre // self.down + 1)
        impulse_response = np.zeros(blocks.outputs)
        impulse_response[outputs] = self.taps[self.centre + outputs * self.down]
        gains = np.fft.rfft(impulse_response).real[: min(blocks.inputs, blocks.outputs) // 2] / blocks.outputs
        return self._fft_plans.setdefault(
            kernels, kernels.resample_fft_plan(*blocks, gains.astype(np.float32))
        )


def _band_width(up: int, down: int, centre: int) -> int:
    """How many inputs the outputs of one band weigh between them."""
    return centre // up + (up - 1 + (BAND_OUTPUTS - 1) * down + centre) // up + 1


def suits_fft(orig_sr: float, target_sr: float) -> bool:
    """Whether the rates' ratio is a fraction with no prime factor above 7. The FFT is slow at those."""
    if orig_sr % 1 or target_sr % 1:
        return False
    rest = int(orig_sr) * int(target_sr) // math.gcd(int(orig_sr), int(target_sr)) ** 2
    for prime in (2, 3, 5, 7):
        while rest % prime == 0:
            rest //= prime
    return rest == 1


def _choose_blocks(up: int, down: int, centre: int) -> Blocks:
    periods = _BLOCK_MULTIPLE
    while periods * min(up, down) < _SHORTEST_BLOCK:
        periods *= 2
    reach = centre // up + 1
    lead = -(-reach // _BLOCK_MULTIPLE) * _BLOCK_MULTIPLE
    kept = (periods * down - lead - reach) // down
    return Blocks(periods * down, periods * up, kept * down, kept * up, lead)


def find_filter(orig_sr: float, target_sr: float, sinc: Sinc | None = None) -> Filter | None:
    """soxr HQ's filter between two rates, or torchaudio's. None if the kernels do not take their ratio."""
    if orig_sr % 1 or target_sr % 1:
        return None
    common = math.gcd(int(orig_sr), int(target_sr))
    return _find_filter(int(target_sr) // common, int(orig_sr) // common, sinc)


@functools.lru_cache(_FILTERS_KEPT)
def _find_filter(up: int, down: int, sinc: Sinc | None) -> Filter | None:
    if sinc is not None:
        return _sinc_filter(up, down, sinc)
    if max(up, down) > min(_SOXR_LONGEST_PERIOD, _SOXR_LARGEST_RATIO * min(up, down)):
        return None
    centre = _measure_soxr_reach(up, down) * max(up, down)
    taps, head = _measure_soxr_taps(up, down, centre), _measure_soxr_head(up, down, centre)
    return Filter(up, down, taps, head, band_limited=True)


def _by_soxr(rows: Floats, up: int, down: int) -> Floats:
    import soxr

    return soxr.resample(rows.T, down, up, "HQ").T


def _measure_soxr_reach(up: int, down: int) -> int:
    """It is longer when the rate goes up by a little more than a power of two."""
    impulse = np.zeros(-(-_SOXR_LONGEST_REACH // min(up, down)) * down * 2, np.float32)
    impulse[len(impulse) // 2] = 1
    response = np.abs(_by_soxr(impulse, up, down))
    last = np.flatnonzero(response > _NEGLIGIBLE / 2 * response.max())[-1] - len(response) // 2
    # The tail goes on a little below what can be told from rounding.
    return int(np.clip(last * min(1, down / up) + 4, _SOXR_USUAL_REACH, _SOXR_LONGEST_REACH))


def _measure_soxr_taps(up: int, down: int, centre: int) -> Floats:
    """Gives soxr one impulse at each phase of its period, far enough apart that the responses do not meet."""
    spacing = 2 * centre // up + 2
    while math.gcd(spacing, down) != 1:
        spacing += 1
    places = spacing * np.arange(1, down + 1)
    impulses = np.zeros(places[-1] + spacing, np.float32)
    impulses[places] = 1
    responses = _by_soxr(impulses, up, down)
    outputs = (places[:, None] * up - centre) // down + np.arange(2 * centre // down + 2)
    indices = centre + outputs * down - places[:, None] * up
    inside = (indices >= 0) & (indices <= 2 * centre)
    taps = np.zeros(2 * centre + 1, np.float32)
    taps[indices[inside]] = responses[outputs[inside]]
    return taps


def _measure_soxr_head(up: int, down: int, centre: int) -> Floats | None:
    """How an impulse among the first samples comes out differently from one that is whole periods later.

    Each of soxr's stages drops what it would give before time 0, so the next stage starts without that. The
    first few outputs differ from a steady filter's by up to a tenth of full scale.
    """
    periods = -(-4 * centre // (up * down))
    reach, outputs = centre // up, centre // down
    negligible = _NEGLIGIBLE * min(1, up / down)
    # Enough at once to span several cycles of the ringing, so that a quiet batch is its end.
    probes = np.arange(max(_PROBES_AT_ONCE, 8 * down // up))
    parts = []
    for first in range(0, reach, len(probes)):
        impulses = np.zeros((len(probes), periods * down + reach + len(probes)), np.float32)
        impulses[probes, first + probes] = impulses[probes, first + probes + periods * down] = 1
        responses = _by_soxr(impulses, up, down)
        parts.append(responses[:, :outputs] - responses[:, periods * up :][:, :outputs])
        if np.abs(parts[-1]).max() < negligible:
            break
    head = np.concatenate(parts)
    rows, columns = np.nonzero(np.abs(head) > negligible)
    return np.ascontiguousarray(head[: rows.max() + 1, : columns.max() + 1]) if rows.size else None


def _sinc_filter(up: int, down: int, sinc: Sinc) -> Filter | None:
    """Rounds where torchaudio rounds: for long periods that moves its weights by far more than 1e-5."""
    width, cutoff = sinc.lowpass_filter_width, min(up, down) * sinc.rolloff
    centre = math.ceil(width * up * down / cutoff)
    sizes = [max(a, 4 * BAND_OUTPUTS) * _band_width(a, b, centre) for a, b in ((up, down), (down, up))]
    if max(sizes) > _MOST_WEIGHTS:
        return None
    # Each offset belongs to one phase of the period, and one input.
    offsets = np.arange(-centre, centre + 1)
    phases = offsets * pow(down, -1, up) % up
    inputs = (phases * down - offsets) // up
    dtype: Any = np.float64 if sinc.in_float64 else np.float32
    times = inputs.astype(dtype) / down - phases.astype(np.float32) / up
    times = (times * cutoff).astype(np.float64).clip(-width, width)
    if sinc.beta is None:
        window = np.cos(times * (np.pi / width / 2)) ** 2
    else:
        window = np.i0(sinc.beta * np.sqrt(1 - (times / width) ** 2)) / np.i0(sinc.beta)
    return Filter(up, down, (np.sinc(times) * window * (cutoff / down)).astype(np.float32))
