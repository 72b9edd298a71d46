import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcasefast import InputError
from dcasefast.metrics import (
    SCENARIO_1,
    SCENARIO_2,
    Events,
    event_report,
    event_scores,
    intersection_scores,
    psds,
    psds_report,
    segment_scores,
)
from dcasefast.metrics.matching import most_pairs
from dcasefast.metrics.sed_eval_report import event_lists, sed_eval_scorers

CLASSES = ["cat", "dog", "owl"]
seeds = st.integers(0, 2**32 - 1)


def events(*rows):
    """From rows of clip, onset, offset and label."""
    clip, onset, offset, label = np.array(rows, float).reshape(-1, 4).T
    return Events(clip.astype(int), onset, offset, label.astype(int))


def crowded_events(rng, clips=2, span=12):
    """Times on a 0.1 s grid, so that many fall on a collar or a segment's edge and compete for a match."""
    count = rng.integers(0, 25)
    onset = rng.integers(0, span, count)
    offset = onset + rng.choice([0, 2, 3, 5, 15, 20], count)
    label = rng.choice(3, count, p=[0.7, 0.25, 0.05])
    return Events(rng.integers(0, clips, count), onset / 10, offset / 10, label)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=120)
@given(seeds, st.sampled_from([0.1, 0.2, 0.25]), st.sampled_from([0.1, 0.2, 1.0]))
def test_official_scores_equal_sed_evals(seed, collar, segment):
    pytest.importorskip("sed_eval")
    rng = np.random.default_rng(seed)
    reference, detections = crowded_events(rng), crowded_events(rng)
    scorers = sed_eval_scorers(CLASSES, collar, segment)
    ours = (
        event_scores(reference, detections, 3, collar, official=True),
        segment_scores(reference, detections, 3, segment, official=True),
    )
    for scorer, scores in zip(scorers, ours, strict=True):
        for pair in zip(event_lists(reference, CLASSES, 2), event_lists(detections, CLASSES, 2), strict=True):
            scorer.evaluate(*pair)
        for name, counts in ("Ntp", scores.hits), ("Nref", scores.references), ("Nsys", scores.detections):
            assert counts.tolist() == [scorer.class_wise[label][name] for label in CLASSES]
        overall, macro = scorer.results_overall_metrics(), scorer.results_class_wise_average_metrics()
        assert scores.macro_f1 == pytest.approx(macro["f_measure"]["f_measure"], nan_ok=True)
        if scores.references.any():
            assert scores.micro_error_rate == pytest.approx(overall["error_rate"]["error_rate"])
        if scores.references.any() and scores.detections.any():
            assert scores.micro_f1 == pytest.approx(overall["f_measure"]["f_measure"])
        if scores.references.all():
            assert scores.macro_error_rate == pytest.approx(macro["error_rate"]["error_rate"])


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(seeds)
def test_matching_picks_the_pairs_that_sed_eval_picks(seed):
    theirs = pytest.importorskip("sed_eval").util.bipartite_match
    rng = np.random.default_rng(seed)
    options = {int(one): np.unique(rng.integers(0, 40, 3)).tolist() for one in rng.permutation(40)}
    assert most_pairs(options) == theirs(options)


def test_matching_is_the_largest_even_along_a_long_chain():
    # Each detection prefers the next one's reference, so all 5,000 must give way to the last.
    options = {index: [index + 1, index] for index in range(5000)} | {5000: [5000]}
    assert most_pairs(options) == {index: index for index in range(5001)}


@pytest.mark.parametrize(("onset", "official_hits"), [(1.0, 1), (2.0, 0)])
def test_onset_exactly_on_the_collar(onset, official_hits):
    pair = events((0, onset, 5, 0)), events((0, round(onset + 0.2, 1), 5, 0))
    assert event_scores(*pair, 1, official=True).hits == official_hits
    assert event_scores(*pair, 1).hits == 1


def test_onset_exactly_on_a_segments_edge():
    pair = events((0, 0.6, 0.8, 0)), events()
    assert segment_scores(*pair, 1, 0.2, official=True).references == 2  # 0.6 / 0.2 is just below 3
    assert segment_scores(*pair, 1, 0.2).references == 1


@pytest.mark.parametrize(("official", "segment_f1"), [(False, 0.5), (True, 1.0)])
def test_class_that_is_never_detected(official, segment_f1):
    report = event_report(
        events((0, 0, 1, 0), (0, 2, 3, 1)), events((0, 0, 1, 0)), CLASSES, official=official
    )
    assert (report.metrics["event_f1_macro"], report.metrics["segment_f1_macro"]) == (0.5, segment_f1)
    assert report.rules == ("official" if official else "plain")
    assert "never detected" in report.notes[0] and "'dog'" in report.notes[0] and "'owl'" in report.notes[1]


def test_false_alarms_count_without_reference_events():
    report = event_report(events(), events((0, 0, 1, 1)), CLASSES)
    assert report.metrics["event_f1_macro"] == report.metrics["segment_f1_micro"] == 0
    assert report.as_dict()["metrics"]["event_error_rate_micro"] is None
    assert "undefined: 'dog'" in report.notes[0]
    assert all(map(math.isnan, event_report(events(), events(), []).metrics.values()))


