import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcasefast import InputError
from dcasefast.metrics import (
    SCENARIO_1,
    SCENARIO_2,
    Events,
    Scenario,
    evaluate,
    psds,
    psds_from_scores,
    threshold_free,
)

SCENARIOS = SCENARIO_1._replace(max_false_per_hour=2000), Scenario(0.3, 0.5, 0.3, 0.5, 0.5, 5000), SCENARIO_2


def events_at(threshold, scores, times):
    rows = []
    for clip, (own, edges) in enumerate(zip(scores, times, strict=True)):
        for label, column in enumerate(own.T):
            spans = np.flatnonzero(np.diff(column >= threshold, prepend=False, append=False)).reshape(-1, 2)
            rows += [(clip, *edges[span], label) for span in spans]
    return Events(*map(np.array, zip(*rows, strict=True)))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([2, 4, 12]), st.sampled_from([5, 1000]))
def test_it_is_psds_with_an_operating_point_at_every_score(seed, levels, batch_steps):
    rng, scores, times, rows = np.random.default_rng(seed), [], [], [(0, 0.0, 0.5, 0)]
    for clip in range(4):
        steps = rng.integers(1, 40)
        times.append(np.r_[0, np.cumsum(rng.integers(1, 3, steps))] / 4)
        scores.append(rng.random((steps, 3)) - 0.5)
        for onset, length, label in rng.integers([0, 1, 0], [40, 14, 3], (rng.integers(6), 3)):
            rows.append((clip, onset / 4, (onset + length) / 4, label))
            scores[-1][(times[-1][:-1] >= onset / 4) & (times[-1][:-1] < rows[-1][2]), label] += rng.random()
        scores[-1] = np.round(scores[-1] * levels)
    true = Events(*map(np.array, zip(*rows, strict=True)))
    points = [events_at(threshold, scores, times) for threshold in np.unique(np.concatenate(scores))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threshold_free, "_BATCH_STEPS", batch_steps)
        found = psds_from_scores(true, scores, times, 60, SCENARIOS)
    assert found == pytest.approx([psds(true, points, 3, 60, scenario) for scenario in SCENARIOS], abs=1e-7)


def test_desed_scores_give_sed_scores_evals_figures(real_data):
    folder = real_data / "metrics/desed_scores"
    report = evaluate(
        folder / "ground_truth.tsv", folder / "scores", durations=folder / "audio_durations.tsv"
    )
    assert report.metrics == pytest.approx(
        {"psds_1": 0.2697432829693092, "psds_2": 0.5810546313412599}, abs=1e-9
    )
    assert report.settings["psds_thresholds"] == "all"


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "true.tsv").write_text(
        "filename\tonset\toffset\tevent_label\na.wav\t1\t2\tdog\nb.wav\t0\t1\tcat"
    )
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores/a.tsv").write_text("onset\toffset\tcat\tdog\n0\t1\t0.1\t0.2\n1\t2\t0.1\t0.9\n")
    return tmp_path / "scores"


@pytest.mark.parametrize(
    "text",
    [
        "onset\toffset\tcat\tdog\n0\t1\t0.8\t0.2\n1\t2\t0.1\t0.1\n",
        "dog\tnote\tcat\toffset\tonset\n0.2\tloud\t0.8\t1\t0\n0.1\t\t0.1\t2\t1\n",
        "\ufeffScores\r\n\r\nOnset;Offset;dog;cat\r\n0;1;0,2;0,8\r\n\r\n1;2;0,1;0,1\r\n",
    ],
)
def test_tables_are_read_as_people_save_them(tables, text):
    (tables / "b.tsv").write_text(text)
    report = evaluate("true.tsv", tables)
    assert report.metrics == {"psds_1": 1, "psds_2": 1} and report.settings["hours"] == 4 / 3600


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "lacks 1 of the reference's 2 recordings"),
        ("onset\toffset\tcat\n0\t1\t0.8\n", "one column for 'dog'"),
        ("onset\toffset\tcat\tdog\n", "needs rows"),
        ("onset\toffset\tcat\tdog\n0\t1\tnan\t0\n", "line 2.*cat"),
        ("onset\toffset\tcat\tdog\n0\t1\t1\t0\n5\t6\t1\t0\n", "line 3.*the row before"),
    ],
)
def test_bad_tables_are_refused(tables, text, cause):
    if text:
        (tables / "b.tsv").write_text(text)
    with pytest.raises(InputError, match=cause):
        evaluate("true.tsv", tables)


def test_bad_arrays_are_refused():
    true, good = Events([0], [0.0], [1.0], [0]), np.ones((2, 1))
    for scores, times in ((good * np.nan, [0, 1, 2]), (good, [0, 1]), (good, [0, 2, 1])):
        with pytest.raises(InputError, match="clip 0"):
            psds_from_scores(true, [scores], [times], 2)
