"""Prints each of the project's H100 targets beside its saved figure. Usage: gpu_targets.py RESULTS_FOLDER"""

import collections
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]
Figure = Callable[[Row], float]


class Target(NamedTuple):
    stem: str  # of the benchmark's file
    case: str
    name: str
    figure: Figure
    least: float = -math.inf
    most: float = math.inf


def against(peer: str) -> Figure:
    """How many times faster we are than the fastest peer whose name starts so."""

    def ratio(row: Row) -> float:
        times = [time for name, time in row["ms"].items() if name.startswith(peer)]
        return min(times or [row["ms"][peer]]) / row["ms"]["dcasefast"]

    return ratio


def column(name: str) -> Figure:
    return lambda row: row[name]


def milliseconds(row: Row) -> float:
    return row["ms"]["dcasefast"]


def targets() -> Iterator[Target]:
    paper = "32000 Hz, FFT 1024, hop 500, 64 mels, graphed"
    small, large = ("logmel", f"batch 32, {paper}"), ("logmel", f"batch 512, {paper}")
    yield Target(*small, "µs", lambda row: 1e3 * milliseconds(row), most=30)
    for peer, least in (("torchaudio", 10), ("nnAudio", 10), ("flashmel", 2)):
        yield Target(*small, f"vs {peer}", against(peer), least)
    yield Target(*large, "times the memory floor", lambda row: 1 / row["share_of_copy"], most=2)
    for other in ("16000 Hz, FFT 400, hop 160, 80 mels", "44100 Hz, FFT 2048, hop 512, 128 mels"):
        yield Target("logmel", f"batch 512, {other}, graphed", "vs torchaudio", against("torchaudio"), 5)
    backward = ("logmel", "batch 32, FFT 1024, forward and backward, graphed")
    yield Target(*backward, "vs torchaudio", against("torchaudio"), 6)
    yield Target("logmel", "Kaldi's filter bank, batch 32, eager", "vs torchaudio", against("torchaudio"), 20)
    for rates in ("44100 to 32000", "44100 to 16000", "48000 to 16000"):
        for name in ("soxr", "torchaudio"):
            case = f"32 clips of 10 s, {rates} Hz, {name}'s filter"
            yield Target("resample", case, "vs torchaudio", against("torchaudio"), 5)

    for shape, pools in (((32, 64, 640, 64), ("avg", "max")), ((32, 128, 320, 32), ("avg", "none"))):
        for case in (("bn_relu_pool", f"{shape}, pool {pool}") for pool in pools):
            yield Target(*case, "share of the copy rate", column("share_of_copy"), 0.85)
            yield Target(*case, "vs best stock", against("stock"), 3)
            yield Target(*case, "vs torch.compile", against("torch.compile"), 1.3)

    for calls in ("graphed", "eager"):
        yield Target("training", f"batch kernel, 32 x 640 frames, {calls}", "vs stock", against("stock"), 5)

    step = ("cnn", "cnn9-avg training step, batch 32")
    yield Target(*step, "ms", milliseconds, most=4.5)
    yield Target(*step, "vs best stock", against("stock"), 2)
    yield Target(*step, "vs torch.compile", against("torch.compile"), 2)
    yield Target(
        *step, "share of stock's memory", lambda row: row["peak_mb"] / row["stock_peak_mb"], most=0.6
    )
    yield Target("cnn", "cnn9-avg waveform to scores, batch 64", "vs best stock", against("stock"), 2)
    loop = ("training", "cnn9-avg step with its batch, batch 32")
    yield Target(*loop, "train's share of that rate", column("share_after_start_up"), 0.9)
    yield Target(*loop, "the same, in a new process", column("share_in_a_new_process"), 0.9)
    for name in ("crnn-resnet50", "crnn-resnet50-fine"):
        yield Target("cnn", f"{name} training step, batch 32", "vs best stock", against("stock"), 1.5)
    for name, least in (("cnn9-avg", 2.2), ("resnet50", 1.2)):
        yield Target("own_loop", f"{name} step, batch 32, eager", "vs best stock", against("stock"), least)
    # One point is three of the 320 clips.
    yield Target("accuracy", "ESC-10, four folds, fused", "points below stock", column("points_lost"), most=1)

    # A precision that meets these can become the default of predict, embed and pseudo-label.
    for name in ("compact", "cnn9-avg", "crnn-cnn9-avg"):
        for case in (("predict", f"{name} on ESC-10, {precision}") for precision in ("fp16", "bf16")):
            yield Target(*case, "largest difference from float32", column("largest_difference"), most=0.01)
            yield Target(*case, "points below float32", column("points_lost"), most=0)
    yield Target("predict", "WAV files of 10 s to pseudo-labels, fp16", "vs best stock", against("stock"), 3)


def saved_rows(folder: Path) -> dict[tuple[str, str], Row]:
    paths = sorted(folder.glob("gpu_*.json"))
    if len(cards := {path.suffixes[0] for path in paths}) > 1:
        sys.exit(f"{folder} holds the figures of {len(cards)} cards; give each card a folder")
    return {
        (path.name.split(".")[0].removeprefix("gpu_"), row["case"]): row
        for path in paths
        for row in json.loads(path.read_text())["results"]
    }


def verdict(target: Target, rows: dict[tuple[str, str], Row]) -> tuple[str, str]:
    """The outcome, and the figure as text."""
    try:
        figure = target.figure(rows[target.stem, target.case])
    except KeyError:
        return "not measured", "-"
    return "met" if target.least <= figure <= target.most else "MISSED", f"{figure:.3g}"


def main(folder: Path) -> None:
    rows, outcomes = saved_rows(folder), collections.Counter[str]()
    for target in targets():
        outcome, figure = verdict(target, rows)
        outcomes[outcome] += 1
        limit = f">= {target.least:g}" if target.least > 0 else f"<= {target.most:g}"
        print(f"{outcome:12} {figure:>6} {limit:8} {target.stem}: {target.case}: {target.name}")
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
