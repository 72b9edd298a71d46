"""A hard detection set: finch syllables and short ESC-50 sounds that overlap, over ESC-50 backgrounds."""

import csv
from pathlib import Path

import numpy as np
import soundfile

import dcasefast

RATE, SECONDS = 16000, 5
SYLLABLES = [f"syllable_{number}" for number in (0, 1, 2, 5, 6, 8)]
SHORT_SOUNDS = ["coughing", "crow", "dog", "door_wood_knock", "mouse_click", "water_drops"]
BACKGROUNDS = [
    *("airplane", "crickets", "engine", "helicopter", "insects"),
    *("rain", "sea_waves", "train", "washing_machine", "wind"),
]
RECORDINGS_PER_CLASS = (5, 15)
EVENTS_PER_CLIP = (4, 12)
ABOVE_BACKGROUND_DB = (-5, 15)
BACKGROUND_DB = (-45, -25)
_FRAME = RATE // 100
_SHORT_SOUND_FRAMES = (6, 40)
_AUDIBLE = 10**-1.5  # of a sound's loudest frame
_SOUNDS_PER_RECORDING = 3
# Events of one class stay this far apart, so that each has an onset of its own.
_GAP_SECONDS = 0.1
_FADE = np.linspace(0, 1, RATE // 500)


def read_rows(path, delimiter=","):
    with Path(path).open() as sheet:
        return list(csv.DictReader(sheet, delimiter=delimiter))


def short_sounds(wave):
    """The loudest sounds of a recording that rise from quiet and fall back to it soon."""
    power = wave[: len(wave) // _FRAME * _FRAME].reshape(-1, _FRAME).var(1)
    edges = np.flatnonzero(np.diff(power > _AUDIBLE * power.max(), prepend=False, append=False))
    shortest, longest = _SHORT_SOUND_FRAMES
    spans = [(begin, end) for begin, end in edges.reshape(-1, 2) if shortest <= end - begin <= longest]
    spans.sort(key=lambda span: -power[slice(*span)].max())
    return [wave[begin * _FRAME : end * _FRAME] for begin, end in spans[:_SOUNDS_PER_RECORDING]]


def sources(data, folds):
    """Each class's sounds by recording, and the backgrounds. The finch's recordings get folds by number."""
    sounds, backgrounds = {name: {} for name in SYLLABLES + SHORT_SOUNDS}, []
    for row in read_rows(data / "esc50" / "meta.csv"):
        if int(row["fold"]) in folds and row["category"] in SHORT_SOUNDS + BACKGROUNDS:
            wave = dcasefast.load_audio(data / "esc50" / "audio" / row["filename"], RATE)
            if row["category"] in SHORT_SOUNDS:
                if found := short_sounds(wave):
                    sounds[row["category"]].setdefault(row["filename"].split("-")[1], []).extend(found)
            elif len(wave) >= SECONDS * RATE and wave[-RATE // 2 :].std() > 0.1 * wave.std():
                backgrounds.append(wave[: SECONDS * RATE])
    songs = {}
    for row in read_rows(data / "birdsong" / "events.tsv", "\t"):
        name, recording = row["filename"], int(row["filename"].split("_")[1])
        if recording % 4 + 1 in folds and row["event_label"] in SYLLABLES:
            if name not in songs:
                songs[name] = dcasefast.load_audio(data / "birdsong" / "audio" / name, RATE)
            begin, end = (round(float(row[edge]) * RATE) for edge in ("onset", "offset"))
            own = sounds[row["event_label"]].setdefault(recording, [])
            if len(own) < _SOUNDS_PER_RECORDING:
                own.append(songs[name][begin:end])
    return {name: list(recordings.values()) for name, recordings in sounds.items()}, backgrounds


def soundscape(rng, sounds, backgrounds):
    """A waveform and its (onset, offset, class) events."""
    level = 10 ** (rng.uniform(*BACKGROUND_DB) / 20)
    background = backgrounds[rng.integers(len(backgrounds))]
    wave, events = background * (level / background.std()), []
    for label in rng.choice(list(sounds), rng.integers(*EVENTS_PER_CLIP, endpoint=True)).tolist():
        recording = sounds[label][rng.integers(len(sounds[label]))]
        sound = recording[rng.integers(len(recording))].copy()
        start = int(rng.integers(len(wave) - len(sound)))
        onset, offset = start / RATE, (start + len(sound)) / RATE
        own = [event for event in events if event[2] == label]
        if any(onset < end + _GAP_SECONDS and begin < offset + _GAP_SECONDS for begin, end, _ in own):
            continue
        sound *= level * 10 ** (rng.uniform(*ABOVE_BACKGROUND_DB) / 20) / sound.std()
        sound[: len(_FADE)] *= _FADE
        sound[-len(_FADE) :] *= _FADE[::-1]
        wave[start : start + len(sound)] += sound
        events.append((onset, offset, label))
    return wave.clip(-1, 1), sorted(events)


def write_set(data, folds, folder, count):
    """Writes `count` WAV files into `folder`, and their events into a sheet beside it."""
    rng = np.random.default_rng(list(folds))
    sounds, backgrounds = sources(data, folds)
    for name, recordings in sounds.items():
        kept = rng.permutation(len(recordings))[: rng.integers(*RECORDINGS_PER_CLASS, endpoint=True)]
        sounds[name] = [recordings[index] for index in kept]
    folder.mkdir(parents=True, exist_ok=True)
    lines = ["filename\tonset\toffset\tevent_label"]
    for number in range(count):
        wave, events = soundscape(rng, sounds, backgrounds)
        soundfile.write(folder / f"{folder.name}_{number:03d}.wav", wave, RATE, "PCM_16")
        lines += [
            f"{folder.name}_{number:03d}.wav\t{on:.4f}\t{off:.4f}\t{label}" for on, off, label in events
        ]
    folder.with_suffix(".tsv").write_text("\n".join(lines) + "\n")
    return {name: len(recordings) for name, recordings in sounds.items()}
