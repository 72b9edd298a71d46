import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dcasefast import InputError
from dcasefast.cli import main
from dcasefast.data.clips import ClipTable
from dcasefast.data.labels import read_labels
from dcasefast.data.labels.clip_sheet import write_labels
from dcasefast.data.labels.pseudo_sheet import write_pseudo_labels
from dcasefast.data.sheets import read_file_list
from dcasefast.errors import InputWarning
from dcasefast.inference.results import Event, Predictions
from dcasefast.inference.saving.event_files import Source, label_files, label_paths
from dcasefast.metrics import evaluate
from tests.support.clip_tables import events_of

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\tAnnotation\n"
pytestmark = pytest.mark.usefixtures("folder")
SEQUENCE = "Selection\tBegin Time (s)\tEnd Time (s)\tBegin File\tFile Offset (s)\tSpecies\n"


@pytest.mark.parametrize(
    "text",
    [
        "0.500000\t1.250000\tbarn owl\n\\\t2000.000000\t-1.000000\n3.000000\t3.000000\twren\n4\t1234.5\t\n",
        "\ufeff0,5\t1,25\tbarn owl\r\n\\\t2000,0\t-1,0\r\n\\\tlater\r\n\r\n3,0\t3,0\twren\r\n4\t1234,5",
        'Night one\n\n"0,5";"1,25";"barn owl"\n"\\";2000;\n;;\n3;3;wren\n4;1.234,5;\n',
        "0.5,1.25,barn owl\n\\,2000,-1\n3,3,wren\n4,1234.5,\n",
        "0.5  1.25  barn owl\n\\ 2000 -1\n3 3 wren\n4 20:34.5\n",
    ],
)
def test_audacity_with_frequencies_points_and_blank_text(write, text):
    write({"a.txt": text})
    table = read_labels("a.txt")
    assert events_of(table) == [("a", 0.5, 1.25, "barn owl"), ("a", 3, 3, "wren"), ("a", 4, 1234.5, "event")]
    np.testing.assert_array_equal(table.bands, [[2000, np.nan], [np.nan, np.nan], [np.nan, np.nan]])


@pytest.mark.parametrize("label", ['"loud', '5" hail', "owl, far; faint", "file", "start", "0012", "\\"])
def test_audacitys_text_is_taken_as_it_is(write, label):
    write({"a.txt": f"1\t2\t{label}\n3\t4\t{label}\n"})
    assert events_of(read_labels("a.txt")) == [("a", 1, 2, label), ("a", 3, 4, label)]


def test_raven_by_column_name_and_once_for_all_views(write):
    write(
        {
            "a.Table.1.selections.txt": "Species\tHigh Freq (Hz)\tEnd Time (s)\tView\tChannel\tSelection\t"
            "Delta Time (s)\tBegin Time (s)\tLow Freq (Hz)\tAnnotation\n"
            "owl\t24000\t2,5\tWaveform 1\t1\t1\t1,5\t1\t0\n"
            "owl\t900,5\t2,5\tSpectrogram 1\t1\t1\t1,5\t1\t400\n"
            "\t900,5\t2,50\tSpectrogram 1\t2\t1\t1,5\t1\t400\n"
            "owl\t8000\t2,5\tSpectrogram 1\t1\t2\t1,5\t1\t7000\n"
        }
    )
    table = read_labels("a.Table.1.selections.txt")
    assert events_of(table) == [("a", 1, 2.5, "owl")] * 2
    assert table.bands.tolist() == [[400, 900.5], [7000, 8000]]


def test_raven_over_a_sequence_places_events_by_file_offset(write):
    rows = "1\t10\t11\ta.wav\t10\towl\n2\t59.5\t60.75\ta.wav\t59.5\towl\n3\t70.1\t70.3\tb.wav\t10.1\twren\n"
    write({"a.Table.1.selections.txt": SEQUENCE + rows})
    write(["audio/a.wav", "audio/b.wav", "audio/c.wav"])
    table = read_labels("a.Table.1.selections.txt", "audio")
    assert table.filenames == ["a.wav", "b.wav"]
    assert events_of(table) == [
        ("a.wav", 10, 11, "owl"),
        ("a.wav", 59.5, 60, "owl"),
        ("b.wav", 0, 0.75, "owl"),
        ("b.wav", 10.1, 10.3, "wren"),
    ]


