"""Which detections the review page shows, its files, and a review in a real browser."""

import csv
import html
import re
import shutil
import time
import tracemalloc

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast import InputError, InputWarning
from dcasefast._core.tables import path_cell, text_cell, write_table
from dcasefast.data.labels import read_labels
from dcasefast.reporting.picking import TITLES, Candidates
from tests.support import browser
from tests.support.command_line import run_command
from tests.support.tiny_runs import save_random_run, swelling_noise, thin_models
from tests.support.tones import RATE

ODD_CLASSES = ["</script><img src=x onerror=document.title=1>", '=say "a, b" & {{ 7*7 }}', "ウグイス" * 40]
ODD_FILES = ['<b>it\'s "1", too.wav', "=録音 &amp;\t$2$.wav", "x" * 200 + ".wav"]


def write_found(folder, rows, seconds=2):
    """A table of detections, beside the recordings that it names."""
    (folder / "audio").mkdir(exist_ok=True)
    for name in {row[0] for row in rows}:
        soundfile.write(folder / "audio" / name, swelling_noise(seconds * RATE), RATE)
    cells = ((path_cell(name), a, b, text_cell(label), score) for name, a, b, label, score in rows)
    write_table(folder / "found" / "events.tsv", [TITLES, *cells], "\t")
    return folder / "found"


def shown(page):
    return list(csv.reader(map(html.unescape, re.findall('data-row="(.*?)"', page.read_text()))))


def test_the_best_or_a_spread_of_each_class_in_flat_memory(tmp_path):
    peaks = []
    for count in (1000, 10_000):
        scores = np.random.default_rng(0).permutation(count) / count
        rows = [("a.wav", at, at + 1, "owl", score) for at, score in enumerate(scores.tolist())]
        table = write_found(tmp_path, [*rows, ("a.wav", 0, 1, "wren", 0.5)]) / "events.tsv"
        tracemalloc.start()
        spread = Candidates(table, "spread", 20).picked(20, [])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(spread["wren"]) == 1
        np.testing.assert_allclose(
            [one.score for one in spread["owl"]], np.linspace(0.975, 0.025, 20), atol=0.1
        )
    assert peaks[1] < 1.3 * peaks[0]
    best = Candidates(table, "best", 3).picked(3, ["wren"])
    assert list(best) == ["owl"] and [one.score for one in best["owl"]] == [0.9999, 0.9998, 0.9997]


def test_from_predicts_folder_and_never_over_another_file(tmp_path, monkeypatch):
    thin_models(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "audio").mkdir()
    soundfile.write("audio/a.wav", swelling_noise(2 * RATE), RATE)
    model = dcasefast.load_model(save_random_run(tmp_path / "run"), device="cpu")
    model.predict_to("audio", "found", threshold=0.01)
    page = tmp_path / "found/review.html"
    assert run_command("review", "found", "--classes", "a,c", "--per-class", 1) == 0
    assert [row[3] for row in shown(page)] == ["a", "c"]
    assert "--overwrite" in run_command("review", "found")
    assert "never replaced" in run_command("review", "found", "--out", "found/events.tsv", "--overwrite")
    dcasefast.report("run", out="report.html")
    assert "never replaced" in run_command("review", "found", "--out", "report.html", "--overwrite")
    assert "has no class 'd'" in run_command("review", "found", "--classes", "d", "--overwrite")
    before = page.read_bytes()
    shutil.move("audio", "moved")
    assert "no longer there; name the folder of recordings with --audio" in run_command(
        "review", "found", "--overwrite"
    )
    assert "a.wav" in run_command("review", "found", "--overwrite", "--audio", "run")
    assert page.read_bytes() == before
    assert len(shown(dcasefast.review("found", audio="moved", overwrite=True))) == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("filename\tonset\toffset\tevent_label\n", "has no column 'score'"),
        ("filename;onset;offset;event_label;score\n", "tab-separated"),
        ("\t".join(TITLES) + "\n\n", "has no detection to review"),
        ("\t".join(TITLES) + "\na.wav\t0,5\t1\towl\t0.9\n", "line 2: needs a file"),
        ("\t".join(TITLES) + "\na.wav\t0\t1\towl\t\n", "line 2: needs a file"),
        ("\t".join(TITLES) + "".join(f"\na.wav\t0\t1\t{name}\t0.9" for name in range(2001)), "up to 2000"),
    ],
    ids=range(6),
)
def test_a_table_that_cannot_be_shown_is_refused(tmp_path, text, cause):
    (tmp_path / "events.tsv").write_text(text)
    with pytest.raises(InputError, match=cause):
        dcasefast.review(tmp_path, audio=tmp_path)
    assert not (tmp_path / "review.html").exists()


