import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import soundfile

from dcasefast import InputError, load_model
from dcasefast.data.clips import ClipTable, Events
from dcasefast.decoding import line
from dcasefast.decoding.settings import METHODS, Decoding
from dcasefast.inference.curves import precision_recall
from dcasefast.inference.decoding import detect_all
from dcasefast.inference.precision import search_precision
from dcasefast.inference.scores import RecordingScores
from dcasefast.inference.thresholds import default_collar, search_decoding, with_method
from dcasefast.metrics import event_scores
from dcasefast.models.run import save_run
from tests.support.command_line import run_command
from tests.support.scoring import random_run
from tests.support.tones import RATE, tone

STEP, STEPS = 0.05, 200


def simulated(clips, seed, levels=((0.02, 0.4), (0.6, 0.98), (0.1, 0.9)), noise=(0.03, 0.03, 0.35)):
    """A timid class, a bold one, and one that flickers. Each has an event in two clips of three."""
    rng, rows, scores = np.random.default_rng(seed), [], []
    targets, (low, high) = rng.random((clips, len(levels))) < 2 / 3, np.array(levels).T
    for clip in range(clips):
        active = np.zeros((STEPS, len(levels)))
        for label in np.flatnonzero(targets[clip]):
            begin, length = rng.integers(150), rng.integers(20, 50)
            active[begin : begin + length, label] = 1
            rows.append((clip, begin * STEP, (begin + length) * STEP, label))
        active = scipy.ndimage.uniform_filter1d(active, 3, 0)
        steps = (
            (low + (high - low) * active + noise * rng.standard_normal(active.shape)).clip(0, 1).astype("f")
        )
        scores.append(RecordingScores(np.sort(steps, 0)[-10], steps, STEP, STEPS * STEP))
    names, classes = list(map(str, range(clips))), list(map(str, range(len(levels))))
    events = Events(*map(np.array, zip(*rows, strict=True)))
    return ClipTable(names, classes, targets.astype("f"), np.ones(clips, bool), events), scores


def f1(table, scores, decoding):
    return event_scores(table.events, detect_all(scores, decoding), len(table.classes)).f1


def test_each_class_gets_what_it_needs_on_other_clips():
    start, unseen = Decoding.uniform(3), simulated(40, 1)
    found = search_decoding(start, *simulated(30, 0))
    assert found.thresholds[0] < 0.35 and found.thresholds[1] > 0.65 and found.median_seconds[2] > 0.3
    assert f1(*unseen, start).max() < 0.1 and f1(*unseen, found).min() > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_the_curves_count_what_the_decoder_and_the_metric_count(method, monkeypatch):
    monkeypatch.setattr(line, "_LINE_STEPS", 500)
    monkeypatch.setattr(line, "_HELD_SCORES", 900)
    table, scores = simulated(5, 2)
    scores[0].steps, scores[0].duration = scores[0].steps[:3], 0.17
    start = with_method(Decoding.uniform(3, 0.47, 0.2, max_gap_seconds=0.1, peak_threshold=0.3), method, 0.2)
    curves = precision_recall(start, table, scores)
    for column, tried in enumerate(curves.thresholds.T):
        found = event_scores(
            table.events, detect_all(scores, dataclasses.replace(start, thresholds=tried)), 3
        )
        for name in ("hits", "references", "detections"):
            assert np.array_equal(getattr(curves, name)[:, column], getattr(found, name))


@pytest.mark.parametrize("method", METHODS)
def test_with_few_recordings_the_search_does_not_lose_to_a_fixed_threshold(method):
    """Each class has one or two events to search on, and the best fixed threshold is not the start's."""
    kind = {"levels": [(0.05, 0.5), (0.05, 0.6), (0.1, 0.5), (0.02, 0.55)] * 2, "noise": 0.1}
    start, unseen = with_method(Decoding.uniform(8, 0.5, 0.25), method, 0.2), simulated(30, 99, **kind)
    fixed = max(f1(*unseen, start.with_threshold(threshold)).mean() for threshold in (0.3, 0.5))
    searched = [f1(*unseen, search_decoding(start, *simulated(3, seed, **kind))) for seed in range(2)]
    assert np.median(searched) > fixed - 0.02 and np.mean(searched) > f1(*unseen, start).mean() + 0.1


def test_training_clips_do_not_raise_a_threshold_to_where_new_events_are_missed():
    """The model gives its training events 0.98 and a few look-alikes 0.7, but new events only 0.65."""
    table, scores = simulated(30, 0, levels=[(0.02, 0.98)], noise=0.01)
    for clip in np.flatnonzero(table.targets[:, 0] == 0):
        scores[clip].steps[50:80] = 0.7
    unseen = simulated(20, 1, levels=[(0.02, 0.65)], noise=0.01)
    for method in METHODS:
        start = with_method(Decoding.uniform(1), method, 0.2)
        assert f1(*unseen, search_decoding(start, table, scores)) == 0
        assert f1(*unseen, search_decoding(start, table, scores, trained_on=True)) == 1


