"""Event and segment scores beside sed_eval. Both start from events in memory, in the form that each takes."""

import numpy as np
import pytest

from dcasefast import metrics
from dcasefast.data.labels import read_labels
from dcasefast.metrics.evaluation.alignment import events_on
from dcasefast.metrics.evaluation.name_matching import clip_rows
from dcasefast.metrics.sed_eval_report import event_lists, sed_eval_scorers

SCORERS = {"event": metrics.event_scores, "segment": metrics.segment_scores}


@pytest.fixture(scope="module")
def student(real_data):
    return real_data / "metrics" / "desed_student"


@pytest.fixture(scope="module")
def desed(student):
    reference, output = read_labels(student / "validation.tsv"), read_labels(student / "predictions0.5.csv")
    assert output.classes == reference.classes
    return reference, events_on(output.events, clip_rows(output.filenames, reference.filenames, student))


def beside_sed_eval(compare, case, kind, reference, detections):
    container = pytest.importorskip("dcase_util").containers.MetaDataContainer
    sides = (
        event_lists(events, reference.classes, len(reference)) for events in (reference.events, detections)
    )
    clips = [(container(true), container(found)) for true, found in zip(*sides, strict=True)]
    figures = {}

    def ours():
        scores = SCORERS[kind](reference.events, detections, len(reference.classes), official=True)
        figures["ours"] = scores.macro_f1, scores.micro_f1, scores.micro_error_rate

    def theirs():
        scorer = sed_eval_scorers(reference.classes)[list(SCORERS).index(kind)]
        for clip in clips:
            scorer.evaluate(*clip)
        macro, micro = scorer.results_class_wise_average_metrics(), scorer.results_overall_metrics()
        f1 = (results["f_measure"]["f_measure"] for results in (macro, micro))
        figures["theirs"] = *f1, micro["error_rate"]["error_rate"]

    compare(f"{kind} scores, {case}", ours, {"sed_eval": theirs})
    assert figures["ours"] == pytest.approx(figures["theirs"])


@pytest.mark.parametrize("kind", SCORERS)
def test_desed(compare, desed, kind):
    beside_sed_eval(compare, "1,168 DESED clips", kind, *desed)


@pytest.mark.parametrize("kind", SCORERS)
def test_birdsong_where_most_matches_are_contested(compare, real_data, kind):
    reference = read_labels(real_data / "birdsong" / "events.tsv")
    late = np.random.default_rng(0).uniform(0, 0.1, len(reference.events.clip))
    detections = reference.events._replace(
        onset=reference.events.onset + late, offset=reference.events.offset + late
    )
    beside_sed_eval(compare, "1,446 syllables in 59 clips", kind, reference, detections)


@pytest.mark.parametrize("copies", [10, 100])
def test_many_clips(compare, desed, copies):
    reference, detections = desed

    def repeated(events):
        shift = np.repeat(np.arange(copies) * len(reference), len(events.clip))
        return metrics.Events(
            np.tile(events.clip, copies) + shift, *(np.tile(part, copies) for part in events[1:])
        )

    true, found = repeated(reference.events), repeated(detections)
    case = f"event and segment scores, {copies * len(reference):,} clips"
    compare(case, lambda: metrics.event_report(true, found, reference.classes))


def test_from_files(compare, student):
    files = student / "validation.tsv", student / "predictions0.5.csv"
    compare("evaluate from files, 1,168 DESED clips", lambda: metrics.evaluate(*files, "dcase2019-task4"))
