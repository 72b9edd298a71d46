"""The report's counts, its files, and the page itself in a real browser."""

import base64
import html
import io
import json
import re
import shutil
import warnings
from unittest import mock

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dcasefast
from dcasefast import InputError, InputWarning, metrics
from dcasefast._core.tables import write_table
from dcasefast.cli import main
from dcasefast.data.clips import ClipTable, Events
from dcasefast.features import LogMelSettings
from dcasefast.inference.scores import RecordingScores
from dcasefast.reporting import charts
from dcasefast.reporting.excerpts import make_excerpt
from dcasefast.reporting.findings import Findings
from dcasefast.reporting.mistakes import MISTIMED, NOTHING, compare_events
from dcasefast.reporting.page import Checked, write_page
from tests.support import browser
from tests.support import dcase_layouts as layouts
from tests.support.tiny_runs import save_random_run, swelling_noise, thin_models
from tests.support.tones import QUICK, QUICK_FLAGS, RATE, write_tones

pytestmark = pytest.mark.reports
ODD_CLASSES = [
    "<img src=x onerror=document.title=1>",
    'say "$x^{$" & {{ 7*7 }}',
    "ウグイス",
    "עורב",
    "W" * 150,
]
ODD_FILES = ['<b>it\'s "1".wav', "録音 &amp; $2$.wav", "x" * 200 + ".wav"]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    thin_models(monkeypatch)
    monkeypatch.setattr("dcasefast.training.trainer.draw_curves", lambda *_: None)


def command(*words):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(list(map(str, words)))


def cells(page, table):
    rows = re.search(f'<table id="{table}">(.*?)</table>', page.read_text(), re.DOTALL)[1].split("<tr>")[1:]
    return [
        [html.unescape(re.sub("<.*?>", "", cell)).strip() for cell in re.split("<t[hd](?: [^>]*)?>", row)[1:]]
        for row in rows
    ]


def unpack(url):
    return io.BytesIO(base64.b64decode(url.partition(",")[2]))


def findings_of(tmp_path, targets, clip_scores, examples=12, **fields):
    """For clips of a second with these labels and scores, all of which are one recording under many names."""
    classes = [f"class {index}" for index in range(targets.shape[1])]
    predictor = dcasefast.load_model(
        save_random_run(tmp_path / "run", classes=classes, **fields), device="cpu"
    )
    table = ClipTable(
        [f"{row}.wav" for row in range(len(targets))], classes, targets, np.ones(len(targets), bool)
    )
    findings = Findings(predictor, table, 0.2, examples)
    for name, scores in zip(table.filenames, clip_scores, strict=True):
        findings.add(RecordingScores(scores, np.tile(scores, (8, 1)), 0.125, 1.0, filename=name))
    return findings


def test_a_classifiers_matrix_is_scikit_learns(tmp_path):
    reference = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(4, size=200), rng.dirichlet(np.ones(4), 200)
    findings = findings_of(tmp_path, np.eye(4)[labels], scores, single_label=True)
    matrix = [[findings.confusion[true, found] for found in range(4)] for true in range(4)]
    assert np.array_equal(matrix, reference.confusion_matrix(labels, scores.argmax(1)))
    assert findings.confusion.total() == 200


def test_tags_give_scikit_learns_precision_and_recall(tmp_path):
    reference = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(0)
    targets, scores = rng.random((200, 5)) < 0.3, rng.random((200, 5)) ** 2
    found = findings_of(tmp_path, targets, scores).scores
    expected = reference.precision_recall_fscore_support(targets, scores >= 0.5)
    np.testing.assert_allclose([found.precision, found.recall, found.f1, found.references], expected)


def test_the_weakest_miss_goes_with_the_strongest_false_tag(tmp_path):
    confusion = findings_of(tmp_path, np.array([[1, 1, 1, 0]]), np.array([[0.9, 0.4, 0.1, 0.8]])).confusion
    assert confusion[0, 0] == confusion[2, 3] == confusion[1, NOTHING] == 1 and confusion.total() == 3


def test_the_worst_errors_are_shown_and_other_kinds_get_their_turn(tmp_path):
    sure = [[0, score, 0] for score in (0.7, 0.99, 0.8, 0.9)]
    findings = findings_of(tmp_path, np.zeros((6, 3)), np.array([*sure, [0.6, 0, 0], [0, 0, 0.1]]), 4)
    assert [example.filename for example in findings.examples] == ["1.wav", "3.wav", "2.wav", "4.wav"]


def events_of(rows):
    onset, offset, label = np.array(rows, float).reshape(-1, 3).T
    return Events(np.zeros(len(label), int), onset, offset, label.astype(int))


