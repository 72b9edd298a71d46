"""Seeded soundscapes with exact event times, for the demo and for tests."""

import io
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile

from .._core.files import PathLike, atomic_write
from .._core.outputs import check_output_file, not_ours
from ..errors import InputError

Event = tuple[float, float, str]
_MIN_SAMPLE_RATE = 8000
_HEADER = "filename\tonset\toffset\tevent_label\tfold\n"


def _tone(frequency: np.ndarray, sample_rate: int, harmonics: int = 1) -> np.ndarray:
    phase = 2 * np.pi * np.cumsum(frequency) / sample_rate
    return np.sum([np.sin(order * phase) / order for order in range(1, harmonics + 1)], axis=0)


def _beep(rng: np.random.Generator, time: np.ndarray, sample_rate: int) -> np.ndarray:
    return _tone(np.full_like(time, rng.uniform(1800, 3200)), sample_rate)


def _hum(rng: np.random.Generator, time: np.ndarray, sample_rate: int) -> np.ndarray:
    return _tone(np.full_like(time, rng.uniform(110, 220)), sample_rate, harmonics=8)


def _siren(rng: np.random.Generator, time: np.ndarray, sample_rate: int) -> np.ndarray:
    sweep = np.sin(2 * np.pi * rng.uniform(3, 6) * time)
    return _tone(rng.uniform(700, 1200) * (1 + 0.3 * sweep), sample_rate, harmonics=2)


def _rattle(rng: np.random.Generator, time: np.ndarray, sample_rate: int) -> np.ndarray:
    return rng.standard_normal(len(time)) * np.exp(-8 * (rng.uniform(9, 14) * time % 1))


_SOURCES: dict[str, Callable[[np.random.Generator, np.ndarray, int], np.ndarray]] = {
    "beep": _beep,
    "hum": _hum,
    "rattle": _rattle,
    "siren": _siren,
}
CLASSES = tuple(_SOURCES)


def coloured_noise(rng: np.random.Generator, samples: int, sample_rate: int) -> np.ndarray:
    """Noise of unit power, whose spectrum falls at a random slope."""
    tilt = (20 + np.fft.rfftfreq(samples, 1 / sample_rate)) ** -rng.uniform(0.2, 0.7)
    wave = np.fft.irfft(np.fft.rfft(rng.standard_normal(samples)) * tilt, samples)
    return wave / wave.std()


def soundscape(rng: np.random.Generator, seconds: float, sample_rate: int) -> tuple[np.ndarray, list[Event]]:
    """Noise with one to three events of different classes, which may overlap: (onset, offset, class)."""
    if seconds < 0.1 or sample_rate < _MIN_SAMPLE_RATE:
        raise InputError(f"a soundscape needs at least 0.1 s and {_MIN_SAMPLE_RATE} Hz")
    samples = round(seconds * sample_rate)
    wave = coloured_noise(rng, samples, sample_rate) * 10 ** (rng.uniform(-46, -34) / 20)
    events = []
    for label in rng.permutation(CLASSES)[: rng.integers(1, 4)].tolist():
        length = int(rng.uniform(0.2, 0.5) * min(seconds, 4) * sample_rate)
        start = int(rng.integers(samples - length + 1))
        time = np.arange(length) / sample_rate
        sound = _SOURCES[label](rng, time, sample_rate)
        fade = np.minimum(1, np.minimum(time, time[::-1]) / 0.005)
        wave[start : start + length] += fade * sound * 10 ** (rng.uniform(-32, -22) / 20) / sound.std()
        events.append((start / sample_rate, (start + length) / sample_rate, label))
    return wave.clip(-1, 1).astype(np.float32), sorted(events)


def _is_own_sheet(path: Path) -> bool:
    header, *rows = path.read_text(errors="replace").splitlines(keepends=True)
    return header == _HEADER and all(re.match(r"soundscape_\d+\.wav\t", row) for row in rows)


def write_soundscapes(
    folder: PathLike,
    count: int,
    seconds: float = 4.0,
    sample_rate: int = 32000,
    seed: int = 0,
    folds: int = 4,
) -> Path:
    """Writes `count` WAV files to `folder`/audio, and returns the path of their label sheet."""
    sheet_path = Path(folder, "labels.tsv")
    check_output_file(sheet_path, True, _is_own_sheet)
    had_sheet = sheet_path.exists()
    with atomic_write(sheet_path, "w") as sheet:
        sheet.write(_HEADER)
        for index in range(count):
            wave, events = soundscape(np.random.default_rng([seed, index]), seconds, sample_rate)
            filename = f"soundscape_{index:04d}.wav"
            path, content = Path(folder, "audio", filename), io.BytesIO()
            soundfile.write(content, wave, sample_rate, "PCM_16", format="WAV")
            if not had_sheet and path.exists() and path.read_bytes() != content.getvalue():
                raise not_ours(path)
            with atomic_write(path, durable=False) as file:
                file.write(content.getvalue())
            for onset, offset, label in events:
                sheet.write(f"{filename}\t{onset:.4f}\t{offset:.4f}\t{label}\t{index % folds + 1}\n")
    return sheet_path