@pytest.mark.parametrize(
    ("pairs", "trained_on", "is_kept"), [(1, True, True), (1, False, False), (4, True, False)]
)
def test_training_clips_change_a_merge_ratio_only_for_a_clear_gain(pairs, trained_on, is_kept):
    """Each clip has two events. In `pairs` of them the scores fall only to a fifth between the two."""
    steps = np.full((10, STEPS, 1), 0.001, "f")
    steps[:, 40:70] = steps[:, 85:115] = 0.98
    steps[:pairs, 70:85] = 0.2
    scores = [RecordingScores(own.max(0), own, STEP, STEPS * STEP) for own in steps]
    onsets = np.tile([40, 85], 10) * STEP
    events = Events(np.arange(20) // 2, onsets, onsets + 30 * STEP, np.zeros(20, int))
    table = ClipTable(list(map(str, range(10))), ["a"], np.ones((10, 1), "f"), np.ones(10, bool), events)
    start = with_method(Decoding.uniform(1), "change-points", 0.2, merge_ratio=30)
    found = search_decoding(start, table, scores, trained_on=trained_on)
    assert (found.change_points.merge_ratio[0] == 30) == is_kept
    assert (f1(table, scores, found)[0] == 1) != is_kept


def test_verdicts_raise_a_threshold_but_neither_lower_one_nor_move_a_filter():
    table, scores = simulated(30, 0, levels=((0.02, 0.4), (0.02, 0.98)), noise=0.03)
    for one in scores:
        one.steps[:, 1] = np.maximum(one.steps[:, 1], 0.6 * (np.arange(STEPS) > 196))
    clips = np.setdiff1d(np.arange(30), table.events.clip[table.events.offset > 9.5])
    rejected = Events(clips, np.full(len(clips), 9.85), np.full(len(clips), 10.0), np.ones_like(clips))
    table = dataclasses.replace(table, annotated=np.zeros(30, bool), rejected=rejected)
    start = Decoding.uniform(2, 0.5, 0.1)
    for found in (
        search_decoding(start, table, scores),
        search_precision(start, table, scores, 0.2, 0.9, start)[0],
    ):
        assert found.thresholds[0] == 0.5 and found.thresholds[1] > 0.6
        assert found.median_seconds.tolist() == [0.1, 0.1]


def test_a_precision_is_reached_with_the_most_hits_or_is_said_not_to_be():
    """By falling score, the first class has 9 right, 1 wrong, 9 right, then 11 wrong."""
    present = np.array([[1] * 9 + [0] + [1] * 9 + [0] * 11, [0, 1] * 15, [0] * 30], "f").T
    table = ClipTable(list(map(str, range(30))), ["good", "poor", "absent"], present, np.ones(30, bool))
    clips = np.repeat(0.905 - 0.03 * np.arange(30)[:, None], 3, 1)
    scores, start = [RecordingScores(own, own[None], 1, 1) for own in clips], Decoding.uniform(3)
    decoding, (good, poor, absent) = search_precision(start, table, scores, 0.2, 0.9, start)
    assert (good.reached, good.hits, good.detections, good.threshold) == (True, 18, 19, 0.35)
    interval = scipy.stats.binomtest(18, 19).proportion_ci(method="wilson")
    assert (good.low, good.high) == pytest.approx(interval) and decoding.thresholds[0] == 0.35
    assert not poor.reached and poor.hits / poor.detections == 0.5
    assert not absent.reached and absent.threshold == 0.5


def test_the_command_gives_a_precision_and_can_change_the_decoding(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run, rows = random_run(), ["filename,onset,offset,label"]
    save_run(run, "run")
    for clip in range(3):
        soundfile.write(f"{clip}.wav", tone("low", 1), RATE)
        rows.append(f"{clip}.wav,0,1,a")
    Path("true.csv").write_text("\n".join(rows))
    words = ["tune", "run", ".", "--labels", "true.csv", "--collar", 1, "--out", "tuned", "--precision"]
    assert "at most 1" in run_command(*words, 90)
    assert run_command(*words, 0.9, "--decoding", "change-points") == 0
    shown = capsys.readouterr()
    assert re.search(r"a .* 3 of 3 +1.00 +0.44 to 1.00 +1.00 +yes", shown.out)
    assert "no threshold reaches a precision of 0.9 for 'b', 'c'" in shown.err
    assert load_model("tuned").decoding.change_points


def test_three_clips_do_not_spoil_settings_that_are_right():
    kind, start = {"levels": [(0.2, 0.8)] * 2, "noise": 0.3}, Decoding.uniform(2, 0.5, 0.55)
    unseen = simulated(60, 99, **kind)
    searched = [f1(*unseen, search_decoding(start, *simulated(3, seed, **kind))).mean() for seed in range(6)]
    assert np.mean(searched) > f1(*unseen, start).mean() - 0.02


def test_tags_give_thresholds_and_a_usual_filter():
    table, scores = simulated(30, 0, noise=0.03)
    found = search_decoding(Decoding.uniform(3), dataclasses.replace(table, events=None), scores)
    assert np.array_equal(np.stack([one.clip for one in scores]) >= found.thresholds, table.targets)
    assert found.median_seconds.tolist() == [0.4] * 3


def test_clips_and_classes_without_labels_decide_nothing():
    table, scores = simulated(12, 0)
    start = Decoding.uniform(3, 0.47, 0.1)
    annotated = table.targets[:, 1] == 0
    found = search_decoding(start, dataclasses.replace(table, annotated=annotated), scores)
    assert found.thresholds[0] < 0.4 and (found.thresholds[1], found.median_seconds[1]) == (0.47, 0.1)
    with pytest.raises(InputError, match="no label"):
        search_decoding(start, dataclasses.replace(table, annotated=annotated & False), scores)


@pytest.mark.parametrize(
    ("lengths", "collar"),
    [
        ([[3] * 9], 0.2),
        ([[3] * 9, [0.25] * 5], 0.1),
        ([[3] * 9, [0.05]], 0.2),
        ([[0.04]], 0.02),
        ([[0.001] * 9], 0.005),
        ([[0] * 9], 0.2),
    ],
)
def test_the_collar_follows_the_shortest_class_that_is_no_accident(lengths, collar):
    labels, lengths = np.repeat(range(len(lengths)), list(map(len, lengths))), np.concatenate(lengths)
    assert default_collar(Events(labels, np.full(len(labels), 7.3), 7.3 + lengths, labels)) == collar
