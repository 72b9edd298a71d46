"""Soundscapes mixed from the recordings of ESC-10 over coloured noise.

An event is cut from its recording so that it begins and ends on a frame that is audible above the noise,
and never falls silent for long in between. Its times are therefore what a listener would mark.
"""

import csv
from pathlib import Path

import numpy as np
import soundfile

import dcasefast
from dcasefast.data.synthetic import coloured_noise

RATE = 16000
FRAME = RATE // 50
EMPTY_SHARE = 0.1
EXCERPT_SECONDS = (0.8, 2.5)
SHORTEST_SECONDS, LONGEST_GAP_SECONDS = 0.25, 0.6
NOISE_DB = (-55, -45)
ABOVE_NOISE_DB = (10, 25)  # an event's mean power
# A frame counts as audible down to this share of its event's mean power, so it is never below the noise.
_AUDIBLE = 10 ** (-ABOVE_NOISE_DB[0] / 10)
_FADE = np.minimum(1, np.arange(FRAME) / (0.005 * RATE))


def recordings(esc10, folds):
    """The waveforms of these folds by class, as rows of one frame."""
    by_class = {}
    with Path(esc10, "meta.csv").open() as sheet:
        for row in csv.DictReader(sheet):
            if int(row["fold"]) in folds:
                wave = dcasefast.load_audio(Path(esc10, "audio", row["filename"]), RATE)
                frames = wave[: len(wave) // FRAME * FRAME].reshape(-1, FRAME)
                by_class.setdefault(row["category"], []).append(frames)
    return dict(sorted(by_class.items()))


def cut_event(rng, frames):
    """An event of unit power from around a loud frame of a recording, or None if it would be too short."""
    power = frames.var(1).astype(np.float64)
    anchor = rng.choice(len(power), p=power / power.sum())
    length = min(round(rng.uniform(*EXCERPT_SECONDS) * RATE / FRAME), len(power))
    begin = int(np.clip(anchor - rng.integers(length), 0, len(power) - length))
    span, before = (begin, begin + length), None
    while span != before:  # trimming changes the mean power, and with it what is audible
        audible = span[0] + np.flatnonzero(power[slice(*span)] >= _AUDIBLE * power[slice(*span)].mean())
        runs = np.split(audible, np.flatnonzero(np.diff(audible) > LONGEST_GAP_SECONDS * RATE / FRAME) + 1)
        loudest = max(runs, key=lambda run: power[run].sum())
        span, before = (loudest[0], loudest[-1] + 1), span
    wave = frames[slice(*span)].ravel()
    if len(wave) < SHORTEST_SECONDS * RATE:
        return None
    wave = (wave - wave.mean()) / np.sqrt(power[slice(*span)].mean())
    wave[:FRAME] *= _FADE
    wave[-FRAME:] *= _FADE[::-1]
    return wave


def soundscape(rng, by_class, seconds, most_events):
    """A waveform and its (onset, offset, class) events, which are of different classes and may overlap."""
    noise_db = rng.uniform(*NOISE_DB)
    wave, events = coloured_noise(rng, seconds * RATE, RATE) * 10 ** (noise_db / 20), []
    count = 0 if rng.random() < EMPTY_SHARE else rng.integers(most_events) + 1
    for label in rng.permutation(list(by_class))[:count].tolist():
        sound = None
        while sound is None:
            sound = cut_event(rng, by_class[label][rng.integers(len(by_class[label]))])
        start = int(rng.integers(len(wave) - len(sound) + 1))
        wave[start : start + len(sound)] += sound * 10 ** ((noise_db + rng.uniform(*ABOVE_NOISE_DB)) / 20)
        events.append((start / RATE, (start + len(sound)) / RATE, label))
    return wave.clip(-1, 1), sorted(events)


def write_clips(by_class, folder, seed, count, seconds, most_events):
    """Writes `count` WAV files, and returns their events by file name."""
    folder.mkdir(parents=True, exist_ok=True)
    events = {}
    for number in range(count):
        rng = np.random.default_rng([*seed, number])
        name = f"{folder.name}_{number:04d}.wav"
        wave, events[name] = soundscape(rng, by_class, seconds, most_events)
        soundfile.write(folder / name, wave, RATE, "PCM_16")
    return events
