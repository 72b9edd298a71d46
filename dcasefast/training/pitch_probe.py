"""How far sounds can be moved along the mel axis before one class passes for another.

Most sounds keep their class at another pitch, and a model learns much from moved copies. Notes and beeps do
not. A nearest-neighbour classifier on the spectra of a few labelled sounds tells which kind these are.
"""

import collections
import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.ndimage

from ..data.audio.reader import AudioError, AudioReader
from ..data.clips import ClipTable, Events
from ..data.store.file_features import feature_blocks
from ..features import LogMelSettings

_MOST_SOUNDS, _FEWEST_PER_CLASS = 400, 8
# The recordings share this much reading from their first sounds on, and as much again to get there.
_MOST_SECONDS = 4000
_OF_THE_BANDS = "sample_rate", "n_fft", "hop_length", "win_length", "n_mels", "fmin", "fmax", "mel_scale"
_SILENT_POWER = 1e-10
# A spectrum's mean over this share of the bands is its overall shape, which says nothing of pitch.
_SHAPE_SHARE = 0.25
_SHARED_QUANTILE = 0.1
_BLUR_SHARE = 1 / 64  # of the bands
# A shift is harmful if it costs this share of the sounds their class, and that is unlikely to be chance.
# Everyday sounds lose up to a sixth, and notes a third or more.
_HARMFUL_SHARE, _CHANCE_DEVIATIONS = 0.2, 2


def widest_harmless_shift(
    shifts: Sequence[float], root: Path, table: ClipTable, front_end: LogMelSettings, channel: int | None
) -> float:
    """The largest of `shifts`, which are shares of the bands, that keeps the classes apart; or else 0."""
    spectra, targets = _labelled_spectra(root, table, front_end, channel)
    if len(spectra) < 2:
        return 0.0
    # What all sounds share, such as a codec's cut-off, holds each spectrum in its place and hides the harm.
    # But close notes share bands too, so the spectra are judged both with and without the shared peaks.
    shared = np.quantile(spectra, _SHARED_QUANTILE, 0).clip(min=0)
    peaks = (spectra - shared).clip(min=0)
    # A pure tone's exact shape depends on its place among the FFT's bins, which would give it away.
    blurred = scipy.ndimage.gaussian_filter1d(peaks, _BLUR_SHARE * front_end.n_mels)
    views = spectra, peaks, blurred
    unmoved = [_neighbour_agrees(view, targets, 0) for view in views]
    for shift in sorted(shifts, reverse=True):
        moved = (_neighbour_agrees(view, targets, math.ceil(shift * front_end.n_mels)) for view in views)
        if not any(map(_is_harmful, unmoved, moved)):
            return shift
    return 0.0


def _is_harmful(unmoved: np.ndarray, moved: np.ndarray) -> bool:
    lost, changed = unmoved.sum() - moved.sum(), (unmoved != moved).sum()
    return lost > max(_HARMFUL_SHARE * len(moved), _CHANCE_DEVIATIONS * math.sqrt(changed))


def _neighbour_agrees(spectra: np.ndarray, targets: np.ndarray, reach: int) -> np.ndarray:
    """Whether each sound shares a class with the one most like it, when that may move by `reach` bands."""
    bands, own = np.arange(spectra.shape[1]), _unit_rows(spectra)
    if reach:  # whole bands alone would leave a tone's place within its band as a clue
        fractions = np.random.default_rng(0).uniform(-0.5, 0.5, len(spectra))
        spectra = np.stack(
            [np.interp(bands + by, bands, one) for by, one in zip(fractions, spectra, strict=True)]
        )
    likeness = np.full((len(spectra), len(spectra)), -np.inf)
    for shift in range(-reach, reach + 1):
        likeness = np.maximum(likeness, own @ _unit_rows(spectra.take(bands + shift, 1, mode="clip")).T)
    np.fill_diagonal(likeness, -np.inf)
    return (targets & targets[likeness.argmax(1)]).any(1)


def _unit_rows(spectra: np.ndarray) -> np.ndarray:
    centred = spectra - spectra.mean(1, keepdims=True)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-9)


def _labelled_spectra(
    root: Path, table: ClipTable, front_end: LogMelSettings, channel: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The (sounds, mels) fine structure of some events' or clips' mean spectra, and their classes."""
    powers = LogMelSettings(**{name: getattr(front_end, name) for name in _OF_THE_BANDS}, log=None)
    sounds = _sampled_sounds(table)
    by_clip = collections.defaultdict(list)
    for row, clip in enumerate(sounds.clip.tolist()):
        by_clip[clip].append(row)
    totals = np.zeros((len(sounds.clip), front_end.n_mels))
    groups, skipped_seconds = list(by_clip.items()), 0.0
    # They are sorted by class, and the reading may end early.
    for index in np.random.default_rng(0).permutation(len(groups)):
        if skipped_seconds > _MOST_SECONDS:
            break
        clip, rows = groups[index]
        path, own = root / table.filenames[clip], sounds.select(np.array(rows))
        first = float(own.onset.min())
        skipped_seconds += first
        # Reading its audio for the training will say what is wrong with a file.
        with contextlib.suppress(AudioError), AudioReader(path, powers.sample_rate, True, channel) as reader:
            totals[rows] = _summed_powers(reader, powers, own, first + _MOST_SECONDS / len(groups))
    heard = np.flatnonzero(totals.any(1))
    sounds, levels = sounds.select(heard), np.log(totals[heard] + _SILENT_POWER)
    width = math.ceil(_SHAPE_SHARE * front_end.n_mels)
    spectra = levels - scipy.ndimage.uniform_filter1d(levels, width, mode="nearest")
    if table.events is None:
        return spectra, table.targets[sounds.clip] > 0
    return spectra, sounds.label[:, None] == np.arange(len(table.classes))


def _sampled_sounds(table: ClipTable) -> Events:
    """Several of each class, or of as many classes as there is room for. The table's order has no part."""
    sounds = table.events
    if sounds is None:  # a whole clip is one sound, of its first class
        clips = np.flatnonzero(table.targets.any(1))
        ends = np.full(len(clips), float(_MOST_SECONDS))
        sounds = Events(clips, np.zeros(len(clips)), ends, table.targets.argmax(1)[clips])
    by_name = np.argsort(sorted(range(len(table)), key=table.filenames.__getitem__))
    sounds = sounds.select(np.lexsort((by_name[sounds.clip], sounds.onset, sounds.label)))
    members = np.split(np.arange(len(sounds.label)), np.flatnonzero(np.diff(sounds.label)) + 1)
    each = max(_FEWEST_PER_CLASS, _MOST_SOUNDS // len(members))
    if table.events is None:  # neighbouring names may be parts of one recording
        members = [own[:: max(len(own) // each, 1)] for own in members]
    # The earliest events take the least reading.
    return sounds.select(np.concatenate([own[:each] for own in members])[:_MOST_SOUNDS])


def _summed_powers(reader: AudioReader, powers: LogMelSettings, sounds: Events, seconds: float) -> np.ndarray:
    """(sounds, mels), over as much of each sound as lies within the recording's first `seconds`."""
    begins = (sounds.onset * powers.frame_rate).astype(np.int64)
    ends = (np.minimum(sounds.offset, seconds) * powers.frame_rate).astype(np.int64) + 1
    totals, first = np.zeros((len(begins), powers.n_mels)), 0
    for block in feature_blocks(reader, powers):
        for total, begin, end in zip(totals, begins - first, ends - first, strict=True):
            total += block[max(begin, 0) : max(end, 0), 0].sum(0)
        first += len(block)
        if first >= ends.max():
            break
    return totals
