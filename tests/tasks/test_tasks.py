"""Every recipe learns on a generated data set, and `evaluate` gives its submission the figures it reports."""

import csv
import json
import shutil

import numpy as np
import pytest

import dcasefast
from dcasefast import InputError
from dcasefast._core.tables import write_table
from dcasefast.cli import main
from dcasefast.data.directions import to_vectors
from dcasefast.metrics import SELD_CLASSES, evaluate, read_seld_output
from dcasefast.tasks import list_recipes
from tests.support import dcase_layouts as layouts

QUICK = layouts.SMALL | {"crop_seconds": layouts.CLIP_SECONDS, "steps": 25}
BRIEF = QUICK | {"steps": 1, "batch_size": 2, "n_mels": 8}


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """They take as long as the training here, and have tests of their own."""
    monkeypatch.setattr("dcasefast.training.trainer.draw_curves", lambda *_: None)
    monkeypatch.setattr("dcasefast.training.loop.VALIDATIONS", 1)


def train(root, task, out, **settings):
    return dcasefast.train_task(root, f"dcase2019-task{task}", out, **QUICK | settings)


def flags(settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def rows_of(path, separator=","):
    with path.open(newline="") as file:
        return list(csv.reader(file, delimiter=separator))


def assert_evaluate_agrees(result, reference, task, besides=()):
    report = evaluate(reference, result.submissions["development"], f"dcase2019-task{task}")
    own = {name: value for name, value in result.metrics.items() if name not in besides}
    assert own == pytest.approx({name: report.metrics[name] for name in own}, nan_ok=True)


def test_this_file_and_the_chains_train_every_recipe():
    tasks = ["1a", "1b", "1c", "2", "3", "3-accdoa", "4", "5"]
    assert list(list_recipes()) == ["dcase2018-task4", *(f"dcase2019-task{task}" for task in tasks)]


@pytest.mark.parametrize(
    ("subtask", "figures"),
    [
        ("a", ["class_averaged_accuracy"]),
        ("b", ["accuracy_device_a", "accuracy_devices_b_c"]),
        ("c", ["accuracy_known", "accuracy_unknown"]),
    ],
)
def test_scenes(tmp_path, subtask, figures):
    root = layouts.scenes(tmp_path / "data", subtask)
    result = train(root.parent, f"1{subtask}", tmp_path / "run", steps=30 if subtask == "c" else 20)
    assert min(result.metrics[name] for name in figures) > 0.6  # chance is 0.1
    assert_evaluate_agrees(result, root / "evaluation_setup/fold1_evaluate.csv", f"1{subtask}")
    board, final = rows_of(result.submissions["leaderboard"]), rows_of(result.submissions["evaluation"], "\t")
    assert board[0] == ["Id", "Scene_label"] and [row[0] for row in board[1:]] == ["0", "1", "2"]
    assert final == [[f"audio/{number}.wav", label] for number, label in board[1:]]
    run = dcasefast.load_model(result).runs[0]
    assert (run.classes[:2], run.single_label) == (["airport", "shopping_mall"], subtask != "c")


def test_freesound(tmp_path):
    root = layouts.freesound(tmp_path / "data")
    result = train(root, "2", tmp_path / "run", train_on="both", segment_hop_seconds=0.125)
    assert result.metrics["curated_lwlrap"] > 0.8 and result.metrics["noisy_lwlrap"] > 0.7  # chance is 0.4
    assert list(result.report.per_class["curated_lwlrap"]) == list(layouts.TAGS)
    test, sample = rows_of(result.submissions["test"]), rows_of(root / "sample_submission.csv")
    assert test[0] == sample[0] and sorted(row[0] for row in test) == sorted(row[0] for row in sample)

    header, *curated = rows_of(root / "train_curated.csv")
    write_table(tmp_path / "fold1.csv", [header, *curated[::4]])
    write_table(tmp_path / "scores.csv", rows_of(result.submissions["development"])[: 1 + len(curated) // 4])
    report = evaluate(tmp_path / "fold1.csv", tmp_path / "scores.csv", "dcase2019-task2")
    assert report.metrics["lwlrap"] == pytest.approx(result.metrics["curated_lwlrap"])


# Magnitudes tell front from side, but not left from right. A fixed guess is off by about 45 and 85 degrees.
@pytest.mark.parametrize(
    ("recipe", "azimuths", "rate"), [("3", (0, 90), 3e-3), ("3-accdoa", range(-180, 180, 10), 1e-3)]
)
def test_seld(tmp_path, recipe, azimuths, rate):
    root = layouts.seld(tmp_path / "data", azimuths=azimuths)
    result = train(root, recipe, tmp_path / "run", fold=1, steps=60, crop_seconds=0.375, learning_rate=rate)
    assert result.metrics["f1"] > 0.8 and result.metrics["paired_doa_error"] < 30
    assert_evaluate_agrees(result, root / "metadata_dev", "3", besides=["paired_doa_error"])
    rows = read_seld_output(result.submissions["evaluation"] / "split0_1.csv")
    assert len(rows) and (rows[:, 2:] % 10 == 0).all() == (recipe == "3-accdoa")

    predictor, recording = dcasefast.load_model(result), root / "foa_dev/split1_ir0_ov1_1.wav"
    found = predictor.predict(recording, tmp_path / "found")
    assert rows_of(tmp_path / "found/events.tsv", "\t")[0][4:] == ["azimuth", "elevation", "score"]
    _, (label, *_, elevation, azimuth, _), *_ = rows_of(root / "metadata_dev/split1_ir0_ov1_1.csv")
    assert found.events[0].label == label and predictor.classes == list(SELD_CLASSES)
    assert to_vectors(found.directions[0]) @ to_vectors([int(azimuth), int(elevation)]) > 0.5
    wave = dcasefast.load_audio(recording, layouts.RATE, mono=False)
    np.testing.assert_allclose(
        predictor.predict(wave, sample_rate=layouts.RATE).scores, found.scores, atol=1e-4
    )
    layouts.write_tags(tmp_path / "stereo.wav", np.random.default_rng(0), [0], channels=2)
    with pytest.raises(InputError, match="takes 4 channels, not 2"):
        predictor.predict(tmp_path / "stereo.wav")


@pytest.mark.parametrize("train_on", ["weak", "synthetic-weak", "synthetic-strong"])
def test_domestic(tmp_path, train_on):
    root = layouts.domestic(tmp_path / "data")
    result = train(root, "4", tmp_path / "run", train_on=train_on, crop_seconds=1, batch_size=8)
    assert result.metrics["mean_average_precision"] > 0.9 and result.metrics["segment_f1_macro"] > 0.7
    assert train_on != "synthetic-strong" or result.metrics["event_f1_macro"] > 0.7
    missing = {"weak": 2} if train_on == "weak" else {"synthetic": 0}
    assert result.record["clips"] == {"scored": 16, "missing": missing | {"validation": 2}}
    assert any("2 of the 18 clips" in note for note in result.report.notes)
    write_table(tmp_path / "kept.tsv", rows_of(root / "metadata/validation/validation.tsv", "\t")[:-2], "\t")
    assert_evaluate_agrees(result, tmp_path / "kept.tsv", "4", besides=["mean_average_precision"])
    assert rows_of(result.submissions["public"], "\t")[0] == ["filename", "onset", "offset", "event_label"]


@pytest.mark.parametrize(("level", "annotators"), [("fine", "mean"), ("coarse", "or")])
def test_urban(tmp_path, level, annotators):
    root = layouts.urban(tmp_path / "data")
    result = train(root, "5", tmp_path / "run", level=level, annotators=annotators, steps=20)
    assert result.metrics[f"{level}_micro_auprc"] > 0.7  # chance is 0.125
    assert ("fine_micro_f1" in result.metrics) == (level == "fine")
    assert_evaluate_agrees(result, root / "annotations.csv", "5")
    header, *rows = rows_of(result.submissions["evaluation"])
    assert header == ["audio_filename", *layouts.FINE, *layouts.COARSE] and len(rows) == 2


def test_four_folds_are_scored_together_and_finished_work_is_kept(tmp_path, capsys):
    root, out = layouts.seld(tmp_path / "data", 1), tmp_path / "run"
    (root / "foa_eval").rename(tmp_path / "later")
    command = ["train", str(root), "--recipe", "dcase2019-task3", "--out", str(out), *flags(BRIEF)]
    with pytest.raises(SystemExit, match="0"):
        main(command)
    assert "4 held-out clips" in capsys.readouterr().out
    assert len(list((out / "submission/development").iterdir())) == 4 and not (out / ".features").exists()
    assert len(dcasefast.load_model(out).runs) == 4

    written = (out / "fold1/model.safetensors").stat().st_mtime_ns
    (tmp_path / "later").rename(root / "foa_eval")
    with pytest.raises(SystemExit, match="0"):
        main(command)
    assert (out / "fold1/model.safetensors").stat().st_mtime_ns == written
    assert list(json.loads((out / "results.json").read_text())["submissions"]) == [
        "development",
        "evaluation",
    ]
    shutil.rmtree(out / "submission")
    assert all(path.is_dir() for path in train(root, "3", out, **BRIEF).submissions.values())
    for change, cause in (("--valid-fold=2", "fold all, not 2"), ("--seed=1", "seed 0, not 1")):
        with pytest.raises(SystemExit, match=cause):
            main([*command, change])
    with pytest.raises(InputError, match="holds other files"):
        train(root, "3", root)


def test_the_comparison_tabulates_each_variant_and_skips_finished_runs(tmp_path, capsys, monkeypatch):
    roots = [f"dcase2019-task5={layouts.urban(tmp_path / 'urban')}"]
    out = tmp_path / "comparison"
    command = ["compare", *roots, "--out", str(out), "--model", "cnn9-max", *flags(BRIEF)]
    with pytest.raises(SystemExit, match="0"):
        main(command)
    tables = (out / "tables.md").read_text()
    assert tables in capsys.readouterr().out and "steps = 1" in tables
    assert "| Figure | cnn9-max | cnn9-max (published) | official baseline (published) |" in tables
    figures = {(row[2], row[3]): row[4:] for row in rows_of(out / "figures.csv")}
    for level, published in (("fine", "0.668"), ("coarse", "0.765")):
        report = json.loads((out / f"runs/dcase2019-task5/{level}-cnn9-max/results.json").read_text())[
            "report"
        ]
        measured = report["metrics"][f"{level}_micro_auprc"]
        assert figures[f"{level}_micro_auprc", "cnn9-max"] == [f"{measured:.6g}", published]
    assert (out / "chart.png").read_bytes().startswith(b"\x89PNG") and not (out / ".features").exists()

    monkeypatch.setattr("dcasefast.training.trainer.run_steps", None)
    with pytest.raises(SystemExit, match="0"):
        main(command)
    assert (out / "tables.md").read_text() == tables
    for extra, cause in (
        ([f"dcase2019-task2={tmp_path}"], "not a dcase2019-task2 data set"),
        (["--set", "fold=2"], "none of the chosen tasks"),
        (["--model", "cnn7"], "list of models"),
    ):
        with pytest.raises(SystemExit, match=cause):
            main([*command, *extra])
