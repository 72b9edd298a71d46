"""What 200 verdicts gain: train, predict, review and train again, with verdicts simulated from true labels.

    python benchmarks/review_study.py ESC10_FOLDER WORK_FOLDER

The soundscapes are mixed from ESC-10. The labelled ones come from fold 1, those to review from folds 2 and 3,
and the test set from fold 4. Five classes are to be found, and the other five are background.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from esc10_soundscapes import RATE, recordings, write_clips

import dcasefast
from dcasefast import metrics
from dcasefast._core.tables import write_table
from dcasefast.reporting.picking import TITLES, Candidates

CLASSES = ["chainsaw", "crying_baby", "dog", "rooster", "sneezing"]
# Folds of ESC-10, and soundscapes.
SETS = {"labelled": ((1,), 50), "field": ((2, 3), 300), "test": ((4,), 200)}
SECONDS, MOST_EVENTS = 5, 3
VERDICTS, REVIEW_THRESHOLD = 200, 0.3
FIRST = {"model": "crnn-small", "sample_rate": RATE, "n_mels": 32, "n_fft": 1024, "hop_length": 500}
FIGURES = ("event_f1_macro", "segment_f1_macro", "mean_average_precision")


def write_sets(esc10, work):
    """Returns each set's events by file name."""
    truth = {}
    for number, (name, (folds, count)) in enumerate(SETS.items()):
        truth[name] = write_clips(
            recordings(esc10, folds), work / "audio" / name, [number], count, SECONDS, MOST_EVENTS
        )
        rows = [(file, *event) for file, own in truth[name].items() for event in own or [("", "", "")]]
        write_table(work / f"{name}.csv", [TITLES[:4], *rows])
    return truth


def verdict(found, events):
    """A detection is of the class that fills at least half of it. Its own comes first."""
    heard = [
        label
        for onset, offset, label in events
        if 2 * (min(offset, found.offset) - max(onset, found.onset)) >= found.offset - found.onset
    ]
    if found.label in heard:
        return "accepted", ""
    others = [label for label in heard if label in CLASSES]
    return ("renamed", others[0]) if others else ("rejected", "")


def review(run, work, folder, truth):
    """Judges what the review page would show, and writes the sheet that it would save."""
    dcasefast.load_model(run).predict_to(work / "audio/field", folder / "found", threshold=REVIEW_THRESHOLD)
    count = VERDICTS // len(CLASSES)
    candidates = Candidates(folder / "found/events.tsv", "spread", VERDICTS)
    # Where a class has too few detections, the others get more.
    while count < VERDICTS and sum(min(count, own) for own in candidates.totals.values()) < VERDICTS:
        count += 1
    picked = [found for own in candidates.picked(count, []).values() for found in own][:VERDICTS]
    rows = [(*found, found.score, *verdict(found, truth[found.filename])) for found in picked]
    write_table(folder / "verdicts.csv", [(*TITLES, "verdict", "corrected_label"), *rows])
    return {word: [row[5] for row in rows].count(word) for word in ("accepted", "rejected", "renamed")}


def one_seed(work, truth, seed, steps):
    folder, audio, labels = work / f"seed{seed}", work / "audio", work / "labelled.csv"
    verdicts, figures = folder / "verdicts.csv", {}
    # Searching thresholds on the training clips is left out, so that all the runs decode alike.
    common = {"classes": CLASSES, "steps": steps, "batch_size": 16, "crop_seconds": 2, "tune_on": "nothing"}
    common["decoding"] = "median"
    common |= {"seed": seed, "report": False, "features": work / "features", "unlisted": "unlabelled"}

    def test(name, run):
        dcasefast.load_model(run).predict_to(audio / "test", folder / f"{name} found")
        report = metrics.evaluate(work / "test.csv", folder / f"{name} found", classes=CLASSES, collar=0.2)
        figures[name] = {figure: report.metrics[figure] for figure in FIGURES}
        print(seed, name, figures[name], f"after {time.process_time():.0f} s of CPU", flush=True)

    first = dcasefast.train(audio, labels, folder / "first", **FIRST, **common)
    test("first run", first)
    counts = review(first, work, folder, truth["field"])
    print(seed, counts, flush=True)
    for name, sheets, options in (
        ("trained on, without verdicts", [labels], {}),
        ("trained on, with the verdicts", [labels, verdicts], {}),
        ("the same, with the rest taken as silence", [labels, verdicts], {"unreviewed": "negative"}),
    ):
        test(name, dcasefast.train(audio, sheets, folder / name, init=first, **common, **options))
    test("tuned on the verdicts", dcasefast.tune(first, audio, verdicts, folder / "tuned"))
    return {"verdicts": counts, "figures": figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("esc10", type=Path)
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    dcasefast.set_num_threads(arguments.threads)
    truth = write_sets(arguments.esc10, arguments.work)
    seeds = [one_seed(arguments.work, truth, seed, arguments.steps) for seed in arguments.seeds]
    (arguments.work / "review_study.json").write_text(json.dumps(seeds, indent=1) + "\n")
    print("| Detector |", " | ".join(FIGURES), "|")
    for name in seeds[0]["figures"]:
        values = np.array([[seed["figures"][name][figure] for figure in FIGURES] for seed in seeds])
        cells = (f"{own.mean():.3f} ({own.min():.3f} to {own.max():.3f})" for own in values.T)
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
