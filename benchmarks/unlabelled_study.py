"""What unlabelled clips add to a few tagged ones, on soundscapes mixed from ESC-10.

    python benchmarks/unlabelled_study.py DATA WORK

DATA holds the folders esc10 and esc50. Everything is kept in WORK, and the same command resumes.
docs/performance.md has the design and the results.
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path

import numpy as np
from accuracy_study import parsed
from comparison import hardware, versions
from esc10_soundscapes import recordings, write_clips

import dcasefast
from dcasefast._core.files import write_json
from dcasefast._core.tables import write_table
from dcasefast.data.clips import Events
from dcasefast.data.labels import read_labels
from dcasefast.inference.decoding import detect_all
from dcasefast.inference.thresholds import search_decoding
from dcasefast.metrics import average_precision, event_scores, segment_scores

# Short clips make training cheap. Those to detect in are as long as DCASE's.
SHORT, LONG = 3, 10
# Each set's clips, their seconds, and the most events in one.
SETS = {
    "tagged": (500, SHORT, 2),
    "unlabelled": (4000, SHORT, 2),
    "unrelated": (4000, SHORT, 2),  # of ESC-50's other classes
    "search": (200, LONG, 4),
    "test": (600, LONG, 4),
}
# The ESC-10 folds that each set is mixed from. Settings were chosen with "pilot" alone.
SPLITS = {
    "reported": {"tagged": (1, 2), "unlabelled": (1, 2, 3), "search": (3,), "test": (4,)},
    "pilot": {"tagged": (3, 4), "unlabelled": (2, 3, 4), "search": (2,), "test": (1,)},
}
CONDITIONS = ("tags", "unlabelled", "pseudo-labels", "unrelated")


class Study:
    def __init__(self, data, work, split, settings):
        self.work, self.audio, self.settings = work, work / "audio", settings
        self.trial = (
            work / "trials" / (",".join(f"{name}={value}" for name, value in settings.items()) or "defaults")
        )
        for index, (name, folds) in enumerate(SPLITS[split].items()):
            if not self.sheet(name).exists():
                self._write_set(name, recordings(data / "esc10", folds), [*folds, index])
        self.search, self.test = (read_labels(self.sheet(name), self.audio) for name in ("search", "test"))
        if not self.sheet("unrelated").exists():
            sources = recordings(data / "esc50", SPLITS[split]["unlabelled"])
            others = {name: own for name, own in sources.items() if name not in self.test.classes}
            self._write_set("unrelated", others, [*SPLITS[split]["unlabelled"], len(SETS)])

    def sheet(self, name):
        return self.work / f"{name}.tsv"

    def run(self, condition, seed):
        return self.trial / f"{condition} {seed}"

    def _write_set(self, name, sources, seed):
        clips = write_clips(sources, self.audio / name, seed, *SETS[name])
        events = [
            (f"{name}/{clip}", *event) for clip, own in clips.items() for event in own or [("", "", "")]
        ]
        rows = [("filename", "onset", "offset", "label"), *events]
        write_table(self.sheet(name), [(row[0], row[3]) for row in rows] if name == "tagged" else rows, "\t")

    def train(self, condition, seed):
        sheets, unlabelled = [self.sheet("tagged")], self.audio / "unlabelled"
        if condition == "pseudo-labels":
            sheets.append(
                dcasefast.pseudo_label(self.run("tags", seed), unlabelled, self.trial / f"pseudo{seed}.tsv")
            )
        return dcasefast.train(
            self.audio,
            sheets,
            self.run(condition, seed),
            unlabelled=self.audio / condition if condition in ("unlabelled", "unrelated") else None,
            blank_labels="negative",
            unlisted="unlabelled",
            report=False,
            seed=seed,
            **self.settings,
        )

    def evaluate(self, run):
        """Thresholds and filters are searched on one set, and the figures come from another."""
        predictor = dcasefast.load_model(run)
        search, test = (
            list(predictor.score_files(self.audio, table.filenames, {})) for table in (self.search, self.test)
        )
        for_events = search_decoding(predictor.decoding, self.search, search)
        for_tags = search_decoding(predictor.decoding, dataclasses.replace(self.search, events=None), search)
        tags = np.stack([one.clip for one in test])
        return self.figures(detect_all(test, for_events)) | {
            "unsearched_event_f1": self.figures(detect_all(test, predictor.decoding))["event_f1"],
            "clip_map": float(average_precision(self.test.targets > 0, tags).mean()),
            "end_to_end_segment_f1": self.end_to_end(tags >= for_tags.thresholds)["segment_f1"],
        }

    def figures(self, detections):
        compared = self.test.events, detections, len(self.test.classes)
        return {
            "event_f1": event_scores(*compared).macro_f1,
            "segment_f1": segment_scores(*compared).macro_f1,
        }

    def end_to_end(self, tags):
        clips, labels = np.nonzero(tags)
        return self.figures(Events(clips, np.zeros(len(clips)), np.full(len(clips), float(LONG)), labels))

    def measure(self, condition, seed):
        """The figures of one model. They are kept, so that each is worked out once."""
        path = self.trial / f"{condition} {seed}.json"
        if not path.exists():
            started = time.process_time()
            run = self.train(condition, seed)
            seconds = time.process_time() - started
            write_json(path, self.evaluate(run) | {"cpu_seconds": seconds})
        return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    parser.add_argument("--split", choices=SPLITS, default="reported")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()

    study = Study(arguments.data, arguments.work / arguments.split, arguments.split, parsed(arguments.set))
    results = {"true tags, end to end": study.end_to_end(study.test.targets > 0)}
    for condition in arguments.conditions:
        seeds = [study.measure(condition, seed) for seed in arguments.seeds]
        results[condition] = {name: [round(figures[name], 4) for figures in seeds] for name in seeds[0]}
        print(
            condition,
            {name: round(float(np.mean(own)), 3) for name, own in results[condition].items()},
            flush=True,
        )
    header = {"hardware": hardware(), "versions": versions(), "seeds": arguments.seeds}
    write_json(study.trial / "results.json", header | {"results": results})


if __name__ == "__main__":
    main()
