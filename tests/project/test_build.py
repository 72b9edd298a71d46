"""What the build decides before it compiles. `make portability` does the compiling."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from dcasefast import _driver, _native
from dcasefast.ops import backend

TOOLS = Path(__file__).parents[2] / "tools"
CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
SCRIPT = f"""
cmake_minimum_required(VERSION 3.20)
include("{TOOLS}/cuda.cmake")
set(CMAKE_CUDA_ARCHITECTURES_ALL_MAJOR 60-real 80-real 90)
choose_architectures(architectures)
architecture_flags("${{architectures}}" flags)
message(STATUS "${{flags}}")
"""


@pytest.fixture
def targets(tmp_path):
    """What nvcc is told to compile for, or CMake's error."""
    if CMAKE is None:
        pytest.skip("needs CMake")
    (tmp_path / "choose.cmake").write_text(SCRIPT)

    def run(*definitions, **environment):
        command = [CMAKE, *definitions, "-P", tmp_path / "choose.cmake"]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True)
        if ended.returncode:
            return " ".join(ended.stderr.split())
        return " ".join(flag.rpartition("code=")[2] for flag in ended.stdout.strip().split(";"))

    return run


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("", "sm_75 sm_80 sm_90a compute_80"),
        ("86", "sm_86 compute_86"),
        ("8.6, 75-real", "sm_86 compute_86 sm_75"),
        ("70;80-virtual;90a-real", "compute_80 sm_90a"),
        ("native", "sm_90a"),
        ("all-major", "sm_75 sm_80 sm_90a compute_90"),
    ],
)
def test_architectures_take_cmakes_spellings(targets, spelling, expected):
    native = "-DCMAKE_CUDA_ARCHITECTURES_NATIVE=90-real"
    assert targets(native, f"-DDCASEFAST_CUDA_ARCHITECTURES={spelling}") == expected


def test_architectures_come_from_the_environment_too(targets):
    assert targets(CUDAARCHS="89-real") == "sm_89"
    assert targets("-DCMAKE_CUDA_ARCHITECTURES=80-real", CUDAARCHS="89-real") == "sm_80"
    assert targets(DCASEFAST_CUDA_ARCHITECTURES="75-real", CUDAARCHS="89-real") == "sm_75"
    assert "'ampere' is no CUDA architecture" in targets(CUDAARCHS="ampere")
    assert "no GPU was found" in targets(CUDAARCHS="native")


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    """tools/nvcc.py, on a machine whose toolkits can only be in `tmp_path`."""
    monkeypatch.syspath_prepend(TOOLS)
    module = importlib.import_module("nvcc")
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "CMAKE_ARGS", "DCASEFAST_DRIVER_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "on_path/bin"))
    monkeypatch.setattr(module, "_USUAL_NVCC", tmp_path / "usual/bin/nvcc")
    return module


def install_nvcc(toolkit, works=True):
    path = toolkit / "bin" / "nvcc"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\nexit {int(not works)}\n")
    path.chmod(0o755)
    return path


def test_the_first_nvcc_that_works_is_used(nvcc, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    toolkits = [tmp_path / name for name in ("on_path", "home", "nvidia/cu13", "usual")]
    for toolkit in reversed(toolkits):
        installed = install_nvcc(toolkit)
        assert nvcc.find_nvcc() == installed
    for toolkit in toolkits:
        assert nvcc.find_nvcc() == toolkit / "bin" / "nvcc"
        install_nvcc(toolkit, works=False)
    assert nvcc.find_nvcc() is None


@pytest.fixture
def requirements(nvcc, monkeypatch):
    """What the backend adds to scikit-build-core's, with this driver."""
    build = pytest.importorskip("scikit_build_core.build")
    monkeypatch.setattr(build, "get_requires_for_build_wheel", lambda settings: [])
    ours = importlib.import_module("build_backend")

    def find(driver, settings=None):
        monkeypatch.setitem(nvcc._DRIVER, "driver_cuda_version", lambda: driver)
        return ours.get_requires_for_build_wheel(settings)

    return find


def test_a_driver_without_nvcc_gets_a_compiler_that_it_can_run(requirements, tmp_path, monkeypatch):
    assert requirements(None) == requirements((12, 8)) == []
    assert requirements((13, 0)) == ["cuda-toolkit[nvcc,cccl]>=13,<13.1"]
    assert requirements((13, 2)) == ["cuda-toolkit[nvcc,cccl]>=13,<13.3"]
    assert requirements((14, 0)) == requirements(_driver.NEWEST_ON_PYPI)
    assert requirements((13, 0), settings={"cmake.define.DCASEFAST_CUDA": "OFF"}) == []
    monkeypatch.setenv("DCASEFAST_DRIVER_CUDA", "13")
    install_nvcc(tmp_path / "on_path", works=False)  # too old, or it refuses the C++ compiler
    assert requirements(None) == ["cuda-toolkit[nvcc,cccl]>=13,<13.1"]
    install_nvcc(tmp_path / "on_path")
    assert requirements((13, 0)) == []


@pytest.mark.parametrize(
    ("driver", "remedy"),
    [((11, 8), "update the driver"), ((12, 4), "'cuda-nvcc<12.5'"), ((13, 0), "which fetches one")],
)
def test_without_kernels_the_remedy_suits_the_driver(monkeypatch, driver, remedy):
    monkeypatch.setattr(_native, "load", mock.Mock(side_effect=ModuleNotFoundError))
    monkeypatch.setattr(_driver, "driver_cuda_version", lambda: driver)
    assert remedy in backend.cuda_problem.__wrapped__(0)


@pytest.mark.parametrize(("capability", "has_remedy"), [((7, 0), False), ((7, 5), True)])
def test_building_again_is_advised_only_for_a_gpu_that_can_have_kernels(monkeypatch, capability, has_remedy):
    monkeypatch.setattr(_native, "load", lambda name: mock.Mock(device_problem=lambda index: "no image"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    assert ("CUDAARCHS=native" in backend.cuda_problem.__wrapped__(0)) == has_remedy
