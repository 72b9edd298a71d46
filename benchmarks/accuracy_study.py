"""What `train` reaches with its defaults, or with other settings, and in how much processor time.

    python benchmarks/accuracy_study.py DATA WORK CASE [--folds 1 2 3 4] [--seeds 0] [--set name=value ...]

DATA holds the folders esc50, esc10 and birdsong. Sets, runs and results.jsonl are kept in WORK.
It uses only what version 0.2.1 has too. docs/performance.md has the design and the results.
"""

import argparse
import ast
import io
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from field_soundscapes import SHORT_SOUNDS, read_rows, write_set

import dcasefast
from dcasefast import metrics
from dcasefast.data.labels import read_labels

FOLDS = (1, 2, 3, 4)
FIELD_CLIPS, FIELD_COLLAR = 200, 0.05
WORD_RATE, WORD_SECONDS, TAKES = 8000, 0.45, 5
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
NOTE_RATE, NOTES, LOWEST_NOTE_HERTZ, NOTES_PER_FOLD = 16000, 12, 1000, 10
VOICES = ("en-us", "en-gb", "en-gb-scotland", "en-029", "en-gb-x-rp")
VARIANTS = ("m1", "f1", "m3", "f2", "klatt", "m7", "f4", "croak", "whisper", "m5", "f5", "klatt3")


