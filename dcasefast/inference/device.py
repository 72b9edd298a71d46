"""Where a model runs, and in which precision."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from .. import distributed
from ..errors import InputError, option, warn

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else a GPU that torch can use, or the CPU. Each rank has its own GPU."""
    is_named = bool(name)
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if name == "cpu":
        return torch.device("cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "cuda" and gpus:
        own = distributed.local_rank()
        if own is None:
            return _first_usable_gpu(len(gpus), may_use_cpu=not is_named)
        if own >= len(gpus):
            raise InputError(f"this machine has more ranks than its {len(gpus)} GPUs; start fewer")
        name = gpus[own]
        if not torch_problem(own):
            torch.cuda.set_device(own)
    if name not in gpus:
        raise InputError(f"there is no device {name!r}; this machine has {', '.join(['cpu', *gpus])}")
    if problem := torch_problem(gpus.index(name)):
        raise InputError(f"{name} cannot be used: {problem}")
    return torch.device(name)


def _first_usable_gpu(count: int, may_use_cpu: bool) -> torch.device:
    """The current one comes first."""
    problems = {index: problem for index in range(count) if (problem := torch_problem(index))}
    current = torch.cuda.current_device()
    if current not in problems:
        return torch.device("cuda", current)
    usable = [torch.device("cuda", index) for index in range(count) if index not in problems]
    if not usable and not may_use_cpu:
        raise InputError(f"cuda:{current} cannot be used: {problems[current]}")
    chosen = usable[0] if usable else torch.device("cpu")
    warn(f"using {chosen} and not cuda:{current}: {problems[current]}")
    return chosen


def torch_problem(index: int) -> str | None:
    """Why torch itself cannot run on the GPU with this index, or None if it can."""
    built_for = torch.cuda.get_arch_list() if torch.version.cuda else []
    with warnings.catch_warnings():
        # torch says the same at length, when it first looks at the GPUs.
        warnings.filterwarnings("ignore", "(?s).*(compute|cuda) capability", UserWarning)
        major, minor = torch.cuda.get_device_capability(index)
    if not built_for or any(_runs_on(code, major, minor) for code in built_for):
        return None
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)} "
        f"(sm_{major}{minor}); install a build of torch that has"
    )


def _runs_on(code: str, major: int, minor: int) -> bool:
    """Machine code such as sm_80 runs on its own generation, and PTX such as compute_80 on later ones too."""
    kind, _, number = code.partition("_")
    built = divmod(int(number.rstrip("af")), 10)
    if number.endswith("a"):
        return built == (major, minor)
    is_portable = kind == "compute" and number.isdigit()
    return built <= (major, minor) and (is_portable or built[0] == major)


def has_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for bfloat16. GPUs before Ampere only emulate them."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def default_precision(device: torch.device) -> str:
    """For training. GPUs before Volta have no tensor cores."""
    if device.type != "cuda":
        return "bf16"  # unused, unless the run is resumed on a GPU
    if has_bfloat16(device):
        return "bf16"
    return "fp16" if torch.cuda.get_device_capability(device)[0] == 7 else "fp32"


def scoring_precision(device: torch.device, asked: str) -> str:
    """The precision in which `device` scores recordings."""
    if asked != "fp32" and asked not in _HALF_TYPES:
        raise InputError(f"{option('precision')} must be fp32, fp16 or bf16, got {asked!r}")
    return asked if device.type == "cuda" else "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Mixed precision on a GPU. The CPU kernels are float32."""
    dtype = _HALF_TYPES.get(precision) if device.type == "cuda" else None
    # Cached casts would outlive a CUDA graph's capture.
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


@contextlib.contextmanager
def convolution_search(enabled: bool) -> Iterator[None]:
    """Whether a GPU times its convolutions for each new shape. That pays only if shapes repeat."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
