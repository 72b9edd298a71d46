"""A tiny data set of three pitches, and settings that learn it in a second."""

import numpy as np
import soundfile

from dcasefast.features import LogMelSettings

RATE = 8000
PITCHES = {"high": 3000, "low": 300, "middle": 1200}
FRONT_END = LogMelSettings(RATE, n_fft=256, hop_length=128, n_mels=8)
QUICK = {"front_end": FRONT_END, "batch_size": 6, "crop_seconds": 0.25, "mel_mask": 0, "device": "cpu"}
QUICK_FLAGS = [
    *("--sample-rate", RATE, "--n-fft", 256, "--hop-length", 128, "--n-mels", 8),
    *("--batch-size", 6, "--crop-seconds", 0.25, "--mel-mask", 0, "--device", "cpu"),
]


def tone(name, seconds, seed=0, rate=RATE):
    rng, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    wave = 0.3 * np.sin(2 * np.pi * PITCHES[name] * rng.uniform(0.95, 1.05) * time) if name else 0
    return (wave + 0.01 * rng.standard_normal(len(time))).astype(np.float32)


def write_tones(folder):
    """18 clips in three folds, some shorter than a crop. Returns the audio folder and the label sheet."""
    (folder / "audio").mkdir(parents=True)
    rows = ["filename,label,fold"]
    for index in range(18):
        name = list(PITCHES)[index % 3]
        wave = tone(name, (0.1, 0.5, 0.5, 0.8)[index % 4], index)
        soundfile.write(folder / "audio" / f"{index:02d}.wav", wave, RATE)
        rows.append(f"{index:02d}.wav,{name},{index // 6 + 1}")
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")
    return folder / "audio", folder / "labels.csv"
