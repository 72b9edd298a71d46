"""`dcasefast doctor`."""

import os
import platform
import sys

from .. import __version__, _driver, _native
from .show import print_table


def doctor() -> None:
    """Say which back ends run and why, and check each kernel against its reference implementation."""
    import torch

    from ..diagnostics import check_kernels
    from ..inference.device import default_precision, torch_problem
    from ..ops.backend import cuda_problem

    print(f"dcasefast {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"cpu: {describe_cpu()}")
    devices = [torch.device("cpu")]
    # torch counts the GPUs even where its CUDA is too new for their driver.
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(gpu_count):
        gpu = torch.device("cuda", index)
        if problem := torch_problem(index):
            verdict = f"not used, because {problem}"
        elif problem := cuda_problem(index):
            verdict = f"plain PyTorch, because {problem}"
        else:
            verdict = f"CUDA kernels; trains in {default_precision(gpu)}"
            devices.append(gpu)
        print(f"cuda:{index}: {torch.cuda.get_device_name(index)}: {verdict}")
    if not gpu_count:
        print(f"cuda: not used, because {_why_no_gpu(torch.version.cuda)}")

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


def _why_no_gpu(torch_cuda: str | None) -> str:
    if torch_cuda is None:
        return "torch has no CUDA"
    driver = _driver.driver_cuda_version()
    if driver and driver[0] < int(torch_cuda.partition(".")[0]):
        return (
            f"torch needs CUDA {torch_cuda} and the driver runs {driver[0]}.{driver[1]}; "
            f"update the driver, or install a build of torch for CUDA {driver[0]}"
        )
    return "torch sees no GPU"


def describe_cpu() -> str:
    chosen = _native.cpu_kernels().__name__.rpartition("_cpu_")[2]
    reason = "DCASEFAST_ISA picks it from" if os.environ.get("DCASEFAST_ISA") else "the best of"
    sets, threads = ", ".join(_native.instruction_sets()), _native.get_num_threads()
    described = f"{chosen} kernels ({reason} this processor's {sets}), threads: {threads}"
    if _native.load("cpu_baseline").has_openmp():
        return described
    return (
        f"{described} for files, but 1 in each kernel: built without OpenMP. "
        "Install your compiler's OpenMP (libomp, for clang), and then dcasefast again"
    )