def test_each_kind_of_event_error():
    true = events_of([(0, 1, 0), (2, 3, 0), (4, 5, 1), (6, 7, 1)])
    found = events_of([(0.1, 1.1, 0), (2.5, 3, 0), (2, 3, 1), (4.5, 5.5, 0), (7, 8, 1)])
    hits, mistakes = compare_events(true, found, np.full((8, 2), 0.75), 1.0, 0.2)
    assert hits.tolist() == [0]
    assert sorted((one.span, one.true, one.found, one.severity) for one in mistakes) == [
        ((2, 3), NOTHING, 1, 0.75),
        ((2, 3), 0, MISTIMED, 0.5),
        ((4, 5), 1, 0, 0.5),
        ((6, 7), 1, NOTHING, 0.25),
        ((7, 8), NOTHING, 1, 0.75),
    ]


some_events = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12), st.integers(0, 2)), max_size=15).map(
    lambda rows: events_of([(onset / 10, (onset + length) / 10, label) for onset, length, label in rows])
)


@given(some_events, some_events)
def test_every_event_counts_once(true, found):
    hits, mistakes = compare_events(true, found, np.zeros((30, 3)), 0.1, 0.2)
    assert np.array_equal(np.bincount(hits, minlength=3), metrics.event_scores(true, found, 3).hits)
    assert sorted([*hits, *(one.true for one in mistakes if one.true >= 0)]) == sorted(true.label)
    as_found = (one.true if one.found == MISTIMED else one.found for one in mistakes if one.found != NOTHING)
    assert sorted([*hits, *as_found]) == sorted(found.label)
    assert all(0 <= one.severity <= 1 for one in mistakes)