def test_ravens_running_times_are_never_taken_for_a_files_own(write):
    header = "Selection\tBegin Time (s)\tEnd Time (s)\tBegin Path\tSpecies\n"
    rows = "1\t10\t11\tD:\\pond\\a.wav\towl\n2\t70\t71\tD:\\pond\\b.wav\towl\n"
    write({"all.txt": header + rows, "joined.txt": header + rows + "1\t80\t81\tD:\\pond\\a.wav\towl\n"})
    write(["audio/pond/a.wav", "audio/pond/b.wav", "audio/hill/b.wav"])
    with pytest.raises(InputError, match=r"line 3: .* may count from an earlier file"):
        read_labels("all.txt", "audio")
    own = [("pond/a.wav", 10, 11, "owl"), ("pond/b.wav", 70, 71, "owl")]
    assert events_of(read_labels("all.txt", "audio", columns={"onset": "Begin Time (s)"})) == own
    assert events_of(read_labels("joined.txt", "audio"))[:2] == own


def test_ravens_label_column_is_not_guessed(write):
    write({"a.txt": RAVEN[:-1] + "\tCall type\tNotes\n1\tSpectrogram 1\t1\t1\t2\t0\t9\t\ttrill\tfaint\n"})
    with pytest.raises(InputError, match=r"columns=\{'label': 'Call type'\}"):
        read_labels("a.txt")
    assert read_labels("a.txt", columns={"label": "call type"}).classes == ["trill"]
    assert read_labels("a.txt", columns={"label": "none"}).classes == ["event"]


@pytest.mark.parametrize(
    ("recording", "label_file"),
    [
        ("audio/pond/a.1.WAV", "labels/pond/a.1.txt"),
        ("audio/pond/a.wav", "labels/a.Table.2.selections.txt"),
        ("audio/pond/a.wav", "labels/pond/a.wav.BirdNET.selection.table.txt"),
        ("audio/a.wav", "labels/ann/A_labels.TXT"),
        ("audio/license.wav", "labels/license.txt"),
        ("audio/a_labels.wav", "labels/a_labels.txt"),
        ("audio/pond/wav/a.flac", "labels/pond/Annotation files/a.csv"),
    ],
)
def test_a_label_file_finds_its_recording_by_stem(write, recording, label_file):
    write({recording: "", "audio/hill/b.wav": "", label_file: "1\t2\towl\n", "labels/README.txt": "1 2 3"})
    table = read_labels("labels", "audio", accept_guesses="BirdNET" in label_file)
    assert table.filenames == [recording.removeprefix("audio/")]


def test_namesakes_at_two_sites_keep_their_own_labels(write):
    write(["audio/1.wav", "audio/pond/1.wav", "audio/hill/1.wav", "audio/hill/1.flac"])
    write({f"audio/{name}.txt": f"1\t2\t{name}\n" for name in ("1", "pond/1", "hill/1.flac")})
    found = {(name, label) for name, _, _, label in events_of(read_labels("audio", "audio"))}
    assert found == {("1.wav", "1"), ("pond/1.wav", "pond/1"), ("hill/1.flac", "hill/1.flac")}
    write({"stray/marsh/2.txt": "1\t2\towl\n", "audio/pond/2.wav": ""})
    with pytest.raises(InputError, match="'marsh/2' is not in audio"):
        read_labels("stray", "audio")


def test_no_events_differs_from_not_annotated(write):
    write(f"audio/{name}.wav" for name in "abcde")
    write({"labels/a.txt": "1\t2\towl\n", "labels/b.txt": "", "labels/c.selections.txt": RAVEN})
    write({"labels/d.csv": "start,end,label\n"})
    table = read_labels("labels", "audio")
    assert table.filenames == ["a.wav", "b.wav", "c.wav", "d.wav"] and table.annotated.all()
    assert table.targets.tolist() == [[1], [0], [0], [0]]
    table = read_labels("labels", "audio", unlisted="negative")
    assert table.filenames[4:] == ["e.wav"] and table.annotated.all() and table.targets.sum() == 1


def test_a_broken_label_file_is_never_a_recording_without_events(write):
    write({"audio/a.wav": "", "audio/b.wav": "", "labels/a.txt": "1\t2\towl\n", "labels/notes.txt": "Rain."})
    with pytest.warns(InputWarning, match="notes.txt: was skipped"):
        assert read_labels("labels", "audio").filenames == ["a.wav"]
    for text, message in {
        "owl at dusk": "needs a header",
        "1\tx\towl\n3\t4\towl": "b.txt, line 1: 'x' is not a time",
    }.items():
        write({"labels/b.txt": text})
        with pytest.raises(InputError, match=message):
            read_labels("labels", "audio")


