"""`dcasefast doctor`."""

import os
import platform
import sys

from .. import __version__, _native
from .show import print_table


def doctor() -> None:
    """Say which back ends run and why, and check each kernel against its reference implementation."""
    import torch

    from ..diagnostics import check_kernels
    from ..ops.backend import cuda_problem

    print(f"dcasefast {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"cpu: {describe_cpu()}")
    devices = [torch.device("cpu")]
    for index in range(torch.cuda.device_count()):
        problem = cuda_problem(index)
        verdict = f"plain PyTorch, because {problem}" if problem else "CUDA kernels"
        print(f"cuda:{index}: {torch.cuda.get_device_name(index)}: {verdict}")
        devices += [] if problem else [torch.device("cuda", index)]
    if not torch.cuda.device_count():
        print("cuda: not used, because", "torch sees no GPU" if torch.version.cuda else "torch has no CUDA")

    failures = 0
    for device in devices:
        checks = list(check_kernels(device))
        failures += sum(check.verdict != "ok" for check in checks)
        rows = [
            [check.name, *(f"{error:.0e}" if error else "" for error in check.errors), check.verdict]
            for check in checks
        ]
        print()
        print_table([f"Error against float64, {device}", "values", "gradients", ""], rows)
    if failures:
        sys.exit(f"error: {failures} checks failed; do not trust this installation's results")
    print("\nAll kernels agree with their reference implementations.")


def describe_cpu() -> str:
    chosen = _native.cpu_kernels().__name__.rpartition("_cpu_")[2]
    reason = "DCASEFAST_ISA picks it from" if os.environ.get("DCASEFAST_ISA") else "the best of"
    sets, threads = ", ".join(_native.instruction_sets()), _native.get_num_threads()
    return f"{chosen} kernels ({reason} this processor's {sets}), threads: {threads}"
