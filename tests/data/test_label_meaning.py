"""Labels are read as their author meant them, or refused."""

import pytest

from dcasefast import InputError, InputWarning
from dcasefast.data.labels import read_labels
from dcasefast.metrics import evaluate
from tests.support.clip_tables import events_of
from tests.support.command_line import run_command

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tCommon Name"
BIRDNET = RAVEN + "\tSpecies Code\tConfidence\tBegin Path\tFile Offset (s)\n"
WREN = RAVEN + "\n1\tSpectrogram 1\t1\t1\t2\tWren\n"


@pytest.mark.parametrize(
    "header",
    [
        "filename,start_s,duration_s,label",
        "File,Start (s),Duration (s),Species",
        "filename,time,duration,label",
        "filename,onset,length,label",
        "IN FILE,OFFSET,DURATION,MANUAL ID",
        "Begin File,File Offset (s),Delta Time (s),Species",
    ],
)
def test_a_start_and_a_duration(write, header):
    write({"a.csv": f"{header}\na.wav,0.1,0.2,owl\na.wav,2.5,3,owl\nb.wav,,,\n"})
    table = read_labels("a.csv")
    assert events_of(table) == [("a.wav", 0.1, 0.3, "owl"), ("a.wav", 2.5, 5.5, "owl")] and len(table) == 2


def test_which_column_is_the_end(write):
    write(
        {
            "a.csv": "file,offset,duration,start,end,label\na,0,10,1,2,owl",
            "b.csv": "TIME,DURATION,LABEL\n1,2,owl",
        }
    )
    assert events_of(read_labels("a.csv")) == [("a", 1, 2, "owl")]
    assert events_of(read_labels("a.csv", columns={"duration": "end"})) == [("a", 1, 3, "owl")]
    assert events_of(read_labels("b.csv")) == [("b", 1, 3, "owl")]


@pytest.mark.parametrize(
    ("titles", "first", "second"),
    [
        ("time,note", "1.5,x", "3,y"),
        ("from,to", "1,2", "3,4"),
        ("t_min,t_max", "1,2", "3,4"),
        ("callStart,callEnd", "1,2", "3,4"),
        ("alku,loppu", "1,2", "3,4"),
        ("position,note", "0:01,x", "0:07,y"),
        ("time,duration", "0:01,1", "0:07,1"),
        ("start (ms),duration (ms)", "100,200", "300,400"),
    ],
)
def test_times_that_are_not_understood_do_not_become_tags(write, titles, first, second):
    write({"a.csv": f"file,{titles},label\na,{first},owl\na,{second},wren\n"})
    with pytest.raises(InputError, match="both in seconds"):
        read_labels("a.csv")
    assert read_labels("a.csv", columns={"onset": "none"}).targets.tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("titles", "first", "second"),
    [
        ("duration,sample_rate", "4.5,44100", "10,48000"),
        ("date,time", "2024-05-01,06:30", "2024-05-02,21:15"),
        ("latitude,longitude", "10.5,20.5", "11.5,21.5"),
        ("confidence,score", "high,3", "low,5"),
        ("status,start_date", "resident,2024-05-01", "migrant,2024-05-02"),
    ],
)
def test_a_clips_other_columns_are_passed_over(write, titles, first, second):
    write({"a.csv": f"file,{titles},label\na,{first},owl\nb,{second},wren\n"})
    assert read_labels("a.csv").single_label


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("file,t1_ms,t2_ms,label\na,1,2,owl", {"onset": "t1_ms", "offset": "t2_ms"}, "must be in seconds"),
        ("file,start,duration,label\na,1,-2,owl", {}, "line 2: '-2' is not a time"),
        ("file,start,duration,label\na,1,,owl", {}, "line 2: '' is not a time"),
        ("file,start,end,label,low freq,high freq\na,1,2,owl,2 kHz,4", {}, "'2 kHz' is not a frequency"),
        ("file,label\na,#N/A", {}, "is a spreadsheet's error"),
        ("file,label,fold\na,owl,#REF!", {}, "is a spreadsheet's error"),
        ("file\tlabel\na\t{'owl': 0.9}", {}, "only a part of its cell"),
        ("file\tlabel\na\tbath (filling, washing)", {}, "only a part of its cell"),
        ("file\tstart\tend\tlabel\na\t1\t2\t['owl', 'wren']", {}, "is a list of labels"),
        ("file,start,end,label\na,1,2,owl;wren\na,3,4,owl\na,5,6,wren", {}, "is a list of labels"),
        ("file,label,label 2\na,owl,wren", {}, "more labels under 'label 2'"),
        ("file,label,corrected label\na,owl,wren", {}, "others under 'corrected label'"),
        ("file,label,correct\na,owl,ask Jo", {}, "line 2: correct is 'ask Jo'"),
        ("file,label,score,present\na,owl,0.9,1", {}, "line 2: nobody has accepted or rejected"),
        ("file,label,ID correct (y/n)\na,owl,n", {}, "may say which rows are wrong"),
        ("file,label,Rejected by Jo\na,owl,x", {}, "may say which rows are wrong"),
        ("file,label,is_valid\na,owl,False", {}, "'is_valid' may say which rows are wrong"),
        ("file,label,notes\na,owl,false positive", {}, "'notes' may say which rows are wrong"),
    ],
)
def test_a_cell_that_is_not_understood_is_refused(write, text, options, cause):
    write({"a.csv": text})
    with pytest.raises(InputError, match=cause):
        read_labels("a.csv", columns=options)


