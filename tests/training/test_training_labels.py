import shutil

import pytest

import dcasefast
from dcasefast import InputError, InputWarning
from dcasefast.cli import main
from dcasefast.data.labels import read_labels
from dcasefast.metrics import evaluate
from dcasefast.training.sources import read_training_data
from tests.support.stopping import Stopped, stop_after
from tests.support.tones import QUICK, QUICK_FLAGS, write_tones


@pytest.fixture
def tones(tmp_path):
    return write_tones(tmp_path)


def command(*words):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(list(map(str, words)))


def test_class_folders_are_split_by_a_pattern_and_evaluated(tones, tmp_path):
    audio, run, table = tmp_path / "sorted", tmp_path / "run", read_labels(tones[1])
    for index, name in enumerate(table.filenames):
        (folder := audio / table.classes[table.targets[index].argmax()]).mkdir(parents=True, exist_ok=True)
        shutil.copy(tones[0] / name, folder / f"take{index % 9}_{index}.wav")
    split = "--valid-fold", 2, "--folds", 3, "--group-by", r"take(\d+)"
    command("train", audio, "--labels", audio, "--out", run, "--steps", 2, *split, *QUICK_FLAGS)
    held_out = read_labels(run / "validation.tsv", audio, group_by=r"take(\d+)")
    assert held_out.targets.sum(0).tolist() == [2, 2, 2] and len(set(held_out.groups)) == 3
    command("predict", run, audio, "--out", tmp_path / "out")
    assert evaluate(run / "validation.tsv", tmp_path / "out").settings["recordings"] == 6


@pytest.mark.parametrize("held_out", ["3", "test"])
def test_a_leaking_fold_is_refused_unless_the_run_has_begun(tones, tmp_path, held_out):
    header, *rows = tones[1].read_text().replace(",3\n", f",{held_out}\n").splitlines()
    tones[1].write_text("\n".join([f"{header},site", *(f"{row},pond" for row in rows)]))
    settings = QUICK | {"steps": 3, "valid_fold": 3 if held_out == "3" else None, "checkpoint_seconds": 0}
    with pytest.raises(InputError, match=r"the group 'pond' would be both trained on .* group_by='none'"):
        dcasefast.train(*tones, tmp_path / "run", **settings, group_by="site")
    with pytest.raises(Stopped):
        dcasefast.train(*tones, tmp_path / "run", **settings, group_by="none", progress=stop_after(2))
    resumed = dcasefast.train(*tones, tmp_path / "run", **settings, group_by="site")
    assert resumed.record["data"]["training"]["clips"] == 12


def test_train_warns_before_it_starts(tones, tmp_path):
    for index, label in enumerate(["bat", "owl", "owl", "owl"]):
        (tones[0] / f"0{index}.txt").write_text(f"0\t0.1\t{label}\n\\\t{3000 + 9000 * (index == 1)}\t-1\n")

    def stop(*_):
        raise Stopped

    with pytest.warns(InputWarning) as caught, pytest.raises(Stopped):
        dcasefast.train(tones[0], tones[0], tmp_path / "run", valid_fold=1, folds=4, progress=stop, **QUICK)
    assert [str(warning.message)[:56] for warning in caught] == [
        "14 of 18 recordings, such as 04.wav, are not annotated a",
        "the validation fold leaves no training clip for 'bat'",
        "the folds were made file by file; if several files come ",
        "the model will miss 1 of 3 labelled calls: 'owl' in 01.w",
    ]


@pytest.mark.filterwarnings("error")
def test_sites_in_subfolders_stay_whole_by_default(tones):
    audio, table, rows = tones[0], read_labels(tones[1]), ["file,label"]
    for index, clip in enumerate(table.targets.argmax(1).argsort(kind="stable")):
        name = f"2024/site {index % 3}/day{index % 2}/{index}.wav"
        (audio / name).parent.mkdir(parents=True, exist_ok=True)
        (audio / table.filenames[clip]).rename(audio / name)
        rows.append(f"{name},{table.classes[table.targets[clip].argmax()]}")
    tones[1].write_text("\n".join(rows))

    def held_out_sites(fold, **options):
        names = read_training_data(audio, tones[1], None, fold, **options).validation.filenames
        return sorted(name.split("/")[1] for name in names)

    assert sorted(map(held_out_sites, (1, 2, 3))) == [[f"site {site}"] * 6 for site in range(3)]
    assert len(held_out_sites(1, group_by="none")) < 6


def test_automatic_folds_keep_copies_apart_and_name_blank_groups(tones, tmp_path):
    audio, table = tones[0], read_labels(tones[1])
    rows = ["file,label,site"]
    for index, name in enumerate(table.filenames):
        label = table.classes[table.targets[index].argmax()]
        shutil.copy(audio / name, audio / f"copy of {name}")
        rows += f"{name},{label},{index}", f"copy of {name},{label},"
    tones[1].write_text("\n".join(rows))
    with pytest.warns(InputWarning) as caught:
        sources = read_training_data(audio, tones[1], valid_fold=1)
    trained, held_out = (
        {name.removeprefix("copy of ") for name in part.filenames}
        for part in (sources.training, sources.validation)
    )
    assert trained == {*table.filenames} - held_out
    assert sorted(sources.known.labelled) == sorted(sources.training.filenames)
    assert "copies of held-out ones" in str(caught[0].message) and "have no group" in str(caught[1].message)
