"""NVIDIA's driver, and the compiler on PyPI that suits it. The build runs this file too."""

import ctypes

Version = tuple[int, int]

# The wheels for CUDA 12 hold ptxas but no nvcc. The newest is the last that has compiled all the kernels.
OLDEST_ON_PYPI, NEWEST_ON_PYPI = (13, 0), (13, 5)


def driver_cuda_version() -> Version | None:
    """The newest CUDA that the driver runs, or None without a driver. It opens no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) != 0 or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10


def compiler_requirement(driver: Version | None) -> str | None:
    """What pip should install. A driver cannot compile the PTX of an nvcc that is newer than itself."""
    if driver is None or driver < OLDEST_ON_PYPI:
        return None
    major, minor = min(driver, NEWEST_ON_PYPI)
    return f"cuda-toolkit[nvcc,cccl]>={OLDEST_ON_PYPI[0]},<{major}.{minor + 1}"