def test_two_files_of_one_recording_give_each_event_once(write):
    write(
        {
            "labels/a.txt": "1\t2\towl\n",
            "labels/a.Table.1.selections.txt": SEQUENCE + "1\t1\t2\ta.wav\t1\towl",
        }
    )
    write(["audio/a.wav"])
    with pytest.warns(InputWarning, match="also labelled in"):
        assert events_of(read_labels("labels", "audio")) == [("a.wav", 1, 2, "owl")]


def test_a_folder_for_each_class(write):
    write(["audio/dog/1.wav", "audio/sea, waves/1.wav", "audio/loose.wav", "audio/LICENSE.txt"])
    table = read_labels("audio", "audio")
    assert (table.filenames, table.classes) == (["dog/1.wav", "sea, waves/1.wav"], ["dog", "sea, waves"])
    assert table.single_label and read_labels("audio", ".").filenames[0] == "audio/dog/1.wav"
    write(["sets/Train/dog/pond/1.wav", "sets/Train/cat/pond/1.wav", "sets/test/dog/hill/1.wav"])
    table = read_labels("sets", "sets", group_by="folder")
    assert table.classes == ["cat", "dog"] and table.folds.tolist() == ["train", "train", "test"]
    assert table.groups.tolist() == ["pond", "pond", "hill"]
    with pytest.warns(InputWarning, match="is taken to be of the class 'cat'"):
        read_labels("sets", "sets")


def test_label_files_beside_the_audio_outrank_its_folders(write):
    write({"audio/pond/a.wav": "", "audio/hill/b.wav": "", "audio/pond/a.txt": "1\t2\towl\n"})
    assert read_labels("audio", "audio").classes == ["owl"]
    assert read_labels("audio", "audio", columns={"label": "folder"}).classes == ["hill", "pond"]


def test_runs_and_predictions_within_a_folder_are_not_its_labels(write):
    write(["cat/a.wav", "dog/b.wav", "run/training.json", "out/scores.csv", "out/failed.csv"])
    write({"run/validation.tsv": "filename\tlabel\ncat/a.wav\tcat\n", "out/audacity/dog/b.txt": "0\t1\tcat"})
    with pytest.warns(InputWarning, match="holds a run or predictions"):
        table = read_labels(".", ".")
    assert (table.filenames, table.classes) == (["cat/a.wav", "dog/b.wav"], ["cat", "dog"])


def test_a_raven_table_without_selections_needs_no_named_column(write):
    write({"a.txt": RAVEN, "b.txt": RAVEN.replace("Annotation", "Art") + "1\tWaveform 1\t1\t1\t2\t0\t9\towl"})
    table = read_labels(".", columns={"label": "Art"})
    assert (table.filenames, events_of(table)) == (["a", "b"], [("b", 1, 2, "owl")])


def test_evaluate_tells_namesakes_apart_where_one_side_has_no_suffixes(write):
    write({"truth/a.txt": "0\t1\towl", "truth/pond/a.txt": "5\t6\towl"})
    write({"found.csv": "file,onset,offset,label\npond/a.WAV,5,6,owl\nwood/a.wav,8,9,owl\na.wav,0,1,owl"})
    assert evaluate("truth", "found.csv").metrics["event_f1_macro"] == 1


def test_columns_groups_and_the_encoding_can_be_named(write):
    text = "Datei;Art;von;bis;Ort;class\nb_07_1.wav;Möwe;0,5;2;See;x\nb_07_2.wav;Möwe;1;2;Wald;x\n"
    columns = {"file": "Datei", "label": "art", "onset": "von", "offset": "bis"}
    for encoding in ("cp1252", "utf-16"):
        write({"a.csv": text}, encoding)
        with pytest.raises(InputError, match=r"line \d: this is not UTF-8 text.*encoding='cp1252'"):
            read_labels("a.csv", columns=columns)
        table = read_labels("a.csv", columns=columns, encoding=encoding, group_by="Ort")
        assert events_of(table)[0] == ("b_07_1.wav", 0.5, 2, "Möwe") and table.groups.tolist() == [
            "see",
            "wald",
        ]
    write({"a.csv": text})
    assert read_labels("a.csv", columns=columns, group_by=r"b_(\d+)").groups.tolist() == ["07", "07"]
    for options, message in [
        ({"group_by": r"_(1)\."}, "line 3: .* finds no group in 'b_07_2.wav'"),
        ({"group_by": "site"}, "has no column 'site'; it has 'Datei'"),
        ({"columns": {"species": "Art"}}, "the roles are file, label"),
        ({"encoding": "base64"}, "not a text encoding"),
    ]:
        with pytest.raises(InputError, match=message):
            read_labels("a.csv", **{"columns": columns} | options)


