import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dcasefast import InputError
from dcasefast.cli import main
from dcasefast.inference.results import Event, Predictions
from dcasefast.metrics import evaluate, read_sonyc_taxonomy

EVENTS = "filename,onset,offset,label\na.wav,1,2,dog\na.wav,4,5,cat\nb.wav,0,3,dog\nc.wav,,,\n"
LABELS = "filename,label,fold\na.wav,dog,1\nb.wav,cat,1\nc.wav,cat,2\n"
SCORES = "filename,cat,dog\na.wav,0.1,0.9\nb.wav,0.4,0.6\nc.wav,0.7,0.3\n"
SELD = "sound_event_recording,start_time,end_time,ele,azi,dist\nphone,0,0.04,10,-20,2\n"
SONYC = (
    "split,audio_filename,annotator_id,1-1_small_presence,1-X_other_presence,1_engine_presence\n"
    "validate,a.wav,0,1.0,0,1\nvalidate,a.wav,7,0,-1,0\nvalidate,b.wav,0,0,0,0\ntrain,c.wav,3,1,0,1\n"
)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8", newline="")
    return name


def score(reference, predictions, *task, **options):
    return evaluate(write("truth.csv", reference), write("output.csv", predictions), *task, **options)


def run(*flags):
    with pytest.raises(SystemExit) as ended:
        main(["evaluate", "--reference", "truth.csv", "--predictions", "out", *flags])
    return ended.value.code


def save_predictions(filenames, classes, scores, events=()):
    Predictions(classes, filenames, np.array(scores), [Event(*row) for row in events], {}, {}).save("out")


