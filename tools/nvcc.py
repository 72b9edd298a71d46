"""Whether the build needs NVIDIA's compiler wheels. Run by CMake, it prints their folder if so."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

_DRIVER = runpy.run_path(str(Path(__file__).parents[1] / "dcasefast" / "_driver.py"))
_OLDEST_NVCC = 12


def has_own_nvcc() -> bool:
    """Whether the user has named a compiler, or has one that is new enough where CMake looks."""
    if os.environ.get("CUDACXX"):
        return True
    nvcc = shutil.which("nvcc")
    if nvcc is None and (toolkit := os.environ.get("CUDA_PATH")):
        nvcc = shutil.which("nvcc", path=os.path.join(toolkit, "bin"))
    if nvcc is None:
        return False
    printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)", printed)
    return release is not None and int(release[1]) >= _OLDEST_NVCC


def wheel_requirements() -> list[str]:
    """DCASEFAST_DRIVER_CUDA stands for the driver of another machine, as when building an image."""
    if has_own_nvcc():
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


def wheel_folder() -> Path | None:
    for entry in sys.path:
        for nvcc in sorted(Path(entry).glob("nvidia/cu*/bin/nvcc"), reverse=True):
            # Some packages install nvcc without the headers that the kernels include.
            if (nvcc.parents[1] / "include" / "nv" / "target").exists():
                return nvcc.parents[1]
    return None


if __name__ == "__main__" and not has_own_nvcc():
    print(wheel_folder() or "")
