"""The default shift along the mel axis follows what tells the classes apart."""

import numpy as np
import pytest
import soundfile

from dcasefast import Recipe
from dcasefast.data.audio.band import band_settings
from dcasefast.data.labels import read_labels
from dcasefast.features.presets import PRESETS
from dcasefast.training import pitch_probe
from dcasefast.training.plan import make_plan
from dcasefast.training.sources import read_training_data

RATE, CLASSES, TAKES = 16000, 4, 12
TIMES = np.arange(RATE // 4) / RATE


def whistle(hertz):
    return np.hanning(len(TIMES)) * np.sin(2 * np.pi * hertz * TIMES)


def notes(ratio):
    """Whistles whose classes are this ratio apart."""
    return lambda rng, label: whistle(1500 * ratio ** (label + rng.uniform(-0.1, 0.1)))


def chords(rng, label):
    """The class is the interval, at any pitch."""
    hertz = rng.uniform(1200, 2000)
    return whistle(hertz) + whistle(hertz * 1.3 ** (label + 1))


def write_sounds(folder, sound, layout="clips"):
    rng, rows, waves = np.random.default_rng(0), [], []
    for index in range(CLASSES * TAKES):
        label = index % CLASSES
        waves.append(0.2 * sound(rng, label) + 0.002 * rng.standard_normal(len(TIMES)))
        if layout == "events":
            rows.append(f"all.wav,c{label},{index / 4},{(index + 1) / 4}")
        else:
            soundfile.write(folder / f"{index}.wav", waves[-1], RATE)
            rows.append(f'{index}.wav,"c{label}{",loud" * (layout == "tags" and index < 4)}"')
    if layout == "events":
        soundfile.write(folder / "all.wav", np.concatenate(waves), RATE)
    header = "filename,label" + ",onset,offset" * (layout == "events")
    (folder / "labels.csv").write_text("\n".join([header, *rows]) + "\n")
    return read_training_data(folder, folder / "labels.csv", None, None, None)


@pytest.mark.parametrize("layout", ["clips", "tags", "events"])
@pytest.mark.parametrize(
    ("sound", "shift"), [(notes(1.06), 0), (notes(1.25), 0.04), (notes(1.6), 0.1), (chords, 0.1)]
)
def test_no_class_is_shifted_onto_another(tmp_path, layout, sound, shift):
    assert make_plan(Recipe(), write_sounds(tmp_path, sound, layout)).mel_shift == shift


@pytest.mark.parametrize("front_end", [{"log": None}, *({"preset": name} for name in PRESETS)], ids=str)
def test_notes_are_noticed_with_any_front_end(tmp_path, front_end):
    assert make_plan(Recipe(**front_end), write_sounds(tmp_path, notes(1.06))).mel_shift == 0


def test_notes_are_noticed_beside_a_steady_whine(tmp_path):
    def sound(rng, label):
        return notes(1.06)(rng, label) + np.sin(2 * np.pi * 5000 * TIMES)

    assert make_plan(Recipe(), write_sounds(tmp_path, sound)).mel_shift == 0


@pytest.mark.parametrize(("lowest", "ratio"), [(440, 1.12), (1000, 1.1), (2000, 1.1)])
def test_steady_beeps_are_noticed(tmp_path, lowest, ratio):
    def sound(rng, label):
        return np.sin(2 * np.pi * lowest * ratio**label * TIMES + rng.uniform(0, 7))

    assert make_plan(Recipe(n_mels=128), write_sounds(tmp_path, sound)).mel_shift == 0


def test_notes_are_noticed_late_in_their_recordings(tmp_path, monkeypatch):
    rng, rows = np.random.default_rng(0), ["filename,label,onset,offset"]
    for index in range(CLASSES * TAKES):
        wave = 0.2 * np.r_[np.zeros(RATE), notes(1.06)(rng, index % CLASSES)]
        soundfile.write(tmp_path / f"{index}.wav", wave + 0.002 * rng.standard_normal(len(wave)), RATE)
        rows.append(f"{index}.wav,c{index % CLASSES},1,1.25")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    data = read_training_data(tmp_path, tmp_path / "labels.csv", None, None, None)
    monkeypatch.setattr(pitch_probe, "_MOST_SECONDS", 30)
    spectra, targets = pitch_probe._labelled_spectra(data.root, data.training, Recipe().front_end, None)
    assert len(spectra) == 31 and targets.sum(0).min() >= 5
    assert make_plan(Recipe(), data).mel_shift == 0


@pytest.mark.parametrize("fold", [1, 2, 3, 4])
@pytest.mark.parametrize(("name", "every"), [("esc10", 1), ("esc50", 2)])
def test_a_few_everyday_sounds_get_the_widest_shift(real_data, name, every, fold):
    audio = real_data / name / "audio"
    table = read_labels(real_data / name / "meta.csv", audio)
    table = table.select(table.fold_mask(fold) & table.targets[:, ::every].any(1))
    recipe = Recipe(n_mels=128, **band_settings(soundfile.info(audio / table.filenames[0]).samplerate, {}))
    assert pitch_probe.widest_harmless_shift((0.1, 0.04), audio, table, recipe.front_end, None) == 0.1


def test_a_shift_that_is_asked_for_stands(tmp_path):
    assert make_plan(Recipe(mel_shift=0.2), write_sounds(tmp_path, notes(1.06))).mel_shift == 0.2


def test_a_resumed_run_keeps_its_shift_without_reading_the_sounds_again(tmp_path, monkeypatch):
    monkeypatch.delattr(pitch_probe, "_labelled_spectra")
    assert make_plan(Recipe(), write_sounds(tmp_path, chords), decided={"mel_shift": 0.04}).mel_shift == 0.04


def test_broken_and_silent_files_are_left_to_the_training(tmp_path):
    data = write_sounds(tmp_path, notes(1.06))
    (tmp_path / "0.wav").write_bytes(b"not audio")
    soundfile.write(tmp_path / "1.wav", np.zeros(RATE), RATE)
    assert make_plan(Recipe(), data).mel_shift == 0


def test_only_the_start_of_a_long_recording_is_read(tmp_path, monkeypatch):
    data = write_sounds(tmp_path, notes(1.06), "events")
    monkeypatch.setattr(pitch_probe, "_MOST_SECONDS", 2.9)
    spectra, targets = pitch_probe._labelled_spectra(data.root, data.training, Recipe().front_end, None)
    assert len(spectra) == 12 and targets.sum(0).tolist() == [3] * CLASSES


def test_the_sampled_sounds_are_few_and_do_not_depend_on_the_sheets_order(tmp_path, monkeypatch):
    table = write_sounds(tmp_path, chords).training
    monkeypatch.setattr(pitch_probe, "_MOST_SOUNDS", 20)
    shuffled = table.select(np.random.default_rng(0).permutation(len(table)))
    names = [
        [own.filenames[clip] for clip in pitch_probe._sampled_sounds(own).clip] for own in (table, shuffled)
    ]
    assert len(names[0]) == 20 and names[0] == names[1]
