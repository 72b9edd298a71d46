"""Times our code and its peers in turns, and keeps the figures as data."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import statistics
import sys
import time
from pathlib import Path

from dcasefast import __version__, _native
from dcasefast._core.files import atomic_write

OURS = "dcasefast"
_MIN_ROUNDS = 3
_TURN_SECONDS = 0.005
_PACKAGES = (
    *(
        "numpy",
        "scipy",
        "sed-eval",
        "torch",
        "torchaudio",
        "librosa",
        "torchlibrosa",
        "nnAudio",
        "audioflux",
        "auvux-dsp",
    ),
    *("datasets", "torchcodec"),
    *("soundfile", "soxr", "onnxruntime", "ncnn", "timm", "transformers", "asrfront"),
)


def wall_clock(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_in_turns(contenders, seconds, clock):
    """Each contender's times per call, over about `seconds` each.

    Taking turns spreads the machine's noise over all of them. A turn repeats a short call, so that
    no contender is timed only with the caches as another left them.
    """
    for function in contenders.values():
        clock(function)
    times = {name: [] for name in contenders}
    spent = dict.fromkeys(contenders, 0.0)
    rounds = 0
    while rounds < _MIN_ROUNDS or min(spent.values()) < seconds:
        # Slow contenders sit out rounds, so that all of them finish together.
        due = min(spent.values()) + _TURN_SECONDS
        for name, function in contenders.items():
            if rounds >= _MIN_ROUNDS and spent[name] > due:
                continue
            start = time.perf_counter()
            while (elapsed := time.perf_counter() - start) < _TURN_SECONDS:
                times[name].append(clock(function))
            spent[name] += elapsed
        rounds += 1
    return times


@dataclasses.dataclass
class Comparison:
    case: str
    seconds: dict[str, float]  # median per call, by contender
    columns: dict  # anything else worth keeping; may be added to until the test ends

    @classmethod
    def from_times(cls, case, times, columns):
        return cls(case, {name: statistics.median(values) for name, values in times.items()}, columns)

    def ratio(self, peer):
        """How many times faster we are than `peer`."""
        return self.seconds[peer] / self.seconds[OURS]

    @property
    def ratios(self):
        return {name: self.ratio(name) for name in self.seconds if name != OURS}

    @property
    def worst_ratio(self):
        return min(self.ratios.values())

    def as_row(self):
        milliseconds = {name: _rounded(1e3 * value) for name, value in self.seconds.items()}
        columns = {name: _rounded(value) for name, value in self.columns.items()}
        ratios = {name: round(ratio, 2) for name, ratio in self.ratios.items()}
        return {"case": self.case, **columns, "ms": milliseconds, "speedup": ratios}

    def __str__(self):
        row = self.as_row()
        peers = [f"{name} {row['ms'][name]:g} ({ratio:g}x)" for name, ratio in row["speedup"].items()]
        columns = [f"{name}={row[name]}" for name in self.columns]
        return f"{self.case}: " + ", ".join([f"{row['ms'][OURS]:g} ms", *peers, *columns])


def _rounded(value):
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _processor():
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def hardware():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    kernels = _native.cpu_kernels().__name__.rpartition("_cpu_")[2]
    description = {"cpu": _processor(), "cores": cores, "instruction_set": kernels}
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        description |= {"gpu": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
        description["cudnn"] = torch.backends.cudnn.version()
    return description


def versions():
    installed = {
        dist.name.lower().replace("_", "-"): dist.version for dist in importlib.metadata.distributions()
    }
    found = {name: installed[name.lower()] for name in _PACKAGES if name.lower() in installed}
    return {"python": platform.python_version(), OURS: __version__, **found}


def save(folder, stem, comparisons):
    """Writes `stem`.<hardware>.json, one case to a line. Cases that were not run again are kept."""
    header = {"hardware": hardware(), "versions": versions()}
    device = header["hardware"].get("gpu") or f"{_processor()} {header['hardware']['instruction_set']}"
    label = "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)|\d+-core|processor", "", device.lower())))
    path = Path(folder, f"{stem}.{label}.json")
    earlier = json.loads(path.read_text()) if path.exists() else {}
    # A library that has been installed since had no part in the earlier figures.
    same_setup = earlier.get("hardware") == header["hardware"] and (
        earlier["versions"].items() <= header["versions"].items()
    )
    rows = {row["case"]: row for row in earlier["results"]} if same_setup else {}
    rows |= {comparison.case: comparison.as_row() for comparison in comparisons}
    with atomic_write(path, "w") as file:
        file.write("{\n" + "".join(f' "{key}": {json.dumps(value)},\n' for key, value in header.items()))
        file.write(' "results": [\n  ' + ",\n  ".join(map(json.dumps, rows.values())) + "\n ]\n}\n")
    return path
