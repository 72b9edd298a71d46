"""What training holds out is what its user would expect, and nothing of it is trained on."""

import shutil

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast import InputError, InputWarning
from dcasefast.data.audio.recordings import Recordings
from dcasefast.data.labels import read_labels
from dcasefast.data.leaks import KnownClips
from dcasefast.inference.saving.searched_clips import count_searched
from dcasefast.training.sources import History, read_training_data
from tests.support.command_line import run_command
from tests.support.tones import QUICK, QUICK_FLAGS, RATE, tone, write_tones

BRIEF = QUICK | {"model": "crnn-small", "steps": 1}


def write_clips(folder, names):
    """Adds clips of two classes, and returns the audio folder and a sheet of all that it holds."""
    for name in names:
        (folder / "audio" / name).parent.mkdir(parents=True, exist_ok=True)
        count = len(list(folder.rglob("*.wav")))
        soundfile.write(folder / "audio" / name, tone("low", 0.1, count), RATE)
    found = sorted(path.relative_to(folder / "audio") for path in folder.rglob("*.wav"))
    rows = [f"{name},{'ab'[int(name.stem) % 2]}" for name in found]
    (folder / "labels.csv").write_text("\n".join(["filename,label", *rows]))
    return folder / "audio", folder / "labels.csv"


def in_folders(**counts):
    return [f"{folder}/{index}.wav" for folder, count in counts.items() for index in range(count)]


def test_a_sheets_own_folds_stand_unless_its_groups_were_named(tmp_path):
    audio, sheet = write_tones(tmp_path)
    header, *rows = sheet.read_text().splitlines()
    sheet.write_text("\n".join([f"{header},src_file", *(f"{row},{at % 17}" for at, row in enumerate(rows))]))
    with pytest.warns(InputWarning, match="the group '0' would be both trained on"):
        data = read_training_data(audio, sheet, valid_fold=3)
    assert (len(data.training), len(data.validation)) == (12, 6)
    with pytest.raises(InputError, match="the group '0' would be both trained on"):
        read_training_data(audio, sheet, valid_fold=3, group_by="src_file")


@pytest.mark.parametrize("name", ["copy.wav", "copy.flac"])
def test_a_copy_of_a_held_out_clip_is_not_trained_on(name, tmp_path):
    audio, sheet = write_tones(tmp_path)
    samples, _ = soundfile.read(audio / "13.wav", dtype="int16")
    soundfile.write(audio / name, samples, RATE)
    sheet.write_text(sheet.read_text() + f"{name},low,1\n")
    with pytest.warns(InputWarning, match=f"such as {name}, are copies of held-out ones"):
        result = dcasefast.train(audio, sheet, tmp_path / "run", valid_fold=3, **BRIEF)
    assert sorted(KnownClips.load(result.run).labelled) == [f"{index:02d}.wav" for index in range(12)]


def test_an_unlabelled_copy_in_another_format_is_not_trained_on(tmp_path):
    audio, sheet = write_tones(tmp_path)
    (pile := tmp_path / "more").mkdir()
    soundfile.write(pile / "copy.flac", soundfile.read(audio / "13.wav", dtype="int16")[0], RATE)
    soundfile.write(pile / "other.wav", tone("low", 1, 99), RATE)
    with pytest.warns(InputWarning, match="1 recordings, such as more/copy.flac, are copies of held-out"):
        dcasefast.train(audio, sheet, tmp_path / "run", valid_fold=3, unlabelled=pile, **BRIEF)


def test_training_on_nothing_but_copies_is_refused(tmp_path):
    audio, sheet = write_tones(tmp_path)
    for index in range(12):
        shutil.copy(audio / f"{12 + index % 6}.wav", audio / f"{index:02d}.wav")
    with pytest.raises(InputError, match=r"every training clip .* is a copy"):
        read_training_data(audio, sheet, valid_fold=3)


def test_a_few_files_in_a_new_folder_are_no_second_site(tmp_path, capsys):
    audio, sheet = write_clips(tmp_path, in_folders(first=60, more=4))
    flags = ["--labels", sheet, "--valid-fold", 1, "--steps", 1, "--model", "crnn-small", *QUICK_FLAGS]
    assert run_command("train", audio, "--out", tmp_path / "run", *flags) == 0
    said = "Validating on 13 clips and training on 51. Held out: fold 1 of 5, made file by file."
    assert said in capsys.readouterr().out and said in (tmp_path / "run/training.json").read_text()


