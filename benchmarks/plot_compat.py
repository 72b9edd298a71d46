"""Prints the drop-ins' table for docs/performance.md, and draws its plot. Usage: RESULTS_FILE PICTURE"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LENGTHS = {0.25: "0.25 s", 10: "10 s", 600: "10 min"}
COLOURS = dict(zip(LENGTHS, ("#0072B2", "#E69F00", "#009E73"), strict=True))
TICKS = (1, 3, 10, 30, 100, 300, 1000, 3000)
FASTEST_OTHER = "auvux-dsp, audioFlux"


def grid(rows):
    """Speed-ups by panel, clip length and FFT size. The last panel has each size's worst case."""
    panels, others = {}, {}
    for row in rows:
        seconds, n_fft, speedups = row["clip_seconds"], row["n_fft"], dict(row["speedup"])
        panel = panels.setdefault(f"{row['peer']} {row['feature']}", {})
        panel.setdefault(seconds, {})[n_fft] = speedups.pop(row["peer"])
        worst = others.setdefault(seconds, {})
        worst[n_fft] = min([worst.get(n_fft, float("inf")), *speedups.values()])
    return panels | {FASTEST_OTHER: others}


def print_table(panels, sizes):
    print("| Against | Clip |", " | ".join(map(str, sizes)), "|\n|---|---|" + "--:|" * len(sizes))
    for name, panel in panels.items():
        worst = min(min(line.values()) for line in panel.values())
        for index, (seconds, length) in enumerate(LENGTHS.items()):
            ratios = [panel[seconds].get(size) for size in sizes]
            cells = [f"{r:.{int(r < 9.95)}f}".join(["**" * (r == worst)] * 2) if r else "" for r in ratios]
            print(f"| {'' if index else name} | {length} |", " | ".join(cells), "|")
    for name, panel in panels.items():
        ratios = [ratio for line in panel.values() for ratio in line.values()]
        print(f"{name}: median {statistics.median(ratios):.1f}, worst {min(ratios):.2f}", file=sys.stderr)


def draw(panels, sizes, hardware, path):
    figure, axes = plt.subplots(2, 3, figsize=(11, 6), sharex=True, sharey=True, layout="constrained")
    for axis, (name, panel) in zip(axes.flat, panels.items(), strict=True):
        for seconds, length in LENGTHS.items():
            ratios = [panel[seconds].get(size, float("nan")) for size in sizes]
            axis.plot(list(map(str, sizes)), ratios, "o-", color=COLOURS[seconds], label=length, markersize=4)
        axis.axhline(1, color="black", linewidth=0.8)
        worst = min(min(line.values()) for line in panel.values())
        axis.set(title=f"{name} (worst {worst:.1f}x)", yscale="log")
        axis.set_yticks(TICKS, [f"{tick}x" for tick in TICKS])
        axis.tick_params(labelsize=9)
        axis.grid(axis="y", alpha=0.3)
    axes[0, 0].legend(title="Clip length", ncols=3, loc="upper left", fontsize=9)
    figure.supxlabel("FFT size")
    figure.supylabel("The peer's time over the drop-in's")
    figure.suptitle(
        f"Drop-ins against their peers on one core ({hardware['cpu']}, {hardware['instruction_set']})"
    )
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    speedups = grid(sorted(results["results"], key=lambda row: (row["peer"], row["feature"])))
    fft_sizes = sorted({row["n_fft"] for row in results["results"]})
    print_table(speedups, fft_sizes)
    draw(speedups, fft_sizes, results["hardware"], sys.argv[2])