def write_sheet(path, rows):
    lines = [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
    path.write_text("\n".join(lines) + "\n")
    return path


def classify(name):
    def case(data, work, run, fold, settings):
        audio, sheet = data / name / "audio", data / name / "meta.csv"
        return dcasefast.train(audio, sheet, run, valid_fold=fold, **settings).metrics

    return case


def few_labels(pool, half=False, regroup=list):
    """One fold of ESC-50 is labelled, and the two others that are not tested on are the pool.

    With `half`, every second class is labelled, and the pool has only the other classes. The labelled ones
    are then tested on all three other folds.
    """

    def case(data, work, run, fold, settings):
        rows, audio = regroup(read_rows(data / "esc50" / "meta.csv")), data / "esc50" / "audio"
        classes = sorted({row["category"] for row in rows})[:: 2 if half else 1]
        folds = {str(fold), str(fold % len(FOLDS) + 1)}
        labelled = [row for row in rows if row["category"] in classes and (half or row["fold"] in folds)]
        labelled = [row if row["fold"] in folds else row | {"fold": fold} for row in labelled]
        others = [row for row in rows if row["fold"] not in folds and (row["category"] in classes) != half]
        unlabelled = [audio / row["filename"] for row in others] if pool else None
        sheet = write_sheet(run.with_suffix(".csv"), labelled)
        options = {"valid_fold": fold, "unlabelled": unlabelled, "unlisted": "unlabelled"}
        return dcasefast.train(audio, sheet, run, **options, **settings).metrics

    return case


def with_background(rows):
    """Every fifth class stays. The others become one, which has four fifths of the clips."""
    classes = sorted({row["category"] for row in rows})[::5]
    return [row if row["category"] in classes else row | {"category": "other"} for row in rows]


def background(pool):
    """Accuracy alone would reward a model that finds nothing, so this also gives the mean recall."""

    def case(data, work, run, fold, settings):
        few_labels(pool, regroup=with_background)(data, work, run, fold, settings)
        held_out, found = run / "validation.tsv", run.with_name("found")
        clips = [data / "esc50" / "audio" / name for name in read_labels(held_out).filenames]
        dcasefast.load_model(run).predict_to(clips, found)
        return metrics.evaluate(held_out, found).metrics

    return case


def fine_tuned(data, work, run, fold, settings):
    """As the case `half`, but from a run on the other classes, which is kept in `work`."""
    rows, start = read_rows(data / "esc50" / "meta.csv"), work / "other-classes"
    others = sorted({row["category"] for row in rows})[1::2]
    sheet = write_sheet(work / "other-classes.csv", [row for row in rows if row["category"] in others])
    options = {"model": "compact", "steps": 1200, "unlisted": "unlabelled", "report": False}
    dcasefast.train(data / "esc50" / "audio", sheet, start, **options)
    return few_labels(pool=False, half=True)(data, work, run, fold, settings | {"init": str(start)})


def birdsong(data, work, run, fold, settings):
    folder, split = data / "birdsong", {"group_by": r"bird0_(\d+)", "valid_fold": fold}
    return dcasefast.train(folder / "audio", folder / "events.tsv", run, **split, **settings).metrics


def field_set(data, work, fold, name):
    """The folder of one of the sets for a test on `fold`. Its sheet lies beside it."""
    folds, clips = {
        "train": (FOLDS[: fold - 1], FIELD_CLIPS),
        "test": ((fold,), FIELD_CLIPS),
        "pool": (FOLDS[fold : fold + 1], 2 * FIELD_CLIPS),
    }[name]
    folder = work / f"field{fold}" / name
    if not folder.with_suffix(".tsv").exists():
        write_set(data, folds, folder, clips)
    return folder


def field(pool):
    """Trains on sources from the folds before the one that is tested on.

    The pool is None, "related" with the next fold's sources, or "unrelated" with its clips of other classes.
    """

    def case(data, work, run, fold, settings):
        train, test = (field_set(data, work, fold, name) for name in ("train", "test"))
        if pool == "unrelated":
            rows = [row for row in read_rows(data / "esc50" / "meta.csv") if int(row["fold"]) == FOLDS[fold]]
            names = [row["filename"] for row in rows if row["category"] not in SHORT_SOUNDS]
            settings = settings | {"unlabelled": [data / "esc50" / "audio" / name for name in names]}
        elif pool:
            settings = settings | {"unlabelled": field_set(data, work, fold, "pool")}
        dcasefast.train(train, train.with_suffix(".tsv"), run, **settings)
        dcasefast.load_model(run).predict_to(test, run.with_name("found"))
        return metrics.evaluate(test.with_suffix(".tsv"), run.with_name("found"), collar=FIELD_COLLAR).metrics

    return case


def over_noise(rng, wave, noise):
    wave = wave + noise * wave.std() / (noise.std() + 1e-6) * 10 ** (rng.uniform(-10, 5) / 20)
    return wave / np.abs(wave).max() / 2


def write_words(data, folder):
    """Digits from espeak-ng over ESC-50 backgrounds. A fold has voices and backgrounds of its own."""
    rng, backgrounds, rows = np.random.default_rng(0), read_rows(data / "esc50" / "meta.csv"), []
    size = round(WORD_SECONDS * WORD_RATE)
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    for index, variant in enumerate(VARIANTS):
        fold = index % len(FOLDS) + 1
        names = [row["filename"] for row in backgrounds if int(row["fold"]) == fold]
        for word, take in np.ndindex(len(WORDS), TAKES):
            voice = [
                "-v",
                f"{VOICES[take]}+{variant}",
                "-s",
                rng.integers(170, 260),
                "-p",
                rng.integers(20, 80),
            ]
            command = ["espeak-ng", *map(str, voice), "--stdout", WORDS[word]]
            spoken, rate = soundfile.read(io.BytesIO(subprocess.check_output(command)), dtype="float32")
            wave = np.r_[np.zeros(rng.integers(size // 8)), dcasefast.resample(spoken, rate, WORD_RATE)]
            wave = np.pad(wave, (0, size))[:size]
            noise = dcasefast.load_audio(data / "esc50" / "audio" / rng.choice(names), WORD_RATE)[:size]
            name = f"{variant}_{WORDS[word]}_{take}.wav"
            soundfile.write(folder / "audio" / name, over_noise(rng, wave, noise), WORD_RATE)
            rows.append({"filename": name, "fold": fold, "category": WORDS[word]})
    write_sheet(folder / "meta.csv", rows)


def write_notes(data, folder):
    """Whistles of 1 s over ESC-50 backgrounds. The classes are a semitone apart, and otherwise alike."""
    rng, backgrounds, rows = np.random.default_rng(0), read_rows(data / "esc50" / "meta.csv"), []
    times = np.arange(NOTE_RATE) / NOTE_RATE
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    for fold in FOLDS:
        names = [row["filename"] for row in backgrounds if int(row["fold"]) == fold]
        for note, take in np.ndindex(NOTES, NOTES_PER_FOLD):
            hertz = LOWEST_NOTE_HERTZ * 2 ** ((note + rng.uniform(-0.2, 0.2)) / 12)
            envelope = np.exp(-(((times - rng.uniform(0.3, 0.7)) / rng.uniform(0.1, 0.3)) ** 2))
            wave = envelope * np.sin(2 * np.pi * hertz * times)
            noise = dcasefast.load_audio(data / "esc50" / "audio" / rng.choice(names), NOTE_RATE)
            wave = over_noise(rng, wave, noise[:NOTE_RATE])
            soundfile.write(folder / "audio" / f"{fold}_{note}_{take}.wav", wave, NOTE_RATE)
            rows.append({"filename": f"{fold}_{note}_{take}.wav", "fold": fold, "category": f"note {note}"})
    write_sheet(folder / "meta.csv", rows)


def synthetic(name, write):
    def case(data, work, run, fold, settings):
        if not (work / name / "meta.csv").exists():
            write(data, work / name)
        return classify(name)(work, work, run, fold, settings)

    return case


CASES = {
    "esc50": classify("esc50"),
    "esc10": classify("esc10"),
    "words": synthetic("words", write_words),
    "notes": synthetic("notes", write_notes),
    "birdsong": birdsong,
    "field": field(pool=None),
    "field-and-pool": field(pool="related"),
    "field-and-unrelated": field(pool="unrelated"),
    "one-fold": few_labels(pool=False),
    "one-fold-and-pool": few_labels(pool=True),
    "half": few_labels(pool=False, half=True),
    "half-and-unrelated": few_labels(pool=True, half=True),
    "background": background(pool=False),
    "background-and-pool": background(pool=True),
    "half-fine-tuned": fine_tuned,
}


def parsed(assignments):
    settings = {}
    for name, text in (assignment.split("=", 1) for assignment in assignments):
        try:
            settings[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            settings[name] = text
    return settings


def measure(arguments, fold, seed):
    """The figures of one run. Its seconds include reading the audio and scoring the test clips."""
    settings, started = parsed(arguments.set) | {"seed": seed, "report": False}, os.times()
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        run = Path(folder, "run")
        figures = CASES[arguments.case](arguments.data, arguments.work, run, fold, settings)
        recipe = json.loads((run / "training.json").read_text())["recipe"]
    *processor, wall = np.subtract(os.times(), started)
    kept = ("accuracy", "class_averaged_accuracy", "event_f1", "event_f1_macro", "event_f1_micro")
    return {
        **{name: round(figures[name], 4) for name in kept if name in figures},
        **{"cpu_seconds": round(sum(processor)), "seconds": round(wall)},
        **{name: recipe[name] for name in ("model", "steps", "batch_size")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--folds", type=int, nargs="+", default=FOLDS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for fold in arguments.folds:
        for seed in arguments.seeds:
            figures = measure(arguments, fold, seed)
            print(json.dumps({"fold": fold, "seed": seed} | figures), flush=True)
            job = {"version": dcasefast.__version__, "case": arguments.case, "fold": fold, "seed": seed}
            with (arguments.work / "results.jsonl").open("a") as results:
                print(json.dumps(job | {"set": arguments.set} | figures), file=results)


if __name__ == "__main__":
    main()
