import json

import numpy as np
import pandas as pd
import pytest

from dcasefast import InputError, load_audio
from dcasefast.data.clips import join_tables
from dcasefast.data.labels import read_labels
from dcasefast.data.synthetic import CLASSES, write_soundscapes
from tests.support.clip_tables import events_of


@pytest.fixture
def read(tmp_path):
    def read_text(text, *arguments, encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_labels(tmp_path / "labels.csv", *arguments, **options)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "filename,fold,category\n0012,1,NA\nb c,2,sea waves\n",
        '\ufeff"File Name";"FOLD";"Label"\r\n"0012";1,0;"NA"\r\n;;\r\n"b c";02;"sea waves"\r\n',
        "Survey, by file\n\nclass\tfname\tfold\t\n NA \t0012\t1e0\t\nsea\xa0waves\tb c\t2.0\n\n```",
        "sep=,\r,file,fold,target,category\r0,0012,1,7,NA\r,file,fold,target,category\r1,b c,2,3,sea waves",
        "slice_file_name,start,end,fold,classID,class\n0012,50,54,1,3,NA\nb c,1,5,2,4,sea waves\n",
    ],
)
def test_one_table_however_it_is_saved(read, text):
    table = read(text)
    assert (table.filenames, table.classes) == (["0012", "b c"], ["NA", "sea waves"])
    assert table.targets.tolist() == [[1, 0], [0, 1]] and table.folds.tolist() == ["1", "2"]
    assert table.single_label and table.fold_mask(2).tolist() == [False, True]


@pytest.mark.parametrize(
    "rows", ['a,"dog, cat"', "a,dog;cat", "a,dog|cat", "a,\"['dog', 'cat']\"", "a,dog\na,cat"]
)
def test_several_labels(read, rows):
    table = read(f"fname,labels\n{rows}\nb,dog\n")
    assert table.classes == ["cat", "dog"] and table.targets.tolist() == [[1, 1], [0, 1]]
    assert not table.single_label


@pytest.mark.parametrize("kind", [list, tuple, set, np.array, json.dumps])
def test_labels_that_pandas_wrote_as_a_collection(tmp_path, kind):
    names = ["Chewing, mastication", "Möwe", "dog's bark"]
    pd.DataFrame({"file": ["a", "b"], "labels": [kind(names), kind(names[:1])]}).to_csv(tmp_path / "a.csv")
    table = read_labels(tmp_path / "a.csv")
    assert table.classes == names and table.targets.tolist() == [[1, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    "times",
    ["0.5;1234.567", "0,5;1234,567", "0,5;1.234,567", ".5;1,234.567", "5e-1 s;20:34.567", "0.5;0:20:34.567"],
)
def test_events(read, times):
    table = read(f"filename;Start (s);End (s);event_label\nquiet;;;\na;{times};Dog\n")
    assert events_of(table) == [("a", 0.5, pytest.approx(1234.567, abs=1e-9), "Dog")]
    assert table.annotated.all() and table.targets.tolist() == [[0], [1]]
    assert events_of(table.select([1])) == events_of(table) and events_of(table.select([True, False])) == []


def test_an_empty_label_is_never_guessed(read):
    text = "filename,label\na,dog\nb,\n"
    with pytest.raises(InputError, match="line 3: the label is empty"):
        read(text)
    assert read(text, blank_labels="negative").annotated.tolist() == [True, True]
    assert read(text, blank_labels="unlabelled").annotated.tolist() == [True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header with a 'filename' column"),
        ("filename,colour\na,red", "needs a 'label' column; it has 'filename', 'colour'"),
        ("filename,label\n", "no rows"),
        ("filename,label,Label\na,b,c", "two columns"),
        ("filename,label\na,dog,cat", "line 2: there are more cells than titles"),
        ('filename,label,note\na,dog,"loud\nb,cat,\n', "line 2: a quote is opened"),
        ("filename,label\na,dog\nb,Dog", "line 3: 'Dog' is spelled 'dog' on line 2"),
        ("filename,label\na,dog\x1b[0m", "control character"),
        ("filename,label,fold\na,dog,1\na,cat,2", "line 3: the file has fold '2' here"),
        ("filename,onset,label\na,1,dog", "need 'onset' and 'offset'"),
        ("filename,start_ms,end_ms,label\na,1,2,dog", "both in seconds"),
        ("filename,onset,offset,label\na,2,1,dog", "line 2: the event ends at 1 s, before"),
        ("filename,onset,offset,label\na,-1,nan,dog", "'-1' is not a time"),
        ("filename,onset,offset,label\na,1,2,", "times but no label"),
        ("filename;onset;offset;label\na;0.5;1,234;dog", "'1,234' is ambiguous"),
    ],
)
def test_a_bad_sheet_is_refused_with_its_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_other_encodings_are_refused(read):
    with pytest.raises(InputError, match="not UTF-8"):
        read("filename,label\na,Möwe", encoding="cp1252")


