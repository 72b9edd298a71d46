"""Loads the compiled kernel modules. They all have the same functions."""

import functools
import importlib
import os
from types import ModuleType

from .errors import InputError


def load(name: str) -> ModuleType:
    """The kernel module called `name`: cpu_baseline, cpu_avx2, cpu_avx512, cuda or (in tests) cuda_host."""
    return importlib.import_module(f"._{name}", __package__)


def instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    return list(load("cpu_baseline").instruction_sets())


@functools.cache
def default_cpu_kernels() -> ModuleType:
    available = instruction_sets()
    chosen = os.environ.get("DCASEFAST_ISA") or available[0]
    if chosen not in available:
        raise InputError(f"DCASEFAST_ISA is {chosen!r}, but this processor runs {', '.join(available)}")
    return load(f"cpu_{chosen}")


# Tests put another module here to run it on arrays in host memory.
host_override: ModuleType | None = None


def cpu_kernels() -> ModuleType:
    """The kernels for arrays in host memory."""
    return host_override or default_cpu_kernels()


def get_num_threads() -> int:
    """How many threads the CPU kernels use when this thread calls them, and how many workers read files.

    Returns:
        The number of threads. It is 1 in a forked child. Without OpenMP only the file workers follow it.

    Example:
        threads = dcasefast.get_num_threads()
    """
    return int(load("cpu_baseline").thread_count())


def set_num_threads(threads: int) -> None:
    """Sets how many threads the CPU kernels use when this thread calls them.

    Args:
        threads: At least 1.

    Example:
        dcasefast.set_num_threads(1)
    """
    if threads < 1:
        raise InputError(f"the number of threads must be at least 1, got {threads}")
    load("cpu_baseline").set_thread_count(threads)