def test_the_larger_of_two_sites_is_held_out_only_on_request(tmp_path):
    audio, sheet = write_clips(tmp_path, in_folders(north=14, south=6))
    data = read_training_data(audio, sheet, valid_fold=1)
    assert sorted(data.validation.filenames) == in_folders(south=6) and "sites: south/" in data.held_out
    with pytest.raises(InputError, match="would hold out 14 of the 20 clips"):
        read_training_data(audio, sheet, valid_fold=2)
    assert len(read_training_data(audio, sheet, valid_fold=1, folds=2, group_by="folder").validation) == 14


@pytest.mark.filterwarnings("ignore:the folds were")
@pytest.mark.parametrize(("added", "newly_held_out"), [(4, 0), (10, 2)])
def test_what_the_starting_run_held_out_stays_held_out(added, newly_held_out, tmp_path):
    given = write_clips(tmp_path, in_folders(first=20))
    first = dcasefast.train(*given, tmp_path / "one", valid_fold=1, **BRIEF)
    write_clips(tmp_path, in_folders(more=added))
    second = dcasefast.train(*given, tmp_path / "two", valid_fold=1, init=first, **BRIEF)
    before, after = (set(read_labels(one.run / "validation.tsv").filenames) for one in (first, second))
    assert before <= after and [name[:4] for name in after - before] == ["more"] * newly_held_out
    tuned = dcasefast.tune(second, *given, tmp_path / "tuned", fold=1)
    assert tuned.clips == count_searched(tuned.folder, Recordings(given[0], sorted(after))) == len(after)
    unvalidated = dcasefast.train(*given, tmp_path / "three", init=second, **BRIEF)
    assert set(KnownClips.load(unvalidated.run).held_out) == after
    assert unvalidated.record["data"]["training"]["clips"] == 20 + added - len(after)


def started_from(given):
    """The split of these clips, and the history of a run that starts from one with that split."""
    data = read_training_data(*given, valid_fold=1)
    return set(data.validation.filenames), History(start=[data.known])


def test_new_clips_stay_on_the_side_of_their_site(tmp_path):
    held_out, history = started_from(write_clips(tmp_path, in_folders(north=14, south=6)))
    assert held_out == set(in_folders(south=6))
    given = write_clips(
        tmp_path, [f"{site}/{index}.wav" for site in ("north", "south") for index in (20, 21)]
    )
    data = read_training_data(*given, valid_fold=1, history=history)
    assert set(data.validation.filenames) == held_out | {"south/20.wav", "south/21.wav"}


@pytest.mark.filterwarnings("ignore:the folds were")
def test_a_large_new_site_is_not_held_out_after_a_starting_run(tmp_path):
    held_out, history = started_from(write_clips(tmp_path, in_folders(first=10)))
    given = write_clips(tmp_path, in_folders(a=20, b=2, c=2, d=2, e=2))
    data = read_training_data(*given, valid_fold=1, history=history)
    assert len(data.validation) == len(held_out) + 2


@pytest.mark.filterwarnings("ignore:the folds were")
@pytest.mark.parametrize("suffix", [".wav", ".flac"])
def test_held_out_files_that_were_saved_again_stay_held_out(suffix, tmp_path):
    audio, sheet = write_clips(tmp_path, in_folders(first=20))
    held_out, history = started_from((audio, sheet))
    for path in list(audio.rglob("*.wav")):
        samples, _ = soundfile.read(path)
        path.unlink()
        soundfile.write(path.with_suffix(suffix), samples, RATE, "PCM_24")
    sheet.write_text(sheet.read_text().replace(".wav", suffix))
    data = read_training_data(audio, sheet, valid_fold=2, history=history)
    assert {name.replace(suffix, ".wav") for name in data.validation.filenames} == held_out


def test_a_run_that_began_with_the_old_split_keeps_it(tmp_path):
    audio, sheet = write_clips(tmp_path, in_folders(first=12, more=2))
    data = read_training_data(audio, sheet, valid_fold=1, history=History(True, began_with_old_split=True))
    assert np.array_equal(sorted(data.validation.filenames), sorted(in_folders(first=12)))
