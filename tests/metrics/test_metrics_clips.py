"""Scenes, tags, urban tags and directions, each against its definition written out slowly."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, label_ranking_average_precision_score

from dcasefast import InputError, metrics

seeds = st.integers(0, 2**32 - 1)


def test_accuracy_by_class_and_device():
    true = ["bus", "bus", "bus", "park", "bus", "park", "bus"]
    predicted = ["bus", "bus", "bus", "bus", "tram", "park", "bus"]
    report = metrics.scene_report(true, predicted, list("aaaabbc"))
    assert report.metrics == pytest.approx(
        {
            "accuracy": 5 / 7,
            "class_averaged_accuracy": (4 / 5 + 1 / 2) / 2,
            "accuracy_device_a": 0.5,
            "accuracy_device_b": 0.5,
            "accuracy_device_c": 1,
            "accuracy_devices_b_c": 0.75,
        }
    )
    assert metrics.device_of("audio/bus-lyon-1001-40001-b.wav") == "b"


def test_unknown_scenes_weigh_as_much_as_all_known_ones():
    true = ["bus", "park", "tram", "unknown", "unknown"]
    report = metrics.scene_report(true, ["bus", "park", "unknown", "unknown", "bus"], open_set=True)
    found = [report.metrics[name] for name in ("accuracy_known", "accuracy_unknown", "open_set_accuracy")]
    assert found == pytest.approx([2 / 3, 1 / 2, 7 / 12])


@given(seeds)
def test_ranking_equals_scikit_learns_with_ties_and_empty_rows_and_classes(seed):
    rng = np.random.default_rng(seed)
    targets, scores = rng.random((12, 5)) < 0.3, rng.integers(0, 4, (12, 5)) / 4
    targets[0], targets[:, 0], targets[1, 1] = False, False, True
    precisions = metrics.average_precision(targets, scores)
    for label, precision in enumerate(precisions):
        true = targets[:, label]
        expected = average_precision_score(true, scores[:, label]) if true.any() else math.nan
        assert precision == pytest.approx(expected, nan_ok=True)
    ranking = metrics.lwlrap(targets, scores)
    expected = label_ranking_average_precision_score(targets, scores, sample_weight=targets.sum(1))
    assert ranking.overall == pytest.approx(expected) == np.nansum(ranking.per_class * ranking.weights)
    report = metrics.tag_report(targets, scores, list("vwxyz"))
    assert report.metrics["mean_average_precision"] == pytest.approx(np.nanmean(precisions))
    assert "'v'" in report.notes[0]


def test_official_lwlrap_breaks_ties_by_column():
    targets, scores = [[0, 1, 0]], [[0.5, 0.5, 0.5]]
    assert metrics.lwlrap(targets, scores, official=True).overall == 1 / 2
    assert metrics.lwlrap(targets, scores).overall == 1 / 3


@pytest.mark.parametrize(
    ("targets", "scores", "cause"),
    [([[1, 0]], [[0.5]], "must both be"), ([[0.3]], [[0.5]], "0 or 1"), ([[1]], [[math.nan]], "NaN")],
)
def test_bad_scores_are_refused(targets, scores, cause):
    with pytest.raises(InputError, match=cause):
        metrics.lwlrap(targets, scores)


def defined_sonyc_counts(truth, scores, tags, threshold):
    counts, known = np.zeros(3), {tag for tag in tags if "-X" not in tag}
    for true_row, row in zip(truth, scores, strict=True):
        true, found = set(itertools.compress(tags, true_row)), set(itertools.compress(tags, row >= threshold))
        true_x, found_x, true, found = bool(true - known), bool(found - known), true & known, found & known
        counts += (
            len(true & found) + (true_x and bool(found or found_x) and not true & found),
            0 if true_x else len(found - true) + (found_x and not true and found != known),
            len(true - found) + (true_x and not true and not found and not found_x),
        )
    return counts


def defined_area(counts):
    points = [(hits / max(hits + misses, 1), hits / max(hits + false, 1)) for hits, false, misses in counts]
    points = [(0, 1), *sorted(points, key=lambda point: point[0]), (1, 0)]
    return sum((x - x0) * (y + y0) / 2 for (x0, y0), (x, y) in itertools.pairwise(points))


@given(seeds)
def test_sonyc_follows_its_definition(seed):
    rng = np.random.default_rng(seed)
    tags = np.array(["1-1_a", "1-2_b", "1-X_c", "2-1_d", "3-1_e", "3-X_f"])
    truth, scores = rng.random((8, 6)) < 0.35, rng.integers(0, 21, (8, 6)) / 20
    curves = []
    for own in [0, 1, 2], [3], [4, 5]:
        thresholds = {1.0, *scores[:, [column for column in own if "X" not in tags[column]]].flat} - {0}
        curves.append(
            {at: defined_sonyc_counts(truth[:, own], scores[:, own], tags[own], at) for at in thresholds}
        )
    pooled = {
        at: sum(curve[min(own for own in curve if own >= at)] for curve in curves)
        for at in sorted(set().union(*curves))
    }
    hits, false, misses = pooled[min(at for at in pooled if at >= 0.5)]
    areas = [defined_area([curve[at] for at in sorted(curve, reverse=True)]) for curve in curves]
    assert metrics.sonyc_report(truth, scores, tags.tolist()).metrics == pytest.approx(
        {
            "fine_micro_auprc": defined_area(pooled.values()),
            "fine_micro_f1": 2 * hits / (2 * hits + false + misses),
            "fine_macro_auprc": np.mean(areas),
        }
    )


def sources(*rows):
    """From rows of label, onset, offset, azimuth and elevation."""
    return metrics.SeldEvents(*np.array(rows, float).reshape(-1, 5).T)


def seld(reference, output, official):
    return metrics.seld_report([reference], [output], official).metrics


def test_plain_directions_wrap_and_pair_within_a_class():
    reference = sources((0, 0, 0.02, -180, 0), (1, 0, 0.02, 0, 0))
    assert seld(reference, [(0, 0, 178, 0), (0, 1, 360, 0)], False)["doa_error"] == pytest.approx(1)
    swapped = [(0, 1, -180, 0), (0, 0, 0, 0)]
    assert seld(reference, swapped, False)["doa_error"] == pytest.approx(180)
    assert seld(reference, swapped, True)["doa_error"] == 0


def test_official_directions_are_floored_and_diluted_by_unpaired_ones():
    reference, output = sources((0, 0, 0.02, 10, 0)), [(0, 0, 9, 0), (0, 0, 8, 0), (500, 0, 9, 0)]
    assert seld(reference, output, True)["doa_error"] == pytest.approx(10 / 2)
    assert seld(reference, output, False)["doa_error"] == pytest.approx(1)


def test_official_blocks_miss_their_last_frame_and_end_at_a_minute():
    reference, output = sources((0, 0.98, 1, 0, 0), (1, 61, 62, 0, 0)), [(49, 0, 0, 0), (3050, 1, 0, 0)]
    assert seld(reference, output, False)["f1"] == 1
    official = seld(reference, output, True)
    assert (official["f1"], official["error_rate"], official["frame_recall"]) == (0, 1, 1 - 1 / 3000)


@pytest.mark.parametrize("official", [True, False])
def test_no_output_has_no_direction_error(official):
    report = metrics.seld_report([sources((0, 0, 1, 0, 0))], [[]], official)
    assert (
        report.metrics["f1"] == 0
        and math.isnan(report.metrics["doa_error"])
        and "undefined" in report.notes[0]
    )
    assert report.settings["challenge_year"] == 2019


@given(seeds)
def test_directions_are_paired_at_the_least_total_angle(seed):
    rng = np.random.default_rng(seed)
    true, found = (rng.uniform((-180, -90), (180, 90), (rng.integers(1, 5), 2)) for _ in range(2))

    def vectors(angles):
        azimuth, elevation = np.radians(angles.T)
        return np.c_[
            np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)
        ]

    fewer, more = sorted([vectors(true), vectors(found)], key=len)
    best = min(
        np.degrees(np.arccos((fewer * chosen).sum(1))).mean()
        for chosen in itertools.permutations(more, len(fewer))
    )
    result = seld(
        sources(*((0, 0, 0.02, *angles) for angles in true)), [(0, 0, *row) for row in found], False
    )
    assert result["doa_error"] == pytest.approx(best) and result["frame_recall"] == (len(true) == len(found))
