"""The figures that the official scorers give for real files."""

import re
import tarfile

import numpy as np
import pytest

from dcasefast import metrics
from dcasefast.data.labels import read_labels
from dcasefast.metrics import evaluate


def digits(figures, tolerance=5e-7):
    return pytest.approx(figures, abs=tolerance)


def figures(report, *names):
    return [report.metrics[name] for name in names]


@pytest.fixture(scope="module")
def formats(real_data):
    if not (folder := real_data.parent / "formats").is_dir():
        pytest.skip("needs the challenges' metadata beside the real data")
    return folder


@pytest.fixture(scope="module")
def student(real_data):
    return real_data / "metrics" / "desed_student"


@pytest.fixture(scope="module")
def student_report(student):
    return evaluate(student / "validation.tsv", student / "predictions0.5.csv", "dcase2019-task4")


@pytest.mark.parametrize("task", ["dcase2019-task2", None])
def test_lwlrap(real_data, formats, task):
    scores = real_data / "metrics" / "known_answers" / "task2_scores.csv.gz"
    report = evaluate(formats / "dcase2019_task2" / "train_curated.csv", scores, task)
    assert report.metrics["lwlrap"] == digits(0.459426)


def test_seld(formats):
    root = formats / "dcase2019_task3"
    report = evaluate(root / "metadata_dev", root / "system_output", "dcase2019-task3")
    found = figures(report, "error_rate", "f1", "doa_error", "frame_recall")
    assert found == digits([0.886228, 0.179567, 8.817294, 0.829333])
    assert report.metrics["seld_score"] == digits((0.886228 + 0.820433 + 8.817294 / 180 + 0.170667) / 4)
    assert sum(len(metrics.read_seld_events(path).label) for path in (root / "metadata_dev").iterdir()) > 300


def test_sonyc(real_data, formats):
    scores = real_data / "metrics" / "known_answers" / "task5_scores.csv"
    report = evaluate(formats / "dcase2019_task5" / "annotations.csv", scores, "dcase2019-task5")
    assert figures(report, "fine_micro_f1", "fine_macro_auprc") == digits([0.603774, 0.522719])
    assert figures(report, "coarse_micro_f1", "coarse_macro_auprc") == digits([0.593407, 0.666515])
    # The official scorer's order of tied recalls, and so these digits, depend on the CPU that it runs on.
    assert figures(report, "fine_micro_auprc", "coarse_micro_auprc") == digits([0.620419, 0.758493], 4e-4)


def test_whole_sonyc_table_and_taxonomy(real_data):
    folder = real_data / "metrics" / "sonyc_ust"
    annotations = metrics.read_sonyc_annotations(folder / "annotations.csv.gz")
    fine, coarse = metrics.read_sonyc_taxonomy(folder / "dcase-ust-taxonomy.yaml")
    assert (len(fine), len(coarse)) == (29, 8) and annotations.tags == fine + coarse
    assert annotations.presence.shape == (10349, 37) and annotations.verified()[1].shape == (443, 37)


def test_event_and_segment_f1(student_report):
    names = "event_f1_macro", "event_f1_micro", "segment_f1_macro", "segment_f1_micro"
    assert figures(student_report, *names) == digits([0.398728, 0.409501, 0.693526, 0.754658])
    assert student_report.metrics["intersection_f1_macro"] == digits(0.6374, 5e-5)


@pytest.mark.parametrize("kind", ["event", "segment"])
def test_published_tables_of_classes(student, student_report, kind):
    text = (student / f"{kind}_f1.txt").read_text()
    published = [float(rate) for rate in re.findall(r"Error rate \(ER\) +: (\S+)", text)]
    assert figures(student_report, f"{kind}_error_rate_micro", f"{kind}_error_rate_macro") == digits(
        published, 5e-3
    )
    rows = re.findall(r"(\w+)\.* +\| \d+ +\d+ +\| (\S+)%", text)
    assert len(rows) == 10
    for start, percent in rows:
        [f1] = [
            value for name, value in student_report.per_class[f"{kind}_f1"].items() if name.startswith(start)
        ]
        # sed_eval 0.2.1 finds one match more than was published.
        one_more = 2 / (237 + 202) if (kind, start) == ("event", "Running_wa") else 0
        assert f1 - one_more == digits(float(percent) / 100, 5e-4)


def test_psds(student, tmp_path):
    with tarfile.open(student / "operating_points.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    files = student / "validation.tsv", tmp_path / "operating_points"
    report = evaluate(*files, "dcase2019-task4", durations=student / "validation_durations.tsv")
    assert figures(report, "psds_1", "psds_2") == digits([0.334, 0.533], 5e-4)
    assert any("PSDS 2 is 0.5281" in note for note in report.notes)  # as psds_eval 0.5.3 has it


@pytest.mark.parametrize(
    ("reference", "output", "task"),
    [
        (
            "dcase2018_task4/metadata/eval/eval.csv",
            "dcase2018_task4/system_output/eval_results_baseline.csv",
            "dcase2018-task4",
        ),
        ("desed/validation.tsv", "desed/system_output/predictions0.5.csv", "dcase2019-task4"),
    ],
)
def test_baselines_score_as_in_sed_evals_report(formats, reference, output, task):
    pytest.importorskip("sed_eval")
    report = evaluate(formats / reference, formats / output, task, sed_eval=True)
    printed = [
        float(value) / 100 for value in re.findall(r"F-measure \(F1\) +: (\S+)", report.sed_eval_report)
    ]
    names = "event_f1_micro", "event_f1_macro", "segment_f1_micro", "segment_f1_macro"
    assert figures(report, *names) == digits(printed, 5e-5) and min(printed) > 0


def test_scene_submission_and_leaderboard_files(formats, tmp_path):
    root = formats / "dcase2019_task1" / "TAU-urban-acoustic-scenes-2019-development"
    table = read_labels(reference := root / "evaluation_setup" / "fold1_evaluate.csv")
    labels = np.array(table.classes)[table.targets.argmax(1)]
    answers = list(zip(table.filenames, np.where(labels == "bus", "tram", labels), strict=True))
    (tmp_path / "output.csv").write_text("".join(f"{name}\t{label}\n" for name, label in answers))
    stems = "".join(f"{name[len('audio/') : -len('.wav')]},{label}\n" for name, label in answers)
    (tmp_path / "leaderboard.csv").write_text("Id,Scene_label\n" + stems)
    for name in "output.csv", "leaderboard.csv":
        report = evaluate(reference, tmp_path / name, "dcase2019-task1a")
        assert report.metrics["class_averaged_accuracy"] == digits(1 - 1 / len(table.classes))
