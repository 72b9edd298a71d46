import dataclasses

import numpy as np
import pytest
import scipy.ndimage

from dcasefast import InputError
from dcasefast.data.clips import ClipTable, Events
from dcasefast.decoding.settings import Decoding
from dcasefast.inference import thresholds
from dcasefast.inference.decoding import detect_all
from dcasefast.inference.scores import RecordingScores
from dcasefast.inference.thresholds import default_collar, search_decoding
from dcasefast.metrics import event_scores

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


def test_the_search_counts_what_the_decoder_and_the_metric_count():
    table, scores = simulated(5, 2)
    scores[0].steps, scores[0].duration = scores[0].steps[:3], 0.17
    start, tried = (
        Decoding.uniform(3, 0.5, 0.2, max_gap_seconds=0.1, peak_threshold=0.3),
        np.full((3, 2), [0.2, 0.7]),
    )
    filters, counts = thresholds._count_events(start, table.events, scores, tried, 0.2)
    for row, column in np.ndindex(counts.shape[2:]):
        decoding = dataclasses.replace(start, thresholds=tried[:, column], median_seconds=filters[:, row])
        expected = event_scores(table.events, detect_all(scores, decoding), 3)
        assert np.array_equal(
            counts[..., row, column], [expected.hits, expected.references, expected.detections]
        )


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
