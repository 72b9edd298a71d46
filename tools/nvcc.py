"""Which nvcc the build uses, and whether it needs NVIDIA's wheels. Run by CMake, it prints that nvcc."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

_DRIVER = runpy.run_path(str(Path(__file__).parents[1] / "dcasefast" / "_driver.py"))
# NVIDIA's installers put the toolkit here, and leave PATH alone.
_USUAL_NVCC = Path("/usr/local/cuda/bin/nvcc")


def _works(nvcc: Path) -> bool:
    """Whether it knows C++20, accepts this C++ compiler and has the headers that the kernels include."""
    flags = shlex.split(os.environ.get("CUDAFLAGS", ""))
    if host_compiler := os.environ.get("CUDAHOSTCXX"):
        flags += ["-ccbin", host_compiler]
    command = [nvcc, *flags, "-std=c++20", "-E", "-include", "cuda_fp16.h", "-x", "cu", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


def _first_that_works(candidates: Iterable[Path]) -> Path | None:
    return next((nvcc for nvcc in candidates if os.access(nvcc, os.X_OK) and _works(nvcc)), None)


def _own_nvcc() -> Path | None:
    candidates = [Path(on_path)] if (on_path := shutil.which("nvcc")) else []
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if toolkit := os.environ.get(name):
            candidates.append(Path(toolkit, "bin", "nvcc"))
    return _first_that_works(candidates)


def find_nvcc() -> Path | None:
    """The wheels come before a toolkit that nothing points to, since they were chosen for the driver."""
    in_wheels = [nvcc for entry in sys.path for nvcc in Path(entry).glob("nvidia/cu*/bin/nvcc")]
    return _own_nvcc() or _first_that_works([*in_wheels, _USUAL_NVCC])


def wheel_requirements() -> list[str]:
    """DCASEFAST_DRIVER_CUDA stands for the driver of another machine, as when building an image."""
    if os.environ.get("CUDACXX") or _own_nvcc():
        return []
    stated = os.environ.get("DCASEFAST_DRIVER_CUDA")
    if not stated:
        driver = _DRIVER["driver_cuda_version"]()
    elif version := re.fullmatch(r"(\d+)(?:\.(\d+))?", stated):
        driver = int(version[1]), int(version[2] or 0)
    else:
        sys.exit(f"error: DCASEFAST_DRIVER_CUDA must be a version such as 13.0, got {stated!r}")
    requirement = _DRIVER["compiler_requirement"](driver)
    return [requirement] if requirement else []


if __name__ == "__main__":
    print(find_nvcc() or "")
