"""Fixtures for all benchmarks. `--save-results` writes their figures to benchmarks/results."""

import collections
import contextlib
import sys
from pathlib import Path

import pytest
import threadpoolctl
from comparison import OURS, Comparison, save, time_in_turns, wall_clock

import dcasefast

_comparisons = collections.defaultdict(list)


def pytest_addoption(parser):
    parser.addoption(
        "--save-results",
        nargs="?",
        const=Path(__file__).parent / "results",
        metavar="FOLDER",
        help="save the figures, with the hardware and versions (default folder: benchmarks/results)",
    )


@pytest.fixture
def compare(request, benchmark):
    """Times `ours` and each of `peers` for about `seconds`, and returns a Comparison of their medians.

    `clock(function)` runs a function and returns the seconds that it took: pass one for device events or
    for a time that a child process reports. Further keywords are saved beside the times.
    """
    kept = _comparisons[request.path.stem.removeprefix("test_")]
    first = len(kept)

    def run(case, ours, peers=None, seconds=0.3, clock=None, **columns):
        times = time_in_turns({OURS: ours, **(peers or {})}, seconds, clock or wall_clock)
        kept.append(Comparison.from_times(case, times, columns))
        if len(kept) == first + 1 and benchmark.enabled:
            # pytest-benchmark takes one function per test; its --benchmark-compare tracks that one over time.
            benchmark.pedantic(clock or wall_clock, (ours,), rounds=max(1, len(times[OURS]) // 4))
        return kept[-1]

    yield run
    benchmark.extra_info["comparisons"] = [comparison.as_row() for comparison in kept[first:]]


@pytest.fixture
def record(request):
    """Keeps one time, in seconds, of a job that is too long to repeat."""
    kept = _comparisons[request.path.stem.removeprefix("test_")]
    return lambda case, seconds, **columns: kept.append(Comparison(case, {OURS: seconds}, columns))


@pytest.fixture
def threads():
    """A function that sets the threads of our kernels, torch and BLAS until the test ends."""
    with contextlib.ExitStack() as restore:

        def limit(count):
            for library in filter(None, (dcasefast, sys.modules.get("torch"))):
                restore.callback(library.set_num_threads, library.get_num_threads())
                library.set_num_threads(count)
            restore.enter_context(threadpoolctl.threadpool_limits(count))

        yield limit


def pytest_terminal_summary(terminalreporter, config):
    for stem, comparisons in _comparisons.items():
        terminalreporter.section(f"{stem}: median per call, and how many times faster than each peer")
        for comparison in comparisons:
            terminalreporter.line(str(comparison))
        if comparisons and (folder := config.getoption("--save-results")):
            terminalreporter.line(f"saved {save(folder, stem, comparisons)}")