def test_an_ultrasonic_excerpt_is_cut_from_its_place_and_slowed(tmp_path):
    rate, time = 384000, np.arange(3 * 384000) / 384000
    soundfile.write(tmp_path / "bat.wav", 0.01 * np.sin(2 * np.pi * 50000 * time) * (time > 2.25), rate)
    front_end = LogMelSettings(rate, hop_length=512, fmin=10000, fmax=160000)
    excerpt = make_excerpt(tmp_path / "bat.wav", 2, 2.5, front_end)
    wave, playing_rate = soundfile.read(unpack(excerpt.sound))
    assert len(wave) / playing_rate == pytest.approx(5, abs=0.06)
    assert np.abs(np.fft.rfft(wave)).argmax() * playing_rate / len(wave) == pytest.approx(5000, abs=5)
    assert np.abs(wave[: len(wave) * 2 // 5]).max() < 0.01 < 0.3 < np.abs(wave).max() < 1
    shades = np.asarray(Image.open(unpack(excerpt.picture)))
    assert not shades[:, : shades.shape[1] * 2 // 5].any()
    ticks = {text: place for place, text in charts.frequency_ticks(front_end)}
    assert 100 * (shades[:, -20].argmax() + 0.5) / len(shades) == pytest.approx(ticks["50 kHz"], abs=1)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0 s"), (7.5, "7.5 s"), (59.9999, "1:00"), (36605.25, "10:10:05.25")]
)
def test_times_read_as_in_an_editor(seconds, text):
    assert charts.clock(seconds) == text


def test_training_writes_the_report_and_its_failure_loses_nothing(tmp_path, monkeypatch, capsys):
    audio, labels = write_tones(tmp_path)
    page = tmp_path / "run" / "report.html"
    words = (
        "train",
        audio,
        "--labels",
        labels,
        "--valid-fold",
        3,
        "--steps",
        2,
        "--out",
        page.parent,
        *QUICK_FLAGS,
    )
    with monkeypatch.context() as broken:
        broken.setattr("dcasefast.training.report.write_page", mock.Mock(side_effect=ZeroDivisionError))
        with pytest.raises(ZeroDivisionError):  # a fault of ours is not hidden
            dcasefast.train(audio, labels, page.parent, valid_fold=3, steps=2, **QUICK)
        broken.setattr("dcasefast.training.report.write_page", mock.Mock(side_effect=OSError("disk full")))
        with pytest.warns(InputWarning, match="is saved, but it has no report: disk full"):
            result = dcasefast.train(audio, labels, page.parent, valid_fold=3, steps=2, **QUICK)
    assert dcasefast.load_model(result).classes == ["high", "low", "middle"]
    command(*words, "--no-report")
    assert not page.exists()
    command(*words)
    assert f"Report: {page}" in capsys.readouterr().out
    text = page.read_text()
    assert f"<dt>Accuracy</dt><dd>{result.metrics['accuracy']:.1%}" in text and str(tmp_path) not in text
    assert "Training loss" in text and "<audio" in text and "flatter" not in text
    page.write_text("mine")
    command(*words)
    assert page.read_text() == "mine"


def test_a_cross_validation_has_one_report_with_every_folds_curves(tmp_path):
    settings = layouts.SMALL | {"steps": 1, "batch_size": 2, "crop_seconds": 0.25, "fold": "all"}
    with warnings.catch_warnings(action="error", category=InputWarning):
        result = dcasefast.train_task(
            layouts.seld(tmp_path / "data", 1), "dcase2019-task3", tmp_path / "run", **settings
        )
    text = (result.run / "report.html").read_text()
    assert all(f"fold{fold}: Training loss" in text for fold in range(1, 5)) and "4 recordings" in text
    assert all(charts.words(name) in text for name in result.metrics)


def test_on_demand(tmp_path):
    audio, labels = write_tones(tmp_path)
    run = dcasefast.train(audio, labels, tmp_path / "run", valid_fold=3, steps=2, report=False, **QUICK).run
    assert "Training loss" in dcasefast.report(run).read_text()
    (audio / "17.wav").write_bytes(b"no audio")
    command("report", run, audio, "--labels", labels, "--errors", 0, "--overwrite")
    text = (run / "report.html").read_text()
    assert "trained on 12 of them" in text and "17 recordings" in text and "17.wav" in text
    assert "data:audio" not in text
    page = dcasefast.report(run, audio, labels, tmp_path / "fold.html", fold=2)
    assert sorted(row[:2] for row in cells(page, "classes")[1:]) == [
        ["high", "2"],
        ["low", "2"],
        ["middle", "2"],
    ]

    (tmp_path / "other.csv").write_text("filename,label\n00.wav,owl\n")
    for cause, arguments, options in (
        ("exists", (), {}),
        ("is a folder", (), {"out": audio}),
        ("needs both", (audio,), {}),
        ("errors must be", (), {"errors": -1}),
        ("collar", (), {"collar": -1}),
        ("no clip is in fold 9", (audio, labels), {"fold": 9, "overwrite": True}),
        ("has the label 'owl'", (audio, tmp_path / "other.csv"), {"overwrite": True}),
    ):
        with pytest.raises(InputError, match=cause):
            dcasefast.report(run, *arguments, **options)
    assert (run / "report.html").read_text() == text


@pytest.fixture
def odd_page(tmp_path):
    """A detector with awkward names, tried on an ultrasonic, a stereo and a long recording."""
    (audio := tmp_path / "audio").mkdir()
    for name, rate, channels, seconds in zip(
        ODD_FILES, (192000, 44100, RATE), (1, 2, 1), (2, 3, 70), strict=True
    ):
        soundfile.write(audio / name, swelling_noise(channels, rate * seconds).T, rate)
    rows = [
        (name, 0.3 * row, 0.3 * row + 0.5, label)
        for name in ODD_FILES
        for row, label in enumerate(ODD_CLASSES)
    ]
    write_table(tmp_path / "events.csv", [("filename", "onset", "offset", "label"), *rows])
    run = save_random_run(tmp_path / "<i>run", head="frame", classes=ODD_CLASSES)
    return dcasefast.report(run, audio, tmp_path / "events.csv")


def test_event_figures_are_those_of_evaluate(odd_page, tmp_path):
    dcasefast.load_model(odd_page.parent).predict(tmp_path / "audio", tmp_path / "out")
    expected = metrics.evaluate(tmp_path / "events.csv", tmp_path / "out").per_class
    for name, true, found, *_, f1 in cells(odd_page, "classes")[1:]:
        assert (int(true), int(found)) == (expected["events"][name], expected["detections"][name])
        assert f1 == f"{expected['event_f1'][name]:.1%}"


@pytest.fixture
def large_page(tmp_path):
    rng = np.random.default_rng(0)
    targets = rng.random((1500, 500)) < 0.004
    findings = findings_of(tmp_path, targets, np.abs(targets * 0.8 - rng.random(targets.shape) ** 200), 2)
    soundfile.write(tmp_path / findings.examples[0].filename, swelling_noise(RATE), RATE)
    write_page(
        tmp_path / "large.html", "large", findings.predictor, {}, Checked("tags", tmp_path, findings, {})
    )
    return tmp_path / "large.html"


def test_each_class_has_its_curve_and_threshold(tmp_path, monkeypatch):
    monkeypatch.setattr("dcasefast.reporting.findings._WAITING_SCORES", 3)
    targets, scores = (
        np.array([[1, 0], [1, 1], [0, 0], [0, 0]], "f"),
        np.array([[0.9, 0], [0.3, 1], [0.6, 0], [0, 0]], "f"),
    )
    findings = findings_of(tmp_path, targets, scores, examples=0)
    write_page(tmp_path / "page.html", "run", findings.predictor, {}, Checked("", tmp_path, findings, {}))
    first = (tmp_path / "page.html").read_text().partition('id="tradeoffs"')[2].partition("</svg>")[0]
    assert "class 0" in first and "threshold 0.50" in first and 'class="own" d="M50,50h0"' in first
    assert "0.25: precision 66.7%, recall 100.0%" in first and "0.70: precision 100.0%, recall 50.0%" in first


def test_it_says_when_the_thresholds_were_tuned_on_its_clips(tmp_path):
    audio, sheet = write_tones(tmp_path)
    run = save_random_run(tmp_path / "run", classes=["high", "low"], has_background=True)
    tuned = dcasefast.tune(run, audio, sheet, tmp_path / "tuned", fold=1, device="cpu")
    for fold, is_said in ((1, True), (2, False)):
        page = dcasefast.report(tuned, audio, sheet, fold=fold, errors=0, overwrite=True, device="cpu")
        assert ("The thresholds were tuned on 6 of them" in page.read_text()) == is_said
        assert "6 recordings" in page.read_text() and "not on record" not in page.read_text()


def test_of_a_reviewed_recording_only_the_verdicts_count(tmp_path):
    audio, _ = write_tones(tmp_path)
    model = dcasefast.load_model(save_random_run(tmp_path / "run"), device="cpu")
    found = model.predict(audio).events
    rows = [(*found[0], "accepted"), (*found[-1], "rejected")]
    write_table(tmp_path / "verdicts.csv", [("filename", "onset", "offset", "label", "verdict"), *rows])
    page = dcasefast.report(tmp_path / "run", audio, tmp_path / "verdicts.csv", device="cpu")
    assert len(found) > 10 and "only the reviewed detections count" in page.read_text()
    assert np.array(cells(page, "classes"))[1:, 1:3].astype(int).sum(0).tolist() == [1, 2]


def test_many_classes_keep_the_page_small_and_a_lost_file_only_loses_its_excerpt(large_page):
    assert large_page.stat().st_size < 400_000 and large_page.read_text().count("No excerpt") == 1
    assert len(cells(large_page, "classes")) > 490 and len(cells(large_page, "confusion")) <= 26
    whole = re.search('whole"><img src="(.*?)"', large_page.read_text())[1]
    assert Image.open(unpack(whole)).size == (502, 501)


DECODE = """
const context = new OfflineAudioContext(1, 1, 44100);
const decode = async ({src}) => {
  const bytes = Uint8Array.from(atob(src.split(",")[1]), (letter) => letter.charCodeAt(0));
  const sound = await context.decodeAudioData(bytes.buffer);
  return [sound.duration, sound.getChannelData(0).reduce((peak, sample) => Math.max(peak, sample), 0)];
};
await Promise.all([...document.images].map((image) => image.decode()));
return Promise.all([...document.querySelectorAll("audio")].map(decode));
"""
PLAYED = """
const [audio, playhead] = ["audio", ".playhead"].map((name) => document.querySelector(name));
while (audio.currentTime <= 0.52 * audio.duration && !audio.error) await new Promise(requestAnimationFrame);
return [audio.error, parseFloat(playhead.style.left)];
"""


def test_in_a_browser(odd_page, large_page, tmp_path):
    alone = shutil.copy(odd_page, tmp_path / "alone.html")
    with browser.chromium() as session:
        for page, excerpts in ((large_page, 1), (alone, 12)):
            session.get(page.as_uri())
            sounds = session.execute_script(DECODE)
            assert len(sounds) == excerpts and all(
                0.9 < seconds < 10.1 and peak > 0.2 for seconds, peak in sounds
            )
            for width in (360, 1280):
                browser.set_width(session, width)
                assert session.execute_script("return document.documentElement.scrollWidth") <= width

        def texts(selector):
            return {
                found.get_property("textContent") for found in session.find_elements("css selector", selector)
            }

        assert session.title.startswith("<i>run") and texts("h1") == {"<i>run"}
        assert texts("#classes tbody th") == set(ODD_CLASSES) <= texts("#confusion th")
        assert texts(".file") == set(ODD_FILES)
        session.find_element("css selector", ".spectrogram").click()
        error, playhead = session.execute_script(PLAYED)
        assert error is None and playhead > 45
        assert session.get_log("browser") == []
        events = (json.loads(entry["message"])["message"] for entry in session.get_log("performance"))
        urls = {
            one["params"]["request"]["url"] for one in events if one["method"] == "Network.requestWillBeSent"
        }
        assert {url for url in urls if not url.startswith("data:")} == {large_page.as_uri(), alone.as_uri()}
