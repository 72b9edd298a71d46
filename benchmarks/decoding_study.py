"""Event F1 of the same scores under median filters and under change points, before and after the search.

    python benchmarks/decoding_study.py DATA WORK [--cases NAME ...]

DATA holds the folders esc50, esc10, birdsong and metrics. Sets and runs are kept in WORK.
docs/performance.md has the design and the results.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
from accuracy_study import FIELD_COLLAR, field_set
from esc10_soundscapes import recordings, write_clips

import dcasefast
from dcasefast._core.tables import write_table
from dcasefast.data.labels import read_labels
from dcasefast.decoding.settings import CHANGE_POINTS, Decoding
from dcasefast.inference.decoding import detect_all
from dcasefast.inference.scores import RecordingScores
from dcasefast.inference.thresholds import search_decoding, with_method
from dcasefast.metrics import event_scores
from dcasefast.metrics.events import COLLAR

MERGE_RATIOS = (3, 30)
DESED_SPLITS = 10


def compared(median, collar, searched, tested, trained_on, test_collar):
    """Event F1 by each decoding. `searched` and `tested` are each a table and its clips' scores."""
    starts = {"median": median}
    starts |= {f"ratio {ratio}": with_method(median, CHANGE_POINTS, collar, ratio) for ratio in MERGE_RATIOS}
    decodings = {}
    for name, start in starts.items():
        decodings[name] = start
        decodings[f"{name}, searched"] = search_decoding(start, *searched, collar, trained_on=trained_on)
    table, scores = tested
    return {
        name: event_scores(table.events, detect_all(scores, own), len(table.classes), test_collar).macro_f1
        for name, own in decodings.items()
    }


def of_run(run, searched, tested, test_collar):
    """For a run that has not been searched. `searched` and `tested` are each a folder and a table."""
    predictor = dcasefast.load_model(run)
    scored = [(own, list(predictor.score_files(root, own.filenames, {}))) for root, own in (searched, tested)]
    return compared(predictor.decoding, predictor.collar, *scored, True, test_collar)


def trained(audio, sheet, run, **settings):
    return dcasefast.train(audio, sheet, run, decoding="median", tune_on="nothing", report=False, **settings)


def of_sets(folder, run, test_collar, settings):
    sets = [(folder / name, read_labels(folder / f"{name}.tsv", folder / name)) for name in ("train", "test")]
    return of_run(trained(folder / "train", folder / "train.tsv", run, **settings), *sets, test_collar)


def field(data, work, run):
    train, _ = (field_set(data, work, 4, name) for name in ("train", "test"))
    return of_sets(train.parent, run, FIELD_COLLAR, {})


def soundscapes(data, work, run, **settings):
    folder = work / "soundscapes"
    for name, folds in (("train", (1, 2)), ("test", (4,))):
        if not (folder / f"{name}.tsv").exists():
            clips = write_clips(recordings(data / "esc10", folds), folder / name, list(folds), 200, 10, 4)
            rows = [(clip, *event) for clip, own in clips.items() for event in own or [("", "", "")]]
            write_table(folder / f"{name}.tsv", [("filename", "onset", "offset", "label"), *rows], "\t")
    return of_sets(folder, run, COLLAR, settings)


def birdsong(data, work, run, **settings):
    audio, sheet = data / "birdsong" / "audio", data / "birdsong" / "events.tsv"
    result = trained(audio, sheet, run, group_by=r"bird0_(\d+)", valid_fold=2, **settings)
    table = read_labels(sheet, audio)
    held_out = read_labels(result.run / "validation.tsv", audio, unlisted="unlabelled").filenames
    is_tested = np.isin(table.filenames, held_out)
    return of_run(result, (audio, table.select(~is_tested)), (audio, table.select(is_tested)), 0.02)


def desed(data, work, run):
    """Another system's scores on 20 clips: searched on half of them and tested on the others."""
    folder, rng = data / "metrics" / "desed_scores", np.random.default_rng(0)
    table, scores, splits = read_labels(folder / "ground_truth.tsv"), [], []
    for name in table.filenames:
        rows = np.loadtxt(folder / "scores" / Path(name).with_suffix(".tsv"), np.float32, skiprows=1)
        scores.append(RecordingScores(rows[:, 2:].max(0), rows[:, 2:], rows[0, 1], rows[-1, 1]))
    median = Decoding.uniform(len(table.classes), median_seconds=COLLAR / 2)
    for _ in range(DESED_SPLITS):
        halves = [np.sort(half) for half in np.array_split(rng.permutation(len(table)), 2)]
        parts = [(table.select(half), [scores[row] for row in half]) for half in halves]
        splits.append(compared(median, COLLAR, *parts, False, COLLAR))
    return {name: np.mean([split[name] for split in splits]) for name in splits[0]}


CASES = {
    "field": field,
    "soundscapes": functools.partial(soundscapes, steps=1000),
    "soundscapes-crnn": functools.partial(soundscapes, model="crnn-small", steps=450),
    "birdsong": birdsong,
    "birdsong-cnn5": functools.partial(birdsong, model="cnn5-avg", steps=200),
    "desed": desed,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    for case in arguments.cases:
        figures = CASES[case](arguments.data, arguments.work, arguments.work / "runs" / case)
        print(case, {name: round(100 * float(value), 1) for name, value in figures.items()}, flush=True)


if __name__ == "__main__":
    main()