@pytest.mark.parametrize(
    "file",
    [
        {"pond/a.eaf": "<x/>"},
        {"pond/a.wav.not.mat": ""},
        {"pond/a_labels.xyz": ""},
        {"annotations.json": "{}"},
        {"liste.csv": "Datei;Art\na;Eule"},
        {"liste.txt": "a.wav owl\n"},
    ],
)
def test_folders_are_no_classes_beside_labels_that_cannot_be_read(write, file):
    write({"pond/a.wav": "", "hill/b.wav": "", "hill/b.png": "", "notes.txt": "Rain.", "LICENSE": ""})
    with pytest.warns(InputWarning, match="notes.txt: was skipped"):
        assert read_labels(".", ".").classes == ["hill", "pond"]
    write(file)
    with pytest.raises(InputError, match=next(iter(file))):
        read_labels(".", ".")
    assert read_labels(".", ".", columns={"label": "folder"}).classes == ["hill", "pond"]


def test_a_recording_whose_labels_cannot_be_read_is_no_negative(write):
    write({"a.wav": "", "a.txt": "1\t2\towl", "a.json": "{}", "b.wav": ""})
    assert len(read_labels(".", ".", unlisted="negative")) == 2
    write({"b.json": "{}"})
    assert read_labels(".", ".").filenames == ["a.wav"]
    with pytest.raises(InputError, match=r"b\.json: may hold labels"):
        read_labels(".", ".", unlisted="negative")


GUESSES = {
    "a.txt": BIRDNET + "1\tSpectrogram 1\t1\t0\t3\tOwl\towl\t0.8000\t/old/a.wav\t0\n",
    "a.ann": "0.0\t3.0\tOwl (0.80)\n",
    "logits.csv": "file,start,end,label,perch_logit\na.wav,0,3,Owl,-1.5",
    "a.lab": "0.0\t3.0\tOwl\t0.8000\n",
    "a.BirdNET.results.txt": "0.0\t3.0\tOwl\n",
    "results.csv": "Start (s),End (s),Scientific name,Common name,Confidence,File\n0,3,Strix,Owl,0.8,a.wav",
    "a.wav.csv": ",det_prob,start_time,end_time,class,class_prob\n0,0.6,0,3,Owl,0.5",
    "copy.tsv": "filename\tonset\toffset\tevent_label\tscore\na.wav\t0\t3\tOwl\t1.0000",
    "percent.csv": "file,start,end,species,Confidence (%)\na.wav,0,3,Owl,80",
}


@pytest.mark.parametrize("name", GUESSES)
def test_a_models_guesses_are_true_only_on_request(write, name):
    write({"audio/a.wav": "", f"found/{name}": GUESSES[name], "truth.csv": "file,start,end,label\na,0,3,Owl"})
    for labels in ("found", f"found/{name}"):
        with pytest.raises(InputError, match=r"holds a model's guesses.*accept_guesses=True"):
            read_labels(labels, "audio")
        assert events_of(read_labels(labels, "audio", accept_guesses=True)) == [("a.wav", 0, 3, "Owl")]
    assert evaluate("truth.csv", labels).metrics["event_f1_macro"] == 1
    command = "evaluate", "--reference", labels, "--predictions", "truth.csv"
    assert "pass --accept-guesses" in run_command(*command) and run_command(*command, "--accept-guesses") == 0


