import itertools
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcasefast import InputError
from dcasefast.decoding.decoders import new_decoder
from dcasefast.decoding.levels import LEVELS, from_levels, to_levels
from dcasefast.decoding.line import Line
from dcasefast.decoding.settings import ChangePoints, Decoding

STEP = 0.1


def boxes(threshold, windows, difference=0.0, ratio=0.0):
    each = np.ones(len(windows))
    settings = ChangePoints(np.array(windows, float), difference * each, ratio * each)
    return Decoding.uniform(len(windows), threshold, change_points=settings)


def decoded(scores, decoding, cuts=()):
    decoder = new_decoder(decoding, STEP)
    for piece in np.split(np.array(scores, np.float32).reshape(len(scores), -1), sorted(cuts)):
        decoder.push(piece)
    found = decoder.finish(len(scores) * STEP)
    return sorted(
        (int(label), round(onset / STEP), round(offset / STEP), float(score))
        for _, onset, offset, label, score in zip(*found, found.score, strict=True)
    )


def by_the_definition(scores, half, difference, ratio):
    """Local maxima of the change are onsets, at the end of a plateau; minima are offsets, at its start."""
    levels, spans, onset, lowest_at = to_levels(scores).tolist(), [], None, None
    change = [
        sum(levels[at : at + half]) - sum(levels[max(at - half, 0) : at]) for at in range(len(levels) + 1)
    ]
    for at, (here, following) in enumerate(itertools.pairwise(change)):
        if following < here:
            onset, lowest_at = at if onset is None else onset, at + 1
        elif following > here and onset is not None:
            spans.append((onset, lowest_at))
            onset = None
    if onset is not None:
        spans.append((onset, lowest_at))
    merged = spans[:1]
    for left, right in itertools.pairwise(spans):
        lowest = min(levels[left[1] : right[0]]) + LEVELS * 0.001
        peaks = [max(levels[slice(*span)]) for span in (left, right)]
        if all(peak - lowest < difference * LEVELS for peak in peaks) or all(
            p < ratio * lowest for p in peaks
        ):
            merged[-1] = merged[-1][0], right[1]
        else:
            merged.append(right)
    return [(*span, from_levels(np.array([np.mean(levels[slice(*span)])])).item()) for span in merged]


@st.composite
def recordings(draw):
    """Two classes, with plateaus and ties."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    steps, values = draw(st.integers(1, 60)), draw(st.sampled_from([2, 5, 1000]))
    scores = rng.integers(values, size=(steps, 2)) / (values - 1)
    return scores.repeat(rng.integers(1, draw(st.integers(2, 9)), steps), 0).astype(np.float32)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    recordings(),
    st.tuples(st.integers(1, 6), st.integers(1, 6)),
    st.sampled_from([(0, 0), (0.3, 0), (0.6, 0), (0, 2)]),
    st.lists(st.integers(0, 100), max_size=12),
)
def test_pieces_of_any_size_give_the_events_of_the_definition(scores, halves, limits, cuts):
    expected = [
        (label, *event)
        for label, half in enumerate(halves)
        for event in by_the_definition(scores[:, label], half, *limits)
        if event[2] >= 0.2
    ]
    assert decoded(scores, boxes(0.2, [2 * STEP * half for half in halves], *limits), cuts) == expected


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(recordings(), min_size=1, max_size=4), st.sampled_from([0, 0.3, 0.7, 3.1]), st.booleans())
def test_recordings_end_to_end_give_each_ones_events_and_so_do_their_filtered_scores(
    scores, seconds, by_change
):
    decoding = boxes(0.45, [seconds], ratio=2) if by_change else Decoding.uniform(1, 0.45, seconds)
    lengths = np.array([len(own) for own in scores])
    line = Line(np.concatenate(scores)[:, 0], lengths, STEP, lengths * STEP)
    (found,) = line.events(decoding, np.array([0.45]))
    for clip, filtered in enumerate(np.split(line.filtered(decoding), line.firsts[1:])):
        expected = [event[1:3] for event in decoded(scores[clip][:, 0], decoding)]
        own = found.select(found.clip == clip)
        assert list(zip(np.rint(own.onset / STEP), np.rint(own.offset / STEP), strict=True)) == expected
        assert [event[1:3] for event in decoded(filtered, Decoding.uniform(1, 0.45))] == expected


def test_a_threshold_keeps_or_drops_whole_events():
    scores = [0] * 9 + [0.9] * 8 + [0.8] * 4 + [0.9] * 8 + [0] * 9 + [0.4] * 2 + [0] * 9 + [0.6] * 9
    events = decoded(scores, boxes(0.01, [0.6], difference=0.2))
    assert [event[1:3] for event in events] == [(9, 29), (38, 40), (49, 58)]
    assert [event[3] for event in events] == pytest.approx([0.88, 0.4, 0.6], abs=1e-4)
    assert decoded(scores, boxes(0.5, [0.6], difference=0.2)) == [events[0], events[2]]


@pytest.mark.parametrize("noise", [0, 0.05])
def test_memory_does_not_grow_with_an_event_or_a_silence(noise):
    def peak(pieces):
        decoder, rng = new_decoder(boxes(0.5, [0.6, 0.6], difference=0.2), STEP), np.random.default_rng(0)
        tracemalloc.start()
        for _ in range(pieces):
            decoder.push((np.array([0, 0.9]) + noise * rng.random((2000, 2))).astype(np.float32))
        assert decoder.finish(pieces * 2000 * STEP).label.tolist() == [1]
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(50) < 1.2 * peak(5)


def test_levels_keep_scores_on_their_side_of_any_threshold_of_four_decimals():
    thresholds = np.arange(1, 10_001) / 10_000
    for scores in (np.nextafter(thresholds.astype("f"), np.float32(side)) for side in (0, 1)):
        assert np.array_equal(from_levels(to_levels(scores)) >= thresholds, scores >= thresholds)
    every = np.arange(LEVELS + 1)
    assert np.array_equal(to_levels(from_levels(every)), every)


def test_the_settings_are_stored_checked_and_averaged():
    decoding, plain = boxes(0.5, [0.2, 0.6], ratio=2), Decoding.uniform(2)
    assert Decoding.from_dict(json.loads(json.dumps(decoding.to_dict()))).to_dict() == decoding.to_dict()
    assert "change_points" not in plain.to_dict() and Decoding.mean([decoding, plain]).change_points is None
    assert Decoding.mean([decoding, boxes(0.5, [0.4, 0.4])]).window_seconds == pytest.approx([0.3, 0.5])
    for windows in ([-1], [1e9], [np.nan]):
        with pytest.raises(InputError, match="window_seconds"):
            boxes(0.5, windows)
