import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast.cli import main
from dcasefast.data.audio import survey
from dcasefast.data.labels.plausibility import similar_classes
from dcasefast.data.labels.rows import Row
from dcasefast.features import LogMelSettings
from dcasefast.training.sources import read_training_data

NOISE = np.random.default_rng(0).uniform(-0.1, 0.1, 16000)
SHEET = """filename,onset,offset,label,fold,site
a.wav,0.5,1,blackbird,1,pond
a.wav,1,1.5,blackbird,1,pond
b.wav,1.5,2.5,balckbird,2,Pond
b.wav,1500,1600,wren,2,pond
gone.wav,0,1,wren,2,hill
quiet.wav,,,,2,hill
cut.wav,1,0.5,wren,2,hill
cut.wav,1.9,2,wren,2,hill
empty.wav,0,1,Wren,2,hill
empty.wav,0,1,wren,2,hill,loud
"""


@pytest.fixture(autouse=True)
def audio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("audio").mkdir()
    soundfile.write("audio/a.wav", NOISE, 8000)
    soundfile.write("audio/b.wav", -NOISE, 8000)


def run(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["check", "audio", *arguments])
    return ending.value.code


def test_one_report_has_every_fault_with_its_file_and_line(capsys):
    soundfile.write("audio/quiet.wav", np.full(8000, 0.01), 8000)
    soundfile.write("audio/other.flac", NOISE, 16000)
    Path("audio/empty.wav").touch()
    Path("audio/cut.wav").write_bytes(Path("audio/a.wav").read_bytes()[:16044])
    Path("labels.csv").write_text(SHEET)
    assert run("--labels", "labels.csv", "--group-by", "site", "--json") == 1
    report = json.loads(capsys.readouterr().out)
    errors, warnings = (
        [(found["kind"], found["file"], found["line"]) for found in report[key]]
        for key in ("errors", "warnings")
    )
    assert errors == [
        ("class name", "labels.csv", 10),
        ("group leak", "labels.csv", 4),
        ("impossible time", "labels.csv", 8),
        ("impossible time", "labels.csv", 5),
        ("missing audio", "labels.csv", 6),
        ("unreadable audio", "audio/empty.wav", None),
        ("unreadable labels", "labels.csv", 11),
    ]
    assert warnings == [
        ("damaged audio", "audio/cut.wav", None),
        ("event past the end", "labels.csv", 4),
        ("event past the end", "labels.csv", 9),
        ("mixed rates", "audio/other.flac", None),
        ("not annotated", "audio/other.flac", None),
        ("silent audio", "audio/quiet.wav", None),
        ("similar classes", "labels.csv", 4),
    ]
    assert [report[key] for key in ("recordings", "labelled", "negative", "not_annotated")] == [6, 4, 1, 1]
    assert report["classes"]["blackbird"] == {"recordings": 1, "events": 2, "seconds": 1}
    assert (report["seconds"], report["folds"]) == (7, {"1": 1, "2": 4})

    assert run("--labels", "labels.csv", "--group-by", "site") == 1
    printed = capsys.readouterr().out
    assert "labels.csv, line 4: 'balckbird' is much like 'blackbird' on line 2" in printed
    assert printed.endswith("7 errors, 7 warnings\n")


def test_the_exit_status_ignores_warnings_unless_strict():
    Path("labels.csv").write_text("file,onset,offset,label\na,0,1,dog\n")
    Path("more.csv").write_text("file,label\nb,cat\n")
    assert [run("--strict"), run("--labels", "labels.csv"), run("--labels", "labels.csv", "--strict")] == [
        0,
        0,
        1,
    ]
    assert run("--labels", "labels.csv", "--labels", "more.csv", "--strict") == 0


def test_unreadable_labels_leave_the_rest_of_the_report():
    Path("audio/c.wav").touch()
    Path("audio/a.txt").write_bytes("1\t2\towl\n1\t2\tMöwe".encode("cp1252"))
    Path("audio/b.txt").write_text("1\t2\towl\n0\t1\t\n")
    assert [
        problem[:3]
        for problem in dcasefast.check("audio", "audio").problems
        if problem.kind != "not annotated"
    ] == [
        ("unreadable audio", Path("audio/c.wav"), None),
        ("unreadable labels", Path("audio/a.txt"), 2),
        ("unnamed event", Path("audio/b.txt"), 2),
    ]


def test_calls_outside_the_models_band():
    bands = {"bat": "30000\t60000", "whale": "15\t30", "owl": "400\t900", "whole": "0\t96000"}
    Path("a.txt").write_text("".join(f"0\t1\t{name}\n\\\t{band}\n" for name, band in bands.items()))
    soundfile.write("audio/a.wav", NOISE, 44100)
    found = [problem for problem in dcasefast.check("audio", "a.txt").problems if "band" in problem.kind]
    assert [problem.line for problem in found] == [1, 3]
    assert "'bat' lies around 45000 Hz, above the model's band of 50 to 14000 Hz" in found[0].cause
    soundfile.write("audio/a.wav", NOISE, 192000)
    found = [problem for problem in dcasefast.check("audio", "a.txt").problems if "band" in problem.kind]
    assert "'bat'" not in str(found) and "to 96000 Hz" in found[0].cause
    wide = LogMelSettings(192000, n_fft=8192, fmin=10, fmax=90000)
    assert "outside the band" not in {
        found.kind for found in dcasefast.check("audio", "a.txt", front_end=wide).problems
    }


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        *(
            (first, second, True)
            for first, second in [("dog", "dogs"), ("car horn", "car-horn"), ("Möwe", "Mowe")]
        ),
        *(("sparrow", slip, True) for slip in ["sparow", "sparrwo", "sparrew", "sparrow?"]),
        *((first, second, False) for first, second in [("call1", "call2"), ("type A", "type B"), ("a", "A")]),
        *(
            (first, second, False)
            for first, second in [("EATO", "EATA"), ("car", "cat"), ("walking", "talking")]
        ),
    ],
)
def test_near_duplicate_class_names(first, second, alike):
    assert bool(list(similar_classes(dict.fromkeys([first, second], Row(Path("a.csv"), 2, "a"))))) == alike