def test_dcase_tables_without_a_header(write):
    write({"strong.txt": "a.wav\t1\t2\tcar\nb.wav\n", "weak.txt": "a.wav\tcar,dog\n"})
    assert events_of(read_labels("strong.txt")) == [("a.wav", 1, 2, "car")]
    assert read_labels("weak.txt").classes == ["car", "dog"]


@pytest.mark.parametrize("times", ["", "\tonset\toffset"])
def test_written_labels_read_back(write, times):
    labels = ["=1+1", "-a"] + (["a, b", "[c]"] if times else ['["a, b", "-a"]', "['[c]']"])
    rows = [
        f"{name}\t{label}" + "\t0.1\t86399.123456789" * bool(times)
        for name, label in zip("-=@a", labels, strict=True)
    ]
    write(
        {
            "a.tsv": "\n".join(
                [f"file\tlabel{times}", *(f"{row[0]}x.wav{row[1:]}" for row in rows), "quiet.wav"]
            )
        }
    )
    write_labels("b.tsv", table := read_labels("a.tsv", blank_labels="negative"))
    again = read_labels("b.tsv", blank_labels="negative")
    assert (again.filenames, again.classes) == (table.filenames, ["-a", "=1+1", "[c]", "a, b"])
    assert (again.targets == table.targets).all() and (not times or events_of(again) == events_of(table))
    assert not any(
        cell[:1] in "-=@" for cell in Path("b.tsv").read_text().split() if "x" in cell or "1+1" in cell
    )


FORMATS = {
    "sheet.tsv": {
        "sheet.tsv": "file\tstart\tend\tlabel\npond/1.wav\t1\t2\towl\nhill/1.wav\t5\t6\twren\n2.wav\n"
    },
    "audacity": {
        "audacity/pond/1.txt": "1\t2\towl\n",
        "audacity/hill/1.txt": "5\t6\twren",
        "audacity/2.txt": "",
    },
    "named": {
        "named/pond/1_labels.txt": "1\t2\towl",
        "named/hill/1 labels.txt": "5\t6\twren",
        "named/2.txt": "",
    },
    "raven": {
        "raven/pond/1.Table.1.selections.txt": SEQUENCE + "1\t1\t2\t1.wav\t1\towl\n",
        "raven/hill/1.Table.1.selections.txt": SEQUENCE + "1\t5\t6\t1.wav\t5\twren\n",
        "raven/2.Table.1.selections.txt": SEQUENCE,
    },
}


@pytest.mark.parametrize("reference", FORMATS)
@pytest.mark.parametrize("predictions", FORMATS)
def test_evaluate_takes_every_format_on_both_sides(write, reference, predictions):
    write(FORMATS[reference])
    write({f"out/{name}": text.replace("5\t6", "5\t9") for name, text in FORMATS[predictions].items()})
    report = evaluate(reference, f"out/{predictions}")
    assert report.settings["recordings"] == 3 and report.per_class["event_f1"] == {"owl": 1, "wren": 0}


def test_a_recording_without_an_output_file_was_not_scored(write):
    write(FORMATS["audacity"] | {"out/pond/1.txt": "1\t2\towl\n"})
    with pytest.raises(InputError, match="lacks 2 of the reference's 3 recordings"):
        evaluate("audacity", "out")
    assert evaluate("audacity", "out", skip_missing=True).per_class["event_f1"]["owl"] == 1
    assert evaluate("audacity/pond/1.txt", "out/pond/1.txt").per_class["event_f1"] == {"owl": 1}


def test_evaluate_class_folders_and_named_columns(write, capsys):
    write(
        {"truth/dog/1.wav": "", "truth/cat/2.wav": "", "out.csv": "Ton,label,Tipp\n1.wav,x,dog\n2.wav,x,dog"}
    )
    columns = ["--prediction-column", "file=Ton", "--prediction-column", "label=Tipp"]
    with pytest.raises(SystemExit, match="0"):
        main(["evaluate", "--reference", "truth", "--predictions", "out.csv", "--json", *columns])
    assert json.loads(capsys.readouterr().out)["metrics"]["accuracy"] == 0.5


@pytest.mark.parametrize("name", ["filename", "File name", "file", "label", "onset", "id", "prediction"])
def test_a_class_may_be_called_like_any_column(write, name):
    write({"truth.csv": f"filename,label\n-a.wav,{name}\n-A.wav,dog\n"})
    write({"out/scores.csv": f"filename,dog,{name}\n./-A.wav,0.9,0.1\n./-a.wav,0.2,0.8\n"})
    assert evaluate("truth.csv", "out").metrics["accuracy"] == 1


