"""The tasks' readers on generated layouts, on the real metadata, and on wrong roots."""

import os
import shutil

import numpy as np
import pytest

from dcasefast import InputError
from dcasefast.data.labels import read_labels
from dcasefast.data.sheets import read_file_list
from dcasefast.metrics import DESED_CLASSES
from dcasefast.tasks import list_recipes, load_recipe
from tests.support import dcase_layouts as layouts

TAU = "TAU-urban-acoustic-scenes-2019"


def tables_of(split):
    return split.training, split.validation, split.reported["development"]


def read(task, root, **options):
    return load_recipe(f"dcase2019-task{task}", **options).task.read(root)


@pytest.fixture
def real(real_data, tmp_path):
    """Copies a folder of real metadata."""
    if not (formats := real_data.parent / "formats").is_dir():
        pytest.skip("needs the real metadata, in formats/ beside $DCASEFAST_DATA")

    def copy(name):
        root = shutil.copytree(formats / name, tmp_path / name, copy_function=shutil.copyfile)
        for folder, _, _ in os.walk(root):
            os.chmod(folder, 0o755)
        return root

    return copy


@pytest.fixture
def add_audio(tmp_path):
    layouts.write_tags(tmp_path / "clip.wav", np.random.default_rng(0), [], 0.01)

    def add(folder, names):
        for name in set(names):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).hardlink_to(tmp_path / "clip.wav")

    return add


def test_real_scenes(real, add_audio):
    parent = real("dcase2019_task1")
    root, board = parent / f"{TAU}-development", parent / f"{TAU}-leaderboard"
    add_audio(root, read_labels(root / "meta.csv").filenames)
    add_audio(board, read_file_list(board / "evaluation_setup/test.csv"))
    data = read("1a", root)
    training, _, scored = tables_of(data.splits[1])
    assert (len(training), len(data.test_sets["leaderboard"].filenames)) == (303, 20)
    assert scored.filenames == read_file_list(root / "evaluation_setup/fold1_test.csv")
    for name, row in zip(training.filenames, training.targets, strict=True):
        assert name.startswith(f"audio/{training.classes[row.argmax()]}-")


def test_real_freesound(real, add_audio):
    root = real("dcase2019_task2")
    for part in ("train_curated", "train_noisy"):
        add_audio(root / part, read_file_list(root / f"{part}.csv"))
    training, _, scored = tables_of(read("2", root, train_on="both").splits[1])
    assert training.classes == [
        line.partition(",")[2] for line in (root / "class_map.csv").read_text().split()
    ]
    assert (len(training), len(scored)) == (305 + 300, 102 + 101)
    assert scored.filenames[0] == "train_curated/0006ae4e.wav"
    assert [scored.classes[label] for label in np.flatnonzero(scored.targets[0])] == ["Bark"]
    assert training.targets.sum(1).max() > 1


def test_real_seld(real, add_audio):
    root = real("dcase2019_task3")
    add_audio(root / "mic_dev", [f"{path.stem}.wav" for path in (root / "metadata_dev").iterdir()])
    splits = read("3", root, array="mic").splits
    assert [(len(split.training), len(split.reported["development"])) for split in splits.values()] == [
        (6, 3)
    ] + [(7, 2)] * 3
    first = splits[1].reported["development"].select([0])
    assert first.classes[first.events.label[1]] == "phone" and first.directions[1].tolist() == [-70, -20]
    official = read("3", root, array="mic", fold=4, train_splits=2).splits[4]
    assert [sorted(set(table.folds)) for table in tables_of(official)] == [["2", "3"], ["1"], ["4"]]


@pytest.mark.parametrize(
    ("folder", "suffix", "held_out", "train_on"),
    [
        ("dcase2019_task4", "tsv", "validation", "weak"),
        ("dcase2019_task4", "tsv", "validation", "synthetic-strong"),
        ("dcase2018_task4", "csv", "test", "weak"),
    ],
)
def test_real_domestic(real, add_audio, folder, suffix, held_out, train_on):
    root, source = real(folder), train_on.partition("-")[0]
    listed = {}
    for audio, sheet in ((f"train/{source}", f"train/{source}"), (held_out, f"{held_out}/{held_out}")):
        listed[audio] = set(read_file_list(root / f"metadata/{sheet}.{suffix}"))
        add_audio(root / "audio" / audio, sorted(listed[audio])[3:])
    data = read("4", root, train_on=train_on)
    training, _, scored = tables_of(data.splits[1])
    assert data.missing == {source: 3, held_out: 3}
    assert [len(training) + 3, len(scored) + 3] == [len(names) for names in listed.values()]
    assert (training.events is None) == (source == "weak") and scored.classes == list(DESED_CLASSES)
    assert scored.targets[scored.events.clip, scored.events.label].all()


