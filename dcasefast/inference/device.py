"""Where a model runs, and in which precision."""

import contextlib
from collections.abc import Iterator

import torch

from .. import distributed
from ..errors import InputError

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or the current GPU if there is one, or the CPU. Each rank has its own GPU."""
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if name == "cpu":
        return torch.device("cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "cuda" and gpus:
        if (own := distributed.local_rank()) is not None:
            if own >= len(gpus):
                raise InputError(f"this machine has more ranks than its {len(gpus)} GPUs; start fewer")
            torch.cuda.set_device(own)
        return torch.device("cuda", torch.cuda.current_device())
    if name not in gpus:
        raise InputError(f"there is no device {name!r}; this machine has {', '.join(['cpu', *gpus])}")
    return torch.device(name)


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