def test_processes_find_what_threads_find(monkeypatch):
    for index in range(40):
        soundfile.write(f"audio/{index}.wav", NOISE[: 100 * index], 8000 + index % 2)
    alone = dcasefast.check("audio", workers=1)
    monkeypatch.setattr(survey, "_FEWEST_FOR_PROCESSES", 2)
    in_thread = survey.survey_file
    # A slow thread leaves most of the files to the process.
    monkeypatch.setattr(survey, "survey_file", lambda *given: time.sleep(0.05) or in_thread(*given))
    assert dcasefast.check("audio", workers=2) == alone and len(alone.errors) == 1


def test_the_command_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from dcasefast.cli import main; main()"
    root = Path(dcasefast.__file__).parents[1]
    result = subprocess.run(
        [sys.executable, "-c", script, "check", Path("audio").absolute()],
        capture_output=True,
        text=True,
        cwd=root,
    )
    assert result.returncode == 0 and "2 at 8000 Hz with 1 channel" in result.stdout


def test_events_of_one_class_that_overlap():
    rows = ["a,0,1.5,dog", "a,0.2,0.4,dog", "a,0.5,1,cat", "a,1,1.7,dog", "a,1.7,2,dog", "b,0,1,dog"]
    Path("a.csv").write_text("\n".join(["file,onset,offset,label", *rows]))
    found = dcasefast.check("audio", "a.csv").problems
    assert [(problem.kind, problem.line) for problem in found] == [("overlapping events", n) for n in (3, 5)]
    assert found[1].cause == "this 'dog' overlaps the one from 0 to 1.5 s on line 2; training merges them"


TAGS = "file,label\na,dog\nb,cat\n"
PSEUDO = "filename,label,score,source_model\nb.wav,{},0.9,run\n"


@pytest.mark.parametrize(
    ("sheets", "kind", "cause"),
    [
        (["file,label\na,dog", "file,label\nb,Dog"], "class name", "'Dog' is spelled 'dog'"),
        ([TAGS, "file,label\nb,cat"], "two sources", "'b.wav' is labelled in 0.csv and in 1.csv"),
        (["file,label\na,dog\nb,dog"], "nothing to learn", "nothing to learn"),
        (["file,label\na,dog"], "nothing to learn", "nothing to learn"),
        (["file,label,split\na,dog,test\nb,cat,test"], "nothing to learn", "test fold"),
        ([PSEUDO.format("cat")], "model's guesses", "holds a model's guesses"),
        ([TAGS, PSEUDO.format("owl")], "pseudo-labels", "has the label 'owl'"),
    ],
)
def test_labels_that_train_refuses_are_errors(sheets, kind, cause):
    paths = [Path(f"{number}.csv") for number in range(len(sheets))]
    for path, text in zip(paths, sheets, strict=True):
        path.write_text(text)
    (error,) = dcasefast.check("audio", paths).errors
    assert error.kind == kind and cause in error.cause
    with pytest.raises(dcasefast.InputError, match=cause):
        dcasefast.train("audio", paths, "run", steps=1)


def test_pseudo_labels_pass_beside_peoples_or_on_request():
    Path("tags.csv").write_text(TAGS)
    Path("pseudo.csv").write_text(PSEUDO.format("cat"))
    assert not dcasefast.check("audio", ["tags.csv", "pseudo.csv"]).problems
    assert run("--labels", "pseudo.csv", "--accept-guesses") == 0


@pytest.mark.parametrize(("sample", "is_refused"), [(2e9, False), (1e30, True), (-1e30, True)])
def test_a_sample_whose_power_overflows(sample, is_refused):
    soundfile.write("audio/a.wav", np.append(NOISE, [sample, 0]), 8000, "FLOAT")
    failed = dcasefast.extract("audio", "features").failed if is_refused else {}
    assert {problem.path.name: problem.cause for problem in dcasefast.check("audio").errors} == failed
    assert bool(failed) == is_refused


def test_check_and_train_agree_on_groups_and_copies_across_folds():
    for name, gain in {"c": 2, "d": 3}.items():
        soundfile.write(f"audio/{name}.wav", gain * NOISE, 8000)
    Path("a.csv").write_text("file,label,fold,site\na,dog,1,pond\nb,cat,1,hill\nc,dog,2,pond\nd,cat,2,wood")

    def found(**options):
        return [(one.kind, one.is_error) for one in dcasefast.check("audio", "a.csv", **options).problems]

    def train(**options):
        return read_training_data(Path("audio"), "a.csv", valid_fold=2, **options)

    assert found() == [("group leak", False)] and found(group_by="site") == [("group leak", True)]
    with pytest.warns(dcasefast.InputWarning, match="the group 'pond'"):
        train()
    with pytest.raises(dcasefast.InputError, match="the group 'pond'"):
        train(group_by="site")
    shutil.copy("audio/a.wav", "audio/c.wav")
    assert found(group_by="none") == [("copy in two folds", False)] * 2
    shutil.copy("audio/b.wav", "audio/d.wav")
    assert found(group_by="none") == [("copy in two folds", True)] * 4
    with pytest.raises(dcasefast.InputError, match="is a copy of a held-out one"):
        train(group_by="none")
