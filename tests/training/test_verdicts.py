"""Reviewed detections: what they say is learnt and counted, and the rest of their recordings is not."""

import dataclasses
import warnings

import numpy as np
import pytest
import soundfile
import torch

import dcasefast
from dcasefast import InputError, InputWarning, Recipe, metrics
from dcasefast.data.clips import Events
from dcasefast.data.labels import read_labels
from dcasefast.data.labels.for_model import read_for_model
from dcasefast.metrics.verdicts import are_detected, table_scores
from dcasefast.models import Outputs
from dcasefast.training.batches import banks
from dcasefast.training.losses import Examples, event_and_tag_loss, event_loss
from dcasefast.training.plan import make_plan
from dcasefast.training.setup import prepare, seeded_model
from dcasefast.training.sources import read_training_data
from dcasefast.training.stores import fill_stores
from dcasefast.training.threshold_search import spare_tenth
from dcasefast.training.verdicts import ignoring_unknown, split_unknown
from tests.support.command_line import run_command
from tests.support.pips import pips, write_pips
from tests.support.tiny_runs import thin_models
from tests.support.tones import QUICK, QUICK_FLAGS, RATE, write_tones

HEADER = "filename,onset,offset,event_label,score,verdict,corrected_label\n"
VERDICTS = HEADER + (
    "new/a.wav,0.5,0.7,high,0.9,accepted,\n"
    "new/a.wav,1.5,1.7,high,0.8,renamed,low\n"
    "new/b.wav,2.0,2.3,low,0.6,rejected,\n"
    "new/b.wav,3.0,3.2,low,0.5,,\n"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Labelled clips, and two longer recordings with many more tones than verdicts."""
    monkeypatch.chdir(tmp_path)
    thin_models(monkeypatch)
    monkeypatch.setattr("dcasefast.training.trainer.draw_curves", lambda *_: None)
    write_pips(tmp_path)
    (tmp_path / "audio/new").mkdir()
    events = [(0.5, 0.7, "high"), (1.0, 1.2, "high"), (1.5, 1.7, "low"), (3.0, 3.2, "low")]
    for seed, name in enumerate("ab"):
        soundfile.write(f"audio/new/{name}.wav", pips(4, events, 100 + seed), RATE)
    write("verdicts.csv", VERDICTS)


def write(name, text):
    with open(name, "w", encoding="utf-8") as file:
        file.write(text)
    return name


def rows(table, events):
    return sorted((table.filenames[a], b, c, table.classes[d]) for a, b, c, d in zip(*events, strict=True))


def events_of(*listed):
    return Events(*map(np.array, zip(*listed, strict=True)))


def test_a_sheet_gives_positives_and_negatives_and_annotates_nothing():
    table = read_labels("verdicts.csv", "audio")
    assert rows(table, table.accepted) == [("new/a.wav", 0.5, 0.7, "high"), ("new/a.wav", 1.5, 1.7, "low")]
    assert rows(table, table.rejected) == [("new/a.wav", 1.5, 1.7, "high"), ("new/b.wav", 2.0, 2.3, "low")]
    assert table.reviewed.all() and not table.annotated.any()
    report = dcasefast.check("audio", ["events.csv", "verdicts.csv"])
    assert (report.reviewed, report.labelled, report.errors) == (2, 9, [])
    assert "not annotated" not in {problem.kind for problem in report.warnings}


@pytest.mark.parametrize(
    "text",
    [
        "Start (s),End (s),Common name,Confidence,File,Correct\n0,3,Wren,0.9,a.wav,y\n3,6,Owl,0.3,a.wav,n\n",
        "Selection\tView\tBegin Time (s)\tEnd Time (s)\tCommon Name\tConfidence\tBegin Path\tValidated\n"
        "1\tWaveform 1\t0\t3\tWren\t0.9\t/x/a.wav\t\n1\tSpectrogram 1\t0\t3\tWren\t0.9\t/x/a.wav\t1\n"
        "2\tWaveform 1\t3\t6\tOwl\t0.3\t/x/a.wav\t\n2\tSpectrogram 1\t3\t6\tOwl\t0.3\t/x/a.wav\t0\n",
        "file;start;end;label;verdict\na.wav;0;3,0;Wren;Accepted\n\na.wav;3;6;Owl;Rejected\na.wav;6;9;Tit;?\n",
    ],
)
def test_other_tools_sheets_mean_the_same(text):
    table = read_labels(write("other.txt", text), "audio/new")
    assert rows(table, table.events) == [("a.wav", 0, 3, "Wren")]
    assert rows(table, table.rejected) == [("a.wav", 3, 6, "Owl")] and not table.annotated.any()


def test_a_reviewed_table_without_rows_is_no_negative(tmp_path):
    (tmp_path / "tables").mkdir()
    header = "Selection\tBegin Time (s)\tEnd Time (s)\tCommon Name\tConfidence\tCorrect\n"
    write("tables/a.BirdNET.selection.table.txt", header + "1\t0\t3\tWren\t0.9\tyes\n")
    write("tables/b.BirdNET.selection.table.txt", header)
    assert not read_labels("tables", "audio/new").annotated.any()


@pytest.mark.filterwarnings("ignore:.*a reviewer rejected")
def test_peoples_own_checked_labels_cover_their_recordings():
    own = write("own.csv", "file,start,end,label,verified\na,1,2,owl,yes\nb,1,2,owl,no\n")
    assert read_labels(own).annotated.all() and read_labels(own).rejected is None
    assert read_labels(own, unreviewed="unlabelled").reviewed.all()
    whole = write("whole.csv", HEADER + "a,1,2,owl,0.9,renamed,wren\n")
    table = read_labels(whole, unreviewed="negative")
    assert table.annotated.all() and rows(table, table.events) == [("a", 1, 2, "wren")]
    with pytest.raises(InputError, match="line 2: the row is renamed, but has no name"):
        read_labels(write("bad.csv", HEADER + "a,1,2,owl,0.9,renamed,\n"))


def test_verdicts_leave_the_validation_fold_and_labelled_recordings_as_they_are(tmp_path):
    more = write("more.csv", VERDICTS + "0.wav,0.1,0.2,high,0.9,rejected,\nnew/b.wav,0,1,car,0.9,rejected,\n")
    before = read_training_data(tmp_path / "audio", "events.csv", valid_fold=1, unlisted="unlabelled")
    with pytest.warns(InputWarning, match="1 reviewed recordings, such as 0.wav, also have labels"):
        data = read_training_data(tmp_path / "audio", ["events.csv", "verdicts.csv", more], valid_fold=1)
    assert data.description()["validation"] == before.description()["validation"]
    table = data.training
    assert table.classes == ["high", "low"] and table.reviewed.tolist() == [False] * 6 + [True] * 2
    assert len(table.accepted.clip) == len(table.rejected.clip) == 2
    changed = write("changed.csv", HEADER + "new/a.wav,0.5,0.7,high,0.9,rejected,\n")
    with pytest.raises(InputError, match="both accepted and rejected"):
        read_training_data(tmp_path / "audio", ["events.csv", "verdicts.csv", changed])


def test_verdicts_decide_no_timing_and_are_never_held_out_for_tuning(tmp_path):
    windows = "".join(f"new/{'ab'[at % 2]}.wav,{at / 100},3,high,0.9,accepted,\n" for at in range(60))
    data = read_training_data(tmp_path / "audio", ["events.csv", write("windows.csv", HEADER + windows)])
    assert make_plan(Recipe(), data).collar == 0.02
    assert not spare_tenth(data.training)[data.training.reviewed].any()


def test_verdicts_from_a_held_out_site_are_not_trained_on(tmp_path):
    own = "file,start,end,label,fold\nnew/b.wav,1,1.2,high,1\n0.wav,0.1,0.2,high,2\n1.wav,0.1,0.2,low,2\n"
    sheets = [write("own.csv", own), write("a.csv", VERDICTS.partition("new/b")[0])]
    with pytest.warns(InputWarning, match="such as new/a.wav, belong with held-out clips"):
        data = read_training_data(tmp_path / "audio", sheets, valid_fold=1)
    assert data.training.filenames == ["0.wav", "1.wav"]


def test_a_class_that_is_nowhere_absent_is_refused(tmp_path):
    sheet = write("yes.csv", HEADER + "new/a.wav,0.5,0.7,high,0.9,accepted,\n")
    with pytest.raises(InputError, match="no rejected 'high'"):
        read_training_data(tmp_path / "audio", sheet)


def batches_of(tmp_path, labels, steps=12, **settings):
    data = read_training_data(tmp_path / "audio", labels)
    plan = make_plan(Recipe(**{name: QUICK[name] for name in QUICK if name != "device"} | settings), data)
    data, stores = fill_stores(data, plan, tmp_path / "features")
    model = seeded_model(plan, plan.objective, len(data.training.classes))
    source = prepare(model, plan, data, stores, torch.device("cpu"))[1]._batches
    for step in range(steps):
        source.prepare(step)
        yield source.make()


@pytest.mark.parametrize(
    "settings",
    [
        {"mixup": 0},
        {"mixup": 1, "mixup_share": 1, "mixup_on": "features"},
        {"mixup": 1, "mixup_share": 1, "mixup_on": "waveforms"},
        {"mixup": 1, "mixup_on": "powers", "time_stretch": 0.3, "background_share": 0.5, "mel_shift": 0.1},
    ],
)
def test_the_truth_lies_within_the_targets_range_under_any_augmentation(tmp_path, monkeypatch, settings):
    """The same crops are made twice: from the verdicts, and from all that the recordings really hold."""
    fixed = {"target_gap_seconds": 0, "batch_size": 16, **settings}
    masked = list(batches_of(tmp_path, ["events.csv", "verdicts.csv"], **fixed))
    real = banks._with_targets

    def with_truth(bank, table, *others):
        hidden = events_of((9, 0.7, 1.5, 0), (9, 0.3, 0.9, 1), (10, 1.8, 2.6, 0), (10, 2.3, 3.2, 1))
        truth = dataclasses.replace(table, events=Events.join([table.events, hidden]), rejected=None)
        return real(bank, truth, *others)

    monkeypatch.setattr(banks, "_with_targets", with_truth)
    truths = list(batches_of(tmp_path, ["events.csv", "verdicts.csv"], **fixed))
    least, unknown = split_unknown(torch.cat([batch.frame_targets for batch in masked]), 2)
    truth = torch.cat([batch.frame_targets for batch in truths])
    assert torch.equal(masked[0].inputs, truths[0].inputs)
    assert (least <= truth + 1e-6).all() and (truth <= least + unknown + 1e-6).all()
    assert (truth > least).any() and (unknown == 0).float().mean() > 0.5
    # Every crop has something to learn from, however little of its recording was reviewed.
    assert (unknown < 1).flatten(1).any(1).float().mean() > 0.9


@pytest.mark.parametrize("loss", [event_loss, event_and_tag_loss])
def test_what_is_unknown_adds_nothing_to_the_loss(loss):
    # Present, absent, unknown, and a quarter of an unknown sound mixed with silence, twice.
    targets = torch.tensor([[1, 0], [0, 0], [0, 1], [0, 0.25], [0, 0.25]])[None]
    scores = torch.tensor([0.3, 0.3, 0.9, 0.2, 0.9])
    logits, of_clip = scores.logit().view(1, 5, 1).requires_grad_(), torch.ones(1, 1, requires_grad=True)
    value = ignoring_unknown(loss)(Outputs(of_clip, logits), Examples(None, targets[:, 2], targets))
    value.backward()
    expected = -np.log([0.3, 0.7, 0.9**0.25 * 0.1**0.75]).sum() / 5
    assert value.item() == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(5 * logits.grad.flatten(), torch.tensor([-0.7, 0.3, 0, 0, 0.65]))
    assert not logits.grad[0, 2:4].any() and (of_clip.grad is None or not of_clip.grad.any())


def test_only_detections_on_reviewed_stretches_count():
    stretches = events_of(
        (0, 3.0, 6.0, 0), (0, 6.0, 9.0, 0), (0, 3.0, 6.0, 1), (1, 3.0, 6.0, 0), (1, 7, 7, 0)
    )
    found = events_of((0, 4.0, 6.2, 0), (1, 0.0, 9.0, 0))
    assert are_detected(stretches, found, 2).tolist() == [True, False, False, True, True]
    table = read_labels("verdicts.csv")
    found = events_of((0, 0.55, 0.6, 0), (0, 1.0, 1.2, 0), (0, 1.5, 1.7, 0), (1, 3.0, 3.2, 1))
    scores = table_scores(table, found)
    assert [own.tolist() for own in (scores.hits, scores.references, scores.detections)] == [
        [1, 0],
        [1, 1],
        [2, 0],
    ]
    listed = "".join(f"{name},{a},{b},{label}\n" for name, a, b, label in rows(table, found))
    report = metrics.evaluate(
        "verdicts.csv", write("found.csv", f"file,onset,offset,label\n{listed}a/b.wav,0,1,car\n")
    )
    assert report.per_class["verdict_precision"]["high"] == 0.5
    assert report.metrics["verdict_f1_micro"] == 0.5


def test_training_goes_on_from_a_run_with_or_without_its_labels():
    first = dcasefast.train(
        "audio", "events.csv", "first", valid_fold=1, steps=2, unlisted="unlabelled", **QUICK
    )
    quick = {"init": first, "steps": 2, "batch_size": 6, "device": "cpu"}
    both = dcasefast.train("audio", ["events.csv", "verdicts.csv"], "both", valid_fold=1, **quick)
    assert both.record["data"]["training"]["clips"] == 8 and both.metrics.keys() == first.metrics.keys()
    tags = write("tags.csv", "file,label\n0.wav,high\n1.wav,low\n2.wav,low\n")
    dcasefast.train("audio", [tags, "verdicts.csv"], "tagged", steps=2, **QUICK)
    folds = (
        VERDICTS.replace("\n", ",2\n").replace(",2\n", ",fold\n", 1) + "0.wav,0.1,0.2,low,0.9,accepted,,1\n"
    )
    with pytest.warns(InputWarning, match="has reviewed detections only"):
        alone = dcasefast.train("audio", write("folds.csv", folds), "alone", valid_fold=1, **quick)
    assert list(alone.metrics) == ["verdict_f1"]
    assert read_labels("alone/validation.tsv").reviewed.tolist() == [True]


def test_some_classes_keep_the_other_recordings_as_background(tmp_path):
    audio, sheet = write_tones(tmp_path / "tones")
    flags = ("--labels", sheet, "--valid-fold", 1, "--steps", 2, *QUICK_FLAGS)
    assert "has no class 'hihg'; it has high" in run_command(
        "train", audio, *flags, "--out", "x", "--classes", "hihg"
    )
    assert run_command("train", audio, *flags, "--out", "run", "--classes", "High,low") == 0
    model = dcasefast.load_model("run", device="cpu")
    assert model.classes == ["high", "low"] and not model.runs[0].single_label
    table = read_for_model(sheet, audio, model.classes, model.has_background, fold=1)
    assert table.targets.sum(1).tolist() == [1, 1, 0, 1, 1, 0]
    with pytest.raises(InputError, match="has the label 'middle'"):
        read_for_model(sheet, audio, model.classes)

    # The best score for "high" is on a recording of the class that is left out.
    scores = "".join(f"{row:02d}.wav,{(0.8, 0.1, 0.9)[row % 3]},{row % 3 == 1:d}\n" for row in range(6))
    report = metrics.evaluate(
        sheet, write("scores.csv", f"filename,high,low\n{scores}"), fold=1, classes="high,low"
    )
    assert report.per_class["average_precision"] == {"high": 0.5, "low": 1}


def test_some_classes_have_the_folds_and_the_false_alarms_of_all(tmp_path):
    with open("events.csv", encoding="utf-8") as file:
        write(
            "plain.csv",
            "".join(line.rpartition(",")[0] + "\n" for line in file if line[0] != "4" or "low" in line),
        )
    with warnings.catch_warnings(action="ignore"):
        every, some = (
            read_training_data(tmp_path / "audio", "plain.csv", valid_fold=2, classes=own)
            for own in (None, ["high"])
        )
    assert some.training.filenames == every.training.filenames and some.training.classes == ["high"]
    assert len(some.training.events.clip) == np.count_nonzero(every.training.events.label == 0)
    found = write("found.csv", "file,onset,offset,label\n4.wav,0.1,0.2,high\n")
    report = metrics.evaluate("plain.csv", found, classes=["high"])
    assert report.per_class["detections"] == {"high": 1} and report.settings["recordings"] == 9