@pytest.mark.parametrize(
    "text",
    ["filename\tlabel\tscore\tsource_model\na\towl\t1\trun", "IN FILE,OFFSET,DURATION,AUTO ID*\na,0,1,owl"],
)
def test_a_models_tags_and_automatic_ids_are_guesses(write, text):
    write({"a.csv": text})
    with pytest.raises(InputError, match="holds a model's guesses"):
        read_labels("a.csv", columns={"label": "AUTO ID*"} if "AUTO" in text else {})


def test_birdnets_tables_beside_a_persons(write):
    nothing = BIRDNET + "1\tSpectrogram 1\t1\t0\t3\tnocall\tnocall\t1.0\tb.wav\t0\n"
    write({"a.wav": "", "a.Table.1.selections.txt": WREN, "a.BirdNET.selection.table.txt": GUESSES["a.txt"]})
    write({"b.wav": "", "b.BirdNET.selection.table.txt": nothing})
    with pytest.warns(InputWarning, match="was skipped: it holds a model's guesses"):
        table = read_labels(".", ".")
    assert (table.filenames, table.classes) == (["a.wav"], ["Wren"])
    with pytest.warns(InputWarning, match="also labelled"):
        table = read_labels(".", ".", accept_guesses=True)
    assert table.classes == ["Owl", "Wren"] and table.targets.tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("journal", [[], [".journal/audacity.json"]])
def test_predicts_files_are_no_labels_wherever_they_lie(write, journal):
    write(["a.wav", "b.wav", "scores.csv", "failed.csv", *journal])
    write(
        {
            "events.tsv": "filename\tonset\toffset\tevent_label\nb.wav\t5\t6\towl",
            "audacity/b.txt": "5\t6\towl",
        }
    )
    for labels in (".", "events.tsv", "audacity", "audacity/b.txt"):
        with pytest.raises(InputError, match="predict wrote it"):
            read_labels(labels, ".")
    write({"a.txt": "1\t2\twren"})
    with pytest.warns(InputWarning, match="was skipped"):
        assert events_of(read_labels(".", ".")) == [("a.wav", 1, 2, "wren")]


@pytest.mark.parametrize(
    ("title", "yes", "no"),
    [
        ("Correct", "yes", "no"),
        ("verdict", "accepted", "rejected"),
        ("Verified", "TRUE", "FALSE"),
        ("validated", "1.0", "0.0"),
        ("Review status", "True positive", "False positive"),
        ("Validation", "TP", "FP"),
        ("Rejected", "no", "x"),
    ],
)
@pytest.mark.parametrize("accept_guesses", [False, True])
def test_rows_that_a_reviewer_rejected_are_no_events(write, title, yes, no, accept_guesses):
    rows = f"1\t\t1\t1\t2\tWren\t0.9\t{yes}\n2\t\t1\t3\t4\tOwl\t0.4\t{no}\n"
    write({"a.BirdNET.selection.table.txt": f"{RAVEN}\tConfidence\t{title}\n{rows}"})
    table = read_labels(".", accept_guesses=accept_guesses)
    assert events_of(table) == [("a", 1, 2, "Wren")] and table.rejected.onset.tolist() == [3]
    with pytest.warns(InputWarning, match="a reviewer rejected 1 of its 2 rows"):
        assert read_labels(".", unreviewed="negative").annotated.all()


@pytest.mark.filterwarnings("ignore:.*a reviewer rejected")
def test_a_rejected_tag_says_nothing_and_an_open_row_is_refused(write):
    write({"a.csv": "file,label,correct\na,owl,y\na,wren,n\nb,owl,n\nc,wren,\n"})
    with pytest.raises(InputError, match="line 5: nobody has accepted or rejected this row"):
        read_labels("a.csv")
    table = read_labels("a.csv", accept_guesses=True)
    assert table.filenames == ["a", "c"] and table.targets.tolist() == [[1, 0], [0, 1]]
    assert read_labels("a.csv", columns={"verdict": "none"}).targets.sum() == 4


def test_a_persons_column_in_a_models_table_is_a_label(write):
    write({"id.csv": "IN FILE,OFFSET,DURATION,AUTO ID*,Confidence,MANUAL ID\na.wav,1,2,PIPPIP,0.8,PIPPYG\n"})
    assert events_of(read_labels("id.csv")) == [("a.wav", 1, 3, "PIPPYG")]
