"""Picks the kernels for a tensor, and tells them where to run."""

import functools
import warnings
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .. import _driver, _native
from .compiling import assume_constant_result

Queue = tuple[int, int, Callable[[int], torch.Tensor]]

_OLDEST_GPU = (7, 5)


@functools.cache
def cuda_problem(index: int) -> str | None:
    """Why our kernels cannot run on the GPU with this index, or None if they can."""
    try:
        kernels = _native.load("cuda")
    except ModuleNotFoundError:
        return f"dcasefast was built without a working nvcc; {_how_to_get_nvcc()}"
    except ImportError as error:
        return f"its CUDA kernels do not load ({error}); install dcasefast again on this machine"
    problem = kernels.device_problem(index)
    if problem and torch.cuda.get_device_capability(index) >= _OLDEST_GPU:
        return (
            f"{problem}; run `CUDAARCHS=native pip install --no-cache-dir .` on this machine, with an nvcc "
            "that is no newer than the CUDA version that `nvidia-smi` shows"
        )
    return problem or None


def _how_to_get_nvcc() -> str:
    driver = _driver.driver_cuda_version()
    if driver is None:
        return "the kernels need an NVIDIA GPU and its driver"
    major, minor = driver
    if major < 12:
        return f"update the driver, which runs only CUDA {major}.{minor}, and install dcasefast again"
    from_conda = f"conda install -c conda-forge 'cuda-nvcc<{major}.{minor + 1}'"
    if _driver.compiler_requirement(driver):
        return (
            "run `pip install --no-cache-dir .` again on this machine, which fetches one. If that nvcc "
            f"refuses your C++ compiler, first run `{from_conda}`"
        )
    return (
        f"PyPI has no nvcc for this driver's CUDA {major}.{minor}, so run `{from_conda}`, install NVIDIA's "
        "toolkit or update the driver, and install dcasefast again"
    )


@functools.cache
def _cuda_kernels(index: int) -> ModuleType | None:
    if problem := cuda_problem(index):
        warnings.warn(f"dcasefast uses plain PyTorch on cuda:{index}: {problem}", stacklevel=2)
        return None
    return _native.load("cuda")


def kernels_for(device: torch.device) -> ModuleType | None:
    """The kernel module for tensors on `device`, or None where the reference implementations run."""
    if device.type == "cuda":
        return _cuda_kernels(torch.cuda.current_device() if device.index is None else device.index)
    return _native.cpu_kernels() if device.type == "cpu" else None


@assume_constant_result
def has_kernels(device: torch.device) -> bool:
    """Whether `device` has kernels. Unlike `kernels_for`, torch.compile can trace through it."""
    return kernels_for(device) is not None


@assume_constant_result
def runs_cuda_source(device: torch.device) -> bool:
    """Whether `device`'s kernels are the CUDA ones, which also take fp16 and bf16."""
    return _is_cuda_source(kernels_for(device))


@functools.cache
def _is_cuda_source(kernels: ModuleType | None) -> bool:
    return hasattr(kernels, "device_problem")


@assume_constant_result
def is_exporting() -> bool:
    """Called for real rather than traced: torch 2.11 traces it as True under torch.compile as well."""
    return torch.compiler.is_exporting()


def is_transformed() -> bool:
    """Whether torch.jit.trace, torch.func or forward-mode autograd is at work, which no kernel serves."""
    return (
        torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def interference() -> str | None:
    """What is watching or changing the stock layers in this process, which a kernel would pass by."""
    if _has_any_global_hook():
        return "a global module hook is registered"
    if torch.compiler.is_compiling():
        return None
    if is_transformed():
        return "torch.func, torch.jit.trace or forward-mode autograd is at work"
    if is_in_torch_dispatch_mode() or (torch._C._is_torch_function_mode_enabled() and _has_function_mode()):
        return "a torch function mode or dispatch mode is on"
    methods = nn.Module.__call__, nn.Conv2d.forward, nn.Conv2d._conv_forward, nn.BatchNorm2d.forward
    if not _are_unpatched(*methods, F.conv2d, F.batch_norm):
        return "torch's convolution or batch norm has been patched"
    return None


def _has_function_mode() -> bool:
    """Any but the one that sets the default device."""
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


@functools.lru_cache(4)
def _are_unpatched(*functions: object) -> bool:
    return all(is_defined_in(function, "torch.nn.") for function in functions)


def is_defined_in(function: object, prefix: str) -> bool:
    """Whether it is compiled, or its module's name starts so. A wrapper copies `__module__`, not globals."""
    if isinstance(function, BuiltinFunctionType):
        return True
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(prefix)


def is_plain_tensor(value: object) -> bool:
    """Whether it is a tensor and no subclass, other than a parameter or a compiler's stand-in."""
    kind = type(value)
    if kind is torch.Tensor or kind is nn.Parameter:
        return True
    return torch.compiler.is_compiling() and isinstance(value, torch.Tensor)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether something other than autograd records what is done with `tensor`."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not torch.Tensor
        or is_in_torch_dispatch_mode()
        or is_transformed()
    )


def launcher(tensor: torch.Tensor) -> tuple[ModuleType, Queue]:
    """The kernels for `tensor`, and their first argument: its device, current stream and allocator."""
    device = tensor.device
    kernels = kernels_for(device)
    if kernels is None:
        raise RuntimeError(f"dcasefast has no kernels for {device}")

    def allocate(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    if device.type != "cuda":
        return kernels, (0, 0, allocate)
    # The raw handle, as torch.compile's own launchers get it: a Stream object costs microseconds to make.
    return kernels, (device.index, torch._C._cuda_getCurrentRawStream(device.index), allocate)