def test_a_verdict_covers_only_what_was_heard(tmp_path):
    rows = [("a.wav", 1, 14, "owl", 0.9), ("a.wav", 14.5, 15, "owl", 0.8), ("a.wav", 15.2, 16, "owl", 0.7)]
    with pytest.warns(InputWarning, match="1 of 3 detections cannot be shown"):
        page = dcasefast.review(write_found(tmp_path, rows, 15), audio=tmp_path / "audio")
    assert [row[1:3] for row in shown(page)] == [["1.000", "10.500"], ["14.500", "15.000"]]


def test_in_a_browser(tmp_path):
    keys = pytest.importorskip("selenium.webdriver").Keys
    rows = [
        (name, 0.5, 1, label, 0.9 - place / 10)
        for label in ODD_CLASSES
        for place, name in enumerate(ODD_FILES)
    ]
    page = dcasefast.review(write_found(tmp_path, rows), audio=tmp_path / "audio")
    saved = tmp_path / "verdicts.csv"
    with browser.chromium() as session:

        def texts(selector):
            return [
                found.get_property("textContent") for found in session.find_elements("css selector", selector)
            ]

        def press(*pressed):
            # A dialog that has closed may keep the focus until the next frame, and cannot be typed into.
            is_closing = "!dialog.open && dialog.contains(document.activeElement)"
            for one in pressed:
                session.execute_script(f"while ({is_closing}) await new Promise(requestAnimationFrame);")
                session.switch_to.active_element.send_keys(one)

        session.execute_cdp_cmd(
            "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
        )
        session.get(page.as_uri())
        assert texts("h2") == ODD_CLASSES and texts(".file") == 3 * ODD_FILES
        assert session.execute_script("return document.compatMode") == "CSS1Compat"
        press("a", "r", "n", '=new "one", <b>rare' + keys.ENTER, "n", "a" + keys.ESCAPE, keys.ALT + "r")
        press(keys.RIGHT, "r", "u", "A", "n", ODD_CLASSES[0].upper() + keys.ENTER)
        verdicts = [
            "accepted",
            "rejected",
            '→ =new "one", <b>rare',
            "",
            "accepted",
            f"→ {ODD_CLASSES[0]}",
            "",
            "",
            "",
        ]
        assert texts("h3 output") == verdicts
        played = "while (!(audio.currentTime > 0 || audio.error)) await new Promise(requestAnimationFrame);"
        assert session.execute_script(f"{played} return audio.error ?? audio.duration") == pytest.approx(
            2, abs=0.2
        )
        session.refresh()
        assert texts("h3 output") == verdicts and texts("[aria-current] .file") == ODD_FILES[:1]
        for width in (360, 1280):
            browser.set_width(session, width)
            assert session.execute_script("return document.documentElement.scrollWidth") <= width
        assert (
            session.execute_script("return document.querySelector('[aria-current] img').naturalHeight") == 64
        )

        # Another page of the same detections saves the earlier verdicts too.
        session.get(
            dcasefast.review(page.parent, audio=tmp_path / "audio", per_class=1, overwrite=True).as_uri()
        )
        press("s")
        for _ in range(200):
            time.sleep(0 if saved.exists() else 0.05)
        assert session.title == "found \N{MIDDLE DOT} dcasefast review" and session.get_log("browser") == []

    table = read_labels(saved, tmp_path / "audio")
    accepted, rejected = (
        {(table.filenames[clip], table.classes[label]) for clip, _, _, label in zip(*own, strict=True)}
        for own in (table.accepted, table.rejected)
    )
    (first, second, _), (one, two, three) = ODD_CLASSES, ODD_FILES
    assert accepted == {(one, first), (three, '=new "one", <b>rare'), (two, second), (three, first)}
    assert rejected == {(two, first), (three, first), (three, second)}
    assert not any(cell.startswith("=") for row in csv.reader(saved.read_text().splitlines()) for cell in row)
