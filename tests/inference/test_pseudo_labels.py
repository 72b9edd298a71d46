"""Pseudo-labels, and how training joins them with what people have labelled."""

import csv
import dataclasses
import shutil

import numpy as np
import pytest
import soundfile
import soxr

import dcasefast
from dcasefast import InputError
from dcasefast.data.audio.recordings import find_recordings
from dcasefast.data.labels.pseudo_sheet import write_pseudo_labels
from dcasefast.data.leaks import HELD_OUT, LABELLED, KnownClips, screen
from dcasefast.inference.pseudo_labels import choose_labels
from dcasefast.training.sources import read_training_data
from tests.support import dcase_layouts as layouts
from tests.support.command_line import run_command
from tests.support.ranks import run_ranks
from tests.support.tones import PITCHES, QUICK, QUICK_FLAGS, RATE, tone, write_tones

NAMES = list(PITCHES)
SMALL = QUICK | {"model": "crnn-small", "report": False}


def write(path, wave, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, rate)


def bursts(seed):
    rng = np.random.default_rng(seed)
    return 0.2 * np.repeat(rng.random(10), RATE // 10) * tone("middle", 1, seed)


def rows_of(sheet):
    with open(sheet, newline="") as file:
        return list(csv.DictReader(file, delimiter="," if str(sheet).endswith(".csv") else "\t"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with 6 training, 6 validation and 6 test clips, and 6 new recordings in another folder."""
    folder = tmp_path_factory.mktemp("pseudo")
    audio, sheet = write_tones(folder)
    sheet.write_text(sheet.read_text().replace(",3\n", ",test\n"))
    for index in range(6):
        write(folder / "new" / f"{index:02d}.wav", tone(NAMES[index % 3], 0.6, 100 + index))
    dcasefast.train(audio, sheet, folder / "run", valid_fold=2, steps=40, **SMALL)
    return folder


def test_the_best_three_labels_that_reach_the_threshold_are_kept():
    scores = np.array([[0.9, 0.4, 0.5, 0.6], [0.3, 0.29, 0, 0], [0.1, 0.2, 0.2, 0.1], [1, 1, 1, 1]])
    assert choose_labels(scores).astype(int).tolist() == [[1, 0, 1, 1], [1, 0, 0, 0], [0] * 4, [1, 1, 1, 0]]


def test_labels_keep_their_score_and_source_and_train_reads_them(trained, tmp_path, capsys):
    sheet, predictor = tmp_path / "pseudo.csv", dcasefast.load_model(trained / "run")
    assert run_command("pseudo-label", trained / "run", trained / "new", "--out", sheet) == 0
    assert "Gave 6 of 6 recordings labels" in capsys.readouterr().out
    rows, found = rows_of(sheet), predictor.predict(trained / "new")
    assert [(row["filename"], row["label"]) for row in rows] == list(
        zip(found.filenames, NAMES * 2, strict=True)
    )
    np.testing.assert_allclose([float(row["score"]) for row in rows], found.scores.max(1), rtol=1e-3)
    assert {row["source_model"] for row in rows} == {f"run {predictor.identity[:12]}"}

    # The new recordings have the names of labelled ones, and must not be taken for them.
    flags = ["--labels", trained / "labels.csv", "--labels", sheet, "--unlabelled", trained / "new"]
    flags += ["--out", tmp_path / "second", "--valid-fold", 2, "--steps", 2, "--model", "crnn-small"]
    assert run_command("train", trained / "audio", *flags, *QUICK_FLAGS) == 0
    assert "also drew on 6 pseudo-labelled and 6 unlabelled clips" in capsys.readouterr().out
    alone = read_training_data(trained / "new", sheet, accept_guesses=True)
    assert alone.training.filenames == found.filenames and not alone.known.labelled


def test_labelled_validation_and_test_clips_get_no_labels_wherever_they_are(trained, tmp_path):
    pile = shutil.copytree(trained, tmp_path / "pile")
    shutil.copy(pile / "audio" / "07.wav", pile / "new" / "renamed.wav")
    (pile / "new" / "broken.wav").write_text("no audio")
    done = dcasefast.pseudo_label(trained / "run", pile, tmp_path / "pseudo.tsv")
    assert {row["filename"] for row in rows_of(done)} == {f"new/{index:02d}.wav" for index in range(6)}
    assert (done.tagged, done.held_out, done.labelled, list(done.failed)) == (6, 13, 6, ["new/broken.wav"])
    assert done.total == len(list(pile.rglob("*.wav"))) and done.classes == dict.fromkeys(NAMES, 2)
    with pytest.raises(InputError, match=r"every recording in .* is labelled already, held out"):
        dcasefast.pseudo_label(trained / "run", trained / "audio", tmp_path / "none.tsv")


def test_a_converted_copy_is_known_by_its_sound_and_a_namesake_is_not(tmp_path):
    write(tmp_path / "old" / "site" / "a.wav", bursts(0))
    write(tmp_path / "old" / "b.wav", bursts(1))
    known = KnownClips.of(tmp_path / "old", ["site/a.wav"], ["b.wav"])
    write(tmp_path / "new" / "A.ogg", 0.5 * soxr.resample(bursts(0), RATE, 22050), 22050)
    write(tmp_path / "new" / "site" / "a.flac", bursts(0))
    write(tmp_path / "new" / "elsewhere" / "a.wav", bursts(2))
    shutil.copy(tmp_path / "old" / "b.wav", tmp_path / "new" / "c.wav")
    recordings = find_recordings(tmp_path / "new")
    assert screen(recordings, [known]) == {"A.ogg": HELD_OUT, "site/a.flac": HELD_OUT, "c.wav": LABELLED}
    shutil.rmtree(tmp_path / "old")
    assert screen(recordings, [known]) == {"site/a.flac": HELD_OUT, "c.wav": LABELLED}


@pytest.mark.parametrize("group_by", ["folder", r"(north|south)", None])
def test_the_other_clips_of_a_held_out_group_are_held_out(tmp_path, group_by):
    rows = ["filename,label,fold" + ",site" * (not group_by)]
    for index, (site, fold) in enumerate([("north", 1), ("south", 2)]):
        for clip, label in enumerate(["high", "low", ""]):
            write(tmp_path / "audio" / site / f"{clip}.wav", bursts(3 * index + clip))
            if label or not group_by:
                rows.append(
                    f"{site}/{clip}.wav,{label},{fold if label else ''}" + f",{site}" * (not group_by)
                )
        write(tmp_path / "later" / "2026" / site / "9.wav", bursts(10 + index))
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    options = {"group_by": group_by, "blank_labels": "unlabelled"}
    sources = read_training_data(tmp_path / "audio", tmp_path / "labels.csv", tmp_path, 2, **options)
    sources.known.save(tmp_path)
    left = (
        dataclasses.replace(sources, known=KnownClips.load(tmp_path)).screened().pools["unlabelled"].filenames
    )
    # A column says nothing of files that the sheet does not list.
    assert left == ["audio/north/2.wav", "later/2026/north/9.wav"] + ["later/2026/south/9.wav"] * (
        not group_by
    )


def test_a_models_labels_never_replace_a_persons_or_cover_a_held_out_clip(trained, tmp_path):
    names = ["audio/00.wav", "audio/07.wav", "audio/13.wav", "new/00.wav"]
    write_pseudo_labels(tmp_path / "first.tsv", trained, "m", [(name, "middle", 0.9) for name in names])
    write_pseudo_labels(
        tmp_path / "second.tsv", trained / "new", "m", [(f"0{i}.wav", "low", 1) for i in (0, 1)]
    )
    sheets = [tmp_path / "first.tsv", trained / "labels.csv", tmp_path / "second.tsv"]
    data = read_training_data(trained / "audio", sheets, valid_fold=2).screened()
    training, validation, pseudo = data.training, data.validation, data.pools["pseudo"]
    assert (pseudo.filenames, pseudo.targets.tolist()) == (
        ["new/00.wav", "new/01.wav"],
        [[0, 0, 1], [0, 1, 0]],
    )
    assert (training.filenames[0], training.targets[0].tolist(), len(validation)) == (names[0], [1, 0, 0], 6)


def test_a_sheet_moves_with_its_audio_or_alone_and_keeps_odd_names(tmp_path):
    labels = [("=a.wav", "Child speech, kid speaking", 0.5), ("b, c.wav", "=1+1", 0.4)]
    for index, (name, *_) in enumerate(labels):
        write(tmp_path / "project" / "audio" / name, bursts(index))
    write_pseudo_labels(tmp_path / "project" / "pseudo.csv", tmp_path / "project" / "audio", "=m", labels)
    assert not any(
        cell.startswith("=") for row in rows_of(tmp_path / "project/pseudo.csv") for cell in row.values()
    )
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    for sheet in (moved / "pseudo.csv", shutil.copy(moved / "pseudo.csv", tmp_path)):
        table = read_training_data(moved / "audio", sheet, accept_guesses=True).training
        assert list(zip(table.filenames, np.array(table.classes)[table.targets.argmax(1)], strict=True)) == [
            label[:2] for label in labels
        ]


def test_clips_that_the_tagger_was_trained_on_are_not_validated_on(trained, tmp_path):
    sheet = dcasefast.pseudo_label(trained / "run", trained / "new", tmp_path / "pseudo.tsv").path
    given = trained / "audio", [trained / "labels.csv", sheet]
    with pytest.raises(InputError, match=r"the model that made .*pseudo.tsv was trained on 6 of"):
        read_training_data(*given, valid_fold=1)
    write_pseudo_labels(sheet, trained / "new", "another model", [("00.wav", "low", 1)])
    assert len(read_training_data(*given, valid_fold=1).validation) == 6


def test_a_file_that_only_shares_a_digest_was_not_trained_on(tmp_path):
    for name, end in [("old/a.wav", b"1"), ("new/a.wav", b"1"), ("new/b.wav", b"1"), ("new/c.wav", b"22")]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(end.rjust(1 << 15))
    known, recordings = KnownClips.of(tmp_path / "old", [], ["a.wav"]), find_recordings(tmp_path / "new")
    assert len(screen(recordings, [known])) == 3 and known.trained_on(recordings) == ["a.wav", "b.wav"]
    shutil.rmtree(tmp_path / "old")
    assert known.trained_on(recordings) == ["a.wav"]


def test_a_linked_folders_clips_have_one_name_in_both_pools(trained, tmp_path):
    for name in ("audio", "new"):
        (tmp_path / name).symlink_to(trained / name)
    write_pseudo_labels(tmp_path / "pseudo.tsv", tmp_path / "new", "m", [("00.wav", "low", 1)])
    sheets = [trained / "labels.csv", tmp_path / "pseudo.tsv"]
    pools = read_training_data(tmp_path / "audio", sheets, tmp_path / "new").pools
    assert pools["pseudo"].filenames == pools["unlabelled"].filenames[:1] == ["new/00.wav"]


def test_sheets_are_split_as_one_and_times_win_a_clip(trained, tmp_path):
    strong = tmp_path / "strong.csv"
    strong.write_text("filename,onset,offset,label\n00.wav,0,0.1,click\n07.wav,0,0.1,low\n13.wav,0,0.1,low\n")
    data = read_training_data(trained / "audio", [trained / "labels.csv", strong], None, 2)
    training, validation, more, known = data.training, data.validation, data.pools, data.known
    assert (training.filenames, validation.filenames) == (["00.wav"], ["07.wav"])
    assert more["weak"].filenames == [f"0{index}.wav" for index in range(1, 6)]
    assert training.classes == more["weak"].classes == ["click", *NAMES] and len(known.held_out) == 12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filename,label\n00.wav,low\n", "'00.wav' is labelled in .*labels.csv and in .*other.csv"),
        ("filename,onset,offset,label\n00.wav,0,0.1,Low\n", "'Low' is spelled 'low' in"),
        ("filename,label,score,source_model\n00.wav,owl,0.9,m\n", "has the label 'owl', which is not one of"),
    ],
)
def test_sheets_that_contradict_each_other_are_refused(trained, tmp_path, text, message):
    (tmp_path / "other.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_training_data(trained / "audio", [trained / "labels.csv", tmp_path / "other.csv"])


def test_a_broken_unlabelled_file_is_left_out_and_named(trained, tmp_path):
    pile = shutil.copytree(trained / "new", tmp_path / "pile")
    (pile / "broken.wav").write_text("no audio")
    (pile / "gone.wav").symlink_to("nowhere.wav")
    given = trained / "audio", trained / "labels.csv", tmp_path / "run"
    with pytest.raises(
        InputError, match="every unlabelled clip is one that the label sheets label or hold out"
    ):
        dcasefast.train(*given, unlabelled=trained / "audio", **SMALL)
    remarks = dcasefast.train(*given, unlabelled=pile, steps=2, **SMALL).record["remarks"]
    assert [name.rpartition("/")[2] for name in remarks] == ["broken.wav", "gone.wav"]


def test_a_finished_sheet_is_returned_and_a_persons_is_never_replaced(trained, tmp_path):
    given, reports = (trained / "run", trained / "new", tmp_path / "pseudo.tsv"), []
    first = dcasefast.pseudo_label(*given)
    assert (
        dcasefast.pseudo_label(*given, progress=lambda *done: reports.append(done)) == first and not reports
    )
    with pytest.raises(InputError, match="other runs, audio or settings"):
        dcasefast.pseudo_label(*given, threshold=1e-9)
    dcasefast.pseudo_label(*given, threshold=1e-9, max_labels=2, overwrite=True)
    assert len(rows_of(first)) == 12
    first.path.write_text(first.path.read_text().replace("low", "high"))
    with pytest.raises(InputError, match="has been edited"):
        dcasefast.pseudo_label(*given, threshold=1e-9, max_labels=2)
    with pytest.raises(InputError, match="never replaced"):
        dcasefast.pseudo_label(*given[:2], trained / "labels.csv", overwrite=True)
    for wrong in ({"threshold": 30}, {"threshold": float("nan")}, {"max_labels": 0}):
        with pytest.raises(InputError, match=f"{next(iter(wrong))} must be"):
            dcasefast.pseudo_label(*given, **wrong)


def test_a_run_that_recorded_no_clips_needs_to_be_told_them(trained, tmp_path):
    old = shutil.copytree(trained / "run", tmp_path / "old", ignore=shutil.ignore_patterns("clips.json"))
    with pytest.raises(InputError, match=r"does not record which clips it held out.*with exclude"):
        dcasefast.pseudo_label(old, trained, tmp_path / "pseudo.tsv")
    (tmp_path / "names.txt").write_text("\n".join(f"audio/{index:02d}.wav" for index in range(18)))
    for number, exclude in enumerate([trained / "audio", tmp_path / "names.txt"]):
        done = dcasefast.pseudo_label(old, trained, tmp_path / f"{number}.tsv", exclude=exclude)
        assert (done.tagged, done.held_out) == (6, 18)


def test_two_ranks_finish_a_stopped_job_with_the_labels_of_an_unbroken_one(trained, tmp_path):
    for index in range(200):
        write(tmp_path / "pile" / f"clip{index}.wav", tone(NAMES[index % 3], 0.3, 200 + index))
    given = trained / "run", tmp_path / "pile"
    whole = dcasefast.pseudo_label(*given, tmp_path / "whole.tsv")

    def stop(done, total):
        if len(list(tmp_path.glob(".shared.tsv.work/*.part"))):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dcasefast.pseudo_label(*given, tmp_path / "shared.tsv", progress=stop)
    assert not (tmp_path / "shared.tsv").exists()
    for part in sorted(tmp_path.glob(".shared.tsv.work/*.part"))[1:]:
        part.unlink()
    ranks = run_ranks(2, "-m", "dcasefast", "pseudo-label", *given, "--out", tmp_path / "shared.tsv")
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    assert (tmp_path / "shared.tsv").read_text() == whole.path.read_text() and whole.tagged == 200
    assert not list(tmp_path.glob("*.work"))


def test_a_tasks_run_holds_out_the_clips_that_it_reports_and_submits(tmp_path):
    layouts.domestic(tmp_path / "set")
    settings = layouts.SMALL | {"model": "crnn-small", "steps": 1, "crop_seconds": layouts.CLIP_SECONDS}
    result = dcasefast.train_task(tmp_path / "set", "dcase2019-task4", tmp_path / "run", **settings)
    recordings = find_recordings(tmp_path / "set")
    reasons = screen(recordings, [KnownClips.load(result.run)])
    reported = [name for name in recordings.filenames if "train" not in name.split("/")]
    reported = [name for name in reported if (tmp_path / "set" / name).stat().st_size]
    assert len(reported) > result.record["clips"]["scored"]
    assert {reasons.get(name) for name in reported} == {HELD_OUT}