def test_names_find_their_recordings(read, tmp_path):
    folder = tmp_path / "audio"
    for name in ("north/x.wav", "south/x.wav", "north/Cafe\u0301.WAV", "y.flac"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    for written, meant in {
        "audio/north/x.wav": "north/x.wav",
        ".\\south\\x.wav": "south/x.wav",
        "D:\\old\\south\\x.wav": "south/x.wav",
        "caf\xe9.wav": "north/Cafe\u0301.WAV",
        "y": "y.flac",
        "y.wav": "y.flac",
    }.items():
        assert read(f"file,label\n{written},dog", folder).filenames == [meant]
    for written, message in {"x.wav": "may be 'north/x.wav' or", "west/y.flac": "is not in"}.items():
        with pytest.raises(InputError, match=f"line 2: .*{message}"):
            read(f"file,label\n{written},dog", folder)


def test_another_folders_namesake_lends_no_label(read, tmp_path):
    (tmp_path / "1.wav").touch()
    assert len(read("file,label\n1.wav,dog\n/data/train/1.wav,cat", tmp_path)) == 1
    with pytest.raises(InputError, match=r"line 4: '/data/test/1\.wav' and '/data/train/1\.wav' differ"):
        read("file,label\n1.wav,dog\n/data/train/1.wav,dog\n/data/test/1.wav,cat", tmp_path)


def test_a_missing_fold_names_the_others(read):
    with pytest.raises(InputError, match="has folds 1, 2"):
        read("file,label,fold\na,x,1\nb,y,2").fold_mask(4)


def test_the_table_says_whether_its_groups_were_asked_for(read):
    text = "file,label,site\na,x,pond\nb,y,hill"
    guessed = read(text)
    assert guessed.groups_are_guessed and join_tables([guessed.select([0]), guessed]).groups_are_guessed
    for options in ({"group_by": "site"}, {"columns": {"group": "site"}}, {"group_by": "(.)"}):
        asked = read(text, **options)
        assert not asked.groups_are_guessed and not join_tables([guessed, asked]).groups_are_guessed


def test_real_sheets(real_data):
    esc10 = read_labels(real_data / "esc10/meta.csv", real_data / "esc10/audio")
    assert esc10.single_label and esc10.select(esc10.fold_mask(4)).targets.sum(axis=0).tolist() == [8] * 10
    birdsong = read_labels(real_data / "birdsong/events.tsv")
    assert (len(birdsong), len(birdsong.classes), len(birdsong.events.clip)) == (59, 9, 1446)


def test_soundscapes_repeat_and_sound_where_their_labels_say(tmp_path):
    sheets = [write_soundscapes(tmp_path / name, 8, seconds=2, sample_rate=8000) for name in "ab"]
    assert sheets[0].read_text() == sheets[1].read_text()
    table = read_labels(sheets[0], tmp_path / "a/audio")
    assert table.classes == list(CLASSES) and table.fold_mask(1).sum() == 2
    for clip, filename in enumerate(table.filenames):
        wave = load_audio(tmp_path / "a/audio" / filename, 8000)
        np.testing.assert_array_equal(wave, load_audio(tmp_path / "b/audio" / filename, 8000))
        active = np.zeros(len(wave), bool)
        for _, onset, offset, _ in events_of(table.select([clip])):
            active[round(onset * 8000) : round(offset * 8000)] = True
        assert wave[active].std() > 1.4 * wave[~active].std()