@pytest.mark.parametrize(
    ("first", "second", "offset"),
    [
        ("0.5", "1,25", 1.25),
        ("1,234.5", "1,300", 1300),
        ("1.234,5", "1.300", 1300),
        ("1,200", "1,300", 1.3),
        ("5", "1 300", 1300),
        ("5", "1,300", None),
        ("0,5", "1.300", None),
        ("0,5", "1.3", 1.3),
    ],
)
def test_a_comma_is_read_by_the_files_other_numbers(write, first, second, offset):
    write({"a.txt": f"{first}\t{second}\towl\n"})
    if offset is None:
        with pytest.raises(InputError, match=f"line 1: '{second}' is ambiguous"):
            read_labels("a.txt")
    else:
        assert read_labels("a.txt").events.offset.tolist() == [offset]


def test_one_selection_has_one_label_and_one_site_one_spelling(write):
    rows = "1\tWaveform 1\t1\t1\t2\t0\t9\towl\n1\tSpectrogram 1\t1\t1\t2\t0\t9\twren\n"
    write({"a.txt": RAVEN + rows, "a.csv": "file,label,site\na,x,Caf\xe9  1\nb,y,cafe\u0301_1"})
    with pytest.raises(InputError, match="line 3: selection 1 is 'wren' here, but 'owl' on line 2"):
        read_labels("a.txt")
    assert len(set(read_labels("a.csv").groups)) == 1


@pytest.mark.parametrize("kind", ["raven", "audacity"])
def test_the_files_that_predict_writes_read_back(write, folder, kind):
    names = [
        "-a.wav",
        "=b.wav",
        "c.flac",
        "c.wav",
        "pond/c.wav",
        "quiet.wav",
        "rain.wav",
        "x.wav",
        "x_labels.wav",
    ]
    labels = ["=1+1", '"loud', "a, b", '"a" or "b"', "NA", None, "filename", '5" hail', "event"]
    names += [" d.wav", "e .wav", "f\tg\r\n.wav", "h\\i.wav", '"j",=k.wav', "file:%41.wav", "pond /l.wav"]
    names += ["\udcb9\udcb7.wav", "\udcc4\udcf1.wav"]  # bytes that are not UTF-8
    labels += ["'=m", "bath (filling, washing)", "x", "x", "x", "x", "x", "\udcb9y", "\udcc4y"]
    names, labels = map(list, zip(*sorted(zip(names, labels, strict=True)), strict=True))
    events = [
        Event(name, 0.25, 86400.125, label, 1) for name, label in zip(names, labels, strict=True) if label
    ]
    found = Predictions([], names, np.zeros((len(names), 0)), events, {}, {})
    for name, content in label_files(kind, lambda: [found], Source(folder / "audio", (50, 14000))):
        path = folder / kind / label_paths(names, kind)[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    found.save("out")
    write(f"audio/{name}" for name in names)
    table = read_labels(kind, "audio", accept_guesses=True)
    assert sorted(table.filenames) == names and sorted(events_of(table)) == events
    write_labels("truth.tsv", table)
    for sides in (("truth.tsv", kind), (kind, "out/events.tsv")):
        report = evaluate(*sides, accept_guesses=True)
        assert (report.settings["recordings"], report.metrics["event_f1_micro"]) == (len(names), 1)


def test_the_sheets_of_tags_that_we_write_keep_any_name(write):
    names = [" a.wav", "b\n.wav", "c\\d.wav", "e;=f.wav", "\udcb9.wav", "\udcc4.wav"]
    classes = ["'=g", "a, b", "bath (filling, washing)", "smile :)", "\udcb9x", "\udcc4, x"]
    write(f"audio/{name}" for name in names)
    write_labels("held.tsv", ClipTable(names, classes, np.eye(6, dtype=np.float32), np.ones(6, bool)))
    write_pseudo_labels(Path("pseudo.csv"), Path("audio"), "run", zip(names, classes, [0.5] * 6, strict=True))
    for sheet in ("held.tsv", "pseudo.csv"):
        table = read_labels(sheet, "audio", accept_guesses=True)
        assert (table.filenames, table.classes) == (names, classes) and (table.targets == np.eye(6)).all()
    Predictions(classes, names, np.eye(6), [], {}, {}).save("out")
    assert evaluate("held.tsv", "out").per_class["accuracy"] == dict.fromkeys(classes, 1)
    assert read_file_list(Path(shutil.copy("out/scores.csv", "audio"))) == names
