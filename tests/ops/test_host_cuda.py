"""The host version of the CUDA layer catches faults that are planted in a real kernel."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NVCC = shutil.which("nvcc")
TILE = "cuda/first_layer_tile.cuh"

pytestmark = pytest.mark.skipif(not NVCC, reason="needs the CUDA headers")


def compile_sanitized(folder, *arguments):
    """nvcc only passes these to the C++ compiler, with the path of the CUDA headers."""
    includes = [f"-I{each}" for each in (folder, ROOT / "csrc", ROOT / "tests")]
    flags = ["-std=c++20", "-w", "-DDCF_HOST_CUDA", "--cudart=none", "-Xcompiler=-fsanitize=address"]
    subprocess.run([NVCC, *flags, *includes, *arguments], cwd=folder, check=True)


def test_catches_a_removed_barrier_and_an_off_by_one(tmp_path):
    def outputs(old="", new=""):
        """What the driver prints in each thread order, with the kernel's source changed."""
        source = (ROOT / "csrc" / TILE).read_text()
        assert old in source
        (tmp_path / TILE).write_text(source.replace(old, new, 1))
        kernel = ROOT / "csrc/cuda/first_layer_statistics.cu"
        compile_sanitized(tmp_path, "-c", "-x", "c++", kernel)
        compile_sanitized(tmp_path, *tmp_path.glob("*.o"), "-o", "driver")
        runs = [
            subprocess.run(tmp_path / "driver", env=os.environ | options, capture_output=True, text=True)
            for options in (
                {"DCASEFAST_THREAD_ORDER": order, "ASAN_OPTIONS": "detect_leaks=0"}
                for order in ("ascending", "descending")
            )
        ]
        return [run.stdout.strip() or run.stderr for run in runs]

    (tmp_path / "cuda").mkdir()
    compile_sanitized(tmp_path, "-c", *(ROOT / "tests/host_cuda").glob("*.cpp"))
    assert outputs() == ["right answer"] * 2
    assert "wrong answer" in outputs("__syncthreads();  // others may still be reading the last tile", "")
    assert all("heap-buffer-overflow" in output for output in outputs("w < columns", "w <= columns"))
