"""Recordings with short tones at known times."""

import numpy as np
import soundfile

from tests.support.tones import RATE, tone


def pips(seconds, events, seed=0):
    wave = tone(None, seconds, seed)
    for onset, offset, name in events:
        begin = round(onset * RATE)
        sound = tone(name, offset - onset, seed + begin)
        wave[begin : begin + len(sound)] = sound
    return wave


def write_pips(folder, clips=9, length=0.06):
    """Clips of a second with four tones each, in three folds. Returns the audio folder and the sheet."""
    (folder / "audio").mkdir(parents=True)
    rows = ["filename,onset,offset,label,fold"]
    for index in range(clips):
        onsets = (np.arange(4) / 4 + np.random.default_rng(index).uniform(0.02, 0.15, 4)).round(3)
        events = [(on, on + length, ("high", "low")[(index + at) % 2]) for at, on in enumerate(onsets)]
        soundfile.write(folder / "audio" / f"{index}.wav", pips(1, events, index), RATE)
        rows += (f"{index}.wav,{on:.3f},{off:.3f},{name},{index % 3 + 1}" for on, off, name in events)
    (folder / "events.csv").write_text("\n".join(rows) + "\n")
    return folder / "audio", folder / "events.csv"
