import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from dcasefast import InputError
from dcasefast.data.labels import read_labels
from dcasefast.metrics import evaluate
from tests.support.clip_tables import events_of

pytestmark = pytest.mark.usefixtures("folder")
SYLLABLES = [(0, 5e-05, ""), (5e-05, 0.8, "ä"), (0.8, 1, " "), (1, 2, 'b ""loud""')]
EVENTS = [("a", 5e-05, 0.8, "ä"), ("a", 1, 2, 'b "loud"')]


def textgrid(short=False, start=0, **tiers):
    """As Praat saves it. The short form has the values alone."""
    lines = [f"xmin = {start}", "xmax = 2", "tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for number, (name, entries) in enumerate(tiers.items(), 1):
        kind, part, fields = "IntervalTier", "intervals", ("xmin", "xmax", "text")
        if len(entries[0]) == 2:
            kind, part, fields = "TextTier", "points", ("number", "mark")
        lines += [f"item [{number}]:", f'class = "{kind}"', f'name = "{name}"', f"xmin = {start}", "xmax = 2"]
        lines.append(f"{part}: size = {len(entries)}")
        for index, (*times, text) in enumerate(entries, 1):
            lines.append(f"{part} [{index}]:")
            lines += (
                f"{field} = {value}" for field, value in zip(fields, [*times, f'"{text}"'], strict=True)
            )
    if short:
        lines = [line.removeprefix("tiers? ").split(" = ")[-1] for line in lines if not line.endswith(":")]
    return 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n' + "\n".join(lines) + "\n"


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_textgrids_in_each_form(write, short, encoding):
    text = textgrid(short, syllables=SYLLABLES, unused=[(0, 2, "")])
    write({"a.TextGrid": text.replace("\n", "\r\n").rstrip()}, encoding)
    assert events_of(read_labels("a.TextGrid")) == EVENTS


def test_textgrids_beside_their_recordings_outrank_the_folders(write):
    write({"bird1/a.wav": "", "bird1/a.TextGrid": textgrid(song=[(0, 1, "x"), (1, 2, "")])})
    write({"bird2/a.wav": "", "bird2/a.TextGrid": textgrid(song=[(0, 2, "")])})
    table = read_labels(".", ".")
    assert events_of(table) == [("bird1/a.wav", 0, 1, "x")] and table.annotated.tolist() == [True, True]
    assert evaluate(".", ".").metrics["event_f1_macro"] == 1


def test_one_of_several_tiers_is_never_guessed(write):
    write({"a.TextGrid": textgrid(syllables=SYLLABLES, clicks=[(1.5, '5"" click')])})
    with pytest.raises(InputError, match="has the tiers 'syllables', 'clicks'"):
        read_labels("a.TextGrid")
    assert events_of(read_labels("a.TextGrid", columns={"label": "Clicks"})) == [("a", 1.5, 1.5, '5" click')]
    assert len(events_of(read_labels("a.TextGrid", columns={"label": "all"}))) == 3
    with pytest.raises(InputError, match="has no tier 'words'"):
        read_labels("a.TextGrid", columns={"label": "words"})


@pytest.mark.parametrize("short", [False, True])
def test_a_textgrid_that_is_cut_off_or_shifted_is_refused(write, short):
    lines = textgrid(short, unused=[(0, 2, "")], syllables=SYLLABLES).splitlines(keepends=True)
    for kept in range(len(lines)):
        write({"a.TextGrid": "".join(lines[:kept])})
        with pytest.raises(InputError, match=r"cut off|not a TextGrid"):
            read_labels("a.TextGrid")
    for start in (-1, 1):
        write({"a.TextGrid": textgrid(short, start, song=[(start, 2, "x")])})
        with pytest.raises(InputError, match="does not start at 0 s"):
            read_labels("a.TextGrid")


def save_workbook(name, merged=(), **worksheets):
    book = openpyxl.Workbook()
    for title, rows in worksheets.items():
        worksheet = book.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    for cells in merged:
        worksheet.merge_cells(cells)
    book.save(name)


def test_a_workbook_as_people_lay_it_out(write):
    rows = [
        ["Survey"],
        [],
        [None, "File", "Start (s)", "End (s)", "Species", "Fold", "Notes"],
        [None, 12, 0.1, "1,5", "Möwe", 1, 'two\nlines\t"quoted"'],
        [None, None, datetime.time(0, 1, 2, 500000), datetime.timedelta(hours=25, seconds=1), 7, None],
    ]
    save_workbook("a.xlsx", ["B4:B5"], about=[["Recorded in May"]], labels=rows)
    write(["~$a.xlsx"])
    table = read_labels(".")
    assert events_of(table) == [("12", 0.1, 1.5, "Möwe"), ("12", 62.5, 90001, "7")]
    assert table.folds.tolist() == ["1"]
    save_workbook("a.xlsx", labels=[*rows[:4], [None, "b", 1, 2, "#N/A"]])
    with pytest.raises(InputError, match="line 5: the label '#N/A' is a spreadsheet's error"):
        read_labels("a.xlsx")


def test_one_of_several_worksheets_is_never_guessed():
    header = ["file", "label"]
    save_workbook("a.xlsx", May=[header, ["a", "owl\nwren"]], June=[header, ["b", "frog"]])
    with pytest.raises(InputError, match="a table on each of the worksheets 'May', 'June'"):
        read_labels("a.xlsx")
    assert read_labels("a.xlsx", worksheet="may").classes == ["owl", "wren"]
    with pytest.raises(InputError, match="has no worksheet 'July'"):
        read_labels("a.xlsx", worksheet="July")


def test_minutes_that_a_spreadsheet_took_for_hours_are_refused():
    save_workbook(
        "a.xlsx", a=[["start", "end", "label"], [datetime.time(1, 30), datetime.time(1, 45), "owl"]]
    )
    with pytest.raises(InputError, match="01:45:00 may not be what was meant"):
        read_labels("a.xlsx")


def test_an_opendocument_workbook():
    text = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    number = '<table:table-cell office:value-type="float" office:value="{}"/>'
    rows = (
        "".join(map(text.format, ["onset", "offset", "label"])),
        number.format(0.5) + number.format(2) + text.format("owl"),
    )
    content = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile("a.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f'<table:table table:name="a">{content}</table:table>')
    assert events_of(read_labels("a.ods")) == [("a", 0.5, 2, "owl")]
    Path("a.ods").write_bytes(Path("a.ods").read_bytes()[:-40])
    with pytest.raises(InputError, match="cannot be opened as a workbook"):
        read_labels("a.ods")