def test_a_year_of_millisecond_segments_needs_no_grid():
    year = 365 * 86400
    scores = segment_scores(events((10**6, 0, year, 0)), events((10**6, year / 2, year, 0)), 1, 0.001, True)
    assert scores.micro_f1 == pytest.approx(2 / 3)


def test_read_only_arrays_are_accepted():
    table = events((0, 0, 1, 0), (0, 0.5, 2, 0))
    for column in table:
        column.flags.writeable = False
    assert event_scores(table, table, 1).micro_f1 == segment_scores(table, table, 1).micro_f1 == 1
    assert psds(table, [table], 1, 10) == 1


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([(0, 0, 1, 3)], {}, "label 3 is not one of the 3 classes"),
        ([(0, 2, 1, 0)], {}, "cannot last from 2 to 1 s"),
        ([(0, 0, math.nan, 0)], {}, "cannot last from 0 to nan s"),
        ([], {"collar": -1}, "collar must be 0 or more"),
        ([], {"segment": 0}, "segment must be"),
        ([(0, 0, 1, 0)] * 5000, {}, "25,000,000 comparisons"),
    ],
)
def test_bad_events_are_refused(rows, options, cause):
    with pytest.raises(InputError, match=cause):
        event_report(events(*rows), events(*rows), CLASSES, **options)


def runs(table):
    """The (clip, label, set of 0.1 s cells) of each stretch in which a class sounds."""
    cells = np.zeros((2, 3, 200), int)
    for clip, onset, offset, label in zip(*table, strict=True):
        cells[clip, label, round(onset * 10) : round(offset * 10)] = 1
    return [
        (clip, label, set(range(start, stop)))
        for clip, label in np.ndindex(2, 3)
        for start, stop in np.flatnonzero(np.diff(cells[clip, label], prepend=0)).reshape(-1, 2)
    ]


def defined_psds(reference, operating_points, hours, scenario):
    def covered(clip, label, cells, others, share):
        return (
            sum(len(cells & other) for *track, other in others if track == [clip, label]) / len(cells)
            >= share
        )

    truth = runs(reference)
    seconds = {
        label: sum(len(cells) for _, own, cells in truth if own == label) / 10 for _, label, _ in truth
    }
    points = {label: [(0, 0)] for label in seconds}
    for found in map(runs, operating_points):
        right = [run for run in found if covered(*run, truth, scenario.dtc)]
        for label in seconds:
            false = [run for run in found if run[1] == label and run not in right]
            crossed = [
                sum(covered(clip, other, cells, truth, scenario.cttc) for clip, _, cells in false)
                * 3600
                / length
                for other, length in seconds.items()
                if other != label
            ]
            recall = np.mean([covered(*run, right, scenario.gtc) for run in truth if run[1] == label])
            points[label].append((len(false) / hours + scenario.alpha_ct * np.mean(crossed or [0]), recall))
    limit, area = scenario.max_false_per_hour, 0
    steps = sorted({rate for curve in points.values() for rate, _ in curve if rate < limit})
    for step, end in zip(steps, [*steps[1:], limit], strict=True):
        recalls = [max(recall for rate, recall in curve if rate <= step) for curve in points.values()]
        area += max(np.mean(recalls) - scenario.alpha_st * np.std(recalls), 0) * (end - step)
    return area / limit


@given(seeds, st.sampled_from([SCENARIO_1, SCENARIO_2]))
def test_psds_follows_its_definition(seed, scenario):
    rng = np.random.default_rng(seed)
    reference, *points = (crowded_events(rng, span=80) for _ in range(7))
    scenario = scenario._replace(max_false_per_hour=2000, alpha_st=0.5)
    expected = defined_psds(reference, points, 0.01, scenario) if runs(reference) else math.nan
    assert psds(reference, points, 3, 36, scenario) == pytest.approx(expected, abs=1e-7, nan_ok=True)


def test_overlapping_and_touching_events_are_merged_and_counted():
    reference, whole = events((0, 0, 2, 0), (0, 1, 3, 0), (0, 3, 4, 0)), events((0, 0, 4, 0))
    assert intersection_scores(reference, whole, 1).references == 1
    report = psds_report(reference, [whole], CLASSES, np.array([10.0]))
    assert report.metrics == {"psds_1": 1, "psds_2": 1}
    notes = " ".join(report.notes)
    assert "grid of 1" in notes and "2 reference events and 0 detections" in notes and "'dog', 'owl'" in notes


def test_official_psds_ignores_detections_after_a_clips_end():
    reference, found = events((0, 0, 2, 0)), events((0, 0, 2, 0), (0, 8, 9, 0))
    for official, expected in (True, 1), (False, 0):
        assert (
            psds_report(reference, [found], CLASSES, np.array([5.0]), official).metrics["psds_1"] == expected
        )
