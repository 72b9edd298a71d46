import dataclasses
import itertools
import json
import tracemalloc

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st

from dcasefast import InputError
from dcasefast.decoding.settings import Decoding
from dcasefast.decoding.thresholding import ThresholdDecoder
from dcasefast.inference.saving.ensemble_folder import read_ensemble, save_ensemble
from tests.support.decoded import decoded_rows, event_rows


def by_the_book(scores, step, duration, decoding):
    events = []
    for label, column in enumerate(scores.T):
        reach = int(decoding.median_seconds[label] / step) // 2
        windows = (np.sort(column[max(at - reach, 0) : at + reach + 1]) for at in range(len(column)))
        active = [window[(len(window) - 1) // 2] >= decoding.thresholds[label] for window in windows]
        spans = []
        for is_on, group in itertools.groupby(range(len(column)), active.__getitem__):
            steps = list(group)
            if is_on and column[steps].max() > decoding.peak_threshold:
                if spans and (steps[0] - spans[-1][1]) * step <= decoding.max_gap_seconds:
                    spans[-1][1] = steps[-1] + 1
                else:
                    spans.append([steps[0], steps[-1] + 1])
        for begin, end in spans:
            offset = duration if end == len(column) else min(end * step, duration)
            if offset - begin * step > decoding.min_event_seconds:
                events.append((begin * step, offset, label))
    return sorted(events)


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(1, 60), st.lists(st.integers(0, 60), max_size=6))
def test_any_pieces_give_the_events_of_the_definition(seed, steps, cuts):
    rng = np.random.default_rng(seed)
    scores = rng.random((steps, 3), np.float32)
    others = rng.choice([0, 0.5]), rng.choice([0, 0.8]), rng.choice([0, 0.25])
    decoding = Decoding(rng.uniform(0.2, 0.7, 3), rng.choice([0, 0.75, 1, 2.25, 20], 3), *others)
    duration = (steps + rng.choice([-0.5, 0, 0.5])) * 0.25
    decoder = ThresholdDecoder(decoding, 0.25)
    for piece in np.split(scores, sorted(cuts)):
        decoder.push(piece)
    expected = by_the_book(scores, 0.25, duration, decoding)
    assert event_rows(decoder.finish(duration)) == decoded_rows(scores, 0.25, duration, decoding) == expected


def test_the_filter_is_scipys_median_and_moves_no_edge():
    scores = np.pad(np.random.default_rng(0).random((40000, 1)), ((7, 7), (0, 0)))
    filtered, plain = scipy.ndimage.median_filter(scores, (7, 1)), Decoding.uniform(1)
    found = decoded_rows(scores, 0.064, 2561, Decoding.uniform(1, median_seconds=0.45))
    assert len(found) > 1000 and found == decoded_rows(filtered, 0.064, 2561, plain)
    box = np.repeat([0, 1, 0], 20)[:, None].astype(np.float32)
    assert decoded_rows(box, 0.5, 30, Decoding.uniform(1, median_seconds=7)) == [(10, 20, 0)]


def test_a_long_stream_keeps_no_scores_and_exact_times():
    decoder, piece = (
        ThresholdDecoder(Decoding.uniform(2, median_seconds=0.1), 0.01),
        np.zeros((10000, 2), "f"),
    )
    tracemalloc.start()
    for _ in range(864):
        decoder.push(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    piece[29:58, 1] = 1
    decoder.push(piece)
    assert peak < 20 * piece.nbytes
    assert event_rows(decoder.finish(86500)) == [pytest.approx((86400.29, 86400.58, 1), abs=1e-9)]


def test_one_threshold_replaces_both_and_keeps_the_filters():
    own = Decoding(np.array([0.2, 0.6]), np.array([0.1, 0.3]), 0.25, 0.9, 0.5)
    assert own.with_threshold(0.4).to_dict() == own.to_dict() | {
        "thresholds": [0.4, 0.4],
        "peak_threshold": 0,
    }
    mean = Decoding.mean([own, Decoding.uniform(2, 0.4)])
    np.testing.assert_allclose([mean.thresholds, mean.median_seconds], [[0.3, 0.5], [0.05, 0.15]])
    for change in ({"median_seconds": np.zeros(3)}, {"thresholds": np.array([np.nan, 1])}):
        with pytest.raises(InputError, match=next(iter(change))):
            dataclasses.replace(own, **change)


def test_an_ensemble_folder_moves_with_its_members(tmp_path):
    (tmp_path / "a" / "run").mkdir(parents=True)
    decoding = Decoding.uniform(2, 0.3, 0.4)
    save_ensemble(tmp_path / "a" / "both", [tmp_path / "a" / "run"], decoding)
    folder = (tmp_path / "a").rename(tmp_path / "b") / "both"
    members, stored, *_ = read_ensemble(folder)
    assert members == [tmp_path / "b" / "run"] and stored.to_dict() == decoding.to_dict()
    assert read_ensemble(members[0]) is None
    content = json.loads((folder / "ensemble.json").read_text())
    for change, cause in (({"members": ["gone"]}, "gone"), ({"decoding": {}}, "lacks the field")):
        (folder / "ensemble.json").write_text(json.dumps(content | change))
        with pytest.raises(InputError, match=cause):
            read_ensemble(folder)


def test_a_long_event_takes_no_more_memory_than_a_short_one():
    decoder = ThresholdDecoder(Decoding.uniform(3), 0.1)
    for _ in range(50):
        decoder.push(np.full((2, 3), 0.75, np.float32))
    assert decoder._found._count == 3
    assert decoder.finish(10.0).offset.tolist() == [10.0] * 3