def test_a_detectors_own_output_against_a_label_sheet(capsys):
    write("truth.csv", EVENTS.replace("a.wav", r"audio\A.WAV").replace("b.wav", "=b"))
    found = [
        ("a.wav", 1.1, 2, "dog"),
        ("site/c.wav", 0, 1, "@owl"),
        ("=b.wav", 0, 3, "dog"),
        ("z.wav", 0, 1, "dog"),
    ]
    scores = [[0.2, 0.9, 0.1], [0.1, 0.8, 0.2], [0.3, 0.1, 0.7], [0.1, 0.9, 0.1]]
    save_predictions(["a.wav", "=b.wav", "site/c.wav", "z.wav"], ["cat", "dog", "@owl"], scores, found)
    assert run("--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["rules"] == "plain" and report["settings"]["recordings"] == 3
    assert report["per_class"]["event_f1"] == {"cat": 0, "dog": 1, "@owl": 0}
    assert report["per_class"]["average_precision"] == {"cat": 0.5, "dog": 1, "@owl": None}
    assert "'z.wav'" in report["notes"][0]
    assert run("--collar", "0.02") == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Rules: plain" in shown and "collar 0.02" in shown and "event_f1_micro 0.3333" in shown


def test_official_prints_sed_evals_report(capsys):
    pytest.importorskip("sed_eval")
    write("truth.csv", EVENTS)
    write("out/events.tsv", "a.wav\t1\t2\tdog\n")
    assert run("--official", "--task", "dcase2018-task4") == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert (
        "Rules: official" in shown and "Event based metrics" in shown and "F-measure (F1) : 50.00 %" in shown
    )


def test_official_says_how_to_install_sed_eval(monkeypatch):
    monkeypatch.setitem(sys.modules, "sed_eval.sound_event", None)
    with pytest.raises(InputError, match="pip install sed_eval 'setuptools<81'"):
        score(EVENTS, EVENTS, sed_eval=True)


def test_not_scored_differs_from_nothing_detected():
    write("truth.csv", EVENTS)
    save_predictions(["a.wav", "c.wav"], ["cat", "dog"], [[0.6, 0.6], [0.1, 0.1]], [("a.wav", 1, 2, "dog")])
    assert "lacks 1 of the reference's 3 recordings ('b.wav'); pass --skip-missing" in run()
    assert evaluate("truth.csv", "out", skip_missing=True).per_class["event_recall"]["dog"] == 1
    official = evaluate("truth.csv", "out", "dcase2019-task4")
    assert official.per_class["event_recall"]["dog"] == 0.5 and "'b.wav'" in official.notes[0]


def test_a_detector_that_found_nothing():
    write("truth.csv", EVENTS)
    save_predictions(["a.wav", "b.wav", "c.wav"], ["dog"], [[0.1]] * 3)
    report = evaluate("truth.csv", "out")
    assert report.metrics["event_f1_macro"] == 0 and report.metrics["event_error_rate_micro"] == 1


def test_a_reference_without_events_still_counts_false_alarms():
    report = score("filename,onset,offset,label\na.wav,,,\n", EVENTS)
    assert report.metrics["event_f1_micro"] == 0 and report.per_class["detections"] == {"cat": 1, "dog": 1}


def test_a_classifiers_own_output_by_fold():
    write("truth.csv", LABELS)
    save_predictions(["a.wav", "b.wav"], ["cat", "dog", "owl"], [[0.1, 0.8, 0.1], [0.3, 0.1, 0.6]])
    assert evaluate("truth.csv", "out", fold=1).metrics["accuracy"] == 0.5


def test_blank_labels_are_negatives_or_left_out():
    sheet = "filename,labels\na.wav,\nb.wav,dog;cat\nc.wav,cat\n"
    assert score(sheet, SCORES, blank_labels="negative").per_class["average_precision"]["dog"] == 0.5
    assert score(sheet, SCORES, blank_labels="unlabelled").per_class["average_precision"]["dog"] == 1


@pytest.mark.parametrize(
    "output",
    [
        SCORES,
        "Scores, May\r\n\r\nFile;Dog;Cat\r\nc.wav;0,3;0,7\r\n\r\nb.wav;0,6;0,4\r\na.wav;0,9;0,1\r\n",
        ",fname,fold,seconds,cat,dog,note\n0,a,1,4.5,.1,.9,x\n1,b,1,5,.4,.6,\n2,c,1,5,.7,.3,\n",
        "filename,cat,dog\na.wav,-inf,0\nb.wav,-2.5,-1e-1\nc.wav,3,\N{MINUS SIGN}4\n",
        "x/a.wav\tdog\nx/b.wav\tdog\nx/c.wav\tcat\n",
        "My system\n\na.wav,DOG\nb.wav,DOG\nc.wav,Cat",
        "Id,Scene_label\na,dog\nb,dog\nc,cat\n",
        "filename,label,prediction\na.wav,dog,dog\nb.wav,cat,dog\nc.wav,cat,cat\n",
    ],
)
def test_outputs_as_people_save_them(output):
    assert score(LABELS, output).per_class["accuracy"] == {"cat": 0.5, "dog": 1}


def test_a_class_may_share_its_name_with_a_label_column():
    assert (
        score(LABELS.replace("dog", "target"), SCORES.replace("dog", "target")).metrics["accuracy"] == 2 / 3
    )


def test_compressed_tables():
    write("truth.csv", LABELS)
    Path("scores.csv.gz").write_bytes(packed := gzip.compress(SCORES.encode()))
    assert evaluate("truth.csv", "scores.csv.gz").metrics["accuracy"] == 2 / 3
    Path("scores.csv.gz").write_bytes(packed[:-9])
    with pytest.raises(InputError, match="not a whole gzip file"):
        evaluate("truth.csv", "scores.csv.gz")


def test_scene_tasks_by_device_and_open_set():
    sheet = "filename\tscene_label\nbus-1-b.wav\tbus\nbus-1-c.wav\tbus\npark-1-c.wav\tpark\n"
    output = "bus-1-b.wav\tbus\nbus-1-c.wav\ttram\npark-1-c.wav\tpark\n"
    assert score(sheet, output, "dcase2019-task1b").metrics["accuracy_devices_b_c"] == 0.75
    sheet, output = (text.replace("\tpark", "\tunknown") for text in (sheet, output))
    assert score(sheet, output, "dcase2019-task1c").metrics["open_set_accuracy"] == 0.75


@pytest.mark.parametrize(
    "output", ["0,3,-20,0\n1,3,-20,0\n", "frame;class;elevation;azimuth\n0;3;0;-20,0\n1;3;0;-20"]
)
def test_directions_from_two_files(output):
    assert score(SELD, output).metrics["doa_error"] == pytest.approx(10)
    assert score(SELD, output, "dcase2019-task3").metrics["frame_recall"] == 1 - 1 / 3000
    assert score(SELD, "", "dcase2019-task3").metrics["error_rate"] == 1


def test_urban_tags_at_the_levels_that_have_columns():
    fine = score(SONYC, "audio_filename,1-1_small\nb.wav,0.2\na.wav,0.8\n", "dcase2019-task5")
    assert fine.metrics["fine_micro_f1"] == 1 and "coarse_micro_f1" not in fine.metrics
    assert fine.notes == ["Tags without a column score 0: '1-X_other'"]
    plain = score(SONYC, "audio_filename,1_engine\nb.wav,0.9\na.wav,0.8\n")
    assert plain.rules == "plain" and plain.metrics["mean_average_precision"] == 0.5
    in_words = SONYC.replace("1-1_small_presence", "1 1 Small Presence")
    assert score(in_words, "audio_filename,1 1 Small\nb.wav,0.2\na.wav,0.8\n", "dcase2019-task5") == fine
    with pytest.raises(InputError, match="not a SONYC taxonomy"):
        read_sonyc_taxonomy("truth.csv")


def dog_in(*names):
    return "filename,onset,offset,label\n" + "".join(f"{name},1,2,dog\n" for name in names)


@pytest.mark.parametrize(
    ("true", "found"),
    [
        (["site/a.wav", "site/c.wav"], ["a.wav", "site/c.wav"]),
        (["a.wav", "site/c.wav"], ["site/a.wav", "site/c.wav"]),
        (["2020/site/a.wav", "2020/site/c.wav"], ["a.wav", "site/c.wav"]),
    ],
)
def test_a_namesakes_events_do_not_stand_in_for_a_recording_without_any(true, found):
    with pytest.raises(InputError, match=f"output.csv: '{found[0]}' may be the reference's '{true[0]}' or"):
        score(dog_in(*true), dog_in(*found))
    settled = score(dog_in(*true), dog_in(*found) + f"{true[0]},,,\n")
    assert settled.per_class["event_f1"]["dog"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    "found", [["a.wav", "c.wav"], ["/data/a.wav", "/data/site/c.wav"], ["a.wav", "audio/site/c.wav"]]
)
def test_tables_that_leave_out_folders_alike_match(found):
    assert score(dog_in("a.wav", "site/c.wav"), dog_in(*found)).per_class["event_f1"] == {"dog": 1}


def test_psds_over_a_folder_of_thresholds():
    write("truth.csv", EVENTS)
    write("out/0.1.csv", EVENTS.replace("c.wav,,,", "c.wav,0,1,dog\nc.wav,0,1,cat"))
    write("out/0.9.csv", "filename,onset,offset,label\n")
    lengths = write("lengths.csv", "filename,duration\na.wav,24\nb.wav,24\nc.wav,24\nz.wav,99\n")
    assert evaluate("truth.csv", "out", durations=lengths).metrics == pytest.approx(
        {"psds_1": 0.5, "psds_2": 0.5}
    )
    assert "for PSDS over its tables, pass --durations" in run()


def test_a_label_outside_the_classes_is_an_error_unless_named():
    output = EVENTS.replace("cat", "cats")
    with pytest.raises(InputError, match="has the label 'cats', but the classes are 'cat', 'dog'"):
        score(EVENTS, output)
    assert score(EVENTS, output, extra_classes=["cats"]).per_class["event_f1"] == {
        "cat": 0,
        "dog": 1,
        "cats": 0,
    }


TASK_3, TASK_5 = {"task": "dcase2019-task3"}, {"task": "dcase2019-task5"}


@pytest.mark.parametrize(
    ("reference", "output", "options", "cause"),
    [
        (LABELS, SCORES, {"task": "task9"}, "the tasks are dcase2019-task1a, "),
        (LABELS, SCORES, {"collar": 0.1}, "collar does not apply to truth.csv"),
        (LABELS, SCORES, {"task": "dcase2019-task1b"}, "'a.wav' names no device"),
        (LABELS, SCORES, {"fold": 3}, "has folds 1, 2"),
        (LABELS, SCORES.replace("0.4", "nan"), {}, "line 3: cat is 'nan'"),
        (LABELS, SCORES.replace("0.4", '"1,234"'), {}, "line 3: cat is '1,234'"),
        (LABELS, SCORES.replace("b.wav", "a.wav"), {}, "line 3: 'a.wav' is also on line 2"),
        (LABELS, SCORES.replace("cat", "cats"), {}, "no column for the reference's class 'cat'"),
        (LABELS, SCORES.replace("dog", "cat"), {}, "two columns for the class 'cat'"),
        (LABELS, SCORES.replace(".wav", "1.wav"), {}, "none of the reference's recordings"),
        (LABELS, SCORES.replace("a.", "x/a.").replace("b.", "y/a."), {}, "may be 'x/a.wav' or 'y/a.wav'"),
        (LABELS, "filename,cat,dog\n", {"skip_missing": True}, "nothing to score"),
        (LABELS, "a.wav,dog\na.wav,cat\n", {}, "one label, unlike 'a.wav'"),
        (LABELS, "a,dog\nb.wav,cat\n", {}, "needs a header"),
        (LABELS, LABELS, {"task": "dcase2019-task2"}, "a column of scores for each class"),
        (EVENTS, "filename,onset,offset\na.wav,1,2\n", {}, "needs a 'label' column"),
        (EVENTS, LABELS, {}, "needs 'onset' and 'offset'"),
        (EVENTS, EVENTS, {"skip_missing": True}, "does not say which recordings were scored"),
        ("filename,label\n", SCORES, {}, "no labelled recording"),
        (SELD, "0,11,0,0\n", TASK_3, "line 1: class is '11', but must be below 11"),
        (SELD, "0.02,3,0,0\n", TASK_3, "frame is '0.02', but must be a whole number"),
        (SELD.replace("phone", "bell"), "", TASK_3, "line 2: sound_event_recording is 'bell'"),
        (SONYC, "audio_filename,1_engine\na.wav,2\nb.wav,0\n", TASK_5, "must lie from 0 to 1"),
        (SONYC, "audio_filename,1_engine\na.wav,1\n", TASK_5, "lacks 1 of the reference's 2"),
        (SONYC, "audio_filename,1_engine\na.wav,1\nb.wav,0\nc.wav,0\n", TASK_5, "only the 2 verified"),
        (SONYC.replace("validate", "train"), SCORES, TASK_5, "no verified labels"),
    ],
)
def test_bad_input_names_its_cause(reference, output, options, cause):
    with pytest.raises(InputError) as raised:
        score(reference, output, **options)
    assert cause in str(raised.value)


def test_the_command_needs_neither_torch_nor_sed_eval():
    blocked = (
        "import sys; sys.modules.update(torch=None, sed_eval=None); from dcasefast.cli import main; main()"
    )
    table = Path(write("truth.csv", EVENTS)).resolve()
    command = [
        sys.executable,
        "-c",
        blocked,
        "evaluate",
        "--reference",
        table,
        "--predictions",
        table,
        "--json",
    ]
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout
    assert json.loads(printed)["metrics"]["event_f1_macro"] == 1


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    write("out/events.tsv", EVENTS.replace("cat", "żuraw"))
    write("truth.csv", EVENTS.replace("cat", "żuraw"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii", write_through=True))
    assert run() == 0 and rb"\u017curaw" in shown.getvalue()