@pytest.mark.parametrize("folder", ["dcase2018_task4", "dcase2019_task4", "desed"])
def test_the_other_real_sheets_of_task_4(real, folder):
    for path in real(folder).rglob("*.?sv"):
        rows = [line for line in path.read_text().splitlines()[1:] if line]
        if "unlabel" in path.name or "durations" in path.name:
            assert read_file_list(path) == [row.split("\t")[0] for row in rows]
        else:
            table = read_labels(path).with_classes(DESED_CLASSES, path)
            labelled = sum(not row.endswith("\t") for row in rows)
            assert len(table if table.events is None else table.events.clip) == labelled


def test_real_urban(real, add_audio):
    pandas = pytest.importorskip("pandas")
    root = real("dcase2019_task5")
    sheet = pandas.read_csv(root / "annotations.csv")
    for split, rows in sheet.groupby("split"):
        add_audio(root / split, rows.audio_filename)
    for level, count in (("fine", 29), ("coarse", 8)):
        training, validation, _ = tables_of(read("5", root, level=level).splits[1])
        columns = [f"{tag}_presence" for tag in training.classes]
        votes = sheet[sheet.split == "train"].set_index("audio_filename")[columns]
        expected = votes.where(votes >= 0).groupby(level=0).mean().fillna(0)
        np.testing.assert_allclose(training.targets, expected, atol=1e-6)
        assert len(columns) == count and len(validation) == (sheet.annotator_id == 0).sum()
        either = read("5", root, level=level, annotators="or").splits[1].training
        np.testing.assert_array_equal(either.targets, expected > 0)


def test_zenodo_and_kaggle_layouts_are_one_data_set(tmp_path):
    kaggle, zenodo = (
        layouts.freesound(tmp_path / "kaggle"),
        layouts.freesound(tmp_path / "zenodo", zenodo=True),
    )
    for train_on, clips in (("curated", 36), ("noisy", 36), ("both", 72)):
        one, other = (read("2", root, train_on=train_on, fold="all").splits for root in (kaggle, zenodo))
        assert len(one[3].training) == clips and not {*one[3].training.filenames} & {
            *one[3].reported["development"].filenames
        }
        assert other[3].training.filenames == [
            f"FSDKaggle2019.audio_{name}" for name in one[3].training.filenames
        ]
        np.testing.assert_array_equal(one[3].training.targets, other[3].training.targets)
    shutil.rmtree(kaggle / "train_noisy")
    assert "noisy clips were not scored" in read("2", kaggle).notes[0]
    with pytest.raises(InputError, match=r"missing train_noisy/$"):
        read("2", kaggle, train_on="both")


def test_votes_that_were_not_cast_do_not_count(tmp_path):
    training = read("5", layouts.urban(tmp_path), level="coarse").splits[1].training
    assert set(training.targets.flat) == {0, 0.75, 1}


@pytest.mark.parametrize("recipe", list_recipes())
def test_a_wrong_root_says_what_was_expected_and_found(tmp_path, recipe):
    (tmp_path / "photos").mkdir()
    (tmp_path / "audio.1.zip").touch()
    with pytest.raises(InputError, match=r"data set: expected \S+/, .+; found audio.1.zip, photos/$"):
        load_recipe(recipe).task.read(tmp_path)
    with pytest.raises(InputError, match=r"no such folder; \S+ expects one with"):
        load_recipe(recipe).task.read(tmp_path / "absent")


def test_another_subtask_and_missing_audio_are_refused(tmp_path):
    root = layouts.scenes(tmp_path, "c")
    training, _, scored = tables_of(read("1c", root).splits[1])
    assert (len(training), len(scored), len(scored.classes)) == (60, 33, 10)
    with pytest.raises(InputError, match=r"found 'unknown' scenes in .* suits dcase2019-task1c"):
        read("1a", root)
    (root / training.filenames[5]).unlink()
    with pytest.raises(InputError, match="lacks 1 of the 60 recordings"):
        read("1c", root)
